import copy
import gc
import io
import pickle
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, RwkvConfig
from transformers.pytorch_utils import Conv1D

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.dispatch import plan_model, quantize
from qbench_quantizers.packed import PackedTensor
from qbench_quantizers.planning.scheme import parse_scheme, scheme_names
from qbench_quantizers.quantize import kernel_paths
from tiny_models import ARCHITECTURES, meta_model, tiny_gpt2, tiny_llama, tiny_model, token_ids

EVERYTHING = {"weights": "int4", "head": "int8"}


@pytest.fixture(autouse=True)
def _seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def quantize_with_twin(model, scheme):
    """Quantizes the model, and returns a float model that holds the decoded weights."""
    twin = copy.deepcopy(model)

    def copy_decoded(entry, weight, packed):
        module = twin.get_submodule(entry.name.rpartition(".")[0])
        is_transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
        twin.get_parameter(entry.name).copy_(packed.decode().mT if is_transposed else packed.decode())

    quantize(model, scheme, observe=copy_decoded)
    return twin


def logits(model):
    return model(token_ids()).logits


def stored_bytes(model):
    return sum(tensor.nbytes for tensor in {t.data_ptr(): t for t in model.state_dict().values()}.values())


def assert_close(actual, expected, tolerance=1e-4):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual.double() - expected.double()).norm() <= tolerance * expected.double().norm()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_packed_model_equals_a_float_model_with_the_decoded_weights(architecture):
    model = tiny_model(architecture)
    before = logits(model)
    twin = quantize_with_twin(model, EVERYTHING)
    assert_close(logits(model), logits(twin))
    assert (logits(model) - before).norm() > 1e-3 * before.norm()

    model.tie_weights()
    assert (model.dtype, model.device.type) == (torch.float32, "cpu")
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(token_ids(), **options), twin.generate(token_ids(), **options))
    assert stored_bytes(model) == plan_model(twin, parse_scheme(EVERYTHING)).nbytes


@pytest.mark.parametrize("scheme", scheme_names())
def test_planned_bytes_equal_stored_bytes(scheme):
    model = tiny_llama(tied=True, hidden_size=256, num_hidden_layers=1, intermediate_size=33)
    plan = quantize(model, scheme)
    assert plan.nbytes == stored_bytes(model)
    assert set(kernel_paths(model)) == {entry.format for entry in plan.entries} - {None}


@pytest.mark.parametrize("outputs", [32, 48])
def test_conv1d_is_scaled_along_the_output_channel(outputs):
    layer = Conv1D(outputs, 32)
    layer.weight *= torch.logspace(-3, 3, outputs)
    layer.bias.normal_()
    scales = layer.weight.abs().amax(dim=0) / 127
    expected = (layer.weight / scales).round() * scales
    quantize(layer, "int8")
    torch.testing.assert_close(layer.weight.clone(), expected, rtol=1e-6, atol=0)
    x = torch.randn(2, 3, 32)
    assert_close(layer(x), x @ expected + layer.bias)


def test_a_tie_survives_moves_and_copies():
    model = tiny_gpt2()
    quantize(model, EVERYTHING)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).to("meta")):
        other.tie_weights()
        assert other.lm_head.weight_packed is other.transformer.wte.weight_packed is not model.lm_head.weight_packed
        assert other.lm_head.weight.device == other.device
        assert len(list(other.buffers())) == len(list(model.buffers()))


def test_parameters_tied_through_their_memory_are_packed_once():
    model = nn.Sequential(nn.Embedding(10, 32), nn.Linear(32, 10, bias=False))
    model[1].weight.data = model[0].weight.data
    assert quantize(model, {"head": "int8"}).nbytes == stored_bytes(model) == 10 * 36


def test_a_layer_used_twice_is_packed_once():
    layer = nn.Linear(32, 32)
    model = nn.Sequential(layer, nn.ReLU(), layer)
    twin = quantize_with_twin(model, "int8")
    x = torch.randn(3, 32)
    assert_close(model(x), twin(x))


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "falcon"])
def test_copies_and_pickles_give_the_same_logits(architecture):
    model = tiny_model(architecture)
    quantize(model, EVERYTHING)
    expected = logits(model)
    assert torch.equal(logits(copy.deepcopy(model)), expected)
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), expected)


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_loads_into_another_quantized_copy(assign):
    source, target = tiny_gpt2(seed=1), tiny_gpt2(seed=2)
    quantize(source, EVERYTHING)
    quantize(target, EVERYTHING)
    assert not torch.equal(logits(target), logits(source))
    file = io.BytesIO()
    torch.save(source.state_dict(), file)
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=assign)
    assert torch.equal(logits(target), logits(source))


