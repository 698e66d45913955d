import copy
import threading

import pytest
import torch
from torch import nn

import qbench
from qbench import QbenchError, encode, linear, register_kernel
from qbench_quantizers.layers import user_kernels
from qbench_quantizers.quantize import kernel_paths
from tiny_models import tiny_model


@pytest.fixture(autouse=True)
def _none_is_left():
    yield
    left = dict(user_kernels.KERNELS)
    user_kernels.KERNELS.clear()
    assert not left


@pytest.fixture
def packed():
    return encode(torch.randn(4, 32, generator=torch.Generator().manual_seed(0)), "int4")


def constant(value):
    return lambda x, packed, bias: x.new_full((*x.shape[:-1], packed.shape[0]), value)


def winner(packed, tokens=1):
    return linear(torch.zeros(tokens, 32), packed)[0, 0].item()


def test_the_highest_priority_that_accepts_runs_and_of_equals_the_latest(packed):
    with (
        register_kernel("linear", "int4", constant(1), priority=5, predicate=lambda x, *_: len(x) > 2),
        register_kernel("linear", "INT4:group=32", constant(2), predicate=lambda x, *_: len(x) > 1),
    ):
        assert [winner(packed, tokens) for tokens in (1, 2, 3)] == [0, 2, 1]
        with register_kernel("linear", ["fp8", "int4"], constant(3)):
            assert [winner(packed, tokens) for tokens in (1, 2, 3)] == [3, 3, 1]
        assert winner(packed, 2) == 2
    assert winner(packed, 3) == 0


def test_a_decorated_kernel_stays_until_it_is_removed(packed):
    @register_kernel("linear", "int4")
    def sevens(x, packed, bias):
        return constant(7)(x, packed, bias)

    assert (winner(packed), packed.kernel_path()) == (7, "user kernel sevens")
    sevens.remove()
    sevens.remove()
    assert winner(packed) == 0
    assert sevens(torch.zeros(32), packed, None).tolist() == [7] * 4


def test_other_formats_and_ops_are_left_alone():
    weight, x = torch.randn(4, 64), torch.randn(2, 64)
    wide, eight = encode(weight, "int4:group=64"), encode(weight, "int8")

    def results():
        return linear(x, wide), linear(x, eight, activations="int8"), eight.decode()

    before, path = results(), eight.kernel_path(activations="int8")
    with register_kernel("linear", ["int4", "int8"], constant(7)):
        assert all(map(torch.equal, results(), before))
        assert eight.kernel_path(activations="int8") == path


def test_the_path_names_all_that_may_run(packed):
    built_in = packed.kernel_path()
    with register_kernel("linear", "int4", constant(1), predicate=lambda *_: True, name="small"):
        assert packed.kernel_path() == f"user kernel small where it applies, else {built_in}"
        with register_kernel("linear", "int4", constant(1), name="all", priority=-1):
            assert packed.kernel_path() == "user kernel small where it applies, else user kernel all"
    with register_kernel("embedding", "int4", lambda *_: None, name="rows"):
        assert packed.kernel_path() == f"{built_in}; embedding by user kernel rows"


def test_a_kernel_can_wrap_the_next_in_line_and_other_threads_still_get_it(packed):
    x, elsewhere = torch.randn(3, 32), []

    def doubled(x, packed, bias):
        if x.ndim == 2:
            thread = threading.Thread(target=lambda: elsewhere.append(linear(x[0], packed)))
            thread.start()
            thread.join()
        return 2 * linear(x, packed, bias)

    whole, first = linear(x, packed), linear(x[0], packed)
    with register_kernel("linear", "int4", doubled):
        assert torch.equal(linear(x, packed), 2 * whole)
    assert torch.equal(elsewhere[0], 2 * first)


def test_decode_and_embedding_kernels(packed):
    weight, indices = packed.decode(), torch.tensor([[3, 0]])
    with register_kernel("decode", "int4", lambda packed, dtype: -packed.decode(dtype)):
        assert torch.equal(packed.decode(torch.bfloat16), -weight.bfloat16())
        assert torch.equal(packed.decode_rows(indices), weight[indices])
    with register_kernel("embedding", "int4", lambda indices, packed, dtype: 2 * packed.decode(dtype)[indices]):
        assert torch.equal(packed.decode_rows(indices), 2 * weight[indices])
        with pytest.raises(QbenchError, match="no row -1"):
            packed.decode_rows(torch.tensor([-1]))


