"""`qbench.onnx.quantize`: packs a model, checks it beside the original, and chooses where it goes."""

import filecmp
import hashlib
import re
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from qbench.backends.onnxruntime.errors import agreements, weight_errors
from qbench.onnx._arguments import Moments, PathLike, Samples, as_path, feeds_of, whole_number
from qbench.store.cache import Cache, digest
from qbench.store.files import as_argument
from qbench_quantizers.common.atomic import atomic_output
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.common.files import writing
from qbench_quantizers.onnx.graph.files import Model, check_destination, read_model
from qbench_quantizers.onnx.graph.graphs import all_nodes, opset_of
from qbench_quantizers.onnx.graph.rewriting import normalize
from qbench_quantizers.onnx.quantizing.packing import pack, plan_model
from qbench_quantizers.onnx.quantizing.weights import find_weights
from qbench_quantizers.onnx.running.feeds import Feeds
from qbench_quantizers.onnx.running.sessions import RuntimeRefusal, Session
from qbench_quantizers.onnx.running.signature import random_feeds
from qbench_quantizers.plan import Plan
from qbench_quantizers.planning.scheme import KEEP, parse_scheme
from qbench_quantizers.ranges import estimator_name

_RANDOM_FEEDS, _CALIBRATION_FEEDS = 2, 16
_SYMMETRIC = "weights are symmetric, since ONNX Runtime's integer convolution takes no zero point for each channel"
_HELD_OUT_ONE_IN, _MOST_HELD_OUT = 4, 16


def quantize(
    model: PathLike,
    output: PathLike | None = None,
    *,
    bits: int = 8,
    per_channel: bool = False,
    symmetric: bool = False,
    block_size: int | None = None,
    exclude: Iterable[str] | str = (),
    min_elements: int = 0,
    layer_bits: Mapping[str, int] | None = None,
    calibrate: Samples | None = None,
    method: str | None = None,
    inputs: Samples | None = None,
    image_mean: Moments = None,
    image_std: Moments = None,
) -> dict[str, Any]:
    """Writes the model with packed weights, once ONNX Runtime has run it beside the original.

    If the original itself cannot be run, the file is written, and the result's `check` has only a `reason`.
    `output` is a file or a folder. Unless it names the file, another model's output is never replaced.
    """
    path, named = as_path(model, "model"), None if output is None else as_path(output, "output")
    out = _output_path(path, named)
    if block_size is not None and per_channel:
        raise QbenchError("a scale is for a channel or for a block. Keep one of --per-channel and --block-size.")
    if method is not None and calibrate is None:
        raise QbenchError("--method chooses the ranges of activations. Give --calibrate too, or leave it out.")
    ranges = None if method is None else estimator_name(method)
    notices = [_SYMMETRIC] * (calibrate is not None and per_channel and not symmetric)
    block = None if block_size is None else whole_number(block_size, "--block-size", 2)
    scale = "channel" if per_channel else block or "tensor"
    options = f"symmetric={bool(symmetric or notices)},scale={scale}".lower()
    choices = [(f"--exclude {name}", name, KEEP) for name in ([exclude] if isinstance(exclude, str) else exclude)]
    choices += [(f"--layer-bits {name}", name, _format(one, options)) for name, one in (layer_bits or {}).items()]
    format, least = _format(bits, options), whole_number(min_elements, "--min-elements", 0)

    original = read_model(path)
    samples = [as_path(one, "samples") for one in (calibrate, inputs) if isinstance(one, str | Path)]
    check_destination(out, [*original.files, *samples])
    calibration, given = feeds_of(original, image_mean, image_std, calibrate, inputs)
    with at(path):
        planned = _plan(original, format, choices, least)
        packed = original.copy()
        plan = pack(packed, planned, calibration, ranges)
    with atomic_output(out) as draft:
        packed.save(draft)
        del packed
        written = read_model(draft)
        normalize(written.proto)
        size, side_files = written.file_bytes, [str(out.with_name(file.name)) for file in written.files[1:]]
        errors, total = weight_errors(original, written)
        with at(path):
            tried = calibration and replace(calibration, indices=calibration.indices[:_CALIBRATION_FEEDS])
            check = _check(original, draft, given or tried)
            if calibration and not given and "reason" not in check:
                parts = _hold_out(calibration)
                check = _held_out_check(original, planned, *parts, ranges) if parts else _check(original, draft, None)
        if out != named:
            _check_own_output(out, path, draft)
    with suppress(QbenchError):  # The origin is in the cache, so that the file's bytes do not depend on a path.
        Cache().put(_key(out), _origin(out, path))
    notices += [*plan.notices, *(line for feeds in (calibration, given) if feeds for line in feeds.notices)]
    return {
        "input": {"path": str(path), "bytes": original.file_bytes, "opset": opset_of(original.proto)},
        "output": {"path": str(out), "bytes": size, "opset": opset_of(written.proto), "side_files": side_files},
        "compression": original.file_bytes / size,
        "coverage": plan.coverage,
        "bits_per_weight": plan.bits_per_weight,
        "weight_mse": total["mse"],
        "weight_sqnr_db": total["sqnr_db"],
        "tensors": _tensors(plan, errors),
        "check": check,
        "notices": list(dict.fromkeys(notices)),
    }


