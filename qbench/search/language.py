"""A causal language model with its texts, as the subject of a search."""

import shlex
import shutil
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qbench.artifacts.models import ModelRef, ModelSource, locate
from qbench.data.conversations import Corpus, as_file
from qbench.data.hub import Hub
from qbench.data.prompts import has_prompts
from qbench.execute.engine import Options, checked_memory
from qbench.execute.listener import Listener
from qbench.execute.replies import Replier
from qbench.protocols.jobs import Job
from qbench.report.content.fronts import SIZE
from qbench.search import recipe
from qbench.search.cached import CachedWorker
from qbench.search.recipe import Conversion, Destination
from qbench.search.space import Budget, Choice, Costs, Lengths, Settings, Space, Texts, Tuning
from qbench.search.subject import Divergence, Recipe, Schemes
from qbench.standalone.models import start_worker
from qbench.standalone.request import as_flags
from qbench.store.cache import Cache, digest
from qbench.store.files import as_argument
from qbench.store.housekeeping import in_use
from qbench.store.suite_schema import Fidelity
from qbench.workers.calls import LazyModule, Worker
from qbench_quantizers.common.atomic import atomic_file, write_text
from qbench_quantizers.formats.base import GGUF
from qbench_quantizers.planning.methods import IMATRIX

if TYPE_CHECKING:
    from qbench.search import worker as in_worker
else:
    in_worker = LazyModule("qbench.search.worker")

_FOR_GGUF = [recipe.SCRIPT, recipe.TYPES, recipe.IMATRIX_FILE]
_IMPORTANCE = "importance"  # the cache's folder


