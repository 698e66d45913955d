"""The options of the commands that take a suite or its results."""

import os
import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from qbench.cli.options import DataDir, Device, Memory, NoCache, TrustRemoteCode
from qbench.cli.output import print_lines
from qbench.report.text import visible
from qbench.store.files import as_argument, relative_to
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.atomic import write_text
from qbench_quantizers.common.files import user_path

_STARTER_MODEL = "HuggingFaceTB/SmolLM2-135M"  # it has no chat template
_ON_TEXT = 'text = "builtin:python-docs"\ntokens = 1024\ncontext = 128'
_ON_REPLIES = 'text = "self:chat"   # the float model\'s own replies to built-in prompts\ntokens = 1024'

ResultsPath = Annotated[Path, Argument(help="A results.json, or its folder.")]
Baseline = Annotated[Path | None, Option(metavar="RESULTS", help="The earlier run that max_regression gates use.")]
Show = Annotated[
    int | None,
    Option(metavar="N", min=0, help="Print each cell's N most changed replies and flipped items. 0 reports none."),
]
Verbose = Annotated[bool, Option("-v", "--verbose", help="Print every table and gate, and the Pareto fronts.")]


def init(
    file: Annotated[str, Argument(help="The suite to write.")] = "suite.toml",
    model: Annotated[str, Option("--model", metavar="MODEL", help="A hub id or a folder.")] = _STARTER_MODEL,
) -> None:
    """Write a commented suite to start from."""
    from qbench.artifacts.models import has_chat_template, model_ref
    from qbench.suite.writing import toml_value

    path, ref = user_path(file), model_ref(model, Path())
    if path.suffix.lower() != ".toml":
        raise QbenchError(f'"{file}" is not the name of a suite. End it in .toml, and name a model with --model.')
    if os.path.lexists(path):
        raise QbenchError(f"{path} exists, and is left as it is. Name another file.")
    entry = model if ref.folder is None else relative_to(path.parent, ref.folder)
    template = Path(__file__).with_name("starter.toml").read_text(encoding="utf-8")
    try:
        is_chat, notes = (model != _STARTER_MODEL or ref.folder is not None) and has_chat_template(ref), []
    except QbenchError as error:
        is_chat, notes = False, [f'{error} If it is a chat model, set text = "self:chat" and remove `context`.']
    template = template.replace("@TEXT@", _ON_REPLIES if is_chat else _ON_TEXT)
    write_text(path, template.replace("@MODEL@", toml_value(entry)))
    print_lines([*map(visible, notes), f"Wrote {path}. Run it with: qbench run {shlex.quote(as_argument(path))}"])


def run(
    suite: Annotated[str, Argument(help="A suite file, or the name of a shipped suite such as llm.")],
    keyword: Annotated[str, Option("-k", metavar="EXPR", help='Select cells by id: -k "gpt2 and not fp8".')] = "",
    exit_first: Annotated[bool, Option("-x", help="Stop at the first cell that does not pass.")] = False,
    last_failed: Annotated[bool, Option("--lf", help="Run the cells that did not pass last time.")] = False,
    collect_only: Annotated[bool, Option("--collect-only", help="Check the suite, and list its cells.")] = False,
    out: Annotated[Path | None, Option(metavar="DIR", help="Where results go. Default: results/<suite>.")] = None,
    data_dir: DataDir = None,
    device: Device = "auto",
    memory: Memory = None,
    no_cache: NoCache = False,
    precision: Annotated[
        str | None, Option(metavar="P%", help="Stop scoring a cell once its KL is known this closely, as in 5%.")
    ] = None,
    baseline: Baseline = None,
    first_baseline: Annotated[
        bool, Option("--first-baseline", help="This run makes the first baseline: skip max_regression, even in CI.")
    ] = False,
    junit_xml: Annotated[Path | None, Option(metavar="FILE", help="Also write the cells as JUnit XML.")] = None,
    executor: Annotated[str, Option(metavar="NAME", help="local or ray.")] = "local",
    trust_remote_code: TrustRemoteCode = False,
    show: Show = None,
    verbose: Verbose = False,
) -> None:
    """Measure every model under every scheme of a suite."""
    from qbench.cli.suites.run import run_suite
    from qbench.execute.engine import Options

    settings = (keyword, last_failed, out, data_dir, device, not no_cache, baseline, executor, trust_remote_code)
    options = Options(
        *settings,
        first_baseline=first_baseline,
        collect_only=collect_only,
        show=show,
        precision=precision,
        memory=memory,
    )
    raise typer.Exit(run_suite(suite, options, exit_first=exit_first, junit_xml=junit_xml, verbose=verbose))


class FigureType(StrEnum):
    png = "png"
    pdf = "pdf"
    svg = "svg"


def report(
    results: ResultsPath,
    figures: Annotated[FigureType | None, Option(help="Also write each plot to figures/, in this format.")] = None,
    show: Show = None,
    verbose: Verbose = False,
) -> None:
    """Print stored results, and write their CSV, Markdown and HTML again."""
    from qbench.cli.suites.run import rewrite_reports

    rewrite_reports(results, figures, show, verbose=verbose)


def gate(results: ResultsPath, baseline: Baseline = None) -> None:
    """Judge stored results by their suite's gates. Loads no model."""
    from qbench.cli.suites.run import judge

    raise typer.Exit(judge(results, baseline))


def leaderboard(
    results: Annotated[list[Path], Argument(help="Any number of results.json files, or their folders.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the site goes.")],
) -> None:
    """Merge results into a ranked static site, with Markdown, CSV and JSON."""
    from qbench.leaderboard.site import PAGE, write_leaderboard

    board = write_leaderboard(results, out)
    print(visible(f"{board.byline} Wrote {out / PAGE}, and leaderboard.md, .csv and .json beside it."))
