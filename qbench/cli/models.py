"""The commands that work on one model: plan, explain, search and export."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from qbench.cli import options
from qbench.cli.output import listing_lines, print_lines
from qbench.report.text import listed
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.common.files import user_path

_PRINTED_EXAMPLES, _PRINTED_WIDTH = 5, 40
_SEARCHED, _HELD_OUT = 8192, 4096  # tokens


def plan(model: options.Model, scheme: options.Scheme, trust_remote_code: options.TrustRemoteCode = False) -> None:
    """Print each parameter's format, bytes and reason. Loads no weights."""
    from qbench.cli.progress import make_console, print_notices
    from qbench.report.views.terminal import print_plan
    from qbench.standalone.models import find_model, find_scheme
    from qbench.standalone.plan import plan_scheme
    from qbench.store.results import BASELINE

    chosen, suite = find_scheme(scheme, trust_remote_code)
    ref = find_model(model, suite, any_workload=True, or_gguf=True, trust_remote_code=trust_remote_code)
    rows, quantizers, notices = plan_scheme(ref, chosen, trust_remote_code)
    print_lines([f"{ref.name}::{chosen.name if chosen else BASELINE}"])
    print_plan(rows, make_console())
    print_lines(f"{kind}: {listed(modules, 3)}." for kind, modules in quantizers.items())
    print_notices(notices)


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
    from qbench.cli.progress import Progress, finish
    from qbench.explain import report, run
    from qbench.standalone.models import find_model, find_quantizing
    from qbench.standalone.request import make_request

    folder = out and report.claim_folder(out)
    chosen, suite = find_quantizing(scheme, method, trust_remote_code)
    ref = find_model(model, suite, revision, dtype)
    folder = folder or report.claim_folder(report.default_folder(ref.name, chosen, scheme))
    request = make_request(ref, chosen, suite, device, data_dir, trust_remote_code)
    request = run.with_tasks(request, suite.document.tasks if suite else None, tasks, limit)
    with Progress() as progress:
        found = run.explain_scheme(request, text, tokens, context, ablate, progress.activity)
    report.write_explanation(found, folder)
    examples = (table(found, _PRINTED_EXAMPLES, _PRINTED_WIDTH) for table in (report.tokens, report.items))
    listings = (line for listing in (report.parameters(found, top), *examples) for line in listing_lines(listing))
    print_lines([f"{found.model}::{found.scheme}", *report.summary(found), *listings, ""])
    finish(f"Wrote {folder / report.PAGE}, with the heat map, and {report.DATA} beside it.", found.notices)