def test_a_state_dict_of_another_format_with_the_same_sizes_is_refused():
    source, target = nn.Linear(32, 8), nn.Linear(32, 8)
    quantize(source, "int8")
    quantize(target, "fp8")
    with pytest.raises(RuntimeError, match="Missing key"):
        target.load_state_dict(source.state_dict())


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "olmo"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_cast_changes_the_activations_and_not_the_bytes(architecture, dtype):
    model = tiny_model(architecture)
    twin = quantize_with_twin(model, EVERYTHING)
    logits(model)
    planes = {name: tensor.clone() for name, tensor in model.named_buffers() if tensor.dtype == torch.uint8}
    model.to(dtype).type(dtype)
    assert all(torch.equal(model.get_buffer(name), plane) for name, plane in planes.items())
    assert model.dtype == model.lm_head.weight.dtype == dtype
    assert_close(logits(model), logits(twin.to(dtype)), tolerance=0.03)


def test_each_float_weight_is_released_before_the_next_is_encoded():
    model = tiny_gpt2()
    storages = {name: weakref.ref(weight.untyped_storage()) for name, weight in model.named_parameters()}
    done = []

    def check(entry, weight, packed):
        assert storages[entry.name]() is not None
        assert [name for name in done if storages[name]() is not None] == []
        done.append(entry.name)

    gc.disable()
    try:
        quantize(model, EVERYTHING, observe=check)
        assert [name for name in done if storages[name]() is not None] == []
    finally:
        gc.enable()
    assert len(done) == 9


def test_a_bias_does_not_keep_a_flat_buffer_of_weights_alive():
    layer = nn.Linear(32, 8)
    nn.utils.vector_to_parameters(torch.randn(33 * 8), layer.parameters())
    bias = layer.bias.clone()
    quantize(layer, "int8")
    assert layer.bias.untyped_storage().nbytes() == 8 * 4
    assert torch.equal(layer.bias, bias)


def test_rwkv_which_rescales_its_weights_on_first_use():
    config = RwkvConfig(vocab_size=96, hidden_size=32, num_hidden_layers=3, rescale_every=1)
    model = AutoModelForCausalLM.from_config(config).eval()
    for name, weight in model.named_parameters():
        if name.endswith(("output.weight", "value.weight")):
            weight.normal_(std=0.2)
    expected = logits(copy.deepcopy(model))
    quantize(model, "f16")
    assert_close(logits(model), expected, tolerance=2e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/maps")
def test_the_float_checkpoint_is_no_longer_mapped(tmp_path):
    tiny_gpt2().save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    twin = quantize_with_twin(model, "int8")
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert_close(logits(model), logits(twin))


@pytest.mark.parametrize(("value", "scheme"), [(float("nan"), "int8"), (float("-inf"), "mxfp4"), (1e7, "q8_0")])
def test_a_weight_that_cannot_be_encoded_leaves_the_model_untouched(value, scheme):
    model = tiny_llama()
    model.model.layers[1].mlp.down_proj.weight[3, 5] = value
    before = str(model), list(model.state_dict())
    with pytest.raises(QbenchError, match=r"model\.layers\.1\.mlp\.down_proj\.weight"):
        quantize(model, scheme)
    assert (str(model), list(model.state_dict())) == before


def test_an_interruption_says_that_the_model_is_partly_packed():
    def interrupt(entry, weight, packed):
        if entry.layer == 1:
            raise MemoryError

    with pytest.raises(MemoryError, match="partly packed"):
        quantize(tiny_llama(), "int8", observe=interrupt)


def test_what_cannot_be_quantized_is_refused():
    model = tiny_llama()
    quantize(model, "int8")
    with pytest.raises(QbenchError, match="already quantized"):
        quantize(model, "fp8")
    with pytest.raises(QbenchError, match="meta device"):
        quantize(meta_model("llama"), "int8")
    with pytest.raises(QbenchError, match="Run the model once"):
        quantize(nn.LazyLinear(4), "int8")
    with pytest.raises(QbenchError, match="Load the model first"):
        quantize("gpt2", "int8")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_refused():
    with pytest.raises(QbenchError, match="Pass the eager model"):
        quantize(torch.jit.script(nn.Linear(32, 4)), "int8")


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "falcon", "mamba"])
def test_layers_that_read_a_weight_themselves_do_not_decode_it(architecture, monkeypatch):
    model = tiny_model(architecture)
    twin = quantize_with_twin(model, EVERYTHING)
    monkeypatch.setattr(PackedTensor, "decode", lambda *args: pytest.fail("a whole weight was decoded"))
    assert_close(logits(model), logits(twin))


