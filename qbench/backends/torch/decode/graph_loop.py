"""Decoding by a step that is captured in a CUDA graph, and checked against the eager loop."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qbench.backends.torch.decode import capture, loops
from qbench.backends.torch.decode.loops import CompiledLoop, FixedLoop, StaticLoop, greedy
from qbench.backends.torch.kernel_log import rounds_activations
from qbench.system.errors import ran_out
from qbench_quantizers.common.errors import first_line

_KEPT_LOGITS = 1024  # of each row, evenly spaced: all of them at every step could outweigh the model

Recorder = Callable[[capture.Step, torch.device], capture.Step]


class CannotCaptureError(Exception):
    """A step cannot be captured in a CUDA graph. The message says why, as a clause."""


class _Expected(NamedTuple):
    token: Tensor  # [batch, 1]
    logits: Tensor  # [batch, kept]


class GraphLoop(FixedLoop):
    """An eager prefill and a captured step, for prompts of the shape of `ids` and at most `steps` steps.

    With `compiled`, it captures that loop's step, and shares its state.
    """

    _NAME = "cuda-graph"

    @torch.inference_mode()
    def __init__(
        self,
        model: Any,
        ids: Tensor,
        steps: int,
        compiled: CompiledLoop | None = None,
        record: Recorder = capture.record,
    ) -> None:
        if not loops.takes_static_cache(model):
            raise CannotCaptureError(f'"{model.config.model_type}" does not decode over a static cache')
        self.name = self._NAME if compiled is None else "compiled-cuda-graph"
        try:
            super().__init__(model, ids, steps, sharing=compiled)
            self._prepare(ids)
            # Rounding activations magnifies the last bits in which the eager loop's attention differs. Such a model's
            # mask and positions are checked on its baseline.
            expected = self._own_steps(ids, steps) if rounds_activations(model) else _eager_steps(model, ids, steps)
            self._rewind_to(ids)
            self._replay = record(self._step if compiled is None else compiled.replay, ids.device)
        except Exception as error:  # the model, torch and the driver each have their own
            if ran_out(error):
                raise
            waits = "synchronizing CUDA operation" in (cause := first_line(error))
            raise CannotCaptureError("its step waits for a value from the GPU" if waits else cause) from None
        self._check(ids, expected)

    def _prepare(self, ids: Tensor) -> None:
        """A hook for subclasses, called once the cache exists."""

    def _own_steps(self, ids: Tensor, steps: int) -> list[_Expected]:
        self._rewind_to(ids)
        expected = [_Expected(self._token.clone(), torch.empty(0))]
        for _ in range(steps):
            logits = self._step()
            expected.append(_Expected(self._token.clone(), _kept(logits)))
        return expected

    def _check(self, ids: Tensor, expected: list[_Expected]) -> None:
        """Compares each replayed step with the eager loop's, starting from that loop's token: attention under a mask
        rounds differently, so two free runs could part at a near tie."""
        self._rewind_to(ids)
        share = loops.tolerance(self._model)
        for number, (given, wanted) in enumerate(pairwise(expected), 1):
            self._token.copy_(given.token)
            logits = self._replay().float()
            possible = wanted.logits.isfinite()  # a model may mask tokens with -inf
            gap, size = (_kept(logits) - wanted.logits)[possible].norm(), wanted.logits[possible].norm()
            own, eager = logits.gather(1, self._token), logits.gather(1, wanted.token)
            margin = share * torch.maximum(own.abs(), size / possible.sum().sqrt())
            same = (self._token == wanted.token) | ((own - eager).abs() <= margin)
            if not (gap <= share * size and same.all()):
                raise CannotCaptureError(f"its step {number} does not give the eager loop's logits and tokens")


class FusedLoop(GraphLoop):
    """Captures the fused step in place of the model's own."""

    _NAME = "fused-cuda-graph"

    def _prepare(self, ids: Tensor) -> None:
        from qbench.backends.torch.decode.fused_step import FusedStep  # It imports Triton.

        self._fused = FusedStep(self._model, self._cache, self._position)
        self._fused.check(self._token, self._step_logits)

    def _step(self) -> Tensor:
        return self._fused(self._token)


def _eager_steps(model: Any, ids: Tensor, steps: int) -> list[_Expected]:
    return [_Expected(greedy(logits), _kept(logits)) for logits in StaticLoop(model).each_logits(ids, steps)]


def _kept(logits: Tensor) -> Tensor:
    return logits[:, :: max(1, logits.shape[1] // _KEPT_LOGITS)].to(torch.float32, copy=True)
