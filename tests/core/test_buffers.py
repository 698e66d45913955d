"""Every entry to the core, with buffers that fit exactly and with ones that do not. `make sanitize` watches these."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest

from packed_planes import CPU_LAYOUTS, layout_id, random_bytes
from qbench_kernels import core, decoding, encoding
from qbench_kernels.encoding import REACHES, refit
from qbench_kernels.errors import QbenchError
from qbench_kernels.layouts import layout

REFUSALS = (ValueError, TypeError, IndexError)
each_layout = pytest.mark.parametrize("spec", CPU_LAYOUTS, ids=layout_id)


@pytest.fixture(params=core.supported_isas())
def module(request):
    with core.use_isa(request.param):
        yield core.compiled()


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def shapes_of(spec):
    """One block, and sizes that end in the middle of a register, a tile and a band."""
    return [(1, spec.block), (17, 3 * spec.block + spec.pads), (131, (261 // spec.block + 1) * spec.block)]


def misfits(array):
    """Each is allocated at its own size, so a read past its end is caught."""
    for axis in range(array.ndim):
        if array.shape[axis]:
            yield np.delete(array, 0, axis)
    yield np.zeros(0, array.dtype)
    yield np.zeros((0,) * array.ndim, array.dtype)


def wrong_calls(arguments, options):
    """Every way to spoil one array among the arguments."""
    for key, value in (*enumerate(arguments), *options.items()):
        for wrong in misfits(value) if isinstance(value, np.ndarray) else ():
            changed = [wrong if index == key else one for index, one in enumerate(arguments)]
            yield key, changed, {name: wrong if name == key else one for name, one in options.items()}


def recorded(module, monkeypatch, work):
    """The calls of the core's encoders that `work` makes."""
    calls = []

    def spy(function):
        def call(*arguments, **options):
            calls.append((function, arguments, options))
            return function(*arguments, **options)

        return call

    spied = {name: spy(getattr(module, name)) for name in ("encode", "encode_integers", "encode_grid", "refit")}
    with monkeypatch.context() as patch:
        patch.setattr(core, "compiled", lambda: SpiedCore(**vars(module) | spied))
        work()
    return calls


class SpiedCore(SimpleNamespace):
    __hash__ = object.__hash__


@each_layout
def test_ragged_sizes_round_trip_within_their_buffers(module, spec):
    for rows, cols in shapes_of(spec):
        weight = normal(rows, cols)
        planes = encoding.encode(spec, weight, np.ones(cols, np.float32))
        if spec.kind in REACHES:
            planes["data"] = refit(spec.kind, weight, None, planes["data"])
        handle, values = decoding.bind(spec, planes, cols), decoding.decode(spec, planes, cols)
        halves = np.empty((2, cols), np.uint16)
        handle.decode_halves(halves, False, np.array([rows - 1, 0]))
        np.testing.assert_array_equal(halves.view(np.float16), values[[-1, 0]].astype(np.float16))
        for tokens in (1, 3, 9, 70):
            x, bias, out = normal(tokens, cols), normal(rows), np.empty((tokens, rows), np.float32)
            handle.linear(out, x, bias)
            np.testing.assert_allclose(out, x @ values.T + bias, atol=2e-3 * cols**0.5)
            if spec.kind == "int8":
                handle.linear_w8a8(out, x, bias)
                np.testing.assert_allclose(out, x @ values.T + bias, atol=0.1 * cols**0.5)


@each_layout
def test_extreme_values_are_refused_or_stored_as_finite_numbers(module, spec):
    rows, cols = shapes_of(spec)[1]
    for size in (0, 1e-44, 1e-38, 1e-20, 1e-7, 6e4, 1e9, 3e38, np.inf, np.nan):
        weight = normal(rows, cols).clip(-1, 1) * np.float32(size)
        with contextlib.suppress(QbenchError):
            planes = encoding.encode(spec, weight, np.abs(normal(cols)))
            if spec.kind in REACHES:
                planes["data"] = refit(spec.kind, weight, None, planes["data"])
            assert np.isfinite(size)
            assert np.isfinite(decoding.decode(spec, planes, cols)).all()


