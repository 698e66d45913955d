"""`qbench.check`, against a suite's figures and against torch."""

import copy
import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from chat_models import chat_model, chat_tokenizer, save_chat_model
from qbench import QbenchError, run
from qbench.data.python_docs import evaluation_text
from suite_files import CLOZE, FIDELITY, VOCABULARY, language_model, tiny_tokenizer, write_suite
from tiny_models import meta_model

MANUAL = (Path(__file__).parents[2] / "docs" / "ci.md").read_text(encoding="utf-8")
SHORT = {"tokens": 512, "context": 64}
LOOSE = [{"metric": "kl", "max": 10}]


def test_the_manuals_example_passes_and_a_failure_has_no_traceback(project, run_pytest):
    language_model(max_position_embeddings=512).save_pretrained(project / "tiny")
    example = MANUAL.split("```python\n")[1].split("```")[0].replace("openai-community/gpt2", "tiny")
    (project / "test_own.py").write_text(example + example.replace("int8", "mxfp4"))
    run = run_pytest()
    assert run.outcomes == {"test_own.py::test_int8": "passed", "test_own.py::test_mxfp4": "failed"}
    assert re.fullmatch(
        r"tiny::mxfp4: kl is \S+ \(95% interval \S+ to \S+\); the limit is max 0.01, the float baseline 0\.",
        run.messages["test_own.py::test_mxfp4"],
    )


@pytest.mark.slow
def test_figures_equal_a_suites_and_the_callers_state_is_kept(checker, project):
    scheme = '[scheme.custom]\nweights = "mxfp4"\nhead = "int8"'
    expected = run(write_suite(project, scheme, FIDELITY, CLOZE, schemes=["custom"])).cells[1]
    model, tasks = language_model(), {"names": ("builtin_cloze",), "limit": 8}
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    cell = checker.check(
        model, tiny_tokenizer(), {"weights": "mxfp4", "head": "int8"}, gates=LOOSE, fidelity=SHORT, tasks=tasks
    )
    assert states == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert cell.metrics.keys() == expected.metrics.keys() >= {"kl", "builtin_cloze.perplexity.delta"}
    for name in cell.metrics.keys() - {"quantize_seconds"}:
        ours, theirs = (one.metrics[name].model_dump(exclude={"reason"}, exclude_none=True) for one in (cell, expected))
        assert ours == pytest.approx(theirs, rel=1e-4), name


def test_a_model_quantized_by_the_user_has_torchs_kl(checker):
    model, tokenizer = language_model(), tiny_tokenizer()
    rounded = copy.deepcopy(model)
    for parameter in rounded.parameters():
        parameter.data = (parameter.data * 32).round() / 32
    ids = torch.tensor(tokenizer.encode(evaluation_text()[:5000])[:512]).view(8, 64)
    with torch.no_grad():
        p, q = (one(ids).logits[:, :-1].double().log_softmax(-1).flatten(0, 1) for one in (model, rounded))
    expected = torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean")
    cell = checker.check(model, tokenizer, rounded, gates=LOOSE[0], fidelity=SHORT)
    assert cell.value("kl") == pytest.approx(float(expected), rel=1e-3)
    assert "weight_bytes" not in cell.metrics


def test_the_package_is_reachable_through_the_fixture(checker):
    model, tokenizer = language_model(), tiny_tokenizer()
    packed = copy.deepcopy(model)
    checker.quantize(packed, "q4_k_m")
    given, named = (checker.check(model, tokenizer, one, gates=LOOSE, fidelity=SHORT) for one in (packed, "q4_k_m"))
    assert given.metrics["kl"] == named.metrics["kl"]
    with pytest.raises(QbenchError, match="already quantized"):
        checker.check(packed, tokenizer, "int8", gates=LOOSE, fidelity=SHORT)
    with pytest.raises(AttributeError, match="It has check"):
        checker.chek  # noqa: B018


