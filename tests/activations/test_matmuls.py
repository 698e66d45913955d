"""Functional matmuls in a user's own forward."""

import functools
import inspect

import pytest
import torch
from torch import nn
from torch.nn import functional

import qbench
from qbench import QbenchError
from qbench_quantizers.layers.discovery import matmul_parameters
from tiny_models import tiny_llama, token_ids


def int4(x, axis=-1):
    scale = x.abs().amax(axis, keepdim=True) / 7.5
    return (x / scale).round().clamp(-8, 7) * scale


FORMAT = "int4:symmetric=true"
A, B, C = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) for shape in [(6, 8), (8, 5), (6, 5)])


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.unused = function, nn.Parameter(torch.ones(1))

    def forward(self, *args):
        return self.function(*args)


def covered(function, format=FORMAT):
    model = Calls(function)
    qbench.quantize(model, {"activations": format})
    return model


def helper(a, b):
    return a @ b


@pytest.mark.parametrize(
    "function",
    [
        torch.matmul,
        functools.partial(torch.mm),
        lambda a, b: helper(a, b),
        lambda a, b: a.matmul(other=b),
        lambda a, b: torch.linalg.matmul(a, b),
        lambda a, b: functional.linear(a, weight=b.T),
        lambda a, b: torch.bmm(a[None], b[None])[0],
        lambda a, b: torch.addmm(C, a, b, beta=2) - 2 * C,
        lambda a, b: torch.baddbmm(C, a[None], batch2=b[None])[0] - C,
        lambda a, b: torch.stack([torch.mv(a, column) for column in b.T], 1),
        lambda a, b: torch.stack([torch.addmv(C[:, 0], a, column, beta=0) for column in b.T], 1),
        lambda a, b: torch.addbmm(C, a[None], b[None]) - C,
        lambda a, b: torch.tensordot(a, b, 1),
        lambda a, b: torch.tensordot(a.T, b.T, dims=([0], [1])),
        lambda a, b: torch.einsum("ij,jk->ik", a, b),
        lambda a, b: torch.einsum("j...,kj", [a.T, b.T]),
        lambda a, b: torch.einsum(a, [0, 1], b, [1, 2], [0, 2]),
    ],
)
def test_both_operands_are_rounded_along_the_axis_that_is_summed(function):
    torch.testing.assert_close(covered(function)(A, B), int4(A) @ int4(B, 0))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a[:, :1] @ b[:1],
        lambda a, b: torch.einsum("i,j->ij", a[0], b[0]),
        lambda a, b: torch.einsum("ij->j", a),
        lambda a, b: (9 * a).long() @ (9 * b).long(),
        lambda a, b: a[:0] @ b,
        lambda a, b: torch.tensordot(a, b, 0),
    ],
)
def test_what_sums_no_float_products_is_left_alone(function):
    assert torch.equal(covered(function, "int2")(A, B), function(A, B))


@pytest.mark.parametrize("fused", [False, True])
def test_attention_rounds_each_token_by_itself(fused):
    q, k, v = torch.randn(3, 2, 4, 7, 8, generator=torch.Generator().manual_seed(1))
    future = torch.ones(7, 7, dtype=torch.bool).triu(1)

    def attention(q, k, v, round=lambda x: x):
        scores = (round(q) @ round(k).mT.contiguous() / 8**0.5).masked_fill(future, -torch.inf)
        return round(scores.softmax(-1)) @ round(v)

    function = functools.partial(functional.scaled_dot_product_attention, is_causal=True) if fused else attention
    torch.testing.assert_close(covered(function)(q, k, v), attention(q, k, v, int4))


@pytest.mark.parametrize("width", [6, 8])  # 6 is also the count of tokens, so shapes cannot tell the sides apart.
@pytest.mark.parametrize(
    "attend",
    [
        lambda scores, v: nn.Sequential(nn.Softmax(-1), nn.Identity())(scores) @ v,
        lambda scores, v: (v.T @ scores.softmax(-1).T).T,
        lambda scores, v: (v.T @ scores.T.softmax(0)).T,
        lambda scores, v: torch.einsum("ij,cj->ic", scores.softmax(-1), v.T),
        lambda scores, v: [(p := scores.softmax(-1)) @ -v, p @ v][1],
        lambda scores, v: [p @ v for p in [(-scores).softmax(-1), scores.softmax(-1)]][1],
    ],
)
def test_values_are_rounded_token_by_token_however_attention_is_written(attend, width):
    scores, v = A[:, :6], B.flatten().repeat(2)[: 6 * width].view(6, width)
    torch.testing.assert_close(covered(attend)(scores, v), int4(scores.softmax(-1)) @ int4(v))


