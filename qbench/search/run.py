"""Runs `qbench search`: estimates each tensor's cost in each format, chooses among them, and writes the recipe."""

import shlex
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import TypeAdapter

from qbench.artifacts.code import borrowed_code
from qbench.artifacts.models import ModelRef, ModelSource, check_unchanged, locate
from qbench.data.conversations import Corpus, as_file
from qbench.data.hub import Hub
from qbench.data.prompts import has_prompts
from qbench.execute import identity
from qbench.execute.engine import Options
from qbench.execute.listener import Listener
from qbench.execute.replies import Replier
from qbench.report.text import sentence
from qbench.search import allocation, recipe
from qbench.search.choosing import Chooser, Trials
from qbench.search.recipe import Conversion
from qbench.search.report import SearchReport
from qbench.search.space import Budget, Costs, Lengths, Settings, Space, Texts
from qbench.standalone.models import start_worker
from qbench.standalone.request import as_flags
from qbench.store.cache import Cache, digest
from qbench.store.files import as_argument
from qbench.store.housekeeping import in_use
from qbench.store.suite_schema import Fidelity
from qbench.system.machine import runtime_settings
from qbench.workers.calls import LazyModule, Progress

_FOR_GGUF = [recipe.SCRIPT, recipe.TYPES, recipe.IMATRIX_FILE]
if TYPE_CHECKING:
    from qbench.search import worker as in_worker
else:
    in_worker = LazyModule("qbench.search.worker")

_T = TypeVar("_T")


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
        announce, show = self.listener.announce, self.listener.activity
        # A recipe that misses its KL limit is tightened and scored on fresh text, which is then saved beside it.
        retries = budget.max_kl is not None and not to.is_input(to.beside(recipe.HELD_OUT))
        optional = [recipe.HELD_OUT + as_file(texts.held_out)[0]] * (
            texts.is_split or retries or has_prompts(texts.held_out)
        )
        optional += [recipe.REPLIES] * has_prompts(texts.searched) + _FOR_GGUF * settings.fits_gguf
        to.check([recipe.PAGE, recipe.DATA, *optional])
        cache = Cache(reuse=options.use_cache)
        source = locate(self.model, cache, Hub())
        sensitivities = SensitivityCache(source, options.device, options.trust_remote_code, cache)
        with in_use(cache.folder), sensitivities:
            space = sensitivities.space(settings)
            budget.check_reachable(space.smallest, space.parameters)
            texts = self._answered(source, cache, texts, tokens, context)
            lengths = sensitivities.lengths(texts, tokens, context, retries)
            budget.check_windows(lengths.windows)
            announce(f"{self.model.name}: weighing {len(space.tensors)} tensors on {lengths.searched:,} tokens.")
            show("loading")
            costs = sensitivities.costs(space, settings, texts, lengths, lambda done: show(f"weighing {done:.0%}"))
            no_texts: list[Corpus] = [""]
            tuning, *spares = no_texts if budget.max_kl is None else sensitivities.tuning_texts(texts, lengths)

        trials = Trials(self.model, texts, lengths, options, self.listener, tuning, spares if retries else [])
        outcome = Chooser(space, settings, costs.options, trials).run(budget, compare)
        texts = trials.texts

        suffix, held_out = as_file(texts.held_out)
        files = {recipe.HELD_OUT + suffix: held_out} if texts.is_split else {}
        files |= {recipe.REPLIES: as_file(texts.whole)[1]} if texts.has_replies else {}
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

    def _answered(
        self, source: ModelSource, cache: Cache, texts: Texts, tokens: tuple[int, int], context: int | None
    ) -> Texts:
        """The texts with the model's replies to their prompts. The recipe names files of these, which never change."""
        options, worker = self.options, partial(start_worker, self.model)
        replier = Replier(cache, options.device, options.trust_remote_code, worker, self.listener.activity)

        def answered(text: Corpus, count: int) -> Corpus:
            with as_flags("fidelity"):
                sizes = {"tokens": count} | ({"context": context} if context else {})
                return replier.answered(source, text, Fidelity.model_validate(sizes))

        # Under a limit on KL, recipes are tuned on more of the searched text, and tried on up to three held-out parts.
        more = 0 if self.budget.max_kl is None else tokens[1]
        if has_prompts(texts.held_out):
            held_out = answered(texts.held_out, tokens[1] + 2 * more)
            texts = replace(texts, held_out=held_out, held_out_file=None, is_split=True)
        if has_prompts(texts.searched):
            searched = answered(texts.searched, tokens[0] + more)[::-1]  # in the order that calibration reads
            texts = replace(texts, whole=searched, searched=searched, has_replies=True)
        return texts

    def _run_command(self) -> str:
        device, trust = self.options.device, self.options.trust_remote_code
        flags = [*["--device", device] * (device != "auto"), *["--trust-remote-code"] * trust]
        return shlex.join(["qbench", "run", as_argument(self.to.path), *flags])


