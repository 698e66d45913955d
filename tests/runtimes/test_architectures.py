"""Files from llama.cpp's own converter: sliding windows, two ropes, and recurrent layers."""

import functools
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import qbench
from converter_models import VOCABULARY, by_converter, family_checkpoint, family_model
from gguf_models import llama_quantized, run_llama
from gguf_references import edited
from qbench.artifacts.gguf_models import gguf_ref
from qbench.backends.gguf.model import RuntimeModel
from qbench.data.python_docs import evaluation_text
from qbench.protocols.inputs import LoadOptions
from qbench.runtimes.llama import LlamaCpp
from qbench_quantizers.gguf.container.header import open_model
from qbench_quantizers.gguf.container.tensors import TensorInfo
from runtime_suites import llama_perplexity, require_llama_cpp_python, scheme_table
from suite_files import FIDELITY, write_suite

pytestmark = pytest.mark.slow

CLOSE = 0.05  # of logits: llama.cpp's cache is float16
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [8.0] * 8}
SETTINGS = {
    # As in the larger Gemma 3 models, the embedding has rows for no token, and the converter drops them.
    "gemma3_text": {"vocab_size": VOCABULARY + 2},
    "phi3": {"original_max_position_embeddings": 256, "rope_parameters": LONG_ROPE},
    "qwen3_5_text": {},
}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    require_llama_cpp_python()

    @functools.cache
    def make(kind):
        folder, model = (
            tmp_path_factory.mktemp(kind),
            family_model(kind, max_position_embeddings=2048, **SETTINGS[kind]),
        )
        config = family_checkpoint(folder / "model", model) / "config.json"
        stated = config.read_text()
        config.write_text(stated.replace(f'"vocab_size": {VOCABULARY + 2}', f'"vocab_size": {VOCABULARY}'))
        file = by_converter(folder / "model", folder / "ref.gguf")
        config.write_text(stated)

        def logits(ids, count):
            found = model(torch.as_tensor(np.array(ids)).long(), logits_to_keep=count, use_cache=False).logits
            return found[..., : open_model(file).tensors["token_embd.weight"].rows]

        return SimpleNamespace(logits=logits, file=file, checkpoint=folder / "model")

    return make


@pytest.mark.parametrize(
    ("kind", "sequences", "starts"),
    [
        ("gemma3_text", 1, (0, 1000, 995, 40, 45)),  # by 1,000 tokens the window's cache has lost position 40
        ("qwen3_5_text", 1, (0, 40, 40, 60, 41, 20, 20, 45, 0, 3)),
        ("qwen3_5_text", 2, (0, 40, 40, 20)),
    ],
)
def test_going_back_gives_torchs_logits_whatever_the_cache_has_kept(family, kind, sequences, starts):
    made, random, ids = family(kind), np.random.default_rng(0), np.empty((sequences, 0), np.int32)
    with closing(LlamaCpp().load(made.file, 1).session(sequences, 1280)) as session:
        for start, following in zip(starts, [*starts[1:], 0], strict=True):
            more = random.integers(VOCABULARY, size=(sequences, max(following - start, 0) + 5), dtype=np.int32)
            ids = np.hstack([ids[:, :start], more])
            np.testing.assert_allclose(session.run(more, start, 3), made.logits(ids, 3), atol=CLOSE)


def test_a_recurrent_model_reads_a_shared_prefix_twice_and_no_more(family):
    with closing(LlamaCpp().load(family("qwen3_5_text").file, 1).session(1, 256)) as session:
        read, decode = [], session._decode
        session._decode = lambda ids, first: read.append(ids.size) or decode(ids, first)
        session.run(np.arange(102, dtype=np.int32)[None], 0, 1)
        for choice in range(5):
            session.run(np.full((1, 2), choice, np.int32), 100, 1)
    assert sum(read) == 2 * 100 + 6 * 2


