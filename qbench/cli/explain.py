"""The options of `qbench explain`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from qbench.cli import options


@dataclass(frozen=True)
class Request:
    model: str
    scheme: str
    method: str | None
    text: str | None
    tokens: int | None
    context: int | None
    tasks: str | None
    limit: int | None
    top: int
    ablate: bool
    out: Path | None
    data_dir: Path | None
    dtype: str | None
    device: str
    revision: str | None
    trust_remote_code: bool


def explain(
    model: options.Model,
    scheme: options.Scheme,
    method: options.Method = None,
    text: Annotated[
        str | None, Option(metavar="FILE", help="The text to measure on. Default: the suite's, or builtin:python-docs.")
    ] = None,
    tokens: Annotated[int | None, Option(metavar="N", min=2, help="Tokens to measure on. Default: 2048.")] = None,
    context: options.Context = None,
    tasks: Annotated[
        str | None, Option(metavar="LIST", help="lm-eval tasks, or none. Default: the suite's, or builtin_cloze.")
    ] = None,
    limit: Annotated[int | None, Option(metavar="N", min=1, help="Items of each task. Default: 50.")] = None,
    top: Annotated[int, Option(metavar="N", min=1, help="How many parameters to print.")] = 10,
    ablate: Annotated[bool, Option("--ablate", help="Also quantize each parameter alone, and measure it.")] = False,
    out: Annotated[
        Path | None, Option("-o", "--out", metavar="DIR", help="Default: results/explain/<model>-<scheme>.")
    ] = None,
    data_dir: options.DataDir = None,
    dtype: options.Dtype = None,
    device: options.Device = "auto",
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Rank a scheme's parameters by the KL that each causes, and show the tokens and task items that changed most."""
    request = Request(**locals())
    from qbench.cli.explain_run import run_explain

    run_explain(request)