def _format(bits: object, options: str) -> str:
    if bits not in (4, 8) or isinstance(bits, float):
        raise QbenchError(f"the number of bits is {bits!r}. Give 8 or 4.")
    return f"int{bits}:{options}"


def _plan(model: Model, format: str, choices: list[tuple[str, str, str]], min_elements: int) -> Plan:
    """Plans the model. Each choice, which becomes a rule, is a flag as typed, a name or pattern, and a format."""
    normalize(model.proto)
    graph = model.proto.graph
    names = {weight.label for weight in find_weights(graph)} | {node.name for node in all_nodes(graph) if node.name}

    def in_flags(text: str) -> str:
        text = re.sub(r"rules\[(\d+)\]: [^;]*", lambda found: choices[int(found[1])][0], text)
        return re.sub(r"rules\[(\d+)\](\.match)?", lambda found: choices[int(found[1])][0], text)

    # A name is taken as it is, whatever wildcards it holds.
    rules = [{"match": f"re:{re.escape(one)}" if one in names else one, "weights": to} for _, one, to in choices]
    try:
        scheme = parse_scheme({"weights": format, "head": format, "rules": rules}, format.partition(":")[0])
        plan = plan_model(model, scheme, min_elements)
    except QbenchError as error:
        raise QbenchError(in_flags(str(error))) from None
    entries = (replace(one, reason=in_flags(one.reason)) for one in plan.entries)
    return Plan(tuple(entries), tuple(map(in_flags, plan.notices)))


def _tensors(plan: Plan, errors: Mapping[str, Mapping[str, Any]]) -> list[dict[str, Any]]:
    return [
        {
            "name": entry.name,
            "shape": list(entry.shape),
            "format": entry.format,
            "bytes": entry.nbytes,
            "reason": entry.reason if entry.fell_back or not entry.format else None,
            "activations": entry.activations,
            **(errors[entry.name] if entry.format else {"stored_as": entry.dtype}),
        }
        for entry in plan.entries
    ]


def _held_out_check(original: Model, plan: Plan, rest: Feeds, held: Feeds, ranges: str | None) -> dict[str, Any]:
    """Checks a copy that is calibrated without the samples it is compared on. The written file gets them all."""
    with tempfile.TemporaryDirectory() as folder:
        copy = original.copy()
        pack(copy, plan, rest, ranges)
        copy.save(path := Path(folder, "held_out.onnx"))
        del copy
        return _check(original, path, held)


