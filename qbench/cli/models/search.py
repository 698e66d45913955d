"""`qbench search`."""

from typing import Annotated

from typer import Option

from qbench.cli import options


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
    no_cache: options.NoCache = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace files that no search wrote.")] = False,
    device: options.Device = "auto",
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Choose a format for each tensor within one budget, measure the result on unseen text, and write it as a suite."""
    from qbench.cli.lines import listing_lines, print_lines
    from qbench.cli.progress import Progress, finish
    from qbench.execute.engine import Options
    from qbench.search import budget, recipe, space, texts
    from qbench.search.run import Search
    from qbench.standalone.models import find_model
    from qbench_quantizers.common.devices import parse_device

    to = recipe.claim_destination(out, [one for one in (text, held_out) if one], overwrite)
    limit, settings = budget.parse_budget(bits, size, max_kl), space.parse_settings(formats, method, effort)
    sources = texts.read_texts(text, held_out, tokens, held_out_tokens)
    run_options = Options(device=parse_device(device), use_cache=not no_cache, trust_remote_code=trust_remote_code)
    with Progress() as progress:
        job = Search(find_model(model, revision=revision), to, limit, settings, run_options, progress)
        report = job.run(sources, (tokens, held_out_tokens), context, compare=not no_compare)
    commands = (f"  {command}" for command in report.commands)
    print_lines([*listing_lines(report.listing()), "", *report.summary(), "", *commands, ""])
    finish(f"Wrote {to.path}, and the front of size against KL in {to.beside(recipe.PAGE)}.", report.notices)
