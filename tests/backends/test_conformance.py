"""Every built-in backend passes the checks that plug-in authors run, and the checks catch a wrong one."""

import pytest
import torch
import transformers

from qbench import QbenchError
from qbench.backends.fake import FakeModel
from qbench.pytest_plugin.request import make_suite
from qbench.testing import _conformance_of, backend_conformance
from qbench.testing._backend_checks import CHECKS, write_tiny_llama
from runtime_suites import require_llama_cpp_python


def fake(folder):
    (folder / "model.fake").write_text("{}")
    return "model.fake"


def embedder(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=99, **sizes)).save_pretrained(folder)
    return {"path": str(folder), "workload": "embeddings"}


def for_llama_cpp(folder):
    require_llama_cpp_python()
    return write_tiny_llama(folder)


def in_memory(folder, _cache):
    write_tiny_llama(folder)
    model, tokenizer = (
        kind.from_pretrained(folder) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    sections = {"gates": {"metric": "kl", "max": 1}, "fidelity": {"tokens": 64, "context": 32}, "calibration": None}
    sections["speed"] = {"prompt": 8, "generate": 2, "rounds": 2}
    return make_suite(model, tokenizer, "int8", sections, folder / "test.py", False)


test_torch = backend_conformance("torch")
test_torch_on_an_embedder = backend_conformance("torch", model=embedder)
test_llama_cpp = backend_conformance("llama.cpp", {"mix": "q8_0"}, for_llama_cpp)
test_onnx_runtime = backend_conformance("onnxruntime", model=embedder)
test_the_pytest_fixture = _conformance_of(in_memory)
test_fake = backend_conformance("fake", model=fake)

RIGHT = FakeModel.logits


def stale(self, ids, first):
    self.calls = getattr(self, "calls", 0) + 1
    return RIGHT(self, [one + self.calls for one in ids], first)


FAULTS = {
    "ignores first": (lambda self, ids, first: RIGHT(self, ids, 0), "start_at"),
    "gives the first positions": (lambda self, ids, first: RIGHT(self, ids[: len(ids) - first], 0), "start_at"),
    "sees ahead": (lambda self, ids, first: RIGHT(self, [*ids[1:], 3], first), "later_tokens"),
    "keeps state": (stale, "earlier_calls"),
    "is float": (lambda self, ids, first: RIGHT(FakeModel(None, self.options), ids, first), "not_the_same"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_wrong_logits_fail_their_check(fault, monkeypatch, tmp_path_factory):
    logits, name = FAULTS[fault]
    test, check = backend_conformance("fake", model=fake), next(one for one in CHECKS if name in one.__name__)
    test(check, tmp_path_factory)
    monkeypatch.setattr(FakeModel, "logits", logits)
    with pytest.raises((AssertionError, QbenchError), match=r"assert|the backend gave"):
        test(check, tmp_path_factory)
