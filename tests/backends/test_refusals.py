"""A cell that its backend cannot serve is refused while the suite is read."""

import pytest

from qbench import QbenchError
from qbench.store.cache import Cache
from qbench.suite.load import load_suite
from runtime_suites import scheme_table
from suite_files import write_suite

LLAMA, ONNX = {"runtime": "llama.cpp"}, {"runtime": "onnxruntime"}
EMBEDDER = '{ path = "org/model", workload = "embeddings" }'
GRAPH = '{ path = "m.onnx", workload = "embeddings" }'


@pytest.mark.parametrize(
    ("model", "keys", "expected"),
    [
        ("org/model", {"mix": "q4_0", "runtime": "llamacpp"}, 'unknown runtime "llamacpp". Did you mean "llama.cpp"'),
        ("org/model", {"weights": "q4_0", **LLAMA}, "runtime: llama.cpp runs a file or a whole mix, not weights"),
        ("org/model", {"mix": "q4_0", "head": "keep", **LLAMA}, "a file or a whole mix, not head"),
        ("org/model", {"mix": "q8_0", "kv_cache": "int8", **LLAMA}, "kv_cache: llama.cpp keeps its cache in one of"),
        ("org/model", {"mix": "q8_0", "activations": "int8", **LLAMA}, "activations: llama.cpp chooses"),
        ("org/model", {"mix": "q4_0", "method": "awq", **LLAMA}, 'the only method is "imatrix"'),
        (EMBEDDER, {"mix": "q4_0", **LLAMA}, "it is for causal language models in torch"),
        (GRAPH, {"mix": "q4_0", **LLAMA}, "it is for causal language models in torch"),
        ("org/model", {"weights": "int8", **ONNX}, "without a KV cache"),
        (EMBEDDER, {"mix": "q4_0", **ONNX}, "mix: ONNX cannot hold it"),
        (EMBEDDER, {"file": "m.gguf", **ONNX}, "onnxruntime runs no GGUF file"),
        (GRAPH, {"weights": "int4", "method": "gptq"}, "`method` needs a torch model"),
        ("org/model", {"weights": "int8", "runtime": "fake"}, r"runs only \.fake files"),
        ("m.fake", {"mix": "q4_0", **LLAMA}, "it is for causal language models in torch"),
    ],
)
def test_the_cause_is_named(tmp_path, monkeypatch, model, keys, expected):
    monkeypatch.setattr("qbench.suite.schemes.find_shards", lambda _: None)
    for name in ("m.onnx", "m.fake"):
        (tmp_path / name).touch()
    suite = write_suite(tmp_path, scheme_table("mine", **keys), models=[model], schemes=["mine"])
    with pytest.raises(QbenchError, match=rf"suite\.toml: scheme\.mine: .*{expected}"):
        load_suite(suite, Cache(tmp_path))