def _check(original: Model, draft: Path, given: Feeds | None) -> dict[str, Any]:
    """Raises if the new file fails where the original does not."""
    try:
        reference = Session(original.files[0])
    except RuntimeRefusal as error:
        return {"reason": f"ONNX Runtime cannot load the original: {error}"}
    feeds: Any = given
    origin = given.origin if given else "random inputs"
    unknown = None
    try:
        feeds = feeds or random_feeds(original.proto.graph, _RANDOM_FEEDS)
        reference.run(next(iter(feeds)))
    except QbenchError as error:
        if given:
            raise QbenchError(f"the original does not run on {origin}: {str(error).rstrip('.')}.") from None
        unknown = f"the original does not run on random inputs: {str(error).rstrip('.')}. Give real ones with --inputs"
    check: dict[str, Any] = {"inputs": origin, "runs": 0 if unknown else len(feeds)}
    for key, optimize in (("optimizer_off", False), ("optimizer_on", True)):
        where = f"with ONNX Runtime's {key.replace('_', ' ')}, the quantized model"
        try:
            session = Session(draft, optimize=optimize)
            found = agreements((feed, reference.run(feed), session.run(feed)) for feed in ([] if unknown else feeds))
            del session
        except RuntimeRefusal as error:
            raise QbenchError(f"{where} fails, so it was not written: {error}. Try other options.") from None
        if broken := next((name for name, one in found.items() if one.broken), None):
            raise QbenchError(f'{where} returns NaN or Inf in "{broken}", so it was not written. Try more bits.')
        check[key] = {name: one.figures() for name, one in found.items()}
    return {"reason": unknown} if unknown else check


def _hold_out(feeds: Feeds) -> tuple[Feeds, Feeds] | None:
    """Splits feeds into those that calibrate and an evenly spread few to compare on. None: too few differ."""
    digests = [hashlib.sha256(b"".join(values.tobytes() for values in feed.values())).digest() for feed in feeds]
    count = min(-(-len(feeds) // _HELD_OUT_ONE_IN), _MOST_HELD_OUT)
    held = [(2 * number + 1) * len(feeds) // (2 * count) for number in range(count)]
    scored = {digests[index] for index in held}
    kept = [index for index, digest in enumerate(digests) if digest not in scored]
    if not kept:
        return None
    return replace(feeds, indices=kept), replace(feeds, indices=held, origin="held-out calibration data")


def _output_path(model: Path, named: Path | None) -> Path:
    if named is None:
        return Path("model_quantized.onnx")
    return named / f"{model.stem}_quantized.onnx" if named.is_dir() else named


def _check_own_output(out: Path, model: Path, draft: Path) -> None:
    """Refuses to replace a file under a default name, unless it came from this model or equals the new one."""
    if not out.exists() or Cache().get(_key(out)) == _origin(out, model):
        return
    written = [file.name for file in draft.parent.iterdir()]
    if filecmp.cmpfiles(draft.parent, out.resolve().parent, written, shallow=False)[0] != written:
        raise QbenchError(
            f"{out} is there already, and is not known to come from {model}. Name another file with -o, "
            f"or replace it with -o {as_argument(out)}."
        )


def _key(out: Path) -> str:
    return digest("onnx output", str(out.resolve()))


def _origin(out: Path, model: Path) -> list[object]:
    return [str(model.resolve()), (stat := out.stat()).st_size, stat.st_mtime_ns]


def output_folder(models: list[Path], output: Path | None) -> Path:
    """Returns the folder for several models' outputs, after making it and checking that none would clash."""
    folder = output or Path()
    if folder.suffix.lower() == ".onnx" and not folder.is_dir():
        raise QbenchError(f"{folder}: several models cannot go to one file. Name a folder.")
    stems = [model.stem.casefold() for model in models]
    if twice := next((model for model in models if stems.count(model.stem.casefold()) > 1), None):
        raise QbenchError(
            f"{folder / twice.stem}_quantized.onnx: two of the models would be written here. "
            "Quantize them one at a time, with -o."
        )
    with writing(folder):
        folder.mkdir(exist_ok=True)
    for model in models:
        check_destination(_output_path(model, folder), models)
    return folder