def test_a_short_input_gets_the_short_rope_even_after_a_long_one(family):
    made = family("phi3")
    options = LoadOptions(gguf_ref("ref.gguf", made.file.parent), made.file.parent, None, "cpu", False, None, None)
    model, ids = RuntimeModel("llama.cpp", LlamaCpp(), made.file, options), list(range(4, 304))
    for length in (100, 300, 256):
        (found,) = model.logits(ids[:length], length - 3)
        np.testing.assert_allclose(found, made.logits([ids[:length]], 3)[0], atol=CLOSE)


def unmerged(source):
    """The file as older converters wrote it, which is all that the llama.cpp programs of these tests read."""
    parts = {"attn_qkv_gate": {"attn_qkv": 128, "attn_gate": 64}, "ssm_beta_alpha": {"ssm_beta": 4, "ssm_alpha": 4}}
    changes = {}
    for name, tensor in open_model(source).tensors.items():
        start, merged = 0, name.split(".")[-2]
        for part, rows in parts.get(merged, {}).items():
            info = TensorInfo(name.replace(merged, part), (rows, tensor.cols), tensor.type)
            changes |= {name: None, info.name: (info, tensor.read(start, start := start + rows))}
    return edited(source, "unmerged.gguf", tensors=changes)


@pytest.mark.parametrize("kind", SETTINGS)
def test_kl_between_two_files_is_llama_perplexitys(family, project, kind):
    source = unmerged(reference := family(kind).file)
    (project / "text.txt").write_text(evaluation_text()[:2000].strip())
    # Decoded again, since builds of llama.cpp differ in how they round the activations that meet packed weights.
    run_llama("llama-quantize", "--allow-requantize", llama_quantized(source, "Q4_0"), "decoded.gguf", "F32", 1)
    shared = ["-c", 64, "-b", 64, "--kl-divergence-base", "base.kld"]
    first = llama_perplexity("-m", source, "-f", "text.txt", "--chunks", 4, *shared)
    second = llama_perplexity("-m", "decoded.gguf", "--kl-divergence", *shared)
    section = '[fidelity]\ntext = "text.txt"\ntokens = 256\ncontext = 64\nprotocol = "llama-perplexity"\n'
    suite = write_suite(project, scheme_table("q", file="decoded.gguf"), section, models=[reference], schemes=["q"])
    baseline, cell = qbench.run(suite).cells
    assert cell.status == "passed", cell.reason
    assert baseline.value("perplexity") == pytest.approx(first("Final estimate: PPL"), rel=2e-3)
    expected = [second(label) for label in ("Mean PPL(Q)", "Mean    KLD", "Median  KLD")]
    assert [cell.value(name) for name in ("perplexity", "kl", "kl_median")] == pytest.approx(expected, rel=5e-3)


@pytest.mark.parametrize(("kind", "other"), [("qwen3_5_text", "phi3"), ("gemma3_text", "qwen3_5_text")])
def test_a_checkpoint_that_qbench_cannot_match_with_a_file_is_scored(family, project, kind, other):
    made = family(kind)
    tables = [scheme_table(one, file=str(family(one).file), runtime="llama.cpp") for one in (kind, other)]
    suite = write_suite(project, *tables, FIDELITY, models=[made.checkpoint], schemes=[kind, other])
    _, cell, stranger = qbench.run(suite).cells
    assert cell.status == "passed", cell.reason
    assert 0 < cell.value("kl") < 1e-4
    assert cell.value("weight_bytes") == 4 * sum(tensor.numel for tensor in open_model(made.file).tensors.values())
    assert cell.metrics["runtime_kl"].reason is not None
    assert any("leaves out the last 2 of" in notice for notice in cell.notices) == (kind == "gemma3_text")
    misfit = 'its architecture is "qwen35"' if kind == "gemma3_text" else "number of tokens is"
    assert (stranger.status, misfit in stranger.reason) == ("error", True), stranger.reason
