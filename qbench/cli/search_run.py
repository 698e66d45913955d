"""`qbench search`. Workers do the work, so torch stays out of this process."""

import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache as once
from pathlib import Path

from qbench.artifacts.models import locate, model_ref
from qbench.cli import checkpoints
from qbench.cli.lines import listing_lines, print_lines
from qbench.cli.progress import Progress, make_console
from qbench.cli.search import Request
from qbench.cli.texts import read_option
from qbench.data.hub import Hub
from qbench.execute.engine import Options
from qbench.report import text
from qbench.search import allocation, recipe
from qbench.search.budget import parse_budget
from qbench.search.choosing import Chooser
from qbench.search.llama_quantize import Conversion
from qbench.search.recipe import SEARCHED, Destination
from qbench.search.report import SearchReport
from qbench.search.space import parse_settings
from qbench.search.survey import Survey
from qbench.search.texts import Texts, builtin_texts, split_text
from qbench.search.trials import Trials
from qbench.store.cache import Cache
from qbench.store.files import as_argument
from qbench.store.housekeeping import in_use
from qbench.store.suite_schema import BUILTIN_TEXT
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.devices import parse_device
from qbench_quantizers.common.files import user_path

_FOR_GGUF = (recipe.SCRIPT, recipe.TYPES, recipe.IMATRIX_FILE)


def run_search(given: Request) -> None:
    to = Destination(user_path(given.out))
    if to.path.suffix.lower() != ".toml":
        raise QbenchError(f'--out: "{given.out}" is not the name of a suite. End it in .toml.')
    to.withdraw([user_path(one) for one in (given.text, given.held_out) if one], given.overwrite)
    budget = parse_budget(given.bits, given.size, given.max_kl)
    settings = parse_settings(given.formats, given.method, given.effort)
    texts, device = _texts(given), parse_device(given.device)
    inputs = [file for file in (texts.file, texts.held_out_file) if file]
    retries = budget.max_kl is not None and to.beside(recipe.HELD_OUT).resolve() not in map(Path.resolve, inputs)
    may_split = texts.is_split or retries
    suffixes = [recipe.PAGE, recipe.DATA, *[recipe.HELD_OUT] * may_split, *_FOR_GGUF * settings.fits_gguf]
    cache, model = Cache(reuse=not given.no_cache), model_ref(given.model, Path(), revision=given.revision)
    to.check(suffixes, inputs, given.overwrite)

    source = locate(model, cache, Hub())

    @contextmanager
    def surveying() -> Iterator[Survey]:
        with ExitStack() as stack:
            stack.enter_context(in_use(cache.folder))
            worker = once(lambda: stack.enter_context(checkpoints.worker_for(given.model)))
            yield Survey(source, device, given.trust_remote_code, cache, worker)

    with surveying() as survey:
        space = survey.space(settings)
        budget.check_reachable(space.smallest, space.parameters)
        lengths = survey.lengths(texts, (given.tokens, given.held_out_tokens), given.context, retries)
        budget.check_windows(min(lengths.searched, lengths.held_out) // lengths.context)
        print_lines([f"{model.name}: weighing {len(space.tensors)} tensors on {lengths.searched:,} tokens."])
        with checkpoints.status("weighing") as progress:
            costs = survey.costs(space, settings, texts, lengths, progress)
        tuning, *spares = [""] if budget.max_kl is None else survey.tuning_texts(texts, lengths)

    options = Options(device=device, use_cache=not given.no_cache, trust_remote_code=given.trust_remote_code)
    trials = Trials(model, texts, lengths, options, _listener, tuning, spares if retries else [])
    outcome = Chooser(space, settings, costs.options, trials).run(budget, compare=not given.no_compare)
    texts = trials.texts

    files: dict[str, str] = {recipe.HELD_OUT: texts.held_out} if texts.is_split else {}
    flags = [*["--device", device] * (device != "auto"), *["--trust-remote-code"] * given.trust_remote_code]
    commands, more = [shlex.join(["qbench", "run", as_argument(to.path), *flags])], {}
    if space.is_gguf:
        conversion = Conversion(space, {name: one.format for name, one in outcome.chosen.items()}, outcome.scheme, to)
        files |= {recipe.TYPES: conversion.type_file(), recipe.SCRIPT: conversion.script(costs.source_type)}
        commands += conversion.commands(model, costs.source_type)
        more["llama_quantize"] = {"arguments": conversion.arguments(), "type": conversion.mix}
    notices = [*source.notices, *space.notices, *costs.notices, *outcome.notices]
    front = [(space.other_bytes + nbytes, kl) for nbytes, kl in allocation.front(costs.options)]
    report = SearchReport(outcome, front, lengths, commands, list(map(text.sentence, notices)))
    files |= {recipe.PAGE: report.page(model.name), recipe.DATA: report.data(more)}

    held_out = to.beside(recipe.HELD_OUT) if texts.is_split else texts.held_out_file
    named = {"fidelity": held_out, "calibration": texts.file}
    paths = {section: to.relative(file) if file else BUILTIN_TEXT for section, file in named.items()}
    lines = recipe.suite_lines(recipe.model_entry(model, to), {SEARCHED: outcome.scheme}, paths, lengths)
    contents = {suffix: content.encode() for suffix, content in files.items()}
    if space.is_gguf and "method" in outcome.scheme:
        with surveying() as survey:  # only now is it known which passages are scored, and so left out
            contents[recipe.IMATRIX_FILE] = survey.imatrix(space, texts, lengths).read_bytes()
    remarks = [f"The budget was {budget}.", report.summary()[0], *report.notices]
    to.write(recipe.recipe_text(remarks, lines, budget.max_kl), contents, inputs)

    print_lines([*listing_lines(report.listing()), "", *report.summary(), "", *(f"  {one}" for one in commands), ""])
    checkpoints.finish(f"Wrote {to.path}, and the front of size against KL in {to.beside(recipe.PAGE)}.", notices)


def _texts(given: Request) -> Texts:
    builtin = given.text is None or given.text.lower() == BUILTIN_TEXT
    texts = builtin_texts()
    if given.text is not None and not builtin:
        whole, file = (
            read_option("--text", given.text, 3 * max(given.tokens, given.held_out_tokens)),
            user_path(given.text),
        )
        texts = replace(texts, whole=whole, searched=whole, file=file)
        texts = texts if given.held_out is not None else split_text(whole, file, given.held_out_tokens)
    if given.held_out is not None and given.held_out.lower() != BUILTIN_TEXT:
        content, file = read_option("--held-out", given.held_out, given.held_out_tokens), user_path(given.held_out)
        if content == texts.whole:
            raise QbenchError("--held-out: it is the searched text. Name another, or leave it out to split --text.")
        texts = replace(texts, held_out=content, held_out_file=file)
    return texts


def _listener(ids: list[str]) -> Progress:
    progress = Progress(make_console())
    progress.expect(ids)
    return progress
