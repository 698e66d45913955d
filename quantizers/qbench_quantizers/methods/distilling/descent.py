"""The steps of "finetune": Adam on scales and vectors, and a drift of the codes. A killed run goes on from disk."""

import itertools
import math
import random
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from qbench_quantizers.common import progress
from qbench_quantizers.methods import resume
from qbench_quantizers.methods.calibration import Batch
from qbench_quantizers.methods.distilling.adam import CautiousAdam, Learned
from qbench_quantizers.methods.distilling.losses import OutputLoss
from qbench_quantizers.methods.distilling.student import Matrix
from qbench_quantizers.methods.distilling.vectors import Vectors
from qbench_quantizers.planning.methods import Finetune

SECONDS_BETWEEN_SAVES = 60.0
_WARM_UP = 8  # steps, in which Adam does not yet know a gradient's usual size
_MOVES_EVERY = 4  # steps
# What rounding to 4 bits leaves, relative to the weights. Rates are for this error, and in proportion for others.
_USUAL_ERROR = 0.1
# A vector's elements are far fewer than the scales, so each may cost more, and static ranges are fewer still.
_SCALE_ALLOWANCE, _VECTOR_ALLOWANCE, _RANGE_ALLOWANCE = 2.0, 8.0, 256.0
_CODE_RATE = 0.004  # with no `lr`, in gaps between levels


class Descent:
    """Trains matrices, vectors and the gains of static ranges, which it changes in place."""

    def __init__(
        self, matrices: Sequence[Matrix], vectors: Vectors, ranges: Sequence[Tensor], options: Finetune
    ) -> None:
        self._matrices, self._vectors, self._options = matrices, vectors, options
        errors = sorted(one.error for one in matrices) or [_USUAL_ERROR]
        rate, self._direct = options.scale_lr / _USUAL_ERROR, [*vectors.changes, *ranges]
        learned = [Learned(gain, rate * one.error, _SCALE_ALLOWANCE) for one in matrices for gain in one.fields.gains]
        learned += [Learned(one, rate * errors[len(errors) // 2], _VECTOR_ALLOWANCE) for one in vectors.changes]
        learned += [Learned(one, options.scale_lr, _RANGE_ALLOWANCE) for one in ranges]
        # The loss is divided by its own size, so one limit suits any model and format.
        self._adam = CautiousAdam(learned, limit=options.scale_lr)
        self._sizes: list[float] = []  # a running mean of each term of the loss

    def run(self, loss: OutputLoss, batches: Sequence[Batch]) -> bool:
        """Returns False if the loss, or anything that learns, is no longer finite."""
        steps, name, saved = self._options.steps, repr(self._options), time.monotonic()
        first = self._restore(resume.recall(name))
        for step, batch in itertools.islice(enumerate(_shuffled(batches)), first, steps):
            progress.report("distilling", step / steps)
            if not self._step(loss, batch, step):
                return False
            if resume.is_resuming() and (time.monotonic() - saved > SECONDS_BETWEEN_SAVES or step + 1 == steps):
                resume.keep(name, self._state(step + 1))
                saved = time.monotonic()
        progress.report("distilling", 1.0)
        return all(one.isfinite().all() for one in self._tensors())

    def _step(self, loss: OutputLoss, batch: Batch, step: int) -> bool:
        options = self._options
        share = min((step + 1) / min(_WARM_UP, options.steps / 4), 1) * (1 - step / options.steps)
        for matrix in self._matrices:
            matrix.refresh()
            matrix.rate = share * (options.lr / matrix.usual_step or _CODE_RATE * matrix.usual_gap)
        terms = loss.terms(batch, step, lambda: self._vectors.standing_in(self._vectors.values()))
        sizes = [abs(float(term.detach())) for term in terms]
        if not all(map(math.isfinite, sizes)):
            return False
        self._sizes = [0.9 * old + 0.1 * new for old, new in zip(self._sizes or sizes, sizes, strict=True)]
        parts = zip(loss.weights, terms, self._sizes, strict=True)
        total = torch.stack([weight * term / (size or 1) for weight, term, size in parts]).sum()
        if total.requires_grad:
            total.backward(inputs=[*self._direct, *(scale for one in self._matrices for scale in one.scales)])
        for matrix in self._matrices:
            matrix.pass_on()
            if (options.steps - 1 - step) % _MOVES_EVERY == 0:
                matrix.move_codes()
        self._adam.step(share)
        return True

    def _tensors(self) -> list[Tensor]:
        return [*self._adam.state(), *(tensor for matrix in self._matrices for tensor in matrix.state())]

    def _state(self, step: int) -> dict[str, Any]:
        tensors = [one.detach() for one in self._tensors()]
        return {"step": step, "tensors": tensors, "sizes": self._sizes}

    @torch.no_grad()
    def _restore(self, state: dict[str, Any] | None) -> int:
        """Returns the number of steps that were taken."""
        tensors = self._tensors()
        if state is None or [one.shape for one in state["tensors"]] != [one.shape for one in tensors]:
            return 0
        for own, kept in zip(tensors, state["tensors"], strict=True):
            own.copy_(kept)
        self._sizes = state["sizes"]
        for matrix in self._matrices:
            matrix.steps_taken = state["step"]
        return int(state["step"])


def _shuffled(batches: Sequence[Batch]) -> Iterator[Batch]:
    order = random.Random(0)
    while batches:
        yield from order.sample(batches, len(batches))
