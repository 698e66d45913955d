"""What the `qbench onnx` commands print for people."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from qbench.cli.output import aligned
from qbench.report import text

_Result = dict[str, Any]
_OUTPUT_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "max_abs_error": ("max error", text.significant),
    "relative_error": ("relative error", text.percent),
    "cosine": ("cosine", text.cosine),
    "top1_agreement": ("same top-1", text.percent),
    "equal": ("equal", text.percent),
}


def info_lines(info: _Result) -> Iterator[str]:
    opsets = ", ".join(f"{domain} {version}" for domain, version in info["opsets"].items())
    sides = f", with {text.listed(info['side_files'], 3)}" if info["side_files"] else ""
    yield f"{info['path']}: {_size(info['bytes'])}{sides}"
    yield f"opset {opsets}; IR version {info['ir_version']}; made by {info['producer'] or 'an unnamed tool'}"
    yield ""
    yield from aligned(
        [
            (kind[:-1], one["name"], one["type"], _shape(one["shape"]))
            for kind in ("inputs", "outputs")
            for one in info[kind]
        ]
    )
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
        yield from _outputs(
            {
                f"{name}, optimizer {state}": check[f"optimizer_{state}"][name]
                for name in check["optimizer_on"]
                for state in ("off", "on")
            }
        )
    yield from _notices(result)


def benchmark_lines(result: _Result) -> Iterator[str]:
    first, second = result["original"], result["quantized"]

    def row(label: str, cell: Callable[[_Result], object], remark: str = "") -> tuple[str, ...]:
        return label, str(cell(first)), str(cell(second)), remark

    operators = dict.fromkeys([*first["operators"], *second["operators"]])
    changed = [name for name in operators if first["operators"].get(name) != second["operators"].get(name)]
    yield from aligned(
        [
            row("", lambda side: side["path"]),
            row("size", lambda side: _size(side["bytes"]), _compression(result["compression"])),
            row(
                "latency, ms",
                lambda side: _figure(side["latency_ms"]),
                f"speed {_figure(result['speedup'], text.times)}",
            ),
            row("peak memory", lambda side: _figure(side["peak_memory_bytes"], _size)),
            row("opset", lambda side: side["opset"]),
            row("nodes", lambda side: side["nodes"]),
            *(
                (f"  {name}", *(str(side["operators"].get(name, 0)) for side in (first, second)), "")
                for name in changed
            ),
        ]
    )
    shapes = ", ".join(f"{name} {_shape(shape)}" for name, shape in result["timed_shapes"].items())
    yield f"Timed on {shapes or 'no input'}. Brackets hold 95% intervals."
    yield ""
    rows = [
        (
            one["name"],
            _shape(one["shape"]),
            one["stored_as"],
            *(_figure(one[key]) for key in ("mse", "max_abs_error", "sqnr_db")),
        )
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