class LanguageModel(ExitStack):
    """A `Subject`, to be used in a `with` block. `costs` sets `lengths`, and adds the model's replies to `texts`."""

    divergence, size = Divergence(), SIZE
    lengths: Lengths

    def __init__(
        self,
        model: ModelRef,
        texts: Texts,
        tokens: tuple[int, int],
        context: int | None,
        options: Options,
        listener: Listener,
    ) -> None:
        """`tokens` are how many to search and calibrate on, and how many to hold out."""
        super().__init__()
        self.model, self.texts, self._tokens, self._context = model, texts, tokens, context
        self._options, self._listener, self._memory = options, listener, checked_memory(options.memory)
        self._cache, self._may_retry = Cache(reuse=options.use_cache), True
        self._importance: Path | None = None

    def suffixes(self, to: Destination, settings: Settings, budget: Budget) -> list[str]:
        # A recipe that misses its KL limit is tightened and scored on fresh text, which is then saved beside it.
        texts, self._may_retry = self.texts, not to.is_input(to.beside(recipe.HELD_OUT))
        saves = texts.is_split or self._retries(budget) or has_prompts(texts.held_out)
        found = [recipe.HELD_OUT + as_file(texts.held_out)[0]] * saves + [recipe.REPLIES] * has_prompts(texts.searched)
        return found + _FOR_GGUF * (settings.fits_gguf and not settings.is_slow)

    def space(self, settings: Settings) -> Space:
        found = self._worker.answer(Space, ["space", asdict(settings)], lambda one: one.space(settings))
        return replace(found, notices=[*self._source.notices, *found.notices])

    def costs(self, space: Space, settings: Settings, budget: Budget) -> Costs:
        self._settings = settings
        with self._worker as worker:  # its memory is free again before any trial runs
            self._prepare(budget)
            lengths, show = self.lengths, self._listener.activity
            words = f"weighing {len(space.tensors)} tensors on {lengths.searched:,} tokens"
            self._listener.announce(f"{self.model.name}: {words}.")
            show("loading")
            text = self.texts.calibration(lengths)
            if settings.method == IMATRIX:
                parts = [text, lengths.searched, lengths.context]
                self._importance = worker.file(_IMPORTANCE, parts, lambda one, to: one.record(text, lengths, to))
            given = space.tensors, settings, self.texts.searched, text, self._tuning.scored, lengths

            def measure(one: "in_worker.SensitivityWorker") -> Costs:
                return one.costs(*given, self._importance, progress=lambda done: show(f"weighing {done:.0%}"))

            return worker.answer(Costs, ["costs", space.tensors, asdict(settings), given[2:], self._memory], measure)

    def trial_lines(self, folder: Path, schemes: Schemes, held_out: bool) -> list[str]:
        tuning, lengths, names = self._tuning, self.lengths, {}
        texts = (self.texts.held_out, self.texts.whole) if held_out else (tuning.scored, tuning.calibration)
        for section, stem, text in zip(("fidelity", "calibration"), ("scored", "calibration"), texts, strict=True):
            suffix, content = as_file(text)
            names[section] = stem + suffix
            write_text(folder / names[section], content)
        lengths = lengths if held_out else lengths._replace(held_out=tuning.tokens)
        return recipe.suite_lines(self.model, None, schemes, names, lengths)

    def before_jobs(self, jobs: list[Job]) -> None:
        """Hands the importance matrix to the jobs that calibrate on the same tokens."""

        def copy(path: Path) -> dict[str, Any]:
            with atomic_file(path) as scratch:
                shutil.copyfile(str(self._importance), scratch)
            return {}

        for job in jobs if self._importance else ():
            if job.calibration is not None and job.calibration.fingerprint == self._tuning.fingerprint:
                self._cache.keep_file(_IMPORTANCE, digest(job.model_key, job.calibration.fingerprint), copy)

    def use_held_out(self, part: int) -> bool:
        if part < len(self._parts):
            self.texts = self._parts[part]
        return part < len(self._parts)

    def held_out_words(self) -> str:
        return f"{self.lengths.held_out:,} held-out tokens"

    def recipe(self, to: Destination, space: Space, costs: Costs, choice: Choice) -> Recipe:
        texts, scheme, settings = self.texts, choice.scheme, self._settings
        suffix, held_out = as_file(texts.held_out)
        files = {recipe.HELD_OUT + suffix: held_out} if texts.is_split else {}
        files |= {recipe.REPLIES: as_file(texts.whole)[1]} if texts.has_replies else {}
        commands, more, imatrix = [], {}, {}
        if space.is_gguf and not settings.is_slow:
            conversion = Conversion(space, choice.formats, scheme, to)
            files |= {recipe.TYPES: conversion.type_file(), recipe.SCRIPT: conversion.script(costs.source_type)}
            commands = conversion.commands(self.model, costs.source_type)
            more["llama_quantize"] = {"arguments": conversion.arguments(), "type": conversion.mix}
            imatrix = {recipe.IMATRIX_FILE: self._imatrix(space)} if "method" in scheme else {}
        elif target := GGUF if space.is_gguf else settings.target:
            commands = [self._export_command(to, target)]
        lines = recipe.suite_lines(self.model, to, {recipe.SEARCHED: scheme}, to.text_paths(texts), self.lengths)
        return Recipe(lines, {suffix: content.encode() for suffix, content in files.items()} | imatrix, commands, more)

    @cached_property
    def _source(self) -> ModelSource:
        source = locate(self.model, self._cache, Hub())
        self.enter_context(in_use(self._cache.folder))
        return source

    @cached_property
    def _worker(self) -> "CachedWorker[in_worker.SensitivityWorker]":
        source, device, trust = self._source, self._options.device, self._options.trust_remote_code

        def make(worker: Worker) -> "in_worker.SensitivityWorker":
            # With the weights, since sizes depend on their dtypes, which a config may give wrongly.
            folder = source.fetch(trust_remote_code=trust).absolute()
            return worker.create(in_worker.SensitivityWorker, self.model, folder, device, trust, self._memory)

        return self.enter_context(CachedWorker(source, self._options, self._cache, make))

    def _retries(self, budget: Budget) -> bool:
        return budget.max_kl is not None and self._may_retry

    def _prepare(self, budget: Budget) -> None:
        """Answers the texts' prompts, and finds how the texts are divided."""
        self.texts = texts = self._answered(budget)
        wanted = (texts.searched, texts.held_out), self._tokens, self._context, self._retries(budget)
        self.lengths = self._worker.answer(Lengths, ["lengths", wanted], lambda one: one.lengths(*wanted))
        budget.check_windows(self.lengths.windows)
        given = texts.searched, texts.calibration(self.lengths), texts.held_out, self.lengths, self._retries(budget)
        self._tuning = self._worker.answer(Tuning, ["tuning", given], lambda one: one.tuning(*given))
        spares = (replace(texts, held_out=one, held_out_file=None, is_split=True) for one in self._tuning.spares)
        self._parts = [texts, *spares]

    def _answered(self, budget: Budget) -> Texts:
        """The texts with the model's replies to their prompts. The recipe names files of these, which never change."""
        options, worker, texts = self._options, partial(start_worker, self.model), self.texts
        replier = Replier(self._cache, options.device, options.trust_remote_code, worker, self._listener.activity)
        replier.memory = self._memory

        def answered(text: Corpus, count: int) -> Corpus:
            with as_flags("fidelity"):
                sizes = {"tokens": count} | ({"context": self._context} if self._context else {})
                return replier.answered(self._source, text, Fidelity.model_validate(sizes))

        # Under a limit on KL, recipes are tuned on more of the searched text, and tried on up to three held-out parts.
        more = 0 if budget.max_kl is None else self._tokens[1]
        if has_prompts(texts.held_out):
            held_out = answered(texts.held_out, self._tokens[1] + 2 * more)
            texts = replace(texts, held_out=held_out, held_out_file=None, is_split=True)
        if has_prompts(texts.searched):
            more = self._tokens[1] if self._settings.method else more  # a method is checked on what follows
            searched = answered(texts.searched, self._tokens[0] + more)[::-1]  # in the order that calibration reads
            texts = replace(texts, whole=searched, searched=searched, has_replies=True)
        return texts

    def _imatrix(self, space: Space) -> bytes:
        """The importance as llama-quantize's file. Only now is it known which passages are scored, and so left out."""
        text, lengths = self.texts.calibration(self.lengths), self.lengths
        with self._worker as worker:
            parts = [text, lengths.searched, lengths.context]
            recorded = worker.file(_IMPORTANCE, parts, lambda one, to: one.record(text, lengths, to))
            given = space.tensors, recorded, lengths
            written = worker.file(_IMPORTANCE, [GGUF, parts], lambda one, to: one.write_imatrix(*given, to))
        return written.read_bytes()

    def _export_command(self, to: Destination, target: str) -> str:
        model, scheme = self.model, f"{as_argument(to.path)}::{recipe.SEARCHED}"
        out = "model-searched" + ".gguf" * (target == GGUF)
        path = as_argument(model.folder) if model.folder else model.path
        return shlex.join(["qbench", "export", path, scheme, "--to", target, "-o", out])
