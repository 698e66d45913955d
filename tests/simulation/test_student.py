"""The trainable form of a packed weight that "finetune" uses."""

import pytest
import torch

import qbench
from qbench_quantizers.formats import all_formats
from qbench_quantizers.methods.distilling import student
from qbench_quantizers.methods.distilling.adam import CautiousAdam, Learned
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.planning.methods import Finetune

FORMATS = [one.name for one in all_formats() if Finetune().serves(one)]
FORMATS += ["int4:scale=tensor", "int3:scale=16x96", "fp8:scale=block", "int8:symmetric=false", "mx4:group=16"]


@pytest.fixture(autouse=True)
def exact_products_in_several_panels(monkeypatch):
    monkeypatch.setattr(student, "quick_dtype", lambda device: torch.float32)
    monkeypatch.setattr(student, "_PANEL", 1)


def opened(name, shape=(72, 256)):
    torch.manual_seed(0)
    floats = torch.randn(shape)
    floats[..., 1, :] = 0
    source = PackedWeight(qbench.encode(floats, name, torch.ones(256)), like=floats, keep_float=True)
    return source, student.StudentWeight(source, student.Codes.FROM_LEVELS, is_head=False)


@pytest.mark.parametrize("name", FORMATS)
def test_it_starts_as_its_source_and_packs_to_exactly_what_it_has_learned(name):
    source, weight = opened(name)
    assert torch.equal(weight.values(), source.decode())
    assert torch.equal(weight.frozen().decode(), source.decode())
    [matrix] = weight.matrices
    levels = matrix.levels.clone()
    for gain in matrix.fields.gains:
        gain.data.normal_(0, 0.1)
    if matrix.drift is not None:
        matrix.drift.normal_(0, matrix.usual_gap)
    matrix.move_codes()
    matrix.refresh()
    assert torch.equal(matrix.levels, levels) == (matrix.drift is None)
    assert not torch.equal(weight.values(), source.decode())
    assert torch.equal(weight.frozen().decode(), weight.values())


@pytest.mark.parametrize("name", ["q4_k", "q3_k", "iq2_s", "int4"])
def test_a_gains_gradient_is_that_of_scaling_its_weights(name):
    source, weight = opened(name)
    x, ids, values = torch.randn(5, 256, requires_grad=True), torch.tensor([3, 70, 3]), source.decode().requires_grad_()

    def gradients(product, rows, *inputs):
        return (product.sin().sum() + rows.cos().sum()).backward(inputs=list(inputs))

    gradients(x @ values.T, values[ids], x, values)
    [matrix], expected, x.grad = weight.matrices, x.grad, None
    gradients(weight.multiply(x), weight.lookup(ids), x, *matrix.scales)
    matrix.pass_on()
    found = matrix.fields.gains[0].grad
    torch.testing.assert_close(x.grad, expected, rtol=1e-3, atol=1e-3)
    by_block = (values.grad * values).view(found.numel(), -1).sum(1)
    torch.testing.assert_close(found.flatten(), by_block, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("name", ["q4_0", "iq4_xs", "int3", "nvfp4"])
def test_codes_move_against_their_gradient_in_only_the_expert_that_ran(name):
    source, weight = opened(name, (2, 72, 256))
    x = torch.randn(1, 256).sign()
    for matrix in weight.matrices:
        matrix.rate = matrix.usual_gap
    weight.multiply(x, matrix=1).sum().backward()
    for matrix in weight.matrices:
        matrix.move_codes()
    idle, change = weight.frozen().decode() - source.decode()
    assert not idle.any()
    assert (change * x <= 0).all()
    assert (change != 0).float().mean() > 0.4


@pytest.mark.parametrize(("limit", "shrunk"), [(1.0, 1.0), (0.001, 0.1)])
def test_adam_holds_back_a_sensitive_parameter_and_a_costly_step(limit, shrunk):
    usual, other, sensitive = (torch.zeros(size, requires_grad=True) for size in (48, 48, 1))
    adam = CautiousAdam([Learned(one, 0.001, 4.0) for one in (usual, other, sensitive)], limit)
    (usual.sum() - other.sum() + 100 * sensitive.sum()).backward()
    adam.step(1.0)
    # The costs are 96 + 4 times a usual element's, which is 0.001².
    assert usual.tolist() == (-other).tolist() == pytest.approx([-0.001 * shrunk] * 48, rel=1e-4)
    assert sensitive.item() == pytest.approx(-0.001 * shrunk * 2 / 100, rel=1e-4)
