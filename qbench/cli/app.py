"""The list of commands, and how their errors are reported. A command imports its work only when it runs."""

import errno
import os
import signal
import sys
import traceback
from typing import Annotated, NoReturn

import typer
from typer import Option

import qbench
from qbench.cli import cache, compare, models, onnx, ship
from qbench.cli.gguf import commands as gguf
from qbench.cli.output import Exit
from qbench.cli.suites import commands as suites
from qbench.compat.typer import usage_error
from qbench.report.text import visible
from qbench_kernels.errors import QbenchError

app = typer.Typer(
    help="Compare quantization schemes on real models and real packed kernels.",
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(gguf.commands, name="gguf")
app.add_typer(onnx.commands, name="onnx")
app.add_typer(cache.commands, name="cache")

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"qbench {qbench.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def _formats() -> None:
    """List the formats and the mixes."""
    from qbench.cli.formats import show_formats

    show_formats()


app.command(short_help="Rank GGUF files, checkpoints, schemes and servers, with no suite.")(compare.compare)
app.command(short_help="Write the best GGUF file or vLLM checkpoint for a size or a KL.")(ship.ship)
app.command()(suites.init)
app.command()(suites.run)
app.command()(models.plan)
app.command(short_help="Rank a scheme's parameters by the damage that each does.")(models.explain)
app.command(short_help="Choose a format for each tensor, within a size or a KL.")(models.search)
app.command(short_help="Write a quantized model as compressed-tensors, GGUF or ONNX.")(models.export)
app.command("formats")(_formats)
app.command(short_help="Print stored results, and write their reports again.")(suites.report)
app.command()(suites.gate)
app.command(short_help="Merge results into a ranked static site.")(suites.leaderboard)


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        code = invoke(sys.argv[1:])
    except OSError:  # the error could not be written either
        code = Exit.USAGE
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # it is still buffered, and Python would try again as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(code)


def invoke(arguments: list[str]) -> int:
    try:
        try:
            _dispatch(arguments)
        finally:
            print(end="", flush=True)  # or a failure would come only as Python exits
    except typer.Exit as finished:
        return int(finished.exit_code)
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return Exit.INTERRUPTED
    except BrokenPipeError:  # the reader, such as `head`, has all it wants
        return Exit.INTERRUPTED
    except Exception as error:
        return _report(error)
    return Exit.PASSED


def _dispatch(arguments: list[str]) -> None:
    if arguments[:2] == ["gguf", "quantize"]:  # it has its own parser, and starts sooner without typer's
        gguf.quantize(arguments[2:])
    else:
        command = typer.main.get_command(app)
        with command.make_context("qbench", arguments or ["--help"]) as context:
            command.invoke(context)


def _report(error: Exception) -> Exit:
    if usage := usage_error(error):
        print(f"error: {visible(usage[0])} See `{usage[1]} --help`.", file=sys.stderr)
    elif isinstance(error, QbenchError):
        print("error: " + "\n".join(map(visible, str(error).splitlines())), file=sys.stderr)
    elif isinstance(error, OSError) and error.errno in _NO_ROOM:
        place = visible(str(error.filename or "the output"))
        print(f"error: cannot write {place}: {error.strerror}. Make room, or write elsewhere.", file=sys.stderr)
    else:
        traceback.print_exc()
        print("This is an internal error: a fault in qbench, not in your input.", file=sys.stderr)
        return Exit.INTERNAL_ERROR
    return Exit.USAGE
