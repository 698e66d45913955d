"""The options of `qbench search`."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option

from qbench.cli import options


@dataclass(frozen=True)
class Request:
    model: str
    out: str
    bits: float | None
    size: str | None
    max_kl: float | None
    formats: str | None
    text: str | None
    held_out: str | None
    tokens: int
    held_out_tokens: int
    context: int | None
    method: str | None
    effort: str | None
    no_compare: bool
    no_cache: bool
    overwrite: bool
    device: str
    revision: str | None
    trust_remote_code: bool


def search(
    model: options.Model,
    out: Annotated[str, Option("-o", "--out", metavar="FILE", help="The suite to write.")] = "recipe.toml",
    bits: Annotated[float | None, Option(metavar="N", help="The most bits per weight, over all parameters.")] = None,
    size: Annotated[str | None, Option("--size", metavar="SIZE", help="The most bytes of weights: 80MiB, 4GB.")] = None,
    max_kl: Annotated[float | None, Option(metavar="KL", help="The most KL from the float model.")] = None,
    formats: Annotated[
        str | None, Option(metavar="LIST", help="gguf, or names such as int4,int8,keep. Default: GGML's and integers.")
    ] = None,
    text: Annotated[
        str | None, Option(metavar="FILE", help="Its last third is held out. Default: builtin:python-docs.")
    ] = None,
    held_out: Annotated[str | None, Option(metavar="FILE", help="Measure on this text instead.")] = None,
    tokens: Annotated[int, Option(metavar="N", min=2, help="Tokens to search on.")] = 8192,
    held_out_tokens: Annotated[int, Option(metavar="N", min=2, help="Tokens to measure on.")] = 4096,
    context: options.Context = None,
    method: Annotated[str | None, Option(metavar="NAME", help="imatrix calibrates on the searched text.")] = None,
    effort: Annotated[str | None, Option(metavar="E", help="high searches further for GGML's codes.")] = None,
    no_compare: Annotated[bool, Option("--no-compare", help="Measure only the recipe, not the fixed mixes.")] = False,
    no_cache: Annotated[bool, Option("--no-cache", help="Measure everything again.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace files that no search wrote.")] = False,
    device: options.Device = "auto",
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Choose a format for each tensor within one budget, measure the result on unseen text, and write it as a suite."""
    request = Request(**locals())
    from qbench.cli.search_run import run_search

    run_search(request)
