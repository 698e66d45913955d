"""`qbench explain`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from qbench.cli import options

_PRINTED_EXAMPLES, _PRINTED_WIDTH = 5, 40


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
    from qbench.cli.lines import listing_lines, print_lines
    from qbench.cli.progress import Progress, finish
    from qbench.explain import files, run, tables
    from qbench.standalone.models import find_model
    from qbench.standalone.request import make_request
    from qbench.standalone.schemes import find_quantizing

    folder = out and files.claim_folder(out)
    chosen, suite = find_quantizing(scheme, method, trust_remote_code)
    ref = find_model(model, suite, revision, dtype)
    folder = folder or files.claim_folder(files.default_folder(ref.name, chosen, scheme))
    request = make_request(ref, chosen, suite, device, data_dir, trust_remote_code)
    request = run.with_tasks(request, suite.document.tasks if suite else None, tasks, limit)
    with Progress() as progress:
        found = run.explain_scheme(request, text, tokens, context, ablate, progress.activity)
    files.write_explanation(found, folder)
    examples = (table(found, _PRINTED_EXAMPLES, _PRINTED_WIDTH) for table in (tables.tokens, tables.items))
    listings = (line for listing in (tables.parameters(found, top), *examples) for line in listing_lines(listing))
    print_lines([f"{found.model}::{found.scheme}", *tables.summary(found), *listings, ""])
    finish(f"Wrote {folder / files.PAGE}, with the heat map, and {files.DATA} beside it.", found.notices)
