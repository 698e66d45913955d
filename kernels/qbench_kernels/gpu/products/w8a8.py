"""W8A8 on a GPU: encodes the tokens, then multiplies by whichever variant is the fastest for the shape."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qbench_kernels.compat import fp8_matmul, int8_matmul
from qbench_kernels.gpu import tuning
from qbench_kernels.gpu.encoding.encode_bytes import encode_tokens, row_tile
from qbench_kernels.gpu.encoding.encode_sample import sample
from qbench_kernels.gpu.launch import Bound, Launch, forms
from qbench_kernels.gpu.products import w8a8_kernels
from qbench_kernels.gpu.trust import trusted
from qbench_kernels.reference import w8a8 as reference

_FIRST_WITH_FP8 = (8, 9)
_RESCALED_ROWS = 2048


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
    fixed = tokens, rows, cols, *tile[:3], codes == torch.int8 and cols > w8a8_kernels.INT32_SPAN
    options: dict[str, Any] = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": False}
    return Launch(w8a8_kernels.multiply, device, grid, *fixed, **options)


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
    w8a8_kernels.rescale[(tokens * -(-rows // _RESCALED_ROWS),)](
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
        elif data.dtype == torch.int8 and tokens > 16 and cols <= w8a8_kernels.INT32_SPAN:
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
