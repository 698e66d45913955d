"""`qbench export --to onnx`."""

from dataclasses import replace
from pathlib import Path

from qbench.artifacts.models import ModelRef, fetcher
from qbench.cli import checkpoints
from qbench.cli.workloads import setup_for, with_workload
from qbench.data.sources import data_roots
from qbench.protocols.backend import inspect_cell
from qbench.protocols.inputs import ItemsRequest, LoadOptions
from qbench.report.text import size
from qbench.store.results import SEQ2SEQ
from qbench.suite.load import Suite
from qbench.suite.workloads import cell_of
from qbench.workers.calls import Worker
from qbench.workloads.registry import get_workload
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.files import user_path
from qbench_quantizers.onnx.graph.files import check_destination, read_model, side_file
from qbench_quantizers.planning.scheme import Scheme, for_onnx

_WORK = "qbench.export.onnx:"


def export_onnx(
    ref: ModelRef,
    workload: str | None,
    scheme: Scheme,
    suite: Suite | None,
    out: str,
    data_dir: Path | None,
    overwrite: bool,
    partial: bool,
    trust_remote_code: bool,
) -> None:
    path, scheme = user_path(out), scheme if ref.file else for_onnx(scheme)
    originals = read_model(ref.folder / ref.file).files if ref.folder and ref.file else []
    check_destination(path, [*originals, *([suite.path] if suite else [])])
    if path.exists() and path.suffix.lower() != ".onnx":
        raise QbenchError(f"{path}: this is not an ONNX file, so an export does not replace it. Choose another name.")
    if not overwrite and (taken := next((one for one in (path, side_file(path)) if one.exists()), None)):
        raise QbenchError(f"{taken}: it already exists. Choose another name, or pass --overwrite to replace it.")
    roots = data_roots(data_dir, suite.folder if suite else None)
    with checkpoints.worker_for(ref.path) as worker:
        # To name a workload is to ask for that part of the checkpoint alone.
        is_named = bool(workload or ref.workload or ref.file or ref.function)
        head = None if is_named else worker.request(_WORK + "head_class", fetcher(ref, trust_remote_code)(False))
        ref = _checked(ref if head else with_workload(ref, workload, worker, trust_remote_code), scheme)
        setup = setup_for(ref, roots, trust_remote_code, weights=False)
        if ref.workload is not None:  # before the weights are downloaded
            cell = cell_of(ref, scheme.name, scheme)
            scheme = cell.scheme or scheme  # as a suite runs it
            worker.create(inspect_cell, cell, setup).check_scheme(scheme, None)
        items = _items(worker, setup) if scheme.takes_calibration else None
        setup = setup_for(ref, roots, trust_remote_code, weights=True)._replace(items=items)
        with checkpoints.status("exporting"):
            done = worker.request(_WORK + "write", setup, scheme, path.absolute(), head, partial or is_named)
    checkpoints.finish(f"Wrote {out}: {ref.name}::{scheme.name}, {size(done['nbytes'])} of ONNX.", done["notices"])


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


def _items(worker: Worker, setup: LoadOptions) -> list[str]:
    assert setup.ref.data is not None
    request = ItemsRequest(setup.ref.data, get_workload(str(setup.ref.workload)).column)
    prepared = worker.request("qbench.execute.prepare_data:prepare_data", request, setup.access, setup.cache)
    if prepared["unavailable"] is not None:
        raise QbenchError(prepared["unavailable"])
    return list(prepared["content"])