def test_a_w8a8_kernel_gets_the_static_scale():
    packed, scale = encode(torch.randn(4, 32), "int8"), torch.tensor(0.5)
    with register_kernel("w8a8", "int8", lambda x, packed, bias, scale: scale.expand(4), name="mine"):
        assert linear(torch.zeros(32), packed, activations="int8", scale=scale).tolist() == [0.5] * 4
        assert packed.kernel_path(activations="int8") == "user kernel mine"


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_every_matmul_and_lookup_of_a_model_goes_through_them(architecture):
    model, ids, seen = tiny_model(architecture), torch.arange(40)[None], []
    plan = qbench.quantize(model, {"weights": "int8", "head": "int8"})

    def product(x, packed, bias):
        seen.append(packed.planes["data"].untyped_storage().data_ptr())
        return nn.functional.linear(x, packed.decode(), bias)

    def rows(indices, packed, dtype):
        seen.append(packed.planes["data"].untyped_storage().data_ptr())
        return packed.decode(dtype)[indices]

    with torch.no_grad():
        expected = model(ids).logits
        with register_kernel("linear", "int8", product), register_kernel("embedding", "int8", rows):
            torch.testing.assert_close(model(ids).logits, expected)
            assert kernel_paths(model) == {"int8": "user kernel product; embedding by user kernel rows"}
    assert len(set(seen)) == sum(entry.format == "int8" for entry in plan.entries)


def test_a_compiled_model_follows_registration_and_removal():
    model, x = nn.Sequential(nn.Linear(32, 4)), torch.randn(2, 32)
    qbench.quantize(model, "int4")
    compiled = torch.compile(copy.deepcopy(model), backend="eager")
    with torch.no_grad():
        assert torch.equal(compiled(x), model(x))
        with register_kernel("linear", "int4", constant(7)):
            assert (compiled(x) == 7).all()
        assert torch.equal(compiled(x), model(x))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "a NoneType"),
        (torch.zeros(2, 4).numpy(), "a ndarray"),
        (torch.zeros(4), r"torch.float32 \[4\]"),
        (torch.zeros(2, 4).half(), "torch.float16"),
        (torch.zeros(2, 4, device="meta"), ".* on meta"),
    ],
)
def test_a_wrong_result_names_the_kernel(packed, result, message):
    with (
        register_kernel("linear", "int4", lambda *_: result, name="mine"),
        pytest.raises(QbenchError, match=f'"mine" for int4 returned {message}'),
    ):
        linear(torch.zeros(2, 32), packed)


def test_gradients_are_never_dropped_silently(packed):
    x = torch.randn(32, requires_grad=True)
    with register_kernel("linear", "int4", lambda x, packed, bias: packed.decode() @ x):
        linear(x, packed).sum().backward()
    torch.testing.assert_close(x.grad, packed.decode().sum(0))
    with register_kernel("linear", "int4", constant(1)), pytest.raises(QbenchError, match="gradient"):
        linear(x, packed)


def test_a_kernel_that_raised_runs_again_and_never_sees_misfits(packed):
    with register_kernel("linear", "int4", lambda *_: 1 / 0):
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                winner(packed)
        with pytest.raises(QbenchError, match="takes 32 features"):
            linear(torch.zeros(31), packed)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"op": "linaer"}, 'Did you mean "linear"'),
        ({"op": ["linear"]}, "unknown op"),
        ({"op": "w8a8"}, "never runs on int4"),
        ({"format": ["int4", "q4k"]}, 'unknown format "q4k"'),
        ({"format": []}, "empty"),
        ({"kernel": "fast"}, r"Pass a function of \(x, packed, bias\)"),
        ({"kernel": lambda x, packed: x}, r"takes \(x, packed\)"),
        ({"predicate": lambda x: True}, "the predicate for linear"),
        ({"priority": float("nan")}, "priority"),
        ({"priority": "high"}, "priority"),
        ({"name": "two\nlines"}, "one line"),
    ],
)
def test_mistakes_are_explained_and_register_nothing(change, message):
    with pytest.raises(QbenchError, match=message):
        register_kernel(**{"op": "linear", "format": "int4", "kernel": constant(1)} | change)


def test_a_plug_in_that_fails_to_load_warns_once(tmp_path, monkeypatch):
    info = tmp_path / "broken-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[qbench.kernels]\nbroken = absent_module\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(user_kernels, "_plug_ins_loaded", False)
    with pytest.warns(UserWarning, match='"broken" .* failed to load: ModuleNotFoundError') as caught:
        results = [winner(encode(torch.ones(4, 32), "int4")) for _ in range(2)]
    assert (results, len(caught)) == ([0, 0], 1)
