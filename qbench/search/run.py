"""Runs `qbench search`: estimates each tensor's cost in each format, chooses among them, and writes the recipe."""

import shlex
from dataclasses import dataclass

from qbench.artifacts.models import ModelRef, locate
from qbench.data.hub import Hub
from qbench.execute.engine import Options
from qbench.execute.listener import Listener
from qbench.report.text import sentence
from qbench.search import allocation, recipe
from qbench.search.choosing import Chooser, Trials
from qbench.search.recipe import Conversion
from qbench.search.report import SearchReport
from qbench.search.sensitivity_cache import SensitivityCache
from qbench.search.space import Budget, Settings
from qbench.search.texts import Texts
from qbench.store.cache import Cache
from qbench.store.files import as_argument
from qbench.store.housekeeping import in_use

_FOR_GGUF = (recipe.SCRIPT, recipe.TYPES, recipe.IMATRIX_FILE)


@dataclass(frozen=True)
class Search:
    model: ModelRef
    to: recipe.Destination
    budget: Budget
    settings: Settings
    options: Options
    listener: Listener

    def run(self, texts: Texts, tokens: tuple[int, int], context: int | None, *, compare: bool) -> SearchReport:
        """Searches, and writes the recipe. `tokens` are how many to search on, and how many to hold out."""
        to, budget, settings, options = self.to, self.budget, self.settings, self.options
        # A recipe that misses its KL limit is tightened and scored on fresh text, which is then saved beside it.
        retries = budget.max_kl is not None and not to.is_input(to.beside(recipe.HELD_OUT))
        to.check(
            [
                recipe.PAGE,
                recipe.DATA,
                *[recipe.HELD_OUT] * (texts.is_split or retries),
                *_FOR_GGUF * settings.fits_gguf,
            ]
        )
        cache = Cache(reuse=options.use_cache)
        source = locate(self.model, cache, Hub())
        sensitivities = SensitivityCache(source, options.device, options.trust_remote_code, cache)
        with in_use(cache.folder), sensitivities:
            space = sensitivities.space(settings)
            budget.check_reachable(space.smallest, space.parameters)
            lengths = sensitivities.lengths(texts, tokens, context, retries)
            budget.check_windows(min(lengths.searched, lengths.held_out) // lengths.context)
            self.listener.announce(
                f"{self.model.name}: weighing {len(space.tensors)} tensors on {lengths.searched:,} tokens."
            )
            self.listener.activity("loading")
            costs = sensitivities.costs(space, settings, texts, lengths, self._show_progress)
            tuning, *spares = [""] if budget.max_kl is None else sensitivities.tuning_texts(texts, lengths)

        trials = Trials(self.model, texts, lengths, options, self.listener, tuning, spares if retries else [])
        outcome = Chooser(space, settings, costs.options, trials).run(budget, compare)
        texts = trials.texts

        files = {recipe.HELD_OUT: texts.held_out} if texts.is_split else {}
        commands, more = [self._run_command()], {}
        if space.is_gguf:
            conversion = Conversion(space, outcome.formats, outcome.scheme, to)
            files |= {recipe.TYPES: conversion.type_file(), recipe.SCRIPT: conversion.script(costs.source_type)}
            commands += conversion.commands(self.model, costs.source_type)
            more["llama_quantize"] = {"arguments": conversion.arguments(), "type": conversion.mix}
        notices = [sentence(one) for one in (*source.notices, *space.notices, *costs.notices, *outcome.notices)]
        front = [(space.other_bytes + nbytes, kl) for nbytes, kl in allocation.front(costs.options)]
        report = SearchReport(outcome, front, lengths, commands, notices)
        files |= {recipe.PAGE: report.page(self.model.name), recipe.DATA: report.data(more)}
        contents = {suffix: content.encode() for suffix, content in files.items()}
        if space.is_gguf and "method" in outcome.scheme:
            with in_use(cache.folder), sensitivities:  # only now is it known which passages are scored, and so left out
                contents[recipe.IMATRIX_FILE] = sensitivities.imatrix(space, texts, lengths).read_bytes()
        lines = recipe.suite_lines(self.model, to, {recipe.SEARCHED: outcome.scheme}, to.text_paths(texts), lengths)
        remarks = [f"The budget was {budget}.", report.summary()[0], *notices]
        to.write(recipe.recipe_text(remarks, lines, budget.max_kl), contents)
        return report

    def _show_progress(self, done: float) -> None:
        self.listener.activity(f"weighing {done:.0%}")

    def _run_command(self) -> str:
        device, trust = self.options.device, self.options.trust_remote_code
        flags = [*["--device", device] * (device != "auto"), *["--trust-remote-code"] * trust]
        return shlex.join(["qbench", "run", as_argument(self.to.path), *flags])
