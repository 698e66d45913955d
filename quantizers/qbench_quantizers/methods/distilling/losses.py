"""How far a model's outputs are from those of its float original, the teacher."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.methods.calibration import Batch, changing_input, run_batch
from qbench_quantizers.methods.stages import agree, tensors_in

# Makes a context in which the model is the teacher, or the student.
Mode = Callable[[], AbstractContextManager[Any]]

_LOGITS_AT_ONCE = 1 << 22
_METRIC_POSITIONS = 256
_METRIC_INPUTS = 4


def output_floats(output: Any, batch: Batch) -> list[Tensor]:
    """The float tensors in a module's output, in float32 and without padding."""
    return [_unpadded(one.float(), batch) for one in tensors_in(output) if one.is_floating_point() and one.numel()]


def distance(got: Any, wanted: Any, batch: Batch) -> Tensor:
    """The KL divergence of two outputs' logits, or the squared error of any other outputs."""
    logits = getattr(wanted, "logits", None)
    if torch.is_tensor(logits) and logits.shape[-1] > 1:
        return _kl(*(_unpadded(one.logits, batch).flatten(0, -2) for one in (got, wanted)))
    pairs = list(zip(output_floats(got, batch), output_floats(wanted, batch), strict=True))
    if not pairs:
        raise QbenchError("method: finetune needs a model that returns float tensors. Remove it, or use simulate.")
    return torch.stack([(own - target).square().mean() for own, target in pairs]).sum()


def _kl(got: Tensor, wanted: Tensor) -> Tensor:
    """The mean over the rows of two sets of logits."""
    total, height = got.new_zeros((), dtype=torch.float32), max(_LOGITS_AT_ONCE // got.shape[-1], 1)
    for pair in zip(got.split(height), wanted.detach().split(height), strict=True):
        own, target = (one.float().log_softmax(-1) for one in pair)
        total = total + torch.where(target.isneginf(), 0, target.exp() * (target - own)).sum()
    return total / max(len(got), 1)


def _unpadded(output: Tensor, batch: Batch) -> Tensor:
    if batch.mask is None or output.shape[:2] != batch.mask.shape:
        return output
    return output[batch.mask.to(output.device)]


class OutputLoss:
    """The `distance` to the teacher's outputs. It serves any model."""

    weights: tuple[float, ...] = (1.0,)  # of the terms, once each is divided by its usual size

    def __init__(self, model: nn.Module, teacher: Mode) -> None:
        self._model, self._teacher = model, teacher

    def terms(self, batch: Batch, step: int, student: Mode) -> list[Tensor]:
        with torch.no_grad(), self._teacher():
            wanted = run_batch(self._model, batch)
        with student():
            return [distance(run_batch(self._model, batch), wanted, batch)]


class HeadLoss(OutputLoss):
    """For a language model: the error of the head's input at every position, and the KL at some of them.

    A token's KL sees only the few directions that part its likely successors, so its gradient is noisy. The first
    term weighs every direction by the mean of that over tokens, and needs no logits.
    """

    weights = (1.0, 0.5)

    def __init__(self, model: Any, teacher: Mode, samples: Sequence[Batch], stride: int, *, keeps: bool) -> None:
        """KL is taken at one position in `stride`. With `keeps`, the teacher runs only once on each input."""
        super().__init__(model, teacher)
        self._head, self._stride, self._keeps = model.get_output_embeddings(), stride, keeps
        self._kept: dict[int, Tensor] = {}
        with torch.no_grad(), teacher():
            hidden = torch.cat([self._hidden(batch) for batch in samples[:_METRIC_INPUTS]])
            raw = self._head(hidden[:: -(-len(hidden) // _METRIC_POSITIONS)])
            own, logits = self._run(samples[0], slice(None), raw)[1:]
            if not agree([own], [_unpadded(run_batch(model, samples[0]).logits, samples[0]).flatten(0, -2)], 0.02):
                raise _NoPlainHeadError
            self._metric = self._curvature(logits.float().softmax(-1), hidden)

    def terms(self, batch: Batch, step: int, student: Mode) -> list[Tensor]:
        with torch.no_grad(), self._teacher():
            wanted = self._hidden(batch)
            chosen = slice(step % min(self._stride, len(wanted)), None, self._stride)
            raw = self._head(wanted[chosen])
        with student():
            hidden, own, target = self._run(batch, chosen, raw)
        error = hidden.float() - wanted.float()
        return [((error @ self._metric) * error).sum(-1).mean(), _kl(own, target)]

    def _hidden(self, batch: Batch) -> Tensor:
        """The teacher's input to its head, [positions, width]."""
        if (hidden := self._kept.get(id(batch))) is None:
            hidden = self._run(batch, slice(0, 1), None)[0]
            if self._keeps:
                self._kept[id(batch)] = hidden.cpu()
        return hidden.to(next(self._model.parameters()).device)

    def _run(self, batch: Batch, chosen: slice, raw: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The head's input, the logits at the chosen positions, and those for other outputs of the head, `raw`.

        Those pass through the model as further positions, since it may scale or cap what its head gives.
        """
        seen: list[Tensor] = []

        def choose(x: Tensor) -> Tensor:
            seen.append(_unpadded(x, batch).flatten(0, -2))
            return seen[-1][None, chosen]

        def extend(_: nn.Module, args: Any, output: Tensor) -> Tensor:
            return output if raw is None else torch.cat([output, raw[None]], 1)

        unlabelled = batch._replace(kwargs={key: one for key, one in batch.kwargs.items() if key != "labels"})
        with changing_input(self._head, choose), self._head.register_forward_hook(extend):
            logits = getattr(run_batch(self._model, unlabelled), "logits", None)
        counts = [len(seen[0][chosen]), 0 if raw is None else len(raw)] if len(seen) == 1 else []
        if not (counts and torch.is_tensor(logits) and logits.shape[:-1] == (1, sum(counts))):
            raise _NoPlainHeadError
        own, other = logits[0].split(counts)
        return seen[0], own, other

    def _curvature(self, probabilities: Tensor, like: Tensor) -> Tensor:
        """The KL's second derivative by the head's input, up to a factor, as a mean over the positions."""
        units = torch.eye(like.shape[1], dtype=like.dtype, device=like.device)
        columns: Tensor = self._head(units).float() - self._head(units[:1] * 0).float()  # [width, vocabulary]
        if columns.shape[1] != probabilities.shape[1]:
            raise _NoPlainHeadError
        shares = probabilities.mean(0)
        columns -= (columns @ shares)[:, None]
        means = probabilities @ columns.T
        columns *= shares.sqrt()
        return columns @ columns.T - means.T @ means / len(means)


class _NoPlainHeadError(Exception):
    """The model's logits are not, position by position, what one call of its head gives."""


def loss_for(model: Any, teacher: Mode, samples: Sequence[Batch], stride: int, *, keeps: bool) -> OutputLoss:
    """A `HeadLoss` where a trial on the samples shows that the model allows one."""
    if hasattr(model, "get_output_embeddings") and model.get_output_embeddings() is not None:
        with suppress(_NoPlainHeadError, QbenchError):  # the second, where the model fails on fewer logits
            return HeadLoss(model, teacher, samples, stride, keeps=keeps)
    return OutputLoss(model, teacher)
