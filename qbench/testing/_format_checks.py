"""What every format must do. Each `check_*` is a plain function of a format, and raises AssertionError on a fault."""

import copy
import itertools
import pickle
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from qbench.testing._samples import IMPORTANCES, WEIGHTS, every_weight, sample_importance, sample_weight
from qbench_kernels import core
from qbench_quantizers import packed as packing
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.formats import Format, fitting_format, get_format, needs_importance
from qbench_quantizers.formats.base import KernelFormat
from qbench_quantizers.layers.encoding import Array
from qbench_quantizers.packed import PackedTensor, linear

# Each instruction set, then the torch references.
BACK_ENDS = (*core.supported_isas(), None)

# These are for weights that are -1, 0 or 1 times a scale already, and keep little of any others.
TERNARY = ("tq1_0", "tq2_0", "q2_0")
# Under two bits, no code keeps normal weights as well as the checks ask of others. These are their relative errors.
_COARSE = {"iq1_s": 0.55, "iq1_m": 0.7}


def encode(weight: Array, format: Format, importance: Array | None = None, *, name: str | None = None) -> PackedTensor:
    """Where a check has no importance to give, a format that needs one gets a uniform one."""
    if importance is None and needs_importance(format):
        importance = torch.ones(weight.shape[-1])
    return packing.encode(weight, format, importance, name=name)


def shares_a_plane(format: Format) -> bool:
    return isinstance(format, KernelFormat) and format.layout.shared_plane is not None


def is_stochastic(format: Format) -> bool:
    """Whether a value's code depends on where in the tensor it lies."""
    return isinstance(format, KernelFormat) and format.rounding.is_stochastic


def casts_stochastically(format: Format) -> bool:
    return isinstance(format, KernelFormat) and format.rounding.stochastic_casting