def test_save_pretrained_refuses_before_writing(tmp_path):
    model = tiny_gpt2()
    quantize(model, "int8")
    for part in (model, model.transformer, copy.deepcopy(model)):
        with pytest.raises(QbenchError, match="save_pretrained"):
            part.save_pretrained(tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_hooks_and_references_outlive_packing():
    model = nn.Sequential(nn.Linear(32, 8))
    layer, x = model[0], torch.randn(2, 32)
    hook = layer.register_forward_hook(lambda module, args, output: output + 1)
    quantize(model, "int8")
    hooked = model(x)
    hook.remove()
    assert model[0] is layer
    assert torch.equal(hooked, model(x) + 1)


@pytest.mark.parametrize("training", [False, True])
def test_torchs_attention_which_reads_its_childrens_weights(training):
    model = nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True).train(training)
    twin = quantize_with_twin(model, "int4")
    x = torch.randn(2, 5, 32)
    assert "int4" in repr(model.self_attn.out_proj)
    assert_close(model(x), twin(x))


def test_a_subclass_keeps_its_own_forward():
    class Doubled(nn.Linear):
        def forward(self, input):
            return 2 * super().forward(input) + self.weight.sum(dim=1)

    layer = Doubled(32, 8)
    twin = quantize_with_twin(layer, "int4")
    x = torch.randn(3, 32)
    assert_close(layer(x), twin(x))


@pytest.mark.parametrize(
    "use",
    [
        lambda w: torch.ones(3, 32) @ w.T,
        lambda w: torch.matmul(torch.ones(32), w.t()),
        lambda w: w @ torch.arange(192.0).view(2, 32, 3),
        lambda w: w @ torch.ones(32),
        lambda w: torch.ones(3, 8) @ w,
        lambda w: w @ w.T,
        lambda w: torch.addmm(torch.arange(8.0), torch.ones(3, 32), w.T),
        lambda w: torch.addmm(torch.arange(8.0), torch.ones(3, 32), w.T, alpha=2),
        lambda w: w.T[3:5],
        lambda w: torch.cat([w, w.data]),
        lambda w: w.to(torch.float64),
        lambda w: torch.zeros(8, 32).copy_(w),
        lambda w: torch.from_numpy(w.detach().numpy()),
        lambda w: nn.functional.embedding(torch.tensor([[7, 0]]), w),
        lambda w: copy.deepcopy(w) + 0,
    ],
)
def test_a_packed_weight_reads_as_its_decoded_values(use):
    layer = nn.Linear(32, 8)
    twin = quantize_with_twin(layer, "int4")
    assert_close(use(layer.weight), use(twin.weight))


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.mul_(2),
        lambda layer: layer.weight.data.zero_(),
        lambda layer: layer.weight.__setitem__(0, 1.0),
        lambda layer: nn.init.normal_(layer.weight),
        lambda layer: torch.add(torch.ones(8, 32), 1, out=layer.weight),
        lambda layer: setattr(layer.weight, "data", torch.ones(8, 32)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(8, 32))),
    ],
)
def test_a_write_to_a_packed_weight_is_refused(write):
    layer = nn.Linear(32, 8)
    quantize(layer, "int8")
    with pytest.raises(QbenchError, match="packed weight"):
        write(layer)


def test_layers_that_rewrite_their_weight_stay_float():
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(32, 32))
    model = nn.ModuleDict({"wte": nn.Embedding(9, 32, max_norm=1), "normed": normed, "plain": nn.Linear(32, 4)})
    plan = quantize(model, EVERYTHING)
    assert [entry.name for entry in plan.entries if entry.format] == ["plain.weight"]
    assert "max_norm" in plan.entries[0].reason


def test_a_printed_model_has_one_line_for_each_packed_layer():
    model = nn.ModuleDict({"wte": nn.Embedding(10, 576), "q_proj": nn.Linear(576, 576), "c_fc": Conv1D(8, 576)})
    quantize(model, {"weights": "fp8", "head": "int8"})
    assert str(model).splitlines()[1:-1] == [
        "  (wte): PackedEmbedding(10 x 576, weight=int8[per-channel, 8.06 bpw])",
        "  (q_proj): PackedLinear(576 -> 576, weight=fp8[per-channel, 8.06 bpw])",
        "  (c_fc): PackedConv1D(576 -> 8, weight=fp8[per-channel, 8.06 bpw])",
    ]
