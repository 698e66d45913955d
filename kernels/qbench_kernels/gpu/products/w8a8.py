"""W8A8 on a GPU: encodes the tokens, then multiplies by whichever variant is the fastest for the shape."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qbench_kernels.compat import fp8_matmul, int8_matmul
from qbench_kernels.gpu import tuning
from qbench_kernels.gpu.encoding.encode_bytes import encode_tokens, row_tile
from qbench_kernels.gpu.encoding.encode_sample import sample
from qbench_kernels.gpu.encoding.minifloat import e4m3_as_half, narrowed, widened
from qbench_kernels.gpu.launch import Bound, Launch, forms
from qbench_kernels.gpu.trust import trusted
from qbench_kernels.reference import w8a8 as reference

# A weight reaches -128 and an activation 127, so an int32 holds the sum of this many products.
INT32_SPAN = 1 << 17
_INT32_SPAN = tl.constexpr(INT32_SPAN)
_FIRST_WITH_FP8 = (8, 9)
_RESCALED_ROWS = 2048


@triton.jit
def _finish(
    out: tl.tensor,
    scaled: tl.tensor,
    token_scales: tl.tensor,
    bias: tl.tensor | None,
    token: tl.tensor,
    row: tl.tensor,
    tokens: int,
    rows: int,
) -> None:
    """Stores a tile of sums that already carry the weight's scales. `token` and `row` broadcast to its shape."""
    result = scaled * tl.load(token_scales + token, token < tokens, other=0.0)
    if bias is not None:
        result += widened(tl.load(bias + row, row < rows, other=0.0))
    tl.store(out + token * rows + row, narrowed(result, out.dtype.element_ty), (token < tokens) & (row < rows))


@triton.jit
def _integer_sums(weight_rows: tl.tensor, token_rows: tl.tensor, count: int, COLS: tl.constexpr) -> tl.tensor:
    """The int32 products of the first `count` columns behind pointers [ROWS, 1] and [1, TOKENS]."""
    col = tl.arange(0, COLS)
    sums = tl.zeros((weight_rows.shape[0], token_rows.shape[1]), tl.int32)
    for start in range(0, count, COLS):
        left = tl.load(weight_rows + start + col[None, :], col[None, :] < count - start, other=0)
        right = tl.load(token_rows + start + col[:, None], col[:, None] < count - start, other=0)
        sums = tl.dot(left, right, sums, out_dtype=tl.int32)
    return sums


@triton.jit
def _scaled_float_sums(
    weight_rows: tl.tensor, token_rows: tl.tensor, scales: tl.tensor, count: int, COLS: tl.constexpr
) -> tl.tensor:
    """As `_integer_sums`, for E4M3, and times `scales`. Pointers to uint8 ask for float16 tensor cores."""
    col = tl.arange(0, COLS)
    total = tl.zeros((weight_rows.shape[0], token_rows.shape[1]), tl.float32)
    for start in range(0, count, COLS):
        left = tl.load(weight_rows + start + col[None, :], col[None, :] < count - start, other=0.0)
        right = tl.load(token_rows + start + col[:, None], col[:, None] < count - start, other=0.0)
        if left.dtype == tl.uint8:
            sums = tl.dot(e4m3_as_half(left), e4m3_as_half(right))
        elif COLS > 128:
            sums = tl.dot(left, right, max_num_imprecise_acc=128)
        else:
            sums = tl.dot(left, right)
        # FP8 tensor cores keep about 14 bits of a running sum, so theirs starts afresh at each step. A plain
        # addition here would be folded back into the dot by the compiler.
        total = tl.fma(sums, tl.broadcast_to(scales, sums.shape), total)
    return total


