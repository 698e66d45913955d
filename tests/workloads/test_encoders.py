"""Embeddings, and encoder-decoder models through lm-eval."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from lm_eval.models.huggingface import HFLM
from scipy.spatial import KDTree

import qbench
from qbench.measurements.harness.lm import ScoredSeq2seq
from qbench.report import text
from qbench.workloads.built_in import Embeddings
from qbench.workloads.items import passes
from suite_files import CLOZE, tiny_tokenizer, write_suite
from tiny_models import decoded_twin
from workload_files import TIMED, entry, save_bert, save_rows, save_t5, texts


def neighbours(vectors, count):
    directions = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return [set(row[1:]) for row in KDTree(directions).query(directions, count + 1)[1]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pooling", "pool"), [("mean", lambda states: states.mean(0)), ("cls", lambda states: states[0])]
)
@torch.no_grad()
def test_cosine_and_neighbours_are_those_of_the_decoded_weights(project, pooling, pool):
    model = save_bert("bert", hf.BertForMaskedLM).bert  # its checkpoint has a head, and no pooler
    packed = copy.deepcopy(model)
    twin = decoded_twin(copy.deepcopy(model), packed, qbench.quantize(packed, "int3"))
    ids = [tiny_tokenizer("added")(one, return_tensors="pt") for one in texts()]
    floats, own = (torch.stack([pool(one(**item)[0][0]) for item in ids]) for one in (model, twin))
    save_rows("notes", text=texts())
    suite = write_suite(".", models=[entry("./bert", f"embeddings:pooling={pooling}", "'notes'")], schemes=["int3"])
    baseline, cell = qbench.run(suite).cells
    assert cell.value("notes.cosine") == pytest.approx(float(torch.cosine_similarity(floats, own).mean()), abs=1e-5)
    shared = [len(one & other) for one, other in zip(*(neighbours(v.numpy(), 10) for v in (floats, own)), strict=True)]
    assert cell.value("notes.neighbours") == pytest.approx(np.mean(shared) / 10)
    assert cell.value("notes.neighbours") < 1
    assert baseline.metrics["notes.cosine"].low == baseline.value("notes.neighbours") == 1
    assert "kl" not in cell.metrics
    assert [text.score(value) for value in (0.99951, 0.995, 0.97, 1.0)] == ["0.99951", "0.9950", "0.970", "1.000"]


def test_too_few_texts_have_no_neighbours_score():
    vectors = np.random.default_rng(0).standard_normal((20, 4), np.float32)
    assert set(Embeddings().score(vectors, -vectors, None)) == {"cosine"}


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 300), min_size=1, max_size=30), st.sampled_from([None, 1, 3]))
def test_batching_loses_pads_and_reorders_nothing(lengths, fixed):
    def run(feed):
        assert fixed in (None, len(feed["input_ids"]))
        return feed["input_ids"].sum(1, keepdims=True).astype(np.float32)

    feeds = [{"input_ids": np.full((1, length), index + 1)} for index, length in enumerate(lengths)]
    found = passes.vectors_of(run, Embeddings(), feeds, len(feeds), fixed, lambda _: None)
    assert found[:, 0].tolist() == [length * (index + 1) for index, length in enumerate(lengths)]


def test_an_encoder_decoder_answers_as_in_lm_evals_own_model(project):
    model, tokenizer = save_t5(), tiny_tokenizer()
    ours = ScoredSeq2seq(model, tokenizer, lambda _: None)
    theirs = HFLM(model, backend="seq2seq", tokenizer=tokenizer, device="cpu")
    pairs = [(context, answer) for context in (*texts(4), "A space follows ") for answer in (" yes", " not at all")]
    requests = [SimpleNamespace(args=pair) for pair in pairs]
    for own, peer in zip(ours.loglikelihood(requests), theirs.loglikelihood(requests), strict=True):
        assert own == (pytest.approx(peer[0], abs=1e-3), peer[1])
    requests = [SimpleNamespace(args=(one, {"until": ["\n\n"], "max_gen_toks": 6})) for one in texts(4)]
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    answers, peers = ours.generate_until(requests), theirs.generate_until(requests)
    assert all(answers)
    assert all(peer.startswith(own[:-1]) for own, peer in zip(answers, peers, strict=True))


@pytest.mark.slow
def test_an_encoder_decoder_has_tasks_speed_and_calibration_in_a_suite(project):
    save_t5()
    more = "[scheme.gptq]\nweights = 'int4'\nmethod = 'gptq'\n[calibration]\ntokens = 256\ncontext = 32"
    suite = write_suite(".", CLOZE, TIMED, more, models=[entry("./t5", "seq2seq")], schemes=["int8", "gptq"])
    results = qbench.run(suite)
    assert results.passed, [cell.reason for cell in results.cells]
    _, int8, gptq = results.cells
    assert int8.value("builtin_cloze.perplexity.recovery") == pytest.approx(1, abs=0.1)
    assert all(int8.value(name) for name in ("decode_speedup", "prefill_tps", "peak_memory_bytes"))
    assert gptq.protocol["calibration"]["tokens"] == 256
