"""Runs `qbench export`, `qbench gguf convert` and `qbench gguf imatrix`. A worker does the writing."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

from qbench.artifacts.models import ModelRef, fetcher, locate
from qbench.data.hub import Hub
from qbench.data.prompts import has_prompts
from qbench.execute.replies import Replier
from qbench.export import AUTO, Conversion, Output, Written
from qbench.protocols.backend import inspect_cell
from qbench.runtimes.converter.running import converter_for
from qbench.standalone.models import load_options, start_worker, with_workload
from qbench.standalone.request import Request, as_flags, read_option, text_file
from qbench.store.cache import Cache
from qbench.store.suite_schema import USUAL_CONTEXT, Calibration
from qbench.suite.workloads import cell_of
from qbench.workers.calls import LazyModule
from qbench.workloads.registry import workload_name
from qbench_quantizers.common.atomic import atomic_output
from qbench_quantizers.common.devices import parse_device
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.common.files import check_output, user_path
from qbench_quantizers.export.destinations import check_destination, export_folder
from qbench_quantizers.formats.base import GGUF
from qbench_quantizers.planning.scheme import Scheme, for_onnx

if TYPE_CHECKING:
    from qbench.export import onnx
    from qbench.export import worker as in_worker
else:
    onnx, in_worker = LazyModule("qbench.export.onnx"), LazyModule("qbench.export.worker")

_TYPES = ("f16", "bf16", "f32", AUTO)


def export_checkpoint(request: Request, output: Output, show: Callable[[str], None]) -> Written:
    """Quantizes a causal language model, and writes it as a folder or a GGUF file."""
    text = request.calibration and request.calibration.text
    file = text_file(text) if isinstance(text, str) else None
    inputs = [request.model.folder, request.scheme.path, request.suite, file and request.folder / file]
    replaces = check_destination(output.path, output.target, [one for one in inputs if one], output.overwrite)
    fetch = fetcher(request.model, request.trust_remote_code)
    # A worker that is killed cannot clean up, so this process owns the partly written folder.
    destination = nullcontext(output.path.absolute()) if output.target == GGUF else export_folder(output.path)
    with destination as partial, start_worker(request.model) as worker:
        exporter = worker.create(in_worker.Exporter, fetch(False), request, output, replaces, progress=show)
        show("loading")
        try:
            return exporter.write(fetch(True), partial, progress=show)
        except QbenchError as error:
            raise QbenchError(str(error).replace(str(partial), output.name)) from None


def convert_to_gguf(model: ModelRef, out: str, asked: Conversion, show: Callable[[str], None]) -> Written:
    """Writes a checkpoint as a GGUF file of floats, by llama.cpp's converter if qbench lacks the architecture."""
    if asked.type.lower() not in _TYPES:
        raise QbenchError(
            f'--outtype: "{asked.type}" is not one of {", ".join(_TYPES)}. `qbench gguf quantize` makes the others.'
        )
    check_output(path := user_path(out))
    asked, fetch = asked._replace(type=asked.type.lower()), fetcher(model, asked.trust_remote_code)
    config_folder = fetch(False)
    with at(model.path):
        converter = converter_for(config_folder, Cache(), asked.converter)
        if converter and not asked.tokenizer:
            raise QbenchError("--no-tokenizer: llama.cpp's converter always writes one. Remove the option.")
    # A worker that is killed cannot clean up after the converter, so this process owns the partly written file.
    with atomic_output(path) if converter else nullcontext(path) as target, start_worker(model) as worker:
        if model.folder is None and not converter:  # before gigabytes are downloaded
            worker.call(in_worker.check_convertible, config_folder, tokenizer=asked.tokenizer)
        show("loading")
        worker.call(in_worker.check_apart, path.absolute(), folder := fetch(True))
        arguments = (folder, target.absolute(), asked, model.name, converter)
        return worker.call(in_worker.write_gguf, *arguments, progress=lambda done: show(f"converting {done:.0%}"))


def measure_imatrix(
    model: ModelRef,
    out: str,
    text: str,
    context: int | None,
    chunks: int | None,
    process_output: bool,
    parse_special: bool,
    device: str,
    show: Callable[[str], None],
) -> Written:
    """Writes an importance matrix, measured on the first `chunks` windows of a text."""
    check_output(user_path(out), [user_path(text)])
    device, fetch = parse_device(device), fetcher(model)
    content = read_option("--text", text, tokens := chunks and chunks * (context or USUAL_CONTEXT), calibration=True)
    with start_worker(model) as worker:
        if has_prompts(content):
            section = Calibration.model_construct(tokens=tokens or sys.maxsize, context=context)
            replier = Replier(Cache(), device, False, lambda: nullcontext(worker), show)
            with as_flags("calibration"):
                content = replier.answered(locate(model, Cache(), Hub()), content, section)
        calibrator = worker.create(in_worker.Calibrator, fetch(False), content, context, chunks, parse_special, device)
        show("loading")
        arguments = (fetch(True), user_path(out).absolute(), text, process_output)
        return calibrator.write(*arguments, progress=lambda done: show(f"calibrating {done:.0%}"))


def export_onnx(request: Request, workload: str | None, output: Output, show: Callable[[str], None]) -> Written:
    from qbench_quantizers.onnx.graph import files  # onnx is slow to import

    ref, trust, path = request.model, request.trust_remote_code, output.path
    scheme = request.scheme if ref.file else for_onnx(request.scheme)
    originals = files.read_model(ref.folder / ref.file).files if ref.folder and ref.file else []
    files.check_destination(path, [*originals, *filter(None, [request.suite])])
    if path.exists() and path.suffix.lower() != ".onnx":
        raise QbenchError(f"{path}: this is not an ONNX file, so an export does not replace it. Choose another name.")
    if not output.overwrite and (taken := next((one for one in (path, files.side_file(path)) if one.exists()), None)):
        raise QbenchError(f"{taken}: it already exists. Choose another name, or pass --overwrite to replace it.")
    with at("--workload"):
        ref = ref if workload is None else replace(ref, workload=workload_name(workload))
    # To name a workload is to ask for that part of the checkpoint alone.
    is_named = bool(ref.workload or ref.file or ref.function)
    with start_worker(ref) as worker:
        head = None if is_named else worker.call(onnx.head_class, fetcher(ref, trust)(False))
        ref = _checked_for_onnx(ref if head else with_workload(ref, worker, trust), scheme)
        if ref.workload is not None:  # before the weights are downloaded
            cell = cell_of(ref, scheme.name, scheme)
            scheme = cell.scheme or scheme  # as a suite runs it
            skeleton = worker.create(inspect_cell, cell, load_options(ref, request.access, trust, False))
            skeleton.check_scheme(scheme, None)
        items = worker.call(onnx.item_fingerprints, ref, request.access) if scheme.takes_calibration else None
        setup = load_options(ref, request.access, trust, weights=True)._replace(items=items)
        show("exporting")
        arguments = (setup, scheme, path.absolute(), head, output.partial or is_named, output.resume)
        return worker.call(onnx.write, *arguments, progress=show)


def _checked_for_onnx(ref: ModelRef, scheme: Scheme) -> ModelRef:
    if ref.workload and ref.generates:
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
