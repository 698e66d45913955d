"""`qbench.onnx.info` describes a file, and `qbench.onnx.benchmark` compares two."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

from qbench.backends.onnxruntime.errors import agreements, weight_errors
from qbench.onnx._arguments import Moments, PathLike, Samples, as_path, feeds_of, whole_number
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.onnx.graph.files import Model, nbytes, read_model, type_name
from qbench_quantizers.onnx.graph.graphs import all_nodes, all_tensors, operator, opset_of
from qbench_quantizers.onnx.graph.rewriting import normalize
from qbench_quantizers.onnx.quantizing.weights import find_weights
from qbench_quantizers.onnx.running.sessions import Feed, RuntimeRefusal, Session
from qbench_quantizers.onnx.running.signature import Port, inputs_of, port, random_feeds

_SIDES = ("original", "quantized")
_RANDOM_FEEDS = 8


def info(model: PathLike) -> dict[str, Any]:
    """A file's opset, inputs, outputs, operators, and stored values by type. Side files are not read."""
    path = as_path(model, "model")
    read = read_model(path)
    with at(path):
        return _describe(read)


def _describe(model: Model) -> dict[str, Any]:
    proto = model.proto
    nodes = [*all_nodes(proto.graph), *(node for function in proto.functions for node in function.node)]
    types: dict[str, Counter[str]] = {}
    for tensor in all_tensors(proto):
        counts = types.setdefault(type_name(tensor.data_type), Counter())
        counts.update(tensors=1, elements=math.prod(tensor.dims), bytes=nbytes(tensor))
    return {
        "path": str(model.files[0]),
        "side_files": [str(file) for file in model.files[1:]],
        "bytes": model.file_bytes,
        "producer": f"{proto.producer_name} {proto.producer_version}".strip(),
        "ir_version": proto.ir_version,
        "opset": opset_of(proto),
        "opsets": {one.domain or "ai.onnx": one.version for one in proto.opset_import},
        "inputs": [_port(one) for one in inputs_of(proto.graph)],
        "outputs": [_port(port(one)) for one in proto.graph.output],
        "nodes": len(nodes),
        "operators": dict(Counter(map(operator, nodes)).most_common()),
        "parameters": {name: dict(one) for name, one in sorted(types.items(), key=lambda item: -item[1]["bytes"])},
    }


def _port(one: Port) -> dict[str, Any]:
    return {"name": one.name, "type": one.type, "shape": None if one.shape is None else list(one.shape)}


def benchmark(
    original: PathLike,
    quantized: PathLike,
    *,
    inputs: Samples | None = None,
    rounds: int = 12,
    threads: int | None = None,
    image_mean: Moments = None,
    image_std: Moments = None,
) -> dict[str, Any]:
    """Compares two files' structure, size, weights, outputs, latency and memory. The first feed is the one timed."""
    from qbench.onnx import _figures  # scipy is slow to import, and the other commands do without

    paths = [as_path(original, "original"), as_path(quantized, "quantized")]
    rounds = whole_number(rounds, "--rounds", _figures.MIN_ROUNDS)
    threads = 0 if threads is None else whole_number(threads, "--threads", 1)
    models = [read_model(path) for path in paths]
    sides = dict(zip(_SIDES, map(_describe, models), strict=True))
    _check_ports(*sides.values())
    (given,) = feeds_of(models[0], image_mean, image_std, inputs)
    for path, model in zip(paths, models, strict=True):
        with at(path):
            normalize(model.proto)
    errors, total = weight_errors(*models)
    shapes = {weight.label: list(weight.shape) for weight in find_weights(models[0].proto.graph)}
    try:
        feeds = given or random_feeds(models[0].proto.graph, _RANDOM_FEEDS)
    except QbenchError as error:
        raise QbenchError(f"{paths[0]}: {error} Give real inputs with --inputs.") from None
    del models, model

    first, origin = next(iter(feeds)), given.origin if given else "random inputs"
    sessions = [_started(path, threads, first, origin) for path in paths]
    found = agreements((feed, *(session.run(feed, sessions[0].outputs) for session in sessions)) for feed in feeds)  # type: ignore[misc]
    latencies, speedup = _figures.latency(sessions, first, rounds)
    del sessions
    for side, path, latency in zip(sides.values(), paths, latencies, strict=True):
        side["latency_ms"], side["peak_memory_bytes"] = latency, _figures.peak_memory(path, threads, first)
    notices = list(given.notices if given else ())
    if lost := [name for name, row in errors.items() if row["stored_as"] is None]:
        notices.append(
            f"{len(lost)} tensors, such as {lost[0]}, were not found in the quantized file, and have no error"
        )
    return {
        **sides,
        "compression": sides["original"]["bytes"] / sides["quantized"]["bytes"],
        "speedup": speedup,
        "weight_mse": total["mse"],
        "weight_sqnr_db": total["sqnr_db"],
        "tensors": [{"name": name, "shape": shapes[name], **row} for name, row in errors.items()],
        "inputs": origin,
        "runs": len(feeds),
        "timed_shapes": {name: list(value.shape) for name, value in first.items()},
        "outputs": {name: _figures.agreement(one) for name, one in found.items()},
        "notices": notices,
    }


def _check_ports(first: dict[str, Any], second: dict[str, Any]) -> None:
    for kind in ("inputs", "outputs"):
        ours, theirs = (sorted(port["name"] for port in side[kind]) for side in (first, second))
        if ours != theirs:
            raise QbenchError(
                f"the {kind} of {first['path']} are {ours}, and those of {second['path']} are {theirs}. "
                "Name a model and its quantized form."
            )


def _started(path: Path, threads: int, feed: Feed, origin: str) -> Session:
    try:
        session = Session(path, threads=threads)
    except RuntimeRefusal as error:
        raise QbenchError(f"{path}: ONNX Runtime cannot load it: {error}.") from None
    try:
        session.run(feed)
    except RuntimeRefusal as error:
        raise QbenchError(f"{path}: it does not run on {origin}: {error}. Give others with --inputs.") from None
    return session
