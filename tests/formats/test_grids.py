import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.grids import Scales, grid_of
from qbench_quantizers.packed import encode

FORMATS = [
    "int8",
    "int4",
    "int4:group=64",
    "int2",
    "int3:symmetric=true,group=64",
    "int4:symmetric=true,scale=channel",
    "int5:scale=tensor",
    "int6:scale=3x40",
    "int8:scale=128x128",
    "int8:symmetric=false",
    "fp8",
    "fp8:element=e5m2,scale=tensor",
    "fp8:scale=block",
    "mxfp4",
    "mxfp4:scale=rceil",
    "mxfp6",
    "mxfp6:element=e3m2,scale=even",
    "mxfp8",
    "mxfp8:element=e5m2,scale=ceil",
    "nvfp4",
    "mx4",
    "mx4:element=e3m0,group=40",
    "mx4:rounding=stochastic,stochastic_casting=true,seed=3",
]


def sample(*shape, seed=0):
    """Ties are common among bfloat16 values. Some rows are zeros of either sign, constant, or of one sign."""
    weight = torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).bfloat16().float()
    weight[..., 0, :], weight[..., 1, :], weight[..., 2, :] = 0.0, -0.0, 0.3
    weight[..., 3, :] = -weight[..., 3, :].abs()
    return weight


def bits(values):
    return values.contiguous().view(torch.int32)


def same_scales(left, right):
    pairs = zip(vars(left).values(), vars(right).values(), strict=True)
    return all(a is b or torch.equal(a, b) for a, b in pairs)


def check_against_encode(name, weight):
    grid, packed = grid_of(name), encode(weight, name)
    scales = grid.fit(weight)
    codes = grid.round(weight, scales)
    assert grid.pack(codes, scales).to_bytes() == packed.to_bytes()
    assert torch.equal(bits(grid.values(codes, scales)), bits(packed.decode()))
    read_codes, read_scales = grid.unpack(packed)
    assert torch.equal(bits(read_codes), bits(codes))
    assert same_scales(read_scales, scales)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("shape", [(131, 192), (2, 3, 5, 64), (0, 5, 64)])
def test_a_grid_gives_the_bytes_and_values_of_its_format(name, shape):
    check_against_encode(name, sample(*shape))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from(FORMATS), st.integers(-145, 8), st.integers(4, 9), st.integers(0, 99))
def test_they_agree_at_any_magnitude(name, power, rows, seed):
    check_against_encode(name, (sample(128, rows, seed=seed).T.double() * 2.0**power).float())


@pytest.mark.parametrize("name", FORMATS)
def test_one_column_at_a_time_gives_the_same_codes(name):
    grid, weight = grid_of(name), sample(130, 192)
    scales = grid.fit(weight)
    codes = grid.round(weight, scales)
    for j in (0, 31, 32, 127, 128, 191):
        column = grid.round(weight[:, j : j + 1], grid.at(scales, j), first_column=j)
        assert torch.equal(column, codes[:, j : j + 1])
        assert torch.equal(grid.values(column, grid.at(scales, j)), grid.values(codes, scales)[:, j : j + 1])


@pytest.mark.parametrize(
    "name", [name for name in FORMATS if grid_of(name).tile.cols and not ("seed" in name or name == "nvfp4")]
)
def test_slices_of_groups_fit_as_the_whole_does(name):
    grid, weight = grid_of(name), sample(130, 192)
    whole = grid.fit(weight)
    for index, part in enumerate(weight.split(grid.tile.cols, 1)):
        assert same_scales(grid.fit(part), grid.at(whole, index * grid.tile.cols))


@pytest.mark.parametrize("name", FORMATS)
def test_learned_scales_can_be_stored_once_they_are_made_storable(name):
    grid, weight = grid_of(name), sample(8, 64)
    fitted = grid.fit(weight)
    assert same_scales(grid.storable(fitted.step, fitted.zero, fitted.matrix), fitted)
    scales = grid.storable(fitted.step * 0.613, None if fitted.zero is None else fitted.zero + 0.7, fitted.matrix)
    codes = grid.round(weight, scales)
    assert (scales.step[-1] < fitted.step[-1]).all()
    assert torch.equal(grid.pack(codes, scales).decode(), grid.values(codes, scales))


@pytest.mark.parametrize("name", FORMATS)
def test_what_cannot_be_stored_is_refused(name):
    grid, weight = grid_of(name), sample(8, 64)
    scales = grid.fit(weight)
    codes = grid.round(weight, scales)
    for wrong in (codes + 0.01, codes + 3 * grid.highest):
        with pytest.raises(QbenchError, match="cannot store"):
            grid.pack(wrong, scales)
    if grid.scale_dtype != torch.float32:
        with pytest.raises(QbenchError, match="cannot store"):
            grid.pack(codes, Scales(scales.scale * 1.00001, scales.zero, scales.matrix))
    with pytest.raises(QbenchError, match="shapes"):
        grid.pack(codes[None], scales)
    for bad in (torch.nan, torch.inf):
        weight[5, 5] = bad
        with pytest.raises(QbenchError, match="NaN"):
            grid.pack(grid.round(weight, grid.fit(weight)), grid.fit(weight))
    weight[5, 5] = torch.nan
    with pytest.raises(QbenchError, match="NaN"):
        grid.pack(grid.round(weight, scales), scales)


@pytest.mark.parametrize("name", ["q4_k", "q8_0", "ggml_mxfp4", "f16", "bf16"])
def test_other_formats_have_no_grid(name):
    assert grid_of(name) is None
