"""SmolLM2-135M's decode rate on two threads: eager beside its float baseline, compiled beside llama.cpp.

Both sides decode from a one-token prompt, as llama-bench does, so that a whole call is the thing to time.
Each compiled case spends a minute or two in the compiler. Choose with `-k eager`, `-k q8_0` or `-k q4_0`.
"""

import copy
import ctypes
from contextlib import closing

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from qbench.backends.torch.decode.speed import time_generation
from qbench.store.suite_schema import Speed
from qbench_quantizers.dispatch import quantize

pytestmark = [pytest.mark.hub, pytest.mark.usefixtures("two_threads")]

MODEL = "HuggingFaceTB/SmolLM2-135M"
STEPS = 128


@pytest.fixture(scope="module")
def float_model():
    try:
        return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval().requires_grad_(False)
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def llama_cpp():
    return pytest.importorskip("llama_cpp", reason="the peer is a native llama.cpp: pip install llama-cpp-python")


@pytest.fixture(scope="module")
def float_gguf(llama_cpp, float_model, tmp_path_factory):
    """The model's real weights, with no tokenizer."""
    config, path = float_model.config, tmp_path_factory.mktemp("gguf") / "float.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in float_model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates feature i of a head with feature i + width/2, and llama.cpp with its neighbour.
            half = config.head_dim // 2
            row = torch.arange(len(weight))
            weight = weight[row - row % (2 * half) + row % (2 * half) // 2 + row % 2 * half]
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    yield path
    path.unlink()


class Peer:
    """llama.cpp's greedy decoding, at one of llama-quantize's mixes."""

    def __init__(self, llama_cpp, float_gguf, mix):
        path, options = float_gguf.with_name(f"{mix}.gguf"), llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{mix.upper()}")
        assert llama_cpp.llama_model_quantize(bytes(float_gguf), bytes(path), ctypes.byref(options)) == 0
        self.nbytes = sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)
        self._api, settings = llama_cpp, llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_threads, settings.n_threads_batch = 1 + STEPS, 2, 2
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        assert self._model
        self._context = llama_cpp.llama_init_from_model(self._model, settings)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        path.unlink()

    def close(self):
        self._api.llama_free(self._context)
        self._api.llama_model_free(self._model)

    def prefill(self, ids):
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), True)
        return self._logits_after(ids)

    def generate(self):
        token = self.prefill([1]).argmax()
        for _ in range(STEPS):
            token = self._logits_after([token]).argmax()

    def _logits_after(self, ids):
        tokens = (self._api.llama_token * len(ids))(*ids)
        assert self._api.llama_decode(self._context, self._api.llama_batch_get_one(tokens, len(ids))) == 0
        return np.ctypeslib.as_array(self._api.llama_get_logits_ith(self._context, -1), (self._vocabulary,))


@pytest.fixture
def race(against_peer, benchmark, capsys):
    def run(model, speed, peer, peer_name):
        setup = time_generation(model, speed, 1, 1).setup
        notes = {"loop": setup.loop} | ({"compile_seconds": setup.compile_seconds} if speed.compile else {})
        ratio = against_peer(lambda: time_generation(model, speed, 1, speed.generate), peer, peer_name, **notes)
        if ratio is not None:
            rate = (speed.generate + 1) / benchmark.stats["median"]
            bandwidth = rate * setup.step_bytes
            benchmark.extra_info.update(decode_tps=rate, decode_bandwidth=bandwidth)
            with capsys.disabled():
                print(f"\n{rate:.1f} tok/s, {bandwidth / 1e9:.1f} GB/s; {peer_name}: {rate / ratio:.1f} tok/s")

    return run


def test_eager(race, float_model):
    model, speed = copy.deepcopy(float_model), Speed(prompt=1, generate=32)
    quantize(model, {"weights": "int8", "head": "int8"})
    baseline = copy.deepcopy(float_model)
    race(model, speed, lambda: time_generation(baseline, speed, 1, speed.generate), "the float baseline")


@pytest.mark.parametrize("mix", ["q8_0", "q4_0"])
def test_compiled(race, float_model, llama_cpp, float_gguf, mix):
    model = copy.deepcopy(float_model)
    plan = quantize(model, mix)
    with closing(Peer(llama_cpp, float_gguf, mix)) as peer:
        # The two run the same model. They differ in that llama.cpp rounds activations to 8 bits.
        assert peer.nbytes == plan.nbytes
        ids = list(range(1000, 1016))
        own = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
        assert (own.exp() * (own - torch.tensor(peer.prefill(ids)).log_softmax(-1))).sum() < 0.05
        race(model, Speed(prompt=1, generate=STEPS, compile=True), peer.generate, "llama.cpp")
