"""Runs a language model backwards for its weights' gradients, and forwards for their inputs, to price the weights."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from qbench.backends.torch.loading import room
from qbench.protocols.inputs import CalibrationWindows, Windows
from qbench.search.candidates import is_expert
from qbench.search.pricing import OutputFeedback, Pricer, Sketch, Squares
from qbench.search.space import GRADIENT_TOKENS, Candidate, Settings
from qbench.standalone.sensitivity import backpropagate
from qbench.store.suite_schema import USUAL_CONTEXT
from qbench.workers.calls import Progress
from qbench_quantizers.compat.onednn import quick_matmuls
from qbench_quantizers.formats import Floats
from qbench_quantizers.layers.blocks import blocks_of
from qbench_quantizers.layers.parameters import ParameterRef
from qbench_quantizers.methods import calibration
from qbench_quantizers.methods.calibration import Batch, Inputs
from qbench_quantizers.methods.stages import FinishedError
from qbench_quantizers.planning.methods import Yaqa, steps_of
from qbench_quantizers.planning.roles import Role

_INPUT_TOKENS = 8192  # the most whose inputs price a method
FEW_TOKENS = 16  # an expert that fewer reach cannot be priced
_BYTES_OF_AN_INPUT = 64  # for each column of the widest weight, with all the other activations of its block
_BYTES_OF_AN_OUTPUT = 32  # for each row of a weight, with all else that a backward pass keeps, and as much to spare

Refs = Mapping[str, ParameterRef]
Prices = dict[str, dict[str, float]]  # by tensor and format: twice the KL, summed over the scored tokens


class Passes:
    def __init__(
        self,
        model: Any,
        settings: Settings,
        tensors: Sequence[Candidate],
        refs: Refs,
        memory: int | None,
        progress: Progress,
    ) -> None:
        self._model, self._refs, self._memory, self._progress = model, refs, memory, progress
        self._steps, self._pricer = (
            steps_of(settings.method),
            Pricer(settings, {one.name: one for one in tensors}, refs),
        )
        self._experts = {name: ref for name, ref in refs.items() if is_expert(ref.entry)}
        self._tokens = Counter[tuple[str, int | None]]()  # that reached each matrix

    def to_nearest(self, windows: Windows, calibrating: CalibrationWindows, importance: Mapping[str, Floats]) -> Prices:
        """Returns the prices of rounding to nearest, with or without an importance."""
        found, parts = {}, list(self._parts())
        for index, part in enumerate(parts):
            self._backwards(Squares, part, windows, index, len(parts))
            for name in part:
                own = torch.from_numpy(importance[name]).to(self._model.device) if name in importance else None
                found[name] = self._pricer.costs(name, own)
        if self._experts:  # only to count their tokens
            self._forwards(self._experts, calibrating, lambda _: None)
        return found

    def under_method(self, windows: Windows, calibrating: CalibrationWindows) -> Prices:
        if isinstance(self._steps.rounder, Yaqa):
            batches = calibration.read_batches(self._model, _as_batch(calibrating.ids, GRADIENT_TOKENS).split(1))
            self._pricer.feedback = OutputFeedback(self._model, self._refs, batches)
        with quick_matmuls():
            self._backwards(Sketch, self._refs, windows, 0, 2)
        self._forwards(self._refs, calibrating, lambda done: self._progress((1 + done) / 2))
        return {name: self._pricer.costs(name) for name in self._refs}

    def rarely_reached(self) -> tuple[str, ...]:
        """Returns the weights with an expert that too few of the calibration's tokens reached."""

        def fewest(name: str, shape: torch.Size) -> int:
            return min(self._tokens[name, matrix] for matrix in (range(shape[0]) if len(shape) == 3 else [None]))

        return tuple(name for name, ref in self._experts.items() if fewest(name, ref.shape) < FEW_TOKENS)

    def _free_bytes(self) -> int:
        return room.free_bytes(self._model.device, self._memory)

    def _parts(self) -> Iterator[Refs]:
        """Divides the weights into parts whose squared gradients take up to half of the free memory."""
        part, total, most = dict[str, ParameterRef](), 0, self._free_bytes() // 2
        for name, ref in self._refs.items():
            if part and total + 4 * ref.entry.numel > most:
                yield part
                part, total = {}, 0
            part[name], total = ref, total + 4 * ref.entry.numel
        yield part

    def _backwards(
        self,
        kind: Callable[[ParameterRef, torch.device], Squares | Sketch],
        refs: Refs,
        windows: Windows,
        step: int,
        steps: int,
    ) -> None:
        """Hands the pricer these weights' gradients. That is one of several `steps` of the progress."""
        sums = {name: kind(ref, self._model.device) for name, ref in refs.items()}
        kept = _BYTES_OF_AN_OUTPUT * max(map(len, windows.ids)) * sum(ref.shape[-2] for ref in self._refs.values())
        backpropagate(
            self._model,
            refs,
            windows.ids,
            lambda name, gradient: sums[name].add(gradient),
            lambda done: self._progress((step + done) / steps),
            windows.scored,
            recomputes=blocks_of(self._model) is not None or kept > self._free_bytes(),
        )
        for name in refs:
            self._pricer.take(name, sums.pop(name))

    def _forwards(self, refs: Refs, windows: CalibrationWindows, progress: Progress) -> None:
        """Shows the pricer each matrix's inputs, and counts them.

        The tokens pass as one batch, so a weight is priced as soon as it is reached, and no Hessian is kept.
        """
        model, widest = self._model, max(ref.shape[-1] for ref in refs.values())
        most = max(_INPUT_TOKENS, 2 * widest)
        most = min(most, self._memory // (_BYTES_OF_AN_INPUT * widest)) if self._memory else most
        last: list[tuple[Tensor, Inputs]] = []  # weights that follow each other often share their inputs
        reached = set()

        def see(name: str, rows: Tensor, matrix: int | None) -> None:
            self._tokens[name, matrix] += len(rows)
            if self._pricer.wants(name, matrix):
                squares = torch.linalg.vector_norm(rows, dim=0, dtype=torch.float32).square() / len(rows)
                if not squares.sum().isfinite():
                    raise calibration.overflow_error(name)
                if self._steps.works_by_layer and not (last and last[0][0].is_set_to(rows)):
                    last[:] = [(rows, Inputs(rows, keeps_hessian=True))]
                    last[0][1].add(rows)
                self._pricer.price(name, matrix, last[0][1] if last and squares.any() else None, squares)
            reached.add(name)
            progress(len(reached) / len(refs))
            if refs[name].entry.role == Role.HEAD:  # for so many tokens its logits would take gigabytes
                raise FinishedError

        batch = Batch(0, (_as_batch(windows.ids, most),), {}, None)
        with calibration.calibrating(model), calibration.watching(refs, batch, see), suppress(FinishedError):
            calibration.run_batch(model, batch, whole_head=calibration.watches_head(model, refs))


def _as_batch(windows: Sequence[Sequence[int]], most: int) -> Tensor:
    """Up to `most` tokens, but at least a row. Windows of unequal lengths are joined and cut again."""
    ids, lengths = torch.tensor(list(chain.from_iterable(windows))), set(map(len, windows))
    width = max(lengths) if len(lengths) == 1 else min(max(lengths), USUAL_CONTEXT)
    return ids[: max(min(len(ids), most) // width, 1) * width].view(-1, width)