class SensitivityCache(ExitStack):
    """What a search measures of a model before it chooses. All of it is cached, so a second budget starts no worker.

    What the cache lacks comes from a `SensitivityWorker`, which lasts until the `with` block ends.
    """

    def __init__(self, source: ModelSource, device: str, trust_remote_code: bool, cache: Cache) -> None:
        super().__init__()
        self._source, self._device, self._trust, self._cache = source, device, trust_remote_code, cache
        self._started: in_worker.SensitivityWorker | None = None
        code, machine = identity.code_fingerprint(cache), runtime_settings()
        # A run's cells do not depend on these packages, so the code's fingerprint leaves them out.
        root = Path(__file__).parents[1]
        own = cache.files_digest(root, [*root.glob("search/*.py"), *root.glob("standalone/*.py")])
        borrowed = [one.commit for one in borrowed_code(source, cache, Hub())] if trust_remote_code else []
        self._key = digest(code, own, source.fingerprint, borrowed, device, machine, trust_remote_code)

    def space(self, settings: Settings) -> Space:
        return self._cached(Space, ["space", asdict(settings)], lambda: self._worker().space(settings))

    def lengths(self, texts: Texts, wanted: tuple[int, int], context: int | None, retries: bool) -> Lengths:
        arguments = ((texts.searched, texts.held_out), wanted, context, retries)
        return self._cached(Lengths, ["lengths", arguments], lambda: self._worker().lengths(*arguments))

    def tuning_texts(self, texts: Texts, lengths: Lengths) -> list[Corpus]:
        arguments = (texts.searched, texts.held_out, lengths)
        return self._cached(list[Corpus], ["tuning texts", arguments], lambda: self._worker().tuning_texts(*arguments))

    def costs(self, space: Space, settings: Settings, texts: Texts, lengths: Lengths, progress: Progress) -> Costs:
        arguments = (space.tensors, settings.effort, texts.searched, texts.calibration(lengths))
        key = ["costs", arguments, lengths.searched, lengths.context]
        return self._cached(Costs, key, lambda: self._worker().costs(*arguments, lengths, progress=progress))

    def imatrix(self, space: Space, texts: Texts, lengths: Lengths) -> Path:
        text = texts.calibration(lengths)

        def make(path: Path) -> dict[str, Any]:
            self._worker().write_imatrix(space.tensors, text, lengths, path)
            check_unchanged(self._source, self._cache)
            return {}

        return self._cache.keep_file("importance", f"{digest(self._key, text, lengths)}.gguf", make)[0]

    def _cached(self, kind: type[_T], parts: list[Any], measure: Callable[[], _T]) -> _T:
        key, adapter = digest("search", self._key, parts), TypeAdapter(kind)
        if (found := self._cache.get(key)) is None:
            found = adapter.dump_python(measure())
            check_unchanged(self._source, self._cache)
            self._cache.put(key, found)
        return adapter.validate_python(found)

    def _worker(self) -> "in_worker.SensitivityWorker":
        if self._started is None:
            # With the weights, since sizes depend on their dtypes, which a config may give wrongly.
            folder = self._source.fetch(trust_remote_code=self._trust).absolute()
            worker = self.enter_context(start_worker(self._source.ref))
            self._started = worker.create(in_worker.SensitivityWorker, folder, self._device, self._trust)
            self.callback(setattr, self, "_started", None)
        return self._started
