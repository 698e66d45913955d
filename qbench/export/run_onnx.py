"""Runs `qbench export --to onnx`. A worker does the writing."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from qbench.artifacts.models import ModelRef, fetcher
from qbench.export.output import Output, Written
from qbench.protocols.backend import inspect_cell
from qbench.standalone.models import start_worker
from qbench.standalone.request import Request
from qbench.standalone.workloads import load_options, with_workload
from qbench.store.results import SEQ2SEQ
from qbench.suite.workloads import cell_of
from qbench.workers.calls import LazyModule
from qbench.workloads.registry import workload_name
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.onnx.graph.files import check_destination, read_model, side_file
from qbench_quantizers.planning.scheme import Scheme, for_onnx

if TYPE_CHECKING:
    from qbench.export import onnx as in_worker
else:
    in_worker = LazyModule("qbench.export.onnx")


def export_onnx(request: Request, workload: str | None, output: Output, show: Callable[[str], None]) -> Written:
    ref, trust, path = request.model, request.trust_remote_code, output.path
    scheme = request.scheme if ref.file else for_onnx(request.scheme)
    originals = read_model(ref.folder / ref.file).files if ref.folder and ref.file else []
    check_destination(path, [*originals, *filter(None, [request.suite])])
    if path.exists() and path.suffix.lower() != ".onnx":
        raise QbenchError(f"{path}: this is not an ONNX file, so an export does not replace it. Choose another name.")
    if not output.overwrite and (taken := next((one for one in (path, side_file(path)) if one.exists()), None)):
        raise QbenchError(f"{taken}: it already exists. Choose another name, or pass --overwrite to replace it.")
    with at("--workload"):
        ref = ref if workload is None else replace(ref, workload=workload_name(workload))
    # To name a workload is to ask for that part of the checkpoint alone.
    is_named = bool(ref.workload or ref.file or ref.function)
    with start_worker(ref) as worker:
        head = None if is_named else worker.call(in_worker.head_class, fetcher(ref, trust)(False))
        ref = _checked(ref if head else with_workload(ref, worker, trust), scheme)
        if ref.workload is not None:  # before the weights are downloaded
            cell = cell_of(ref, scheme.name, scheme)
            scheme = cell.scheme or scheme  # as a suite runs it
            worker.create(inspect_cell, cell, load_options(ref, request.access, trust, False)).check_scheme(
                scheme, None
            )
        items = worker.call(in_worker.item_fingerprints, ref, request.access) if scheme.takes_calibration else None
        setup = load_options(ref, request.access, trust, weights=True)._replace(items=items)
        show("exporting")
        return worker.call(in_worker.write, setup, scheme, path.absolute(), head, output.partial or is_named)


def _checked(ref: ModelRef, scheme: Scheme) -> ModelRef:
    if ref.workload == SEQ2SEQ:
        raise QbenchError(
            "an encoder-decoder model is several graphs in ONNX. Export them yourself, then use `qbench onnx quantize`."
        )
    if scheme.takes_calibration and ref.workload is None and not (ref.file or ref.function):
        raise QbenchError(
            f'"{scheme.name}" calibrates, and a model that scores each token is exported to ONNX without calibration. '
            "Use a scheme that needs none, or another target."
        )
    if scheme.takes_calibration and ref.data is None:
        raise QbenchError(
            f'"{scheme.name}" calibrates on the model\'s `data`. Declare both in a suite, and name the scheme as '
            "SUITE::NAME. Or use `qbench onnx quantize --calibrate`."
        )
    if ref.workload is None and ref.function:
        raise QbenchError("a function does not say what its model takes. Name that with --workload.")
    # Without calibration, nothing of a file's workload is used.
    return replace(ref, workload=ref.workload or "embeddings") if ref.file else ref
