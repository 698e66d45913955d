"""The commands and their options. Each imports its work only when it runs, so that `--help` is quick."""

import errno
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

import qbench
from qbench.cli import cache, explain, export, gguf, onnx, search
from qbench.cli.exits import Exit
from qbench.cli.options import DataDir, Device, Model, Scheme, TrustRemoteCode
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
_STARTER_MODEL = "HuggingFaceTB/SmolLM2-135M"

ResultsPath = Annotated[Path, Argument(help="A results.json, or its folder.")]
Baseline = Annotated[Path | None, Option(metavar="RESULTS", help="The earlier run that max_regression gates use.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"qbench {qbench.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def init(
    file: Annotated[str, Argument(help="The suite to write.")] = "suite.toml",
    model: Annotated[str, Option("--model", metavar="MODEL", help="A hub id or a folder.")] = _STARTER_MODEL,
) -> None:
    """Write a commented suite to start from."""
    from qbench.cli.starter import write_starter

    write_starter(file, model)


@app.command()
def run(
    suite: Annotated[str, Argument(help="A suite file, or the name of a shipped suite such as llm.")],
    keyword: Annotated[str, Option("-k", metavar="EXPR", help='Select cells by id: -k "gpt2 and not fp8".')] = "",
    exit_first: Annotated[bool, Option("-x", help="Stop at the first cell that does not pass.")] = False,
    last_failed: Annotated[bool, Option("--lf", help="Run the cells that did not pass last time.")] = False,
    collect_only: Annotated[bool, Option("--collect-only", help="Check the suite, and list its cells.")] = False,
    out: Annotated[Path | None, Option(metavar="DIR", help="Where results go. Default: results/<suite>.")] = None,
    data_dir: DataDir = None,
    device: Device = "auto",
    no_cache: Annotated[bool, Option("--no-cache", help="Measure everything again.")] = False,
    baseline: Baseline = None,
    first_baseline: Annotated[
        bool, Option("--first-baseline", help="This run makes the first baseline: skip max_regression, even in CI.")
    ] = False,
    junit_xml: Annotated[Path | None, Option(metavar="FILE", help="Also write the cells as JUnit XML.")] = None,
    executor: Annotated[str, Option(metavar="NAME", help="local or ray.")] = "local",
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Measure every model under every scheme of a suite."""
    from qbench.cli.run import run_suite
    from qbench.execute.engine import Options

    settings = (keyword, last_failed, out, data_dir, device, not no_cache, baseline, executor, trust_remote_code)
    options = Options(*settings, first_baseline=first_baseline, collect_only=collect_only)
    raise typer.Exit(run_suite(suite, options, exit_first=exit_first, junit_xml=junit_xml))


@app.command()
def plan(model: Model, scheme: Scheme, trust_remote_code: TrustRemoteCode = False) -> None:
    """Print each parameter's format, bytes and reason. Loads no weights."""
    from qbench.cli.plan import show_plan

    show_plan(model, scheme, trust_remote_code)


app.command("explain", short_help="Rank a scheme's parameters by the damage that each does.")(explain.explain)
app.command("search", short_help="Choose a format for each tensor, within a size or a KL.")(search.search)
app.command("export", short_help="Write a quantized model as compressed-tensors, GGUF or ONNX.")(export.export)


@app.command()
def formats() -> None:
    """List the formats and the mixes."""
    from qbench.cli.formats import show_formats

    show_formats()


@app.command(short_help="Print stored results, and write their reports again.")
def report(results: ResultsPath) -> None:
    """Print stored results, and write their CSV, Markdown and HTML again."""
    from qbench.cli.stored import rewrite_reports

    rewrite_reports(results)


@app.command()
def gate(results: ResultsPath, baseline: Baseline = None) -> None:
    """Judge stored results by their suite's gates. Loads no model."""
    from qbench.cli.stored import judge

    raise typer.Exit(judge(results, baseline))


@app.command(short_help="Merge results into a ranked static site.")
def leaderboard(
    results: Annotated[list[Path], Argument(help="Any number of results.json files, or their folders.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the site goes.")],
) -> None:
    """Merge results into a ranked static site, with Markdown, CSV and JSON."""
    from qbench.leaderboard.site import PAGE, write_leaderboard
    from qbench.report.text import visible

    board = write_leaderboard(results, out)
    print(visible(f"{board.byline} Wrote {out / PAGE}, and leaderboard.md, .csv and .json beside it."))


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
    from qbench.report.text import visible

    # typer has taken its usage errors from click in some releases and from a private copy in others.
    if callable(describe := getattr(error, "format_message", None)):
        context = getattr(error, "ctx", None)
        print(
            f"error: {visible(describe())} See `{context.command_path if context else 'qbench'} --help`.",
            file=sys.stderr,
        )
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