def test_a_float_layer_that_is_never_called_gets_a_rounded_input_or_a_notice():
    class Reads(nn.Module):
        def __init__(self):
            super().__init__()
            self.skipped, self.called = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            return functional.linear(x, self.skipped.weight), self.called(x.to(self.called.weight.dtype))

    qbench.quantize(model := Reads(), {"activations": FORMAT})
    torch.testing.assert_close(model(A)[0], int4(A) @ model.skipped.weight.T)
    with pytest.warns(UserWarning, match="skipped.weight, are in no matmul"):
        plan = qbench.quantize(Reads(), {"activations": FORMAT, "matmuls": "keep"})
    assert [entry.name for entry in plan.entries if entry.activations] == ["called.weight"]
    for model, name in ((Reads(), "skipped"), (nn.MultiheadAttention(8, 2), "out_proj")):
        with pytest.raises(QbenchError, match=f'"{name}" is never called'):
            qbench.attach(model, name, output="int8")


@pytest.mark.parametrize("mask", [None, torch.arange(35).view(5, 7) % 9 > 7, torch.arange(35.0).view(5, 7).sin()])
def test_attention_keeps_its_options(mask):
    q, (k, v) = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 2, 7, 8)
    function = functools.partial(functional.scaled_dot_product_attention, attn_mask=mask, scale=0.2, enable_gqa=True)
    torch.testing.assert_close(covered(function, "int8")(q, k, v), function(q, k, v), atol=0.05, rtol=0)


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.rows, self.columns, self.turned, self.summed, self.table = (
            nn.Parameter(torch.randn(32, 32)) for _ in range(5)
        )

    def forward(self, x):
        return functional.linear(x, self.rows), x @ self.columns, *self.more(x), x + self.table[0]

    def more(self, x):
        return torch.matmul(x, self.turned.to(x.dtype).T), torch.einsum("bi,io->bo", x, self.summed)


def test_a_forwards_own_weights_are_found_with_their_axes():
    assert matmul_parameters(Bare()) == {"rows": False, "columns": True, "turned": False, "summed": True}


@pytest.mark.parametrize("weights", ["keep", "int8"])
def test_a_forwards_own_weights_multiply_a_rounded_input(weights):
    model, floats, x = Bare(), Bare(), torch.randn(3, 32)
    plan = qbench.quantize(model, {"weights": weights, "activations": FORMAT})
    assert [bool(entry.format) for entry in plan.entries] == [weights != "keep"] * 4 + [False]
    with torch.inference_mode():
        *products, added = model(x)
    for product, weight in zip(products, (floats.rows, floats.columns.T, floats.turned, floats.summed.T), strict=True):
        weight = weight if weights == "keep" else qbench.encode(weight, weights).decode()
        torch.testing.assert_close(product, int4(x) @ weight.T)
    assert torch.equal(added, x + floats.table[0])


def test_a_weight_that_is_decoded_for_its_matmul_still_gets_a_rounded_input():
    model, x = Calls(lambda x: torch.einsum("bi,hoi->bho", x, model.stack)), torch.randn(3, 32)
    model.stack = nn.Parameter(torch.randn(2, 5, 32))
    qbench.quantize(model, {"activations": FORMAT, "rules": [{"match": "stack", "weights": "int8"}]})
    torch.testing.assert_close(model(x), torch.einsum("bi,hoi->bho", int4(x), model.stack.clone()))


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.packed, self.linear, self.inner = nn.Linear(8, 8), nn.Linear(8, 8), Calls(torch.matmul)

    def forward(self, a, b, scale=1.0):
        tied = a @ self.linear.weight.T
        return self.packed(a), self.linear(a), tied, self.inner(a, b), a @ b, self.packed.forward(a)


