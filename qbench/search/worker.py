"""What a worker does for `qbench search`."""

from functools import partial
from pathlib import Path
from typing import Any

from qbench.artifacts.models import ModelRef
from qbench.backends.gguf.conversion import lossless_type
from qbench.backends.torch import importance
from qbench.backends.torch.loading import causal, checkpoints, splitting
from qbench.data.conversations import Corpus
from qbench.data.held_out import CalibrationText, ScoredText, without_scored
from qbench.data.sources import DataRoots
from qbench.protocols.inputs import CalibrationWindows, DataAccess, LoadOptions
from qbench.search import candidates
from qbench.search.allocation import Option
from qbench.search.passes import FEW_TOKENS, Passes
from qbench.search.space import GRADIENT_TOKENS, Candidate, Costs, Lengths, Settings, Space, Tuning
from qbench.stats.intervals import MIN_UNITS
from qbench.store.cache import Cache
from qbench.store.suite_schema import Calibration, Fidelity
from qbench.workers.calls import Progress
from qbench.workloads.text.sequences import take_sequences
from qbench.workloads.text.tokens import first_tokens, max_positions
from qbench.workloads.text.windows import (
    calibration_windows,
    fidelity_windows,
    scored_part,
    usual_context,
    worded_as_flags,
)
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.devices import resolve_device
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.gguf.container.importance import write_imatrix
from qbench_quantizers.layers.blocks import blocks_of
from qbench_quantizers.layers.parameters import parameter_ref
from qbench_quantizers.methods.imatrix import importances
from qbench_quantizers.methods.rotating.api import rotate_model
from qbench_quantizers.planning.scheme import KEEP, Scheme

_LEAST_CONTEXT, _LONGEST_RECORD = 32, 2048
_SPARE_TEXTS, _LEAST_PARTS = 8, 3  # parts of a held-out text, for a search that may score several recipes
_RETOKENIZED = 8  # tokens to spare in a part of a text, whose ends may split differently on their own
_LEFT_OUT = "the held-out text repeats passages of the searched one, and the search left those out"