@triton.jit(do_not_specialize=["tokens"])
def multiply(
    out: tl.tensor,
    codes: tl.tensor,
    token_scales: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor | None,
    tokens: int,
    rows: int,
    cols: int,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """One tile of the result. The weight is the left operand, as Hopper's instructions take 64 rows on that side."""
    # Neighbouring programs share weights, so that those are read from memory once.
    token_tiles = tl.cdiv(tokens, TOKENS)
    token = (tl.program_id(0) % token_tiles).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[None, :]
    row = (tl.program_id(0) // token_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    # Past the edge the last row is read again, which spares the loop a mask.
    weight_rows = data + tl.minimum(row, rows - 1) * cols
    token_rows = codes + tl.minimum(token, tokens - 1) * cols
    row_scales = tl.load(scales + row, row < rows, other=0.0)
    if data.dtype.element_ty != tl.int8:
        scaled = _scaled_float_sums(weight_rows, token_rows, row_scales, cols, COLS)
    elif WIDE:
        total = tl.zeros((ROWS, TOKENS), tl.int64)
        for start in range(0, cols, _INT32_SPAN):
            count = tl.minimum(cols - start, _INT32_SPAN)
            total += _integer_sums(weight_rows + start, token_rows + start, count, COLS).to(tl.int64)
        scaled = total.to(tl.float32) * row_scales
    else:
        scaled = _integer_sums(weight_rows, token_rows, cols, COLS).to(tl.float32) * row_scales
    _finish(out, scaled, token_scales, bias, token, row, tokens, rows)


@triton.jit(do_not_specialize=["tokens"])
def rescale(
    out: tl.tensor,
    sums: tl.tensor,
    token_scales: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor | None,
    tokens: int,
    rows: int,
    ROWS: tl.constexpr,
) -> None:
    """The end of `multiply`, for sums [tokens, rows] that another matmul made."""
    row_tiles = tl.cdiv(rows, ROWS)
    token = (tl.program_id(0) // row_tiles).to(tl.int64) + tl.arange(0, 1)
    row = (tl.program_id(0) % row_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    tile = tl.load(sums + token * rows + row, row < rows, other=0).to(tl.float32)
    _finish(out, tile * tl.load(scales + row, row < rows, other=0.0), token_scales, bias, token, row, tokens, rows)


class Operands(NamedTuple):
    """Contiguous tensors. The codes have the dtype that the tensor cores are to read, or uint8 to be widened."""

    codes: Tensor  # [tokens, cols]
    token_scales: Tensor  # float32 [tokens]
    data: Tensor  # [rows, cols]
    scales: Tensor  # float32 [rows]
    bias: Tensor | None
    dtype: torch.dtype  # the result's

    def result(self) -> Tensor:
        return torch.empty((self.codes.shape[0], self.data.shape[0]), dtype=self.dtype, device=self.data.device)


class Tile(NamedTuple):
    """The Triton matmul with one shape of tile."""

    rows: int
    tokens: int
    cols: int
    warps: int
    stages: int

    def __call__(self, operands: Operands) -> Tensor:
        out = operands.result()
        tensors = out, *operands[:5]
        _bound(self, out.device, *out.shape, operands.data.shape[1], operands.data.dtype, forms(*tensors))(*tensors)
        return out


@functools.lru_cache(maxsize=1024)
def _bound(
    tile: Tile, device: torch.device, tokens: int, rows: int, cols: int, codes: torch.dtype, _: object
) -> Launch:
    grid = (-(-rows // tile.rows) * -(-tokens // tile.tokens),)
    fixed = tokens, rows, cols, *tile[:3], codes == torch.int8 and cols > INT32_SPAN
    options: dict[str, Any] = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": False}
    return Launch(multiply, device, grid, *fixed, **options)


Variant = Tile | Callable[[Operands], Tensor]

# By the most tokens that they serve. The first of each fits the shared memory of every GPU.
TILES = {
    16: (Tile(64, 16, 256, 4, 4), Tile(64, 16, 512, 4, 4), Tile(32, 16, 512, 4, 4)),
    128: (Tile(64, 64, 128, 4, 4), Tile(64, 64, 256, 4, 5)),
    None: (Tile(128, 64, 128, 4, 4), Tile(128, 128, 128, 4, 3), Tile(128, 128, 256, 8, 3), Tile(256, 128, 128, 8, 4)),
}


def _rescaled(sums: Tensor, operands: Operands) -> Tensor:
    out = operands.result()
    tokens, rows = out.shape
    rescale[(tokens * -(-rows // _RESCALED_ROWS),)](
        out,
        sums.contiguous(),
        operands.token_scales,
        operands.scales,
        operands.bias,
        tokens,
        rows,
        _RESCALED_ROWS,
        enable_fp_fusion=False,
    )
    return out


def int_mm(operands: Operands) -> Tensor:
    return _rescaled(int8_matmul(operands.codes, operands.data.T), operands)


def scaled_mm(operands: Operands) -> Tensor:
    return _rescaled(fp8_matmul(operands.codes, operands.data.T, operands.scales.new_ones(())), operands)


@functools.cache
def code_dtype(kind: str, device: torch.device) -> torch.dtype:
    """How the matmul reads codes of `kind` on `device`."""
    if kind == "fp8" and (device.type != "cuda" or torch.cuda.get_device_capability(device) < _FIRST_WITH_FP8):
        return torch.uint8
    return reference.CODE_DTYPES[kind]


def path(kind: str, dtype: torch.dtype, cols: int, device: torch.device) -> str | None:
    """The name of what `bind` gives, or None where it gives way to the reference."""
    with torch.cuda.device(device if device.type == "cuda" else -1):
        multiplies = all(_trusted(tiles[0], kind, dtype, None, device) for tiles in TILES.values())
        if not (multiplies and _encoder_trusted(kind, dtype, cols, device)):
            return None
    return f"w8a8 on {'float16' if code_dtype(kind, device) == torch.uint8 else kind} tensor cores"


def bind(
    x: Tensor, kind: str, data: Tensor, scales: Tensor, bias: Tensor | None, scale: Tensor | None = None
) -> Bound | None:
    """The reference's `linear` for inputs like x [..., cols], or None if the kernels are not to be trusted here."""
    cols, device, shape = x.shape[-1], x.device, (*x.shape[:-1], len(data))
    tokens = x.numel() // cols

    def sound(variant: Variant) -> bool:
        return _trusted(variant, kind, x.dtype, None if bias is None else bias.dtype, device)

    with torch.cuda.device_of(x):
        if not _encoder_trusted(kind, x.dtype, cols, device):
            return None
        operands = prepare(x.reshape(tokens, cols), kind, data, scales, bias, scale)
        offered = variants(operands)
        first = next(iter(offered.values()))
        if not sound(first):
            return None
        # Other tiles are checked only once chosen. Torch's matmuls are checked first, as a build may lack them.
        calls = {
            name: functools.partial(variant, operands)  # type: ignore[misc, arg-type]
            for name, variant in offered.items()
            if isinstance(variant, Tile) or sound(variant)
        }
        key = f"w8a8 {kind} {x.dtype} {1 << (tokens - 1).bit_length()}x{data.shape[0]}x{cols}"
        chosen = offered[tuning.best(key, device, calls)]
        multiply, weight = chosen if sound(chosen) else first, operands[2:4]

    def product(x: Tensor, bias: Tensor | None) -> Tensor:
        codes, token_scales = _encoded(x.reshape(tokens, cols), kind, scale)
        return multiply(Operands(codes, token_scales, *weight, _plain(bias), x.dtype)).view(shape)

    return product


def variants(operands: Operands) -> dict[str, Variant]:
    """The matmuls that are worth timing on these operands, by name."""
    data, tokens = operands.data, operands.codes.shape[0]
    rows, cols = data.shape
    offered: list[Variant] = [*next(tiles for most, tiles in TILES.items() if most is None or tokens <= most)]
    if data.is_cuda and rows % 16 == cols % 16 == data.data_ptr() % 16 == 0:
        if data.dtype == torch.float8_e4m3fn:
            offered.append(scaled_mm)
        elif data.dtype == torch.int8 and tokens > 16 and cols <= INT32_SPAN:
            offered.append(int_mm)
    return {_name(variant): variant for variant in offered}


def prepare(
    x: Tensor, kind: str, data: Tensor, scales: Tensor, bias: Tensor | None, scale: Tensor | None = None
) -> Operands:
    """Encodes the tokens of x, and views the weight's planes as the numbers that they hold."""
    if not scales.is_contiguous() or scales.storage_offset() % 4 or scales.data_ptr() % 4:
        scales = scales.clone(memory_format=torch.contiguous_format)
    weight = data.contiguous().view(code_dtype(kind, x.device)), scales.view(-1).view(torch.float32)
    return Operands(*_encoded(x, kind, scale), *weight, _plain(bias), x.dtype)


def _encoded(x: Tensor, kind: str, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    if scale is None:
        codes, token_scales = encode_tokens(x.resolve_neg().contiguous(), kind)
    else:
        codes, token_scales = reference.encode_tokens(x, kind, scale)
    return codes.view(code_dtype(kind, x.device)), token_scales


def _plain(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.resolve_neg().contiguous()


@functools.cache
def _name(variant: Variant) -> str:
    return f"triton {'x'.join(map(str, variant))}" if isinstance(variant, Tile) else f"torch._{variant.__name__}"


def _encoder_trusted(kind: str, dtype: torch.dtype, cols: int, device: torch.device) -> bool:
    step = row_tile(cols)[1]

    def matches() -> bool:
        x = sample(step + 16, dtype)
        pairs = zip(encode_tokens(x.to(device), kind), reference.encode_tokens(x, kind), strict=True)
        return all(torch.equal(found.cpu(), expected) for found, expected in pairs)

    return trusted(f"encoding {dtype} tokens as {kind} in steps of {step}", device, matches)


def _trusted(variant: Variant, kind: str, dtype: torch.dtype, bias: torch.dtype | None, device: torch.device) -> bool:
    name = f"w8a8 {kind} by {_name(variant)} for {dtype} (bias: {bias})"
    return trusted(name, device, lambda: _matches(variant, kind, dtype, bias, device))


def _matches(
    variant: Variant, kind: str, dtype: torch.dtype, bias_dtype: torch.dtype | None, device: torch.device
) -> bool:
    generator = torch.Generator("cpu").manual_seed(0)
    x, weight, offsets = (
        torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        for shape in ((19, 528), (80, 528), (80,))
    )
    x, bias = x.to(dtype), None if bias_dtype is None else offsets.to(bias_dtype)
    data, scales = reference.encode_tokens(weight, kind)
    scales = scales[:, None].view(torch.uint8)
    expected = reference.linear(x, kind, data, scales, bias).float()
    on_device = None if bias is None else bias.to(device)
    found = variant(prepare(x.to(device), kind, data.to(device), scales.to(device), on_device)).cpu().float()
    if kind == "int8":
        return torch.equal(found, expected)
    return bool((found - expected).norm() <= (1e-3 + torch.finfo(dtype).eps / 2) * expected.norm())
