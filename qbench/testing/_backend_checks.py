"""What every backend must do. Each check is given one quantized cell and its baseline, both loaded in this process."""

import pickle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch

from qbench.execute.assemble import assemble, blank_cell
from qbench.measurements.registry import measurements_of
from qbench.protocols.backend import Build
from qbench.protocols.jobs import Job
from qbench.protocols.models import (
    CAPABILITIES,
    Forward,
    LoadedModel,
    Logits,
    Memory,
    Timing,
    TopTokens,
    checked_logits,
)
from qbench.protocols.pool import Running, WorkerPool
from qbench.store.suite_schema import Speed

_IDS = [(37 * position) % 200 + 5 for position in range(24)]
_SPEED = Speed(batch=[1, 2], prompt=8, generate=2)
# A model's own rounding may depend on the length of its input. An error in positions is many times larger.
_ROUNDING = 0.1


class Case(NamedTuple):
    pool: WorkerPool
    baseline_job: Job
    baseline: Running
    job: Job
    cell: Running

    def model(self, capability: type) -> Any:
        if capability not in self.job.cell.capabilities:
            pytest.skip(f"the backend does not offer {capability.__name__}")
        return self.cell.model


def write_tiny_llama(folder: Path) -> str:
    """Saves a random model whose tokens are bytes. Its weights are large enough that positions differ clearly."""
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bytewise = tokenizers.ByteLevelBPETokenizer({byte: number for number, byte in enumerate(alphabet)}, [])
    parsed = tokenizers.Tokenizer.from_str(bytewise.to_str())
    transformers.PreTrainedTokenizerFast(tokenizer_object=parsed).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        config = transformers.LlamaConfig(vocab_size=len(alphabet), initializer_range=0.1, **sizes)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def _logits(model: Any, ids: list[int], first: int = 0) -> torch.Tensor:
    with torch.inference_mode():
        return torch.cat([torch.as_tensor(part).float().cpu() for part in checked_logits(model.logits, ids, first)])


def _distance(actual: Any, expected: Any) -> float:
    return float(np.linalg.norm(np.asarray(actual - expected)) / np.linalg.norm(np.asarray(expected)))


def check_its_build_is_stable(case: Case) -> None:
    backend = case.job.cell.backend
    build = backend.build()
    assert build == backend.build()
    if build is not None:
        assert Build(*build).version
        assert all(Path(file).is_file() for file in Build(*build).files)


def check_it_can_be_sent_to_a_worker(case: Case) -> None:
    backend = case.job.cell.backend
    assert pickle.loads(pickle.dumps(backend)).name == backend.name


def check_the_model_has_the_capabilities_that_check_promised(case: Case) -> None:
    assert isinstance(case.cell.model, LoadedModel)
    assert case.job.cell.capabilities
    assert case.job.cell.capabilities <= set(CAPABILITIES)
    assert [one.__name__ for one in case.job.cell.capabilities if not isinstance(case.cell.model, one)] == []


def check_the_weights_are_smaller_than_the_baselines(case: Case) -> None:
    if TopTokens in case.job.cell.capabilities:
        pytest.skip("a server does not give out its weights")
    own, floats = case.cell.weights().weights, case.baseline.weights().weights
    assert own is not None
    assert floats is not None
    assert any(row.format for row in own.plan)
    assert sum(row.nbytes for row in own.plan) < sum(row.nbytes for row in floats.plan)


def check_logits_are_close_to_the_baselines_and_not_the_same(case: Case) -> None:
    own, floats = _logits(case.model(Logits), _IDS), _logits(case.baseline.model, _IDS)
    assert own.shape == floats.shape
    assert 0 < _distance(own, floats) < _ROUNDING


def check_logits_start_at_the_position_asked_for(case: Case) -> None:
    model = case.model(Logits)
    whole = _logits(model, _IDS)
    for first in (1, len(_IDS) // 2, len(_IDS) - 1):
        assert _distance(_logits(model, _IDS, first), whole[first:]) < _ROUNDING


def check_logits_do_not_see_later_tokens(case: Case) -> None:
    model = case.model(Logits)
    assert _distance(_logits(model, _IDS[:4] + _IDS[:3:-1])[:4], _logits(model, _IDS)[:4]) < _ROUNDING


def check_logits_do_not_depend_on_earlier_calls(case: Case) -> None:
    model = case.model(Logits)
    model.reset()
    fresh = _logits(model, _IDS, 12)
    _logits(model, _IDS[:6] + _IDS[::-1], 20)
    assert _distance(_logits(model, _IDS, 12), fresh) < _ROUNDING
    model.reset()
    assert torch.equal(_logits(model, _IDS, 12), fresh)


def check_top_tokens_are_close_to_the_baselines_at_the_positions_asked_for(case: Case) -> None:
    model = case.model(TopTokens)
    positions, floats = [3, 11, len(_IDS) - 2], _logits(case.baseline.model, _IDS).log_softmax(dim=1)
    for at, found in zip(positions, model.top_tokens(_IDS, positions), strict=True):
        if found is not None:
            assert np.allclose(list(found.top.values()), floats[at, list(found.top)], atol=_ROUNDING)
            assert found.logprob is None or abs(found.logprob - floats[at, _IDS[at + 1]]) < _ROUNDING


def check_a_forward_pass_is_close_to_the_baselines_at_any_batch_size(case: Case) -> None:
    model = case.model(Forward)
    own = model.forward(feed := model.feed(3, 8))
    assert 0 < _distance(own, case.baseline.model.forward(feed)) < _ROUNDING
    assert _distance(model.forward({name: values[:1] for name, values in feed.items()}), own[:1]) < _ROUNDING


def check_a_timing_round_takes_time(case: Case) -> None:
    for batch in _SPEED.batch:
        seconds = case.model(Timing).time_round(_SPEED, batch, _SPEED.generate)
        assert all(0 < one < np.inf for one in (seconds.first_token, seconds.prefill, seconds.decode))
        assert seconds.prefill <= seconds.first_token


def check_peak_memory_is_given_for_each_batch_size(case: Case) -> None:
    result = case.model(Memory).peak_memory(_SPEED, "machine")
    if result.samples.memory is None:
        pytest.skip(str(result.unavailable))
    assert [peak > 0 for peak in result.samples.memory.peak_bytes] == [True] * len(_SPEED.batch)


def check_every_measurement_gives_figures_or_a_reason(case: Case) -> None:
    def results(job: Job, running: Running) -> dict[str, Any]:
        steps = (step for step in measurements_of(job) if not step.unavailable())
        return {step.name: step.run(running, case.pool, lambda _: None) for step in steps}

    baseline, own = results(case.baseline_job, case.baseline), results(case.job, case.cell)
    cell = assemble(blank_cell(case.job.cell), case.job, own, baseline, {})
    assert cell.failure is None
    assert [name for name, metric in cell.metrics.items() if metric.value is None and not metric.reason] == []
    assert Logits not in case.job.cell.capabilities or 0 < (cell.value("kl") or 0) < _ROUNDING


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]
