"""The `qbench onnx` commands, which quantize, compare and inspect ONNX files, and what they print."""

import json
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from qbench.cli.output import Exit, aligned, print_lines
from qbench.report import text
from qbench_kernels.errors import QbenchError

commands = typer.Typer(help="Quantize, compare and inspect ONNX files.", rich_markup_mode=None)
_Result = dict[str, Any]
_OUTPUT_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "max_abs_error": ("max error", text.significant),
    "relative_error": ("relative error", text.percent),
    "cosine": ("cosine", text.cosine),
    "top1_agreement": ("same top-1", text.percent),
    "equal": ("equal", text.percent),
}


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
        Path | None, Option("-o", "--output", help="Default: model_quantized.onnx. For several models, a folder.")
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
            print(f"error: {text.visible(str(error))}", file=sys.stderr)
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
    return {key: one.split(",") for key, one in (("image_mean", mean), ("image_std", std)) if one is not None}


def info_lines(info: _Result) -> Iterator[str]:
    opsets = ", ".join(f"{domain} {version}" for domain, version in info["opsets"].items())
    sides = f", with {text.listed(info['side_files'], 3)}" if info["side_files"] else ""
    yield f"{info['path']}: {_size(info['bytes'])}{sides}"
    yield f"opset {opsets}; IR version {info['ir_version']}; made by {info['producer'] or 'an unnamed tool'}"
    yield ""
    ends = [(kind, one) for kind in ("input", "output") for one in info[f"{kind}s"]]
    yield from aligned([(kind, one["name"], one["type"], _shape(one["shape"])) for kind, one in ends])
    yield ""
    rows = [
        (name, f"{one['tensors']:,}", f"{one['elements']:,}", _size(one["bytes"]))
        for name, one in info["parameters"].items()
    ]
    yield from aligned([("type", "tensors", "parameters", "size"), *rows], right=(1, 2, 3))
    yield ""
    counts = [(name, f"{count:,}") for name, count in info["operators"].items()]
    yield from aligned([("operator", "nodes"), *counts, ("all", f"{info['nodes']:,}")], right=(1,))


def quantize_lines(result: _Result) -> Iterator[str]:
    source, written, tensors = result["input"], result["output"], result["tensors"]
    packed = [one for one in tensors if one["format"]]
    yield f"{source['path']} -> {text.listed([written['path'], *written['side_files']])}"
    formats = Counter(one["format"] for one in packed)
    rows = [
        ("size", f"{_size(source['bytes'])} -> {_size(written['bytes'])}, {_compression(result['compression'])}"),
        ("coverage", f"{text.percent(result['coverage'])} of parameters, in {len(packed)} of {len(tensors)} tensors"),
        ("formats", "; ".join(f"{count} x {name}" for name, count in formats.most_common())),
        ("weight error", _weight_error(result)),
    ]
    if layers := sum(bool(one["activations"]) for one in tensors):
        rows.append(("activations", f"static uint8, at the inputs of {text.counted(layers, 'weight')}"))
    if source["opset"] != written["opset"]:
        rows.append(("opset", f"{source['opset']} -> {written['opset']}"))
    yield from aligned(rows)

    reasons = defaultdict(list)
    for one in tensors:
        if one["reason"]:
            reasons[one["reason"].partition("; ")[2] if one["format"] else f"skipped: {one['reason']}"].append(one)
    yield from [""] * bool(reasons)
    for reason, some in reasons.items():
        names, count = text.listed([one["name"] for one in some], 2), sum(math.prod(one["shape"]) for one in some)
        yield f"{reason} ({text.counted(count, 'parameter')}): {names}"
    yield ""
    if "reason" in (check := result["check"]):
        yield f"NOT CHECKED: {text.sentence(check['reason'])}"
    else:
        yield f"Against the original in ONNX Runtime, over {text.counted(check['runs'], 'run')} on {check['inputs']}:"
        runs = product(check["optimizer_on"], ("off", "on"))
        yield from _outputs({f"{name}, optimizer {state}": check[f"optimizer_{state}"][name] for name, state in runs})
    yield from _notices(result)