@each_layout
def test_arbitrary_bytes_index_no_table_out_of_range(module, spec):
    rows, cols = shapes_of(spec)[1]
    handle = decoding.bind(spec, random_bytes(spec, rows, cols), cols)
    for tokens in (1, 70):
        out = np.full((tokens, rows), 1234.5, np.float32)
        handle.linear(out, normal(tokens, cols))
        assert (out != 1234.5).all()


@each_layout
def test_an_encoder_refuses_each_array_that_does_not_fit(module, monkeypatch, spec):
    rows, cols = 3, 4 * spec.block if spec.block > 1 else 64
    weight, importance = normal(rows, cols), np.ones(cols, np.float32)

    def work():
        data = encoding.encode(spec, weight, importance)["data"]
        return spec.kind in REACHES and refit(spec.kind, weight, importance, data)

    calls = recorded(module, monkeypatch, work)
    assert len(calls) == 1 + (spec.kind in REACHES)
    for function, arguments, options in calls:
        for _, changed, changed_options in wrong_calls(arguments, options):
            # A row of narrow codes may fill as many bytes when it is one weight shorter.
            if spec.family == "intn" and changed[1].shape == (rows, cols - 1):
                continue
            with pytest.raises(REFUSALS):
                function(*changed, **changed_options)


@each_layout
def test_a_weight_refuses_each_plane_and_operand_that_does_not_fit(module, spec):
    rows, cols = shapes_of(spec)[1]
    planes = random_bytes(spec, rows, cols)
    for name, _, changed in wrong_calls((), planes):
        # One row fewer, or none, is a whole weight where no other plane counts the rows.
        if name != "data" or changed[name].shape[1:] != planes[name].shape[1:]:
            with pytest.raises(REFUSALS):
                decoding.bind(spec, changed, cols)
    for wrong in (-1, cols + 8 * spec.block, 2**62):
        with pytest.raises(REFUSALS):
            decoding.bind(spec, planes, wrong)
    handle, indices = decoding.bind(spec, planes, cols), np.array([0, rows - 1])
    calls = [
        (handle.decode, [np.empty((2, cols), np.float32), indices]),
        (handle.decode_halves, [np.empty((rows, cols), np.uint16), True]),
        (handle.linear, [np.empty((2, rows), np.float32), normal(2, cols), normal(rows)]),
        (handle.linear_w8a8, [np.empty((2, rows), np.float32), normal(2, cols), normal(rows)]),
    ]
    for function, arguments in calls:
        for _, changed, _ in wrong_calls(arguments, {}):
            with pytest.raises(REFUSALS):
                function(*changed)
    for index in (-1, rows, 2**62):
        with pytest.raises(IndexError):
            handle.decode(np.empty((1, cols), np.float32), np.array([index]))


@pytest.mark.parametrize("number", [-(2**63), -1, 0, 3, 2**62, 2**63 - 1])
def test_impossible_groups_and_tiles_are_refused(module, number):
    weight, planes = normal(2, 32), random_bytes(layout("int4"), 2, 32)
    for kind in ("int4", "mx4"):
        with pytest.raises(REFUSALS):
            module.encode(kind, number, 0, weight, None, **planes)
        with pytest.raises(REFUSALS):
            module.Weight(kind, number, 32, **planes)
    for integers in ((number, False, 1, 32), (4, False, 1, number), (4, False, -abs(number) - 1, 32)):
        if integers[-1] not in (2**62, 2**63 - 1):
            with pytest.raises(REFUSALS):
                module.encode_integers(integers, weight, 0, 0, **planes)
        else:  # a group wider than the row is the row
            with contextlib.suppress(*REFUSALS):
                module.encode_integers(integers, weight, 0, 0, **planes)