def search(
    model: options.Model,
    out: Annotated[str, Option("-o", "--out", metavar="FILE", help="The suite to write.")] = "recipe.toml",
    bits: Annotated[float | None, Option(metavar="N", help="The most bits per weight, over all parameters.")] = None,
    size: Annotated[str | None, Option("--size", metavar="SIZE", help="The most bytes of weights: 80MiB, 4GB.")] = None,
    max_kl: Annotated[float | None, Option(metavar="KL", help="The most KL, or an embedder's cosine distance.")] = None,
    formats: Annotated[
        str | None, Option(metavar="LIST", help="gguf, or names such as int4,int8,keep. Default: GGML's and integers.")
    ] = None,
    text: Annotated[
        str | None,
        Option("--text", "--data", metavar="FILE", help="A third is held out. Default: builtin:python-docs."),
    ] = None,
    held_out: Annotated[str | None, Option(metavar="FILE", help="Measure on this text instead.")] = None,
    tokens: Annotated[int, Option(metavar="N", min=2, help="Tokens to search on.")] = _SEARCHED,
    held_out_tokens: Annotated[int, Option(metavar="N", min=2, help="Tokens to measure on.")] = _HELD_OUT,
    context: options.Context = None,
    method: Annotated[
        str | None, Option(metavar="NAME", help="Such as imatrix or gptq. It calibrates on the searched text.")
    ] = None,
    to: Annotated[
        str | None, Option(metavar="TARGET", help="Only what gguf, compressed-tensors or onnx can hold and run.")
    ] = None,
    runs: Annotated[
        int | None, Option(metavar="N", min=0, help="Runs on the searched text that check and correct the estimates.")
    ] = None,
    effort: Annotated[str | None, Option(metavar="E", help="high searches further for GGML's codes.")] = None,
    workload: Annotated[str | None, Option(metavar="NAME", help="Default: by the checkpoint's class.")] = None,
    data_dir: options.DataDir = None,
    no_compare: Annotated[bool, Option("--no-compare", help="Measure only the recipe, not the fixed mixes.")] = False,
    no_cache: options.NoCache = False,
    memory: options.Memory = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace files that no search wrote.")] = False,
    device: options.Device = "auto",
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Choose a format for each tensor within one budget, measure the result on unseen text, and write it as a suite."""
    from qbench.cli.progress import Progress, finish
    from qbench.execute.engine import Options
    from qbench.search import recipe, space
    from qbench.search.items import asking
    from qbench.search.items.subject import ItemsModel
    from qbench.search.language import LanguageModel
    from qbench.search.run import Search
    from qbench.standalone.models import find_model
    from qbench.workers.client import one_server
    from qbench_quantizers.common.devices import parse_device
    from qbench_quantizers.formats.base import ONNX

    destination = recipe.claim_destination(out, [one for one in (text, held_out) if one], overwrite)
    budget, settings = space.parse_budget(bits, size, max_kl), space.parse_settings(formats, method, effort, to)
    run_options = Options(
        device=parse_device(device),
        use_cache=not no_cache,
        trust_remote_code=trust_remote_code,
        memory=memory,
        data_dir=data_dir,
    )
    with Progress() as progress, one_server():
        ref, sizes = find_model(model, revision=revision), (tokens, held_out_tokens)
        subject: ItemsModel | LanguageModel
        if other := asking.with_item_workload(ref, workload, settings.target == ONNX, trust_remote_code):
            counts = {"--tokens": tokens != _SEARCHED, "--held-out-tokens": held_out_tokens != _HELD_OUT}
            asking.refuse_text_options({"--held-out": held_out, "--context": context, **counts})
            subject = ItemsModel(other, text, 1 if max_kl is None else 2, run_options, progress)
        else:
            subject = LanguageModel(
                ref, space.read_texts(text, held_out, *sizes), sizes, context, run_options, progress
            )
        with subject:
            job = Search(subject, settings, run_options, progress)
            report = job.run(destination, budget, compare=not no_compare, runs=runs)
    commands = (f"  {command}" for command in report.commands)
    print_lines([*listing_lines(report.listing()), "", *report.summary(), "", *commands, ""])
    page = destination.beside(recipe.PAGE)
    finish(f"Wrote {destination.path}, and the front of size against KL in {page}.", report.notices)


def export(
    model: options.Model,
    scheme: options.Scheme,
    to: Annotated[
        str, Option(metavar="TARGET", help="compressed-tensors, transformers (folders), gguf or onnx (files).")
    ],
    out: Annotated[str, Option("-o", "--out", metavar="PATH", help="The folder or the file to write.")],
    method: options.Method = None,
    text: Annotated[
        str | None, Option(metavar="FILE", help="The calibration text. Default: the suite's, or builtin:python-docs.")
    ] = None,
    tokens: Annotated[int | None, Option(metavar="N", min=2, help="Tokens to calibrate on.")] = None,
    context: options.Context = None,
    data_dir: options.DataDir = None,
    dtype: options.Dtype = None,
    device: options.Device = "auto",
    revision: options.Revision = None,
    workload: Annotated[
        str | None, Option(metavar="NAME", help="For onnx. Default: the suite's, or by the checkpoint's class.")
    ] = None,
    no_tokenizer: Annotated[bool, Option("--no-tokenizer", help="Leave the tokenizer out.")] = False,
    partial: Annotated[
        bool, Option("--partial", help="Leave out what is not measured, such as a vision tower or another head.")
    ] = False,
    memory: options.Memory = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier output.")] = False,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Quantize a model, and write it for transformers and vLLM, llama.cpp or ONNX Runtime."""
    from qbench.cli.progress import Progress, finish
    from qbench.execute.engine import checked_memory
    from qbench.export import Output
    from qbench.export.run import export_checkpoint, export_onnx
    from qbench.standalone.models import find_model, find_quantizing
    from qbench.standalone.request import make_request, with_options
    from qbench_quantizers.export.destinations import parse_target
    from qbench_quantizers.formats.base import ONNX

    with at("--to"):
        target = parse_target(to, ONNX)
    if workload is not None and target != ONNX:
        raise QbenchError(f"--workload: {target} is for causal language models. Leave it out, or use --to {ONNX}.")
    if memory is not None and target == ONNX:
        raise QbenchError("--memory: an ONNX export holds the whole model. Leave it out.")
    if not out.strip():
        raise QbenchError("--out: the path is empty. Name the folder or the file to write.")
    output = Output(out, user_path(out), target, not no_tokenizer, partial, overwrite, checked_memory(memory))
    chosen, suite = find_quantizing(scheme, method, trust_remote_code)
    ref = find_model(model, suite, revision, dtype, any_workload=target == ONNX, trust_remote_code=trust_remote_code)
    if target == ONNX and not (dtype or ref.workload):
        ref = replace(ref, dtype=None)  # a language model's graph is float32, whatever its suite's dtype
    request = make_request(ref, chosen, suite, device, data_dir, trust_remote_code)
    flags = {"--text": text, "--tokens": tokens, "--context": context}
    if given := next((flag for flag, value in flags.items() if value is not None), None):
        if target == ONNX:
            raise QbenchError(f"{given}: an ONNX export calibrates on a model's `data`. Declare that in a suite.")
        if request.calibration is None:
            raise QbenchError(f'{given}: "{chosen.name}" uses no calibration. Add a --method, or leave this out.')
        request = replace(request, calibration=with_options(request.calibration, text, tokens=tokens, context=context))
    with Progress() as progress:
        if target == ONNX:
            written = export_onnx(request, workload, output, progress.activity)
        else:
            written = export_checkpoint(request, output, progress.activity)
    finish(f"Wrote {out}: {written.description}.", written.notices)
