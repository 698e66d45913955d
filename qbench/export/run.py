"""Runs `qbench export`, `qbench gguf convert` and `qbench gguf imatrix`. A worker does the writing."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING

from qbench.artifacts.models import ModelRef, fetcher
from qbench.export.output import Output, Written
from qbench.standalone.models import start_worker
from qbench.standalone.request import Request, read_option, text_file
from qbench.store.suite_schema import USUAL_CONTEXT
from qbench.workers.calls import LazyModule
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.devices import parse_device
from qbench_quantizers.common.files import check_output, user_path
from qbench_quantizers.export.destinations import check_destination, export_folder
from qbench_quantizers.formats.base import GGUF

if TYPE_CHECKING:
    from qbench.export import gguf
    from qbench.export import worker as in_worker
else:
    gguf, in_worker = LazyModule("qbench.export.gguf"), LazyModule("qbench.export.worker")

_TYPES = ("f16", "bf16", "f32")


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
        exporter = worker.create(in_worker.Exporter, fetch(False), request, output, replaces)
        show("loading")
        try:
            return exporter.write(fetch(True), partial, progress=lambda done: show(f"quantizing {done:.0%}"))
        except QbenchError as error:
            raise QbenchError(str(error).replace(str(partial), output.name)) from None


def convert_to_gguf(
    model: ModelRef, out: str, outtype: str, tokenizer: bool, partial: bool, show: Callable[[str], None]
) -> Written:
    """Writes a checkpoint as a GGUF file of floats."""
    if outtype.lower() not in _TYPES:
        raise QbenchError(
            f'--outtype: "{outtype}" is not one of {", ".join(_TYPES)}. `qbench gguf quantize` makes the others.'
        )
    check_output(user_path(out))
    fetch = fetcher(model)
    with start_worker(model) as worker:
        if model.folder is None:  # before gigabytes are downloaded
            worker.call(gguf.check_convertible, fetch(False), tokenizer=tokenizer)
        show("loading")
        arguments = (fetch(True), user_path(out).absolute(), outtype.lower(), tokenizer, partial, model.name)
        return worker.call(gguf.write_model, *arguments, progress=lambda done: show(f"converting {done:.0%}"))


def measure_imatrix(
    model: ModelRef,
    out: str,
    text: str,
    context: int | None,
    chunks: int | None,
    process_output: bool,
    device: str,
    show: Callable[[str], None],
) -> Written:
    """Writes an importance matrix, measured on the first `chunks` windows of a text."""
    check_output(user_path(out), [user_path(text)])
    device, fetch = parse_device(device), fetcher(model)
    content = read_option("--text", text, chunks and chunks * (context or USUAL_CONTEXT), calibration=True)
    with start_worker(model) as worker:
        calibrator = worker.create(gguf.Calibrator, fetch(False), content, context, chunks, device)
        show("loading")
        arguments = (fetch(True), user_path(out).absolute(), text, process_output)
        return calibrator.write(*arguments, progress=lambda done: show(f"calibrating {done:.0%}"))