def benchmark_lines(result: _Result) -> Iterator[str]:
    first, second = result["original"], result["quantized"]

    def row(label: str, cell: Callable[[_Result], object], remark: str = "") -> tuple[str, ...]:
        return label, str(cell(first)), str(cell(second)), remark

    speed, counts = _figure(result["speedup"], text.times), (first["operators"], second["operators"])
    changed = [name for name in counts[0] | counts[1] if counts[0].get(name) != counts[1].get(name)]
    rows = [
        row("", lambda side: side["path"]),
        row("size", lambda side: _size(side["bytes"]), _compression(result["compression"])),
        row("latency, ms", lambda side: _figure(side["latency_ms"]), f"speed {speed}"),
        row("peak memory", lambda side: _figure(side["peak_memory_bytes"], _size)),
        row("opset", lambda side: side["opset"]),
        row("nodes", lambda side: side["nodes"]),
        *((f"  {name}", *(str(own.get(name, 0)) for own in counts), "") for name in changed),
    ]
    yield from aligned(rows)
    shapes = ", ".join(f"{name} {_shape(shape)}" for name, shape in result["timed_shapes"].items())
    yield f"Timed on {shapes or 'no input'}. Brackets hold 95% intervals."
    yield ""
    errors = ("mse", "max_abs_error", "sqnr_db")
    rows = [
        (one["name"], _shape(one["shape"]), one["stored_as"], *(_figure(one[key]) for key in errors))
        for one in result["tensors"]
        if one["stored_as"] and one["mse"] != 0
    ]
    if rows:
        yield from aligned([("tensor", "shape", "stored as", "MSE", "max error", "SQNR, dB"), *rows], right=(3, 4, 5))
    same = sum(one["mse"] == 0 for one in result["tensors"])
    yield f"Weight error: {_weight_error(result)}. Unchanged: {text.counted(same, 'tensor')}."
    yield ""
    yield f"Over {text.counted(result['runs'], 'run')} on {result['inputs']}:"
    yield from _outputs(result["outputs"])
    yield from _notices(result)


def _outputs(outputs: dict[str, _Result]) -> Iterator[str]:
    columns = {key: one for key, one in _OUTPUT_COLUMNS.items() if any(key in figures for figures in outputs.values())}
    rows = [
        (name, *(_figure(figures.get(key), show) for key, (_, show) in columns.items()))
        for name, figures in outputs.items()
        if "reason" not in figures
    ]
    if rows:
        yield from aligned([("output", *(title for title, _ in columns.values())), *rows], right=range(1, 6))
    yield from (f"{name}: not compared, as {one['reason']}" for name, one in outputs.items() if "reason" in one)


def _figure(figure: float | _Result | None, show: Callable[[float], str] = text.significant) -> str:
    if not isinstance(figure, dict):
        return "-" if figure is None else show(figure)
    if figure["value"] is None:
        return f"unknown: {figure['reason']}"
    return show(figure["value"]) + (f" [{show(figure['low'])}, {show(figure['high'])}]" if "low" in figure else "")


def _weight_error(result: _Result) -> str:
    if result["weight_mse"] is None:
        return "unknown"
    sqnr = "" if result["weight_sqnr_db"] is None else f", SQNR {result['weight_sqnr_db']:.1f} dB"
    return f"MSE {text.significant(result['weight_mse'])}{sqnr}"


def _compression(ratio: float) -> str:
    return f"{text.times(ratio)} smaller" if ratio >= 1 else f"{text.times(1 / ratio)} larger"


def _notices(result: _Result) -> list[str]:
    return [*[""] * bool(result["notices"]), *(f"note: {text.sentence(one)}" for one in result["notices"])]


def _shape(shape: list[Any] | None) -> str:
    return "any shape" if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def _size(nbytes: float) -> str:
    """Returns a size in the binary units of `ls -h`."""
    unit, scale = next((one for one in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)) if nbytes >= one[1]), ("B", 1))
    return f"{nbytes / scale:.{2 if scale > 1 else 0}f} {unit}"