def width(format: Format, at_least: int) -> int:
    return -(-at_least // format.block) * format.block


def normal(format: Format, rows: int = 5, cols: int = 256, seed: int = 0) -> torch.Tensor:
    return torch.randn(rows, width(format, cols), generator=torch.Generator().manual_seed(seed))


def typical(format: Format, rows: int = 5) -> torch.Tensor:
    """Weights of the kind that the format is for."""
    weight = normal(format, rows)
    if format.name.partition(":")[0] == "int2":
        # Four even levels over a normal sample's range err by 0.4 to 0.6 of it. Over a uniform one's, by a third.
        return torch.erf(weight / 2**0.5)
    if format.name == "q1_0":
        return weight.sign()
    return weight.round().sign() if format.name in TERNARY else weight


def shapes(format: Format, count: int, seed: int, rows: tuple[int, int] = (1, 35)) -> list[tuple[int, int]]:
    """The least shape and seeded others, on both sides of the widest register."""
    generator = np.random.default_rng(seed)
    drawn = generator.integers((rows[0], 1), (rows[1], 600), (count - 1, 2), endpoint=True).tolist()
    return [(height, width(format, cols)) for height, cols in [(rows[0], 1), *drawn]]


def weights(format: Format, seed: int) -> Iterator[tuple[str, torch.Tensor]]:
    """Every kind of weight, with words that say which it is."""
    for kind, shape in zip(["normal", *WEIGHTS], shapes(format, len(WEIGHTS) + 1, seed), strict=True):
        yield f"{kind} weights of shape {shape}", torch.from_numpy(sample_weight(kind, *shape, seed))


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def check_its_name_finds_it(format: Format) -> None:
    assert get_format(format.name.upper()).name == format.name


def check_description(format: Format) -> None:
    assert format.name == format.name.lower()
    for text in (format.summary, format.granularity):
        assert len(text.splitlines()) == 1
    assert format.block >= 1
    if format.fallback is not None:
        last = fitting_format(format, 33 * format.block + 1)
        assert last is not None, "the chain of fallbacks must end in a format that fits any width"
        assert last.block == 1


def check_nbytes_is_the_stored_size(format: Format) -> None:
    for case, weight in weights(format, seed=1):
        packed = encode(weight, format)
        stored = sum(plane.untyped_storage().nbytes() for plane in packed.planes.values())
        assert format.nbytes(*weight.shape) == packed.nbytes == stored == len(packed.to_bytes()), case


def check_decoding_resembles_the_weight(format: Format) -> None:
    for case, weight in weights(format, seed=2):
        decoded = encode(weight, format).decode()
        assert (decoded.shape, decoded.dtype) == (weight.shape, torch.float32), case
        if format.name == "iq1_m" and case.startswith("sparse"):
            continue  # llama.cpp's bytes: 16 zeros among other weights take a point of all -1, under the least scale.
        # Below fp16's least normal number, GGML's types can keep a block's minimum and lose its scale.
        assert (decoded.double() - weight).norm() <= weight.double().norm() + 2**-14 * weight.numel() ** 0.5, case
    weight = typical(format)
    assert (encode(weight, format).decode() - weight).norm() < _COARSE.get(format.name, 0.4) * weight.norm()


def check_decoding_to_half_precision_equals_a_cast(format: Format) -> None:
    for case, weight in weights(format, seed=6):
        packed = encode(weight, format)
        for dtype in (torch.bfloat16, torch.float16):
            expected = packed.decode().to(dtype)
            if expected.isfinite().all():
                assert torch.equal(packed.decode(dtype).view(torch.int16), expected.view(torch.int16)), case
            else:
                with pytest.raises(QbenchError, match="beyond float16"):
                    packed.decode(dtype)


def check_zeros_stay_zeros(format: Format) -> None:
    weight, block = normal(format, cols=512), width(format, 32)
    weight[0], weight[1], weight[2, :block] = 0.0, -0.0, 0.0
    decoded = encode(weight, format).decode()
    assert decoded.isfinite().all()
    assert not decoded[weight == 0].any()


def check_constants_keep_the_formats_precision(format: Format) -> None:
    cols = width(format, 256)
    for constant in (1.0, -1.0, 0.37, -0.0123, 24.0):
        ramp = torch.linspace(-constant, constant, cols)[None, torch.arange(cols) * 37 % cols]
        precision = max(float((encode(ramp, format).decode() - ramp).abs().max()), abs(constant) * 2**-11)
        # llama.cpp's bytes: its search fits a constant to points of these grids that are far from flat.
        precision = max(precision, abs(constant) * {"iq2_xxs": 0.71, "iq3_s": 0.25}.get(format.name, 0))
        errors = encode(torch.full((1, cols), constant), format).decode() - constant
        if casts_stochastically(format):
            # Each weight takes the level on either side. Four standard errors of a coin that spans one step.
            assert errors.abs().max() <= errors.max() - errors.min() <= abs(constant)
            assert errors.mean().abs() <= 2 * (errors.max() - errors.min()) / cols**0.5
        else:
            assert errors.abs().max() <= precision


def check_tiny_blocks_err_no_more_than_their_size(format: Format) -> None:
    block = width(format, 32)
    for factor in (1e-8, 1e-20, 1e-40):
        weight = normal(format, rows=2, cols=512)
        weight[0] *= factor
        weight[1, :block] *= factor
        decoded = encode(weight, format).decode().double()
        assert decoded.isfinite().all()
        for part in (np.s_[0], np.s_[1, :block]):
            if factor == 1e-8 and format.name in ("q4_1", "q5_1"):
                # llama.cpp's bytes: the scale rounds to 0, and a minimum beyond -2^-25 to fp16's least step.
                assert set(decoded[part].tolist()) <= {0, -(2**-24)}
            elif factor == 1e-8 and format.name in TERNARY:
                # Likewise: the scale is the peak, and one beyond 2^-25 rounds up to that step.
                assert set(decoded[part].abs().tolist()) <= {0, 2**-24}
            elif factor == 1e-40 and casts_stochastically(format):
                # To be right on average, a few weights must round up to the least level under the least scale.
                assert set(decoded[part].abs().tolist()) <= {0, 2**-128, 2**-129}
            else:
                assert (decoded[part] - weight[part]).norm() <= weight[part].double().norm()


def check_nan_and_inf_are_errors_that_name_the_tensor(format: Format) -> None:
    for isa in BACK_ENDS:
        for value, place in ((torch.nan, (0, 0)), (torch.inf, (17, 20)), (-torch.inf, (-1, -1)), (torch.nan, (-1, -1))):
            weight = normal(format, rows=19, cols=37)
            weight[place] = value
            with core.use_isa(isa), pytest.raises(QbenchError, match=r"^h\.3\.weight: .*NaN"):
                encode(weight, format, name="h.3.weight")


def check_huge_weights_are_kept_or_refused(format: Format) -> None:
    for size in (1e4, 1e6, 1e7, 1e9, 1e13, 1e20, 1e30, torch.finfo(torch.float32).max):
        weight = typical(format, rows=1)
        weight = weight / weight.abs().max() * size
        outcomes = set()
        for isa in BACK_ENDS:
            try:
                with core.use_isa(isa):
                    decoded = encode(weight, format, name="big").decode()
            except QbenchError as error:
                outcomes.add(str(error).split(":")[0])
            else:
                outcomes.add("kept")
                # With no scale, E4M3 saturates.
                wanted = weight.double().clamp(-448, 448) if format.name == "f8_e4m3" else weight.double()
                assert (decoded - wanted).norm() < _COARSE.get(format.name, 0.5) * wanted.norm()
        assert outcomes in ({"kept"}, {"big"})


def check_bytes_are_the_same_on_every_back_end(format: Format) -> None:
    weight = every_weight(3, width(format, 2100))
    for kind in ("none", "some-zeros") if format.uses_importance else ("none",):
        importance = sample_importance(kind, weight.shape[1])
        with threads(1):
            packed = encode(weight, format, importance)
            decoded = packed.decode()
        for isa in BACK_ENDS:
            with core.use_isa(isa), threads(3 if isa else 1):
                assert encode(weight, format, importance).to_bytes() == packed.to_bytes(), isa
                assert torch.equal(packed.decode(), decoded), isa


def check_the_core_equals_the_torch_reference(format: Format) -> None:
    for (case, weight), kind in zip(weights(format, seed=3), itertools.cycle(IMPORTANCES)):
        importance = sample_importance(kind, weight.shape[1])
        expected = encode(weight, format, importance).to_bytes()
        for isa in BACK_ENDS:
            with core.use_isa(isa):
                assert encode(weight, format, importance).to_bytes() == expected, f"{case}, importance {kind}, {isa}"


def check_rows_are_independent(format: Format) -> None:
    generator = np.random.default_rng(4)
    for case, weight in weights(format, seed=4):
        rows = torch.from_numpy(generator.integers(len(weight), size=generator.integers(1, 6)))
        whole, some = encode(weight, format), encode(weight[rows], format)
        assert torch.equal(whole.decode_rows(rows), whole.decode()[rows]), case
        if shares_a_plane(format) or is_stochastic(format):
            continue
        assert all(torch.equal(whole.planes[name][rows], plane) for name, plane in some.planes.items()), case
        assert torch.equal(whole.decode_rows(rows[None]), some.decode()[None]), case


def check_only_the_values_matter(format: Format) -> None:
    """Not the dtype, the strides or the library. The input is left as it was."""
    weight = (normal(format) * 32).round() / 64  # exact in bfloat16 and float16
    before = weight.clone()
    expected = encode(weight, format).to_bytes()
    read_only = weight.numpy().copy()
    read_only.flags.writeable = False
    for same in (
        weight.half(),
        weight.bfloat16(),
        weight.double(),
        weight.T.contiguous().T,
        weight.repeat_interleave(2, dim=1)[:, ::2],
        torch.nn.Parameter(weight),
        read_only,
        weight.numpy().astype(">f2"),
        weight.numpy()[::-1].copy()[::-1],
    ):
        assert encode(same, format).to_bytes() == expected
    assert torch.equal(weight, before)


def check_empty_weights(format: Format) -> None:
    cols = width(format, 32)
    for shape in ((0, cols), (3, 0), (0, 0), (0, 2, cols), (2, 0, cols)):
        packed = encode(torch.zeros(shape), format)
        assert packed.decode().shape == shape
        if len(shape) == 2:
            assert torch.equal(linear(torch.ones(2, shape[1]), packed), torch.zeros(2, shape[0]))


def check_a_stack_is_its_matrices(format: Format) -> None:
    stack = normal(format, rows=18).unflatten(0, (2, 3, 3)).transpose(0, 1)
    importance = normal(format, rows=6, seed=1).square().unflatten(0, (3, 2))
    if is_stochastic(format):
        assert encode(stack, format).to_bytes() == encode(stack.flatten(0, 2), format).to_bytes()
        return
    each = [[encode(stack[i, j], format, importance[i, j]).decode() for j in range(2)] for i in range(3)]
    assert torch.equal(encode(stack, format, importance).decode(), torch.stack([torch.stack(row) for row in each]))


def check_importance_is_used_as_declared(format: Format) -> None:
    weight = normal(format, rows=32)
    importance = torch.tensor(sample_importance("spread", weight.shape[1]))
    plain, weighted = (encode(weight, format, given).decode() for given in (None, importance))
    if format.uses_importance:
        assert ((weighted - weight).square() * importance).sum() < 0.9 * ((plain - weight).square() * importance).sum()
    else:
        assert torch.equal(plain, weighted)


def check_a_missing_importance_is_refused_only_as_declared(format: Format) -> None:
    weight = normal(format, rows=1)
    if not needs_importance(format):
        assert packing.encode(weight, format).shape == weight.shape
        return
    assert format.uses_importance
    for isa in BACK_ENDS:
        with core.use_isa(isa), pytest.raises(QbenchError, match=r"^h\.3\.weight: .*importance"):
            packing.encode(weight, format, name="h.3.weight")


def check_a_width_that_does_not_fit_names_the_fallback(format: Format) -> None:
    cols = format.block + 1
    if format.block == 1 or (isinstance(format, KernelFormat) and format.layout.pads):
        for ragged in (33, cols):
            assert encode(torch.ones(2, ragged), format).decode().shape == (2, ragged)
        return
    fallback = fitting_format(format, cols)
    with pytest.raises(QbenchError, match=f"^odd: .* not {cols}.*{fallback.name if fallback else ''}"):
        encode(torch.ones(2, cols), format, name="odd")


def check_linear_equals_a_float64_matmul(format: Format) -> None:
    calls = itertools.cycle(itertools.product([(), (1,), (3,), (2, 40)], [False, True]))
    for (rows, cols), (batch, has_bias) in zip(shapes(format, 16, seed=5, rows=(8, 70)), calls, strict=False):
        packed = encode(normal(format, rows, cols), format)
        generator = torch.Generator().manual_seed(1)
        x = torch.randn(*batch, cols, generator=generator)
        x[..., ::61] *= 100  # outlier channels
        bias = torch.randn(rows, generator=generator) if has_bias else None
        expected = x.double() @ packed.decode().double().T + (0 if bias is None else bias)
        found, case = linear(x, packed, bias), f"an input {tuple(x.shape)} and a weight {rows, cols}"
        assert (found.shape, found.dtype) == (expected.shape, torch.float32), case
        assert ((found - expected).norm(dim=-1) < 1e-4 * expected.norm(dim=-1)).all(), case


def check_copies_are_equal_and_independent(format: Format) -> None:
    packed, x = encode(normal(format), format), normal(format, seed=1)
    expected, stored = linear(x, packed), packed.to_bytes()
    copies = [copy.deepcopy(packed), pickle.loads(pickle.dumps(packed))]
    for plane in packed.planes.values():
        plane.zero_()
    for twin in copies:
        assert (twin.format.name, twin.shape, twin.to_bytes()) == (format.name, packed.shape, stored)
        assert torch.equal(linear(x, twin), expected)


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]
