"""`qbench gguf convert` and `qbench gguf imatrix`. A worker does the work, so torch stays out of this process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from qbench.cli.options import Context, Device, Model, Revision
from qbench_kernels.errors import QbenchError

if TYPE_CHECKING:
    from qbench.workers.calls import Worker

_WORK = "qbench.export.gguf:"
_TYPES = ("f16", "bf16", "f32")

Out = Annotated[str, Option("-o", "--out", metavar="FILE", help="The file to write.")]


def convert(
    model: Model,
    out: Out,
    outtype: Annotated[str, Option(metavar="TYPE", help="The matrices' type: f16, bf16 or f32.")] = "f16",
    no_tokenizer: Annotated[bool, Option("--no-tokenizer", help="Write a file that takes only token ids.")] = False,
    partial: Annotated[
        bool, Option("--partial", help="Leave out what the model does not run, such as a head.")
    ] = False,
    revision: Revision = None,
) -> None:
    """Write a GPT-2, Llama, Mistral, Qwen2 or Qwen3 checkpoint as a GGUF file."""
    from qbench.report.text import size
    from qbench_quantizers.common.files import user_path

    if (type := outtype.lower()) not in _TYPES:
        raise QbenchError(
            f'--outtype: "{outtype}" is not one of {", ".join(_TYPES)}. `qbench gguf quantize` makes the others.'
        )
    path = _output(out)
    with working(model, revision) as (worker, name, fetch):
        if not user_path(model).is_dir():  # before gigabytes are downloaded
            worker.request(_WORK + "check_model", fetch(False), not no_tokenizer)
        with status("converting") as progress:
            arguments = (fetch(True), path, type, not no_tokenizer, partial, name)
            done = worker.request(_WORK + "write_model", *arguments, progress=progress)
    contents = f"{done['architecture']}, {done['parameters']:,} parameters in {done['tensors']} tensors"
    finish(f"Wrote {out}: {contents}, {type.upper()}, {size(done['nbytes'])}.", done["notices"])


def imatrix(
    model: Model,
    text: Annotated[str, Option(metavar="FILE", help="The calibration text, or builtin:python-docs.")],
    out: Out = "imatrix.gguf",
    context: Context = None,
    chunks: Annotated[int | None, Option(metavar="N", min=1, help="Use only the first N windows.")] = None,
    process_output: Annotated[bool, Option("--process-output", help="Measure output.weight too.")] = False,
    device: Device = "auto",
    revision: Revision = None,
) -> None:
    """Measure an importance matrix on a text, for `qbench gguf quantize` or llama-quantize."""
    from qbench.cli.texts import read_option
    from qbench.report.text import counted
    from qbench.store.suite_schema import USUAL_CONTEXT
    from qbench_quantizers.common.devices import parse_device
    from qbench_quantizers.common.files import user_path

    path, device = _output(out, user_path(text)), parse_device(device)
    content = read_option("--text", text, chunks and chunks * (context or USUAL_CONTEXT), calibration=True)
    with working(model, revision) as (worker, _, fetch):
        worker.request(_WORK + "Calibrator", fetch(False), content, context, chunks, device)
        with status("calibrating") as progress:
            done = worker.request("write", fetch(True), path, text, process_output, progress=progress)
    windows = f"{counted(done['windows'], 'window')} of {done['context']} tokens"
    finish(f"Wrote {out}: the importance of {done['entries']} weights, from {windows}.", done["notices"])


def _output(out: str, *inputs: Path) -> Path:
    from qbench_quantizers.common.files import check_output, user_path

    check_output(user_path(out), inputs)
    return user_path(out).absolute()


@contextmanager
def working(
    model: str, revision: str | None, trust_remote_code: bool = False
) -> Iterator[tuple["Worker", str, Callable[[bool], Path]]]:
    """A worker, the model's name, and a function that gives its folder with or without the weights."""
    from qbench.artifacts.models import fetcher, model_ref

    ref = model_ref(model, Path(), revision=revision)
    with worker_for(model) as worker:
        yield worker, ref.name, fetcher(ref, trust_remote_code)


@contextmanager
def worker_for(model: str) -> Iterator["Worker"]:
    from qbench.suite.load import at
    from qbench.workers.client import ForkServer, WorkerDiedError, WorkerError

    with ForkServer() as server, at(model):
        try:
            with server.fork() as worker:
                yield worker
        except WorkerDiedError as error:
            raise QbenchError(f"{error}. Nothing was written.") from None
        except WorkerError as error:
            error.add_note(error.detail)
            raise


@contextmanager
def status(doing: str, first: str = "loading") -> Iterator[Callable[[float], None]]:
    from qbench.cli.progress import Progress, make_console

    line = Progress(make_console())
    line.activity(first)
    try:
        yield lambda share: line.activity(f"{doing} {share:.0%}")
    finally:
        line.clear()


def finish(summary: str, notices: Sequence[str]) -> None:
    from qbench.cli.progress import make_console
    from qbench.report.text import sentence, visible

    console = make_console()
    for notice in notices:
        console.print(visible(f"Notice: {sentence(notice)}"), style="yellow")
    console.print(visible(summary))