def test_a_model_in_training_is_measured_without_dropout_and_left_alone(checker):
    model, tokenizer = language_model("gpt2"), tiny_tokenizer()
    expected = checker.check(model, tokenizer, "int8", gates=LOOSE, fidelity=SHORT).metrics["kl"]
    model.train().register_buffer("calls", torch.zeros(()))
    model.register_forward_hook(lambda module, *_: module.calls.add_(1) is None or None)
    before, shown = copy.deepcopy(model.state_dict()), repr(model)
    assert checker.check(model, tokenizer, "int8", gates=LOOSE, fidelity=SHORT).metrics["kl"] == expected
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert repr(model) == shown
    assert all(module.training for module in model.modules())
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_nan_fails_whatever_the_gates_say(checker):
    model = language_model()
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(pytest.fail.Exception, match="not finite"):
        checker.check(model, tiny_tokenizer(), "int8", gates=[{"metric": "coverage", "min": 0}], fidelity=SHORT)


def test_a_quantized_model_that_gives_nan_is_not_put_down_to_the_baseline(checker):
    broken = language_model()
    broken.model.norm.weight.data[0] = torch.nan
    with pytest.raises(pytest.fail.Exception, match="fidelity: the logits in window 1 are not finite"):
        checker.check(language_model(), tiny_tokenizer(), broken, gates=LOOSE, fidelity=SHORT)


def test_a_check_leaves_the_default_device_and_attention_kernels_alone(checker, monkeypatch):
    calls = []
    monkeypatch.setattr("qbench.system.devices.occupy", lambda *arguments: calls.append(arguments))
    checker.check(language_model(), tiny_tokenizer(), "int8", gates=LOOSE, fidelity=SHORT)
    assert calls == []


def test_inconclusive_fails_or_warns(checker, project):
    (project / "text.txt").write_text(evaluation_text()[:2000])
    arguments = language_model(), tiny_tokenizer(), "int8"
    two_windows = {"text": Path("text.txt"), "tokens": 128, "context": 64}
    with pytest.raises(pytest.fail.Exception, match="inconclusive on 2 windows"):
        checker.check(*arguments, gates=LOOSE, fidelity=two_windows)
    with pytest.warns(UserWarning, match="inconclusive on 2 windows"):
        checker.check(*arguments, gates=[{**LOOSE[0], "inconclusive": "warn"}], fidelity=two_windows)


@pytest.mark.slow
def test_a_skipped_task_warns_and_fails_a_gate_that_needs_it(checker, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("no-data"))
    arguments, tasks = (language_model(), tiny_tokenizer(), "int8"), {"names": "arc_easy"}
    with pytest.warns(UserWarning, match="task arc_easy is skipped.*--qbench-data-dir"):
        checker.check(*arguments, gates=[{"metric": "coverage", "min": 0.5}], tasks=tasks)
    with pytest.raises(pytest.fail.Exception, match=r"arc_easy\.acc has no value"):
        checker.check(*arguments, gates=[{"metric": "arc_easy.acc", "min": 0}], tasks=tasks)


@pytest.mark.slow
def test_a_planted_slowdown_fails_a_speed_gate_and_reaches_pytest_benchmark(project, run_pytest):
    (project / "test_own.py").write_text(
        "import copy, time\n"
        "from suite_files import language_model\n"
        "def test_slow(qbench):\n"
        "    slow = copy.deepcopy(model := language_model())\n"
        "    slow.register_forward_hook(lambda *_: time.sleep(0.05))\n"
        "    speed = {'prompt': 4, 'generate': 2, 'rounds': 4}\n"
        "    qbench.check(model, None, slow, gates=[{'metric': 'decode_speedup', 'min': 1}], speed=speed)\n"
    )
    run = run_pytest("--benchmark-json=benchmark.json")
    assert run.messages["test_own.py::test_slow"].startswith("llama::quantized: decode_speedup is ")
    entries = {entry["name"]: entry for entry in json.loads((project / "benchmark.json").read_text())["benchmarks"]}
    assert len(entries) == 4
    assert entries["test_slow[quantized-decode@1]"]["stats"]["min"] >= 0.1