def test_children_and_their_hooks_follow_their_own_part_of_the_scheme():
    model, seen = Outer(), []
    rules = [{"match": "linear", "weights": "keep"}, {"match": "inner", "matmuls": "keep"}]
    qbench.quantize(model, {"weights": "fp8", "activations": "fp8", "matmuls": FORMAT, "rules": rules})
    model.linear.register_forward_hook(lambda *_: seen.append(A @ B))
    floats, packed = Outer()(A, B), model.packed(A)
    torch.testing.assert_close(model(A, B), (packed, *floats[1:4], int4(A) @ int4(B, 0), packed))
    assert torch.equal(seen[0], A @ B)
    assert list(inspect.signature(model.forward).parameters) == ["a", "b", "scale"]


def test_nested_modules_each_round_once():
    model = Outer()
    qbench.quantize(model, {"matmuls": "int8", "rules": [{"match": "inner", "matmuls": FORMAT}]})
    torch.testing.assert_close(model(A, B)[3], int4(A) @ int4(B, 0))
    torch.testing.assert_close(model(A, B)[4], covered(torch.matmul, "int8")(A, B))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_leaves_no_mode_behind(error):
    def fails(a, b):
        raise error(a @ b)

    with pytest.raises(error):
        covered(fails)(A, B)
    assert not torch.overrides.has_torch_function((A,))


def test_a_static_range_stays_with_its_matmul_through_branches_and_loops():
    def forward(a, b, branch, rounds):
        if branch:
            helper(a / 1000, b)
        return sum(helper(a, b) @ b.T for _ in range(rounds))

    model = covered(forward, "int8:static")
    with qbench.estimate_ranges(model):
        model(A, B, False, 1)
    peaks = sorted(float(part.high) for part in model.matmul_quantizer.parts().values())
    assert peaks == sorted(float(one.max()) for one in (A, B, A @ B, B))
    expected = model(A, B, False, 1)
    with pytest.raises(QbenchError, match=r"the model \(matmuls, operand \w+_left\): .* not calibrated"):
        model(A, B, True, 1)
    with qbench.estimate_ranges(model):
        model(A, B, True, 1)
    assert all(torch.equal(model(A, B, branch, 2), 2 * expected) for branch in (False, True) * 20)


def test_a_covered_forward_is_right_under_the_compiler():
    model = nn.Sequential(covered(helper), nn.Tanh())
    torch.compiler.reset()
    assert torch.equal(torch.compile(lambda: model[1](model[0](A, B)), backend="eager")(), model[0](A, B).tanh())


def test_transformers_attention_is_covered_only_when_asked_and_never_missed_silently():
    from transformers import AttentionInterface

    model = tiny_llama()
    plan = qbench.quantize(model, {"matmuls": "int8"})
    assert [one.module for one in plan.quantizers] == [f"model.layers.{index}.self_attn" for index in (0, 1)]
    assert 0 < (model(token_ids()).logits - tiny_llama()(token_ids()).logits).abs().max() < 0.05
    AttentionInterface.register("opaque", lambda module, query, *_, **__: (query.transpose(1, 2), None))
    model.config._attn_implementation = "opaque"
    with pytest.raises(QbenchError, match="ran no matmul"):
        model(token_ids())


def test_a_model_with_no_functional_matmul_is_told_so():
    with pytest.raises(QbenchError, match=r"^matmuls: no functional matmul"):
        qbench.quantize(nn.Sequential(nn.Linear(4, 4)), {"matmuls": "int8"})


class Indirect(nn.Module):
    def __init__(self):
        super().__init__()
        self.local, self.named, self.rebound = (nn.Parameter(torch.randn(8, 8)) for _ in range(3))

    def forward(self, x):
        alias = self.local.to(x.dtype)
        other = self.rebound
        other = other.T
        return torch.matmul(x @ alias, other=self.named) @ other


def test_a_weight_is_followed_through_a_keyword_or_a_name_that_is_set_once():
    assert matmul_parameters(Indirect()) == {"local": True, "named": True}


def test_keeping_the_input_of_one_float_operand_is_refused_and_not_ignored():
    rule = {"match": "named", "weights": "keep", "activations": "keep"}
    with pytest.raises(QbenchError, match=r'rules\[0\].activations: named .* matmuls = "keep"'):
        qbench.quantize(Indirect(), {"weights": "int8", "activations": "int8", "rules": [rule]})
