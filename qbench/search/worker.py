"""What a worker does for `qbench search`."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qbench.backends.gguf.conversion import lossless_type
from qbench.backends.torch import importance
from qbench.backends.torch.loading import checkpoints
from qbench.backends.torch.loading.checkpoints import check_causal
from qbench.data.conversations import Corpus
from qbench.data.held_out import CalibrationText, ScoredText, without_scored
from qbench.protocols.inputs import Windows
from qbench.search.allocation import Option
from qbench.search.space import FIXED_MIXES, Candidate, Costs, Lengths, Settings, Space
from qbench.standalone.sensitivity import backpropagate
from qbench.stats.intervals import MIN_UNITS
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
from qbench_quantizers.formats import Floats, get_format, needs_importance
from qbench_quantizers.formats.ggml import with_effort
from qbench_quantizers.gguf.container.importance import write_imatrix
from qbench_quantizers.gguf.conversion import architectures
from qbench_quantizers.gguf.conversion.convert import check_convertible
from qbench_quantizers.gguf.quantizing.file_plan import POOR_WITHOUT_IMPORTANCE
from qbench_quantizers.layers.parameters import ParameterRef, parameter_ref
from qbench_quantizers.layers.stored_dtypes import note_dtypes
from qbench_quantizers.methods.imatrix import Squares, collect_squares, importances
from qbench_quantizers.packed import encode
from qbench_quantizers.plan import PlanEntry
from qbench_quantizers.planning.methods import method_applies
from qbench_quantizers.planning.mixes import fit_to_width
from qbench_quantizers.planning.roles import Role
from qbench_quantizers.planning.scheme import KEEP, Scheme, parse_scheme

_LEAST_CONTEXT, _LONGEST_RECORD = 32, 2048
_SPARE_TEXTS, _LEAST_PARTS = 8, 3  # parts of a held-out text, for a search that may score several recipes
_RETOKENIZED = 8  # tokens to spare in a part of a text, whose ends may split differently on their own


class SensitivityWorker:
    """Estimates the KL that each tensor would cause in each format. `space` and `lengths` load no weights."""

    def __init__(self, folder: Path, device: str, trust_remote_code: bool) -> None:
        self._folder, self._device, self._trust = folder, resolve_device(device), trust_remote_code
        self._skeleton = checkpoints.load_skeleton(folder, None, trust_remote_code)
        self._tokenizer = checkpoints.load_tokenizer(folder, trust_remote_code, "this model from the command")

    def space(self, settings: Settings) -> Space:
        if file_names := self._file_names(settings):
            note_dtypes(self._skeleton, architectures.tower_dtypes(self._skeleton))  # a GGUF file's floats are float32
        template = Scheme("", mix="q8_0" if file_names else None, method=settings.method)
        plan = plan_model(self._skeleton, parse_scheme("q8_0" if file_names else {"weights": "int8", "head": "int8"}))
        tensors = [self._tensor(one, settings, template, file_names) for one in plan.entries if one.format]
        if all(tensor.sizes.keys() == {KEEP} for tensor in tensors):
            raise QbenchError("--formats: none of them can hold a weight of this model. Add others.")
        others = sum(one.nbytes for one in plan.entries if not one.format)
        notices = self._tokenizer_notices() if file_names else []
        if any(tensor.has_importance and tensor.role == Role.HEAD for tensor in tensors):
            notices.append("The recipe's head is calibrated, and as in llama.cpp the fixed mixes' heads are not")
        return Space(tensors, others, plan.numel, bool(file_names), dict(self._references(settings)), notices)

    def _tokenizer_notices(self) -> list[str]:
        try:
            check_convertible(self._folder, tokenizer=True)
        except QbenchError as error:
            return [f"`qbench gguf convert` will refuse this model's tokenizer: {error}"]
        return []

    def _file_names(self, settings: Settings) -> dict[str, list[str]]:
        """Returns each parameter's names in a GGUF file, or nothing if the result cannot be one."""
        if not settings.fits_gguf:
            return {}
        try:
            check_convertible(self._folder, tokenizer=False)
        except QbenchError as error:
            if settings.needs_gguf:
                raise QbenchError(
                    f"--formats gguf: {error} Without --formats, any language model is searched."
                ) from None
            return {}
        return {name: [one.tensor for one in own] for name, own in architectures.by_parameter(self._skeleton).items()}

    def _tensor(self, entry: PlanEntry, settings: Settings, template: Scheme, names: dict[str, list[str]]) -> Candidate:
        weight = parameter_ref(self._skeleton, entry).weight()
        *stack, rows, cols = weight.shape
        has_importance, sizes = method_applies(replace(entry, format="q4_0"), template.method, template.mix), {}
        for name in (fit_to_width(one, cols) for one in settings.formats if one != KEEP):
            if name is None:
                continue
            format = get_format(name)
            if has_importance or not (needs_importance(format) or (name in POOR_WITHOUT_IMPORTANCE and template.mix)):
                sizes[name] = math.prod(stack) * format.nbytes(rows, cols)
        if not sizes and names:
            sizes["f16"] = 2 * entry.numel
        elif not sizes or KEEP in settings.formats:
            sizes[KEEP] = entry.numel * getattr(torch, entry.dtype).itemsize
        return Candidate(entry.name, entry.role, entry.numel, has_importance, names.get(entry.name, []), sizes)

    def _references(self, settings: Settings) -> Iterator[tuple[str, tuple[dict[str, Any], int]]]:
        """Yields the reference schemes, each with the search's method and effort wherever it accepts them."""
        tables: dict[str, dict[str, Any]] = {mix: {"mix": mix} for mix in FIXED_MIXES}
        tables |= {f"all {name}": {"weights": name, "head": name} for name in settings.listed if name != KEEP}
        method, effort = ({key: value} if (value := getattr(settings, key)) else {} for key in ("method", "effort"))
        for name, table in tables.items():
            for keys in (table | method | effort, table | effort, table | method, table):
                with suppress(QbenchError):
                    yield name, (keys, plan_model(self._skeleton, parse_scheme(keys)).nbytes)
                    break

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

    def tuning_texts(self, searched: Corpus, held_out: Corpus, lengths: Lengths) -> list[Corpus]:
        """Returns the text that tunes a recipe, and then further parts of the held-out text, each as long as the first.

        None of them repeats a passage of another, or of the first part.
        """
        step, start = lengths.held_out + _RETOKENIZED, partial(self._start, context=lengths.context)
        unscored = self._unscored(searched, ScoredText(held_out, lengths.held_out, lengths.context))
        found = [start(unscored, lengths.searched + lengths.held_out + _RETOKENIZED)]
        rest = start(held_out, 2 * _SPARE_TEXTS * step)
        rest = without_scored(without_scored(rest, start(held_out, lengths.held_out)), found[0])
        while len(found) <= _SPARE_TEXTS and self._count(rest, step, lengths.context) >= lengths.held_out:
            found.append(start(rest, step))
            rest = without_scored(rest, found[-1])
        return found

    def costs(
        self,
        tensors: list[Candidate],
        effort: str | None,
        searched: Corpus,
        calibration: CalibrationText,
        lengths: Lengths,
        progress: Progress,
    ) -> Costs:
        model, sites = self._load(tensors)
        weighting: dict[str, Floats] = {}
        notices: list[str] = []
        if calibrated := {tensor.name: sites[tensor.name] for tensor in tensors if tensor.has_importance}:
            weighting, notices = importances(self._squares(model, calibrated, calibration, lengths), calibrated)
        windows, whole = (
            fidelity_windows(self._tokenizer, text, Fidelity(tokens=lengths.searched, context=lengths.context), model)
            for text in (self._unscored(searched, calibration.fidelity), searched)
        )
        if windows.fingerprint != whole.fingerprint:
            notices.append("the held-out text repeats passages of the searched one, and the search left those out")
        fisher, factor = _diagonal_fisher(model, sites, windows, lambda done: progress(done / 2))
        options, idle, total, done = {}, [], sum(tensor.numel for tensor in tensors), 0
        for tensor in tensors:
            name = tensor.name
            found = _costs(sites[name], tensor, effort, weighting.get(name), fisher.pop(name))
            options[name] = [Option(tensor.sizes[format], factor * cost, format) for format, cost in found.items()]
            idle += [name] * (not any(found.values()) and found.keys() != {KEEP})
            progress((1 + (done := done + tensor.numel) / total) / 2)
        if idle:
            notices.append(f"the text cannot tell the formats of {len(idle)} weights apart, such as {idle[0]}")
        return Costs(options, lossless_type(self._folder), notices)

    def write_imatrix(self, tensors: list[Candidate], text: CalibrationText, lengths: Lengths, path: Path) -> None:
        """Measures it on the tokens that a suite calibrates on, where `qbench gguf imatrix` follows llama.cpp."""
        tensors = [tensor for tensor in tensors if tensor.has_importance]
        squares = self._squares(*self._load(tensors), text, lengths)
        entries, count = (
            {name: squares[one.name] for one in tensors for name in one.file_names},
            max(lengths.searched // lengths.context, 1),
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        write_imatrix(path, entries, datasets=["qbench search"], chunk_count=count, chunk_size=lengths.context)

    def _load(self, tensors: list[Candidate]) -> tuple[Any, dict[str, ParameterRef]]:
        model, _ = checkpoints.load_model(self._folder, None, self._device, self._trust)
        check_causal(model)
        entries = {one.name: one for one in plan_model(model, None).entries}
        if name := min(entries.keys() ^ {one.name for one in plan_model(self._skeleton, None).entries}, default=None):
            raise QbenchError(f"its config and its weights differ on whether {name} is tied. Correct config.json.")
        return model, {tensor.name: parameter_ref(model, entries[tensor.name]) for tensor in tensors}

    def _unscored(self, text: Corpus, scored: ScoredText | None) -> Corpus:
        return text if scored is None else without_scored(text, scored_part(self._tokenizer, scored, self._skeleton))

    def _start(self, text: Corpus, tokens: int, context: int) -> Corpus:
        return scored_part(self._tokenizer, ScoredText(text, tokens, context), self._skeleton)

    def _count(self, text: Corpus, most: int, context: int) -> int:
        """Returns how many tokens the text gives, up to `most`."""
        if isinstance(text, str):
            return len(first_tokens(self._tokenizer, text, most))
        return take_sequences(self._tokenizer, text, most, context, context, (), None, "fidelity").tokens if text else 0

    def _squares(
        self, model: Any, sites: dict[str, ParameterRef], text: CalibrationText, lengths: Lengths
    ) -> dict[str, Squares]:
        section = Calibration(tokens=lengths.searched, context=lengths.context)
        windows = calibration_windows(self._tokenizer, text, section, model)
        return collect_squares(model, sites, importance.model_inputs(windows))


def _diagonal_fisher(
    model: Any, sites: dict[str, ParameterRef], windows: Windows, progress: Progress
) -> tuple[dict[str, Tensor], float]:
    """Returns each weight's squared gradients, and the factor that turns their product with squared errors into KL.

    Rounding errors are independent from weight to weight, so the same squares serve every format.
    """
    squares = {name: torch.zeros_like(site.weight(), dtype=torch.float32) for name, site in sites.items()}

    def see(name: str, gradient: Tensor) -> None:
        squares[name].addcmul_(wide := gradient.float(), wide)

    backpropagate(model, sites, windows.ids, see, progress, windows.scored)
    return squares, 0.5 / sum(map(len, windows.scored))


def _costs(
    site: ParameterRef, tensor: Candidate, effort: str | None, weighting: Floats | None, squares: Tensor
) -> dict[str, float]:
    """Returns each format's squared error, weighted by `squares`. One that cannot hold the values is left out."""
    weight, squares, found, fault = site.weight().contiguous(), squares.contiguous(), {}, None
    if not squares.sum().isfinite():
        raise QbenchError(f"{tensor.name}: its gradient is not finite. Check the weights, or use --device cpu.")
    for name in tensor.sizes:
        try:
            packed = None if name == KEEP else encode(weight, with_effort(name, effort), weighting, name=tensor.name)
        except QbenchError as error:
            fault = error
            continue
        errors = weight.new_zeros(1) if packed is None else packed.decode().sub_(weight).square_().mul_(squares)
        found[name] = float(errors.sum())
    if fault and not found:
        raise fault
    return found
