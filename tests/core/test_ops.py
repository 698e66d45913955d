"""The kernels as torch operators, alone and in compiled models."""

import gc
import weakref

import pytest
import torch

from qbench_kernels import core, graphs, ops
from qbench_quantizers.dispatch import quantize
from qbench_quantizers.packed import encode
from tiny_models import tiny_model, token_ids


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def operands(packed):
    layout, cols = packed.format.layout, packed.shape[1]
    return [packed.planes[name] for name in layout.plane_bytes(cols)], layout.kind, layout.block, cols


@pytest.mark.parametrize("format", ["int4", "q8_0"])
def test_the_operators_pass_torchs_own_checks(format):
    weight = operands(encode(randn(6, 64), format))
    torch.library.opcheck(ops.linear, (randn(2, 3, 64).requires_grad_(), randn(6).requires_grad_(), *weight))
    torch.library.opcheck(ops.linear, (randn(64, 3).bfloat16().T, None, *weight))
    torch.library.opcheck(ops.input_gradient, (randn(2, 3, 6), *weight))
    torch.library.opcheck(ops.decode, (torch.tensor([[5, 0], [1, 1]]).T, torch.float16, *weight))
    torch.library.opcheck(ops.decode, (None, torch.float32, *weight))


@pytest.mark.parametrize("with_core", [True, False])
def test_the_operator_and_its_gradients_equal_a_dense_matmuls(with_core):
    packed, x, bias = encode(randn(6, 64), "int4"), randn(2, 3, 64, seed=1).requires_grad_(), randn(6).requires_grad_()
    with core.use_isa(core.isa() if with_core else None):
        results = ops.linear(x, bias, *operands(packed)), x @ packed.decode().T + bias
    ours, dense = ([out, *torch.autograd.grad(out.square().sum(), (x, bias))] for out in results)
    for own, expected in zip(ours, dense, strict=True):
        assert (own - expected).norm() < 1e-4 * expected.norm()


def test_the_operators_follow_their_planes_and_do_not_keep_them():
    first, second = (encode(randn(6, 64, seed=seed), "int8") for seed in (0, 1))
    (data, scales), *layout = operands(first)
    assert torch.equal(ops.decode(None, torch.float32, [data, scales], *layout), first.decode())
    data.set_(second.planes["data"].clone())
    assert torch.equal(ops.decode(None, torch.float32, [data, second.planes["scales"]], *layout), second.decode())
    storage = weakref.ref(data.untyped_storage())
    del first, data
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "falcon"])
def test_a_packed_model_compiles_whole(architecture):
    model = tiny_model(architecture, num_hidden_layers=1)
    quantize(model, {"weights": "int4", "head": "q8_0"})
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        expected = model(token_ids(), use_cache=False).logits
        assert (compiled(token_ids(), use_cache=False).logits - expected).norm() < 1e-4 * expected.norm()


def test_a_compiled_layer_sees_the_weights_that_are_loaded_later():
    first, second = (tiny_model("llama", seed) for seed in (0, 1))
    for model in (first, second):
        quantize(model, "int8")
    compiled, x = torch.compile(first.model.layers[0].mlp, fullgraph=True, backend="aot_eager"), randn(2, 64)
    with torch.no_grad():
        before = compiled(x)
        first.load_state_dict(second.state_dict(), assign=True)
        assert torch.equal(compiled(x), second.model.layers[0].mlp(x))
        assert not torch.equal(compiled(x), before)


def test_bound_matmuls_share_a_call_unless_their_input_is_written_between_them(compiled):
    weights, bound = [operands(encode(randn(rows, 64, seed=rows), "int4")) for rows in (3, 5, 7)], []

    def model(x, bias):
        x = x * 2
        first, second = ops.linear(x, bias, *weights[0]), ops.linear(x, None, *weights[1])
        x[0] += 1
        return torch.cat([first, second, ops.linear(x, None, *weights[2])], -1)

    def backend(module, inputs):
        bound.extend(graphs.bind_weights(module, inputs))
        return module

    inputs = randn(2, 4, 64), randn(3)
    torch.testing.assert_close(torch.compile(model, backend=backend, fullgraph=True)(*inputs), model(*inputs))
    assert [len(products.parts) for products in bound] == [2, 1]
