"""The `qbench onnx` commands and their options."""

import json
import sys
from collections.abc import Callable, Iterable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from qbench.cli.onnx.text import benchmark_lines, info_lines, quantize_lines
from qbench.cli.output import Exit, print_lines
from qbench.report.text import visible
from qbench_kernels.errors import QbenchError

commands = typer.Typer(help="Quantize, compare and inspect ONNX files.", rich_markup_mode=None)


class Style(StrEnum):
    HUMAN = "human"
    JSON = "json"


Format = Annotated[Style, Option("--format", case_sensitive=False, help="How to print the result.")]
Inputs = Annotated[
    Path | None,
    Option(metavar="DATA", help="Samples to compare the outputs on: .npy, .npz or an image folder. Default: random."),
]
Mean = Annotated[str | None, Option(metavar="R,G,B", help="Subtracted from pixels of 0 to 1. Default: ImageNet's.")]
Std = Annotated[str | None, Option(metavar="R,G,B", help="Pixels are then divided by it. Default: ImageNet's.")]


@commands.command(short_help="Pack a model's weights, and run the result beside the original.")
def quantize(
    models: Annotated[list[Path], Argument(help="One or more .onnx files.")],
    output: Annotated[
        Path | None,
        Option("-o", "--output", help="Default: model_quantized.onnx. For several models, a folder."),
    ] = None,
    bits: Annotated[int, Option("-b", "--bits", metavar="8|4", help="Bits for each weight.")] = 8,
    per_channel: Annotated[bool, Option("--per-channel", help="A scale for each output channel.")] = False,
    symmetric: Annotated[bool, Option("--symmetric", help="No zero points.")] = False,
    block_size: Annotated[int | None, Option(metavar="N", help="A scale for each N weights of a channel.")] = None,
    exclude: Annotated[
        list[str] | None, Option(metavar="NAME", help="Keep float: a tensor, a node or a pattern. Repeatable.")
    ] = None,
    min_elements: Annotated[int, Option(metavar="N", help="Keep smaller tensors float.")] = 0,
    layer_bits: Annotated[list[str] | None, Option(metavar="NAME=BITS", help="Other bits for it. Repeatable.")] = None,
    calibrate: Annotated[
        Path | None, Option(metavar="DATA", help="Quantize activations too, on a .npy, a .npz or an image folder.")
    ] = None,
    method: Annotated[
        str | None, Option(metavar="NAME", help="Their ranges: minmax (default), smoothed, percentile, mse, entropy.")
    ] = None,
    inputs: Inputs = None,
    image_mean: Mean = None,
    image_std: Std = None,
    style: Format = Style.HUMAN,
) -> None:
    """Pack a model's weights behind DequantizeLinear, then run it beside the original in ONNX Runtime."""
    import qbench.onnx
    from qbench.onnx._quantize import output_folder

    options: dict[str, Any] = {"bits": bits, "per_channel": per_channel, "symmetric": symmetric}
    options |= {"block_size": block_size, "exclude": exclude or (), "min_elements": min_elements}
    options |= {"layer_bits": _layer_bits(layer_bits or ()), "calibrate": calibrate, "method": method}
    options |= {"inputs": inputs, **_moments(image_mean, image_std)}
    results, code, out = [], Exit.PASSED, output if len(models) == 1 else output_folder(models, output)
    for model in models:
        try:
            results.append(qbench.onnx.quantize(model, out, **options))
        except QbenchError as error:
            if len(models) == 1:
                raise
            print(f"error: {visible(str(error))}", file=sys.stderr)
            results.append({"input": {"path": str(model)}, "error": str(error)})
            code = Exit.USAGE
            continue
        code = max(code, Exit.FAILED if "reason" in results[-1]["check"] else Exit.PASSED)
        if style == Style.HUMAN:
            _show(results[-1], style, lambda result: [*[""] * (len(results) > 1), *quantize_lines(result)])
    if style == Style.JSON:
        _show(results if len(models) > 1 else results[0], style, list)
    raise typer.Exit(code)


@commands.command()
def benchmark(
    original: Annotated[Path, Argument(help="The float model.")],
    quantized: Annotated[Path, Argument(help="Its quantized form.")],
    inputs: Inputs = None,
    rounds: Annotated[int, Option(metavar="N", help="Timed turns for each model.")] = 12,
    threads: Annotated[int | None, Option(metavar="N", help="Default: one for each core.")] = None,
    image_mean: Mean = None,
    image_std: Std = None,
    style: Format = Style.HUMAN,
) -> None:
    """Compare two files' size, weights, outputs, latency and memory."""
    import qbench.onnx

    options = {"inputs": inputs, "rounds": rounds, "threads": threads, **_moments(image_mean, image_std)}
    _show(qbench.onnx.benchmark(original, quantized, **options), style, benchmark_lines)


@commands.command()
def info(model: Annotated[Path, Argument(help="An .onnx file.")], style: Format = Style.HUMAN) -> None:
    """List a file's opset, inputs, outputs, operators and parameters."""
    import qbench.onnx

    _show(qbench.onnx.info(model), style, info_lines)


def _show(result: Any, style: Style, lines: Callable[[Any], Iterable[str]]) -> None:

    if style == Style.JSON:
        print(json.dumps(result, indent=2, allow_nan=False))
    else:
        print_lines(lines(result))


def _layer_bits(pairs: Iterable[str]) -> dict[str, int]:
    found: dict[str, int] = {}
    for pair in pairs:
        name, _, bits = pair.rpartition("=")
        if not name or bits.strip() not in ("4", "8"):
            raise QbenchError(f'--layer-bits: "{pair}" is not NAME=8 or NAME=4.')
        if found.setdefault(name, int(bits)) != int(bits):
            raise QbenchError(f'--layer-bits: "{name}" is given both 8 and 4. Keep one.')
    return found


def _moments(mean: str | None, std: str | None) -> dict[str, Any]:
    return {key: text.split(",") for key, text in (("image_mean", mean), ("image_std", std)) if text is not None}