class SensitivityWorker:
    """Estimates the KL that each tensor would cause in each format. Only `costs` and `record` load the weights."""

    def __init__(self, ref: ModelRef, folder: Path, device: str, trust_remote_code: bool, memory: int | None) -> None:
        self._folder, self._device, cache = folder, resolve_device(device), Cache()
        access = DataAccess(DataRoots(()), cache.datasets, {})
        self._options = LoadOptions(ref, folder, None, device, trust_remote_code, cache, access, memory=memory)
        self._skeleton = checkpoints.load_skeleton(folder, None, trust_remote_code)
        self._tokenizer = checkpoints.load_tokenizer(folder, trust_remote_code, "this model from the command")

    def space(self, settings: Settings) -> Space:
        return candidates.find_space(self._skeleton, self._folder, settings)

    def lengths(
        self, texts: tuple[Corpus, Corpus], wanted: tuple[int, int], context: int | None, retries: bool
    ) -> Lengths:
        """Returns the wanted lengths, cut down to what the texts hold.

        With `retries`, a short held-out text is divided, so that a second and a third recipe have parts of their own.
        """
        are_records = not any(isinstance(text, str) for text in texts)
        with worded_as_flags("fidelity", self._skeleton, context):
            if are_records:
                context = context or min(max_positions(self._skeleton.config) or _LONGEST_RECORD, _LONGEST_RECORD)
            count = partial(self._count, context=context or usual_context(None, self._skeleton))
            searched = self._unscored(texts[0], ScoredText(texts[1], wanted[1], context))
            counts = [count(*pair) for pair in zip((searched, texts[1]), wanted, strict=True)]
            if retries:
                whole = count(texts[1], _LEAST_PARTS * (wanted[1] + _RETOKENIZED))
                least = MIN_UNITS * (_LEAST_CONTEXT if are_records else context or _LEAST_CONTEXT)
                counts[1] = min(counts[1], max(whole // _LEAST_PARTS - _RETOKENIZED, least))
            if are_records and context and searched:
                taken = (self._start(*pair, context) for pair in zip((searched, texts[1]), counts, strict=True))
                return Lengths(counts[0], counts[1], context, min(map(len, taken)))
            roomy = max(min(counts) // MIN_UNITS, min(_LEAST_CONTEXT, *wanted))
            context = min(context or min(usual_context(None, self._skeleton), roomy), *wanted)
        if min(counts) < context:
            beside = "" if searched == texts[0] else ", besides the passages that the held-out text repeats,"
            raise QbenchError(
                f"--text: it gives {counts[0]} tokens to search on{beside} and {counts[1]} to hold out, and each "
                f"needs a window of {context}. Use a longer text, or lower --context."
            )
        return Lengths(counts[0] // context * context, counts[1] // context * context, context, min(counts) // context)

    def tuning(
        self, searched: Corpus, text: CalibrationText, held_out: Corpus, lengths: Lengths, retries: bool
    ) -> Tuning:
        """Returns the texts that check a recipe, and with `retries` further parts of the held-out text.

        None of those parts repeats a passage of another, of the first part, or of a text that tunes.
        """
        step, start = lengths.held_out + _RETOKENIZED, partial(self._start, context=lengths.context)
        unscored = self._unscored(searched, ScoredText(held_out, lengths.held_out, lengths.context))
        whole, windows = start(unscored, lengths.searched + 2 * step), self._windows(text, lengths)
        first = start(whole, lengths.searched + _RETOKENIZED) if isinstance(whole, str) else whole[: len(windows.ids)]
        later = without_scored(whole, first)
        tokens = self._count(later, lengths.held_out, lengths.context)
        tokens -= tokens % lengths.context * isinstance(later, str)
        if 2 * tokens < lengths.held_out or (retries and tokens < lengths.held_out):
            # Calibration leaves out what is scored, so some of the text must remain for it.
            first, later, tokens = whole, whole, min(lengths.held_out, lengths.searched // 2)
        spares: list[Corpus] = []
        rest = without_scored(start(held_out, 2 * _SPARE_TEXTS * step), start(held_out, lengths.held_out))
        rest = without_scored(rest, whole)
        while retries and len(spares) < _SPARE_TEXTS and self._count(rest, step, lengths.context) >= lengths.held_out:
            spares.append(start(rest, step))
            rest = without_scored(rest, spares[-1])
        return Tuning(first, later, tokens, windows.fingerprint, spares)

    def record(self, text: CalibrationText, lengths: Lengths, path: Path) -> None:
        """Writes the importance as a run does."""
        importance.record(self._load(), self._windows(text, lengths), path)

    def write_imatrix(self, tensors: list[Candidate], recorded: Path, lengths: Lengths, path: Path) -> None:
        """It is of the tokens that a suite calibrates on, where `qbench gguf imatrix` follows llama.cpp."""
        squares, count = importance.read(recorded), max(lengths.searched // lengths.context, 1)
        entries = {name: squares[one.name] for one in tensors if one.has_importance for name in one.file_names}
        write_imatrix(path, entries, datasets=["qbench search"], chunk_count=count, chunk_size=lengths.context)

    def costs(
        self,
        tensors: list[Candidate],
        settings: Settings,
        searched: Corpus,
        text: CalibrationText,
        later: Corpus,
        lengths: Lengths,
        recorded: Path | None,
        progress: Progress,
    ) -> Costs:
        """A method is priced on `later`, which it did not calibrate on, so that what it overfits counts as well."""
        model, calibrating, scheme = self._load(), self._windows(text, lengths), Scheme("", method=settings.method)
        if blocks_of(model) and (cause := splitting.obstacle(self._skeleton, scheme)):
            raise splitting.refusal(cause)
        rotate_model(model, scheme, list(importance.model_inputs(calibrating)))
        entries = candidates.searched_entries(self._skeleton, settings, tensors)
        refs = {name: parameter_ref(model, entry) for name, entry in entries.items()}
        passes = Passes(model, settings, tensors, refs, self._options.memory, progress)
        section = Fidelity(tokens=lengths.searched, context=lengths.context)
        windows, whole = (
            fidelity_windows(self._tokenizer, one, section, model)
            for one in (self._unscored(searched, text.fidelity), searched)
        )
        notices = [_LEFT_OUT] * (windows.fingerprint != whole.fingerprint)
        if settings.is_slow:
            section = Fidelity(tokens=min(lengths.searched, GRADIENT_TOKENS), context=lengths.context)
            windows = fidelity_windows(self._tokenizer, later, section, model)
            found = passes.under_method(windows, calibrating)
        else:
            weighed = {one.name: refs[one.name] for one in tensors if one.has_importance}
            weights, more = importances(importance.read(recorded), weighed) if recorded else ({}, [])
            found, notices = passes.to_nearest(windows, calibrating, weights), notices + more
        factor, rare = 0.5 / sum(map(len, windows.scored)), passes.rarely_reached()
        options = {
            one.name: [Option(one.sizes[format], factor * cost, format) for format, cost in found[one.name].items()]
            for one in tensors
        }
        if rare:
            notices.append(
                f"fewer than {FEW_TOKENS} tokens reached an expert in {len(rare)} weights, such as {rare[0]}: those "
                "get at least their format in the largest stock scheme that fits, if one does"
            )
        idle = [name for name, own in found.items() if name not in rare and not any(own.values()) and {*own} != {KEEP}]
        if idle:
            notices.append(f"the text cannot tell the formats of {len(idle)} weights apart, such as {idle[0]}")
        return Costs(options, lossless_type(self._folder), notices, rare)

    def _load(self) -> Any:
        model = causal.load_floats(self._options, None, self._device)
        if blocks_of(model) is None:  # a split one was checked as it was split
            checkpoints.check_causal(model)
        names, planned = ({one.name for one in plan_model(own, None).entries} for own in (model, self._skeleton))
        if name := min(names ^ planned, default=None):
            raise QbenchError(f"its config and its weights differ on whether {name} is tied. Correct config.json.")
        return model

    def _unscored(self, text: Corpus, scored: ScoredText | None) -> Corpus:
        return text if scored is None else without_scored(text, scored_part(self._tokenizer, scored, self._skeleton))

    def _start(self, text: Corpus, tokens: int, context: int) -> Corpus:
        return scored_part(self._tokenizer, ScoredText(text, tokens, context), self._skeleton)

    def _count(self, text: Corpus, most: int, context: int) -> int:
        """Returns how many tokens the text gives, up to `most`."""
        if isinstance(text, str):
            return len(first_tokens(self._tokenizer, text, most))
        return take_sequences(self._tokenizer, text, most, context, context, (), None, "fidelity").tokens if text else 0

    def _windows(self, text: CalibrationText, lengths: Lengths) -> CalibrationWindows:
        section = Calibration(tokens=lengths.searched, context=lengths.context)
        return calibration_windows(self._tokenizer, text, section, self._skeleton)
