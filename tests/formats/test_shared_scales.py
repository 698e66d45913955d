"""The formats whose rows share scales, and ragged mx4, from one tensor up to a whole model."""

import copy
import io
import re
from collections import defaultdict

import pytest
import torch

import qbench
from qbench.backends.torch.weights import quantize_and_weigh
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.packed import PackedTensor, encode
from qbench_quantizers.planning.scheme import parse_scheme
from tiny_models import tiny_gpt2, tiny_llama, token_ids

SHARING = ["fp8:scale=tensor", "fp8:element=e5m2,scale=block", "nvfp4"]
FOR_MODELS = [*SHARING, "mxfp6", "mx4:group=48,fallback=pad"]


def uneven(*shape):
    """Rows of very different sizes, so that a scale taken from the wrong ones shows."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator) * torch.randn(*shape[:-1], 1, generator=generator).exp()


@pytest.mark.usefixtures("back_end")
@pytest.mark.parametrize("name", SHARING)
def test_bytes_do_not_depend_on_the_chunks(name, monkeypatch):
    weight = uneven(2, 300, 144)
    expected = encode(weight, name)
    whole = expected.format.encode(weight[0].numpy())
    assert all((expected.planes[key][: len(plane)].numpy() == plane).all() for key, plane in whole.items())
    monkeypatch.setattr("qbench_quantizers.layers.encoding.CHUNK_WEIGHTS", 1)
    assert encode(weight, name).to_bytes() == expected.to_bytes()
    weight[1, 299, 0] = torch.nan
    with pytest.raises(QbenchError, match="NaN"):
        encode(weight, name)


@pytest.mark.parametrize(("name", "each"), zip(SHARING, [130 * 144 + 4, 130 * 144 + 16, 130 * 81 + 4], strict=True))
def test_each_matrix_of_a_stack_has_its_own_scales_stored_once(name, each):
    stack = uneven(3, 130, 144)
    packed = encode(stack, name)
    assert packed.nbytes == 3 * each
    assert torch.equal(packed.decode(), torch.stack([encode(matrix, name).decode() for matrix in stack]))
    for shape in ((390, 144), (2, 195, 144)):
        with pytest.raises(QbenchError, match="do not hold"):
            PackedTensor(name, shape, packed.planes)


@pytest.mark.parametrize("name", FOR_MODELS)
@pytest.mark.parametrize(
    "build", [tiny_gpt2, lambda: tiny_llama(tied=True, intermediate_size=160)], ids=["gpt2", "llama"]
)
def test_a_packed_model_equals_its_decoded_twin(build, name):
    model, twin = build(), build()
    plan = qbench.quantize(model, {"weights": name, "head": name})
    packed = [entry for entry in plan.entries if entry.format]
    assert {entry.format for entry in packed} == {name}
    matrices = defaultdict(list)  # NVFP4 rounds q, k and v as one matrix, and gate and up as another
    for entry in packed:
        weight = twin.get_parameter(entry.name).data
        rows = weight.T if type(twin.get_submodule(entry.name.removesuffix(".weight"))).__name__ == "Conv1D" else weight
        joined = re.sub(r"[kv]_proj", "q_proj", entry.name).replace("up_proj", "gate_proj")
        matrices[joined if name == "nvfp4" else entry.name].append(rows)
    for parts in matrices.values():
        values = encode(torch.cat(parts), name).decode()
        for rows, own in zip(parts, values.split([len(one) for one in parts]), strict=True):
            rows.copy_(own)
    assert model.lm_head.weight_packed is model.get_input_embeddings().weight_packed
    assert sum(entry.nbytes for entry in packed) == sum(b.nbytes for b in model.buffers() if b.dtype == torch.uint8)
    with torch.no_grad():
        torch.testing.assert_close(model(token_ids()).logits, twin(token_ids()).logits, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", FOR_MODELS)
def test_a_packed_model_survives_a_state_dict_a_copy_and_the_compiler(name):
    def build(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Embedding(200, 160), torch.nn.Linear(160, 130))
        qbench.quantize(model, {"weights": name, "rules": [{"match": "*", "weights": name}]})
        return model

    model, other, file, ids = build(0), build(1), io.BytesIO(), torch.tensor([[199, 0, 128, 127]])
    torch.save(model.state_dict(), file)
    other(ids)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for same in (other, copy.deepcopy(model), torch.compile(model, fullgraph=True, backend="aot_eager")):
        assert torch.equal(same(ids), model(ids))
    assert model.bfloat16()(ids).dtype == torch.bfloat16


@pytest.mark.parametrize("name", FOR_MODELS)
def test_weight_error_is_that_of_the_whole_tensor(name, monkeypatch):
    monkeypatch.setattr("qbench.backends.torch.weights._CHUNK_ELEMENTS", 50 * 64)
    model = tiny_llama(intermediate_size=160)
    weight = model.model.layers[0].mlp.up_proj.weight.detach().clone()
    rows = quantize_and_weigh(model, parse_scheme(name), None).weights.plan
    (row,) = (row for row in rows if row.name == "model.layers.0.mlp.up_proj.weight")
    assert row.squared_error == pytest.approx(float((encode(weight, name).decode() - weight).double().square().sum()))


@pytest.mark.parametrize(("name", "format", "nbytes"), [("mx4", "int8", 8 * 37), ("mx4:fallback=pad", None, 8 * 34)])
def test_a_plan_pads_mx4_only_when_asked(name, format, nbytes):
    plan = qbench.quantize(torch.nn.Sequential(torch.nn.Linear(33, 8, bias=False)), name)
    assert [(entry.format, entry.nbytes) for entry in plan.entries] == [(format or name, nbytes)]