def test_speed_is_refused_under_xdist(checker, request, monkeypatch):
    monkeypatch.setattr(request.config, "workerinput", {}, raising=False)
    with pytest.raises(QbenchError, match="pytest-xdist"):
        checker.check(language_model(), None, "int8", gates=LOOSE, fidelity=SHORT, speed={"prompt": 4})


def _encoder():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("bert", vocab_size=VOCABULARY, **sizes))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gates": []}, "gates: with none, nothing would be checked"),
        ({"gates": [{"metric": "kl"}]}, "gates[0]: a gate needs a limit"),
        ({"gates": [{"metric": "kl", "maxx": 1}]}, 'gates[0].maxx: unknown key. Did you mean "max"'),
        ({"gates": [{"metric": "kl", "max": float("nan")}]}, "gates[0].max: must be a finite number"),
        ({"gates": [{"metric": "perplexty", "max": 1}]}, 'Did you mean "perplexity"'),
        ({"gates": [{"metric": "kl", "max": 1, "schemes": "fp8"}]}, '"fp8" matches no cell'),
        ({"gates": [{"metric": "kl", "max_regression": "5%"}]}, "max_regression needs stored results"),
        ({"gates": [{"metric": "peak_memory_bytes", "max": 1}], "speed": {"prompt": 4}}, "Gate it in a suite"),
        ({"gates": [{"metric": "weight_bytes", "max": 1}], "scheme": language_model}, "measured while quantizing"),
        ({"fidelity": None}, "fidelity.context is 512, but the model holds 128 tokens"),
        ({"fidelity": {**SHORT, "text": "absent.txt"}}, "fidelity.text: no such file"),
        ({"tasks": {"limit": 2, "chat_template": True}}, "its tokenizer has no chat template"),
        ({"scheme": "q4km"}, 'scheme: unknown scheme "q4km". Did you mean "q4_k_m"'),
        ({"scheme": None}, "scheme: a scheme is a name"),
        ({"scheme": lambda: language_model(vocab_size=400)}, "scheme: its vocabulary is not the float model's"),
        ({"tokenizer": None}, "tokenizer: expected a Hugging Face tokenizer, not a NoneType"),
        ({"model": "gpt2"}, "model: a str is not a causal language model"),
        ({"model": lambda: language_model().model}, "model: a LlamaModel is not a causal language model"),
        ({"model": _encoder}, "model: a BertLMHeadModel is not a causal language model"),
        ({"model": lambda: meta_model("llama")}, "meta device"),
    ],
)
def test_mistakes_are_explained(checker, change, message):
    given = {"model": language_model, "tokenizer": tiny_tokenizer, "scheme": "int8", "gates": LOOSE, "fidelity": SHORT}
    with pytest.raises(QbenchError, match=re.escape(message)):
        checker.check(**{key: value() if callable(value) else value for key, value in (given | change).items()})


def test_a_model_is_not_its_own_quantized_copy(checker):
    model = language_model()
    with pytest.raises(QbenchError, match="it is the float model itself"):
        checker.check(model, tiny_tokenizer(), model, gates=LOOSE, fidelity=SHORT)


def test_a_copy_that_no_tool_changed_gives_a_warning_and_a_metric_may_be_in_capitals(checker):
    model = language_model()
    with pytest.warns(UserWarning, match="predicts exactly what the float one does"):
        checker.check(model, tiny_tokenizer(), copy.deepcopy(model), gates={"metric": "KL", "max": 1}, fidelity=SHORT)


@pytest.mark.slow
def test_a_model_in_memory_answers_the_built_in_prompts_as_in_a_suite(checker, project):
    suite = write_suite(project, '[fidelity]\ntext = "self:chat"\ntokens = 64', models=[save_chat_model()])
    fidelity, expected = {"text": "self:chat", "tokens": 64}, run(suite).cells[1]
    cell = checker.check(
        chat_model(), chat_tokenizer(), "int8", gates=[{"metric": "coverage", "min": 0}], fidelity=fidelity
    )
    assert cell.protocol["fidelity"] == expected.protocol["fidelity"]
