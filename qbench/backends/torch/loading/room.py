"""Estimates the memory that a model's cell needs, whole and block by block, and compares it with what is left."""

import math
from collections import defaultdict
from typing import Any

import torch

from qbench.backends.torch.loading import placement
from qbench.backends.torch.scoring.logits import slice_length
from qbench.protocols.inputs import LoadOptions
from qbench.system import memory
from qbench.system.errors import OutOfMemoryError
from qbench_quantizers.layers.blocks import find_blocks, matrices
from qbench_quantizers.methods.curvature import CURVATURE_BYTES
from qbench_quantizers.methods.layerwise import HESSIAN_BYTES
from qbench_quantizers.methods.rotating.statistics import WIDEST_BAND
from qbench_quantizers.planning.methods import Qronos, Yaqa, steps_of
from qbench_quantizers.planning.rotations import SpinQuant
from qbench_quantizers.planning.scheme import KEEP, Scheme

_USUAL_TOKENS = 512
_BLOCK_SQUARES = 12  # a usual block's parameters, over the square of the model's width
_LOGIT_SLICES = 3  # the reference's, the cell's, and a copy that either is made from
_ACTIVATIONS = 32  # hidden states that are alive inside a block, most of them in its MLP
_LEARNING_BYTES = 6  # for each weight: its level and drift, and its share of a scale and of Adam's moments
_HESSIAN_COPIES = 4  # of the one that is being factorized
_HEAD_COPIES = 6  # in float32, while a rounder works on it
_MATCHING_COPIES = 2  # times as many, where a weight is matched to the float model's outputs first
_MATCHING_STATES = 10  # hidden states then: the float model's too, and what it has inside one block


def free_bytes(device: torch.device, limit: int | None) -> int:
    """What is left on the device. `limit` bounds a GPU's own memory as it does the host's."""
    if device.type != "cuda":
        return memory.free_bytes(limit)
    free = placement.free_gpu_bytes(device)
    return free if limit is None else min(free, limit - torch.cuda.memory_reserved(device))


def check_whole(options: LoadOptions, device: torch.device) -> None:
    """Refuses a model that cannot be split, unless its float weights are within the bound."""
    is_half = options.ref.dtype in ("float16", "bfloat16") or (options.ref.dtype is None and device.type != "cpu")
    if (nbytes := options.parameters * (2 if is_half else 4)) > (free := free_bytes(device, options.memory)):
        raise OutOfMemoryError(
            f"out of memory: the weights take {_size(nbytes)}, and {_size(max(free, 0))} are left beside the run's "
            "processes. Only a causal language model can go block by block. Raise --memory, or free some."
        )


class Room:
    """The memory that is free as a model is about to be loaded, and what its parts would take of it, in bytes."""

    def __init__(self, skeleton: Any, options: LoadOptions, device: torch.device) -> None:
        self.free, self._limit, self._device = free_bytes(device, options.memory), options.memory, device
        self.parameters = sum(one.numel() for one in skeleton.parameters())
        self._stacked, others = find_blocks(skeleton)
        sizes = {block: sum(one.shape.numel() for one in matrices(block)) for block in (*self._stacked, *others)}
        self.largest_block = max(sizes.values(), default=self.parameters)  # in parameters
        # Experts that are stored apart are stacked as they are read, which takes a second copy in 16 bits.
        self._stacking: int = 2 * max((one.numel() for one in skeleton.parameters() if one.ndim == 3), default=0)
        tokens, text = options.longest or _USUAL_TOKENS, skeleton.config.get_text_config()
        self._width: int = getattr(text, "hidden_size", None) or math.isqrt(self.largest_block // _BLOCK_SQUARES)
        logits = _LOGIT_SLICES * min(tokens, slice_length(skeleton.config)) * text.vocab_size
        self._head: int = 4 * text.vocab_size * self._width
        self._backward: int = (
            4 * tokens * (_LOGIT_SLICES * text.vocab_size + len(self._stacked) * _ACTIVATIONS * self._width)
        )
        self.scoring: int = 4 * (logits + _ACTIVATIONS * tokens * self._width)

    def statistics(self, scheme: Scheme | None) -> int:
        """What a method holds beside the weights: all that `finetune` learns, or GPTQ's sums for one block."""
        learns = scheme is not None and steps_of(scheme.method).finetune is not None
        learning = learns * (_LEARNING_BYTES * int(self.parameters) + self._backward)
        return max(self._sums(scheme), self._rotating(scheme), learning)

    def _rotating(self, scheme: Scheme | None) -> int:
        """`spinquant` holds every block's Hessians at once, and frees them before any other step."""
        if scheme is None or not isinstance(steps_of(scheme.method).basis, SpinQuant):
            return 0
        shapes = (one.shape for block in self._stacked for one in matrices(block))
        return self._backward + sum(4 * one[:-2].numel() * one[-1] * min(one[-1], WIDEST_BAND) for one in shapes)

    def _sums(self, scheme: Scheme | None) -> int:
        if scheme is None or not steps_of(scheme.method).works_by_layer:
            return 0
        most, rounder = 0, steps_of(scheme.method).rounder
        copies = _HESSIAN_COPIES * (_MATCHING_COPIES if isinstance(rounder, Qronos) else 1)
        for block in self._stacked:
            by_width: dict[int, int] = defaultdict(int)
            for shape in (one.shape for one in matrices(block)):
                by_width[shape[-1]] += 4 * shape[:-2].numel() * shape[-1] ** 2
            largest = copies * 4 * max(by_width, default=0) ** 2
            most = max(most, min(sum(by_width.values()), HESSIAN_BYTES) + largest)
        if rounder is not None and (scheme.mix or scheme.head not in (None, KEEP)):
            most = max(most, _HEAD_COPIES * self._head)
        # The backward pass is over before the first block is rounded, but its curvatures stay.
        return (
            max(most, self._backward) + min(CURVATURE_BYTES, 8 * self.parameters) if isinstance(rounder, Yaqa) else most
        )

    def hidden_states(self, scheme: Scheme | None, tokens: int) -> int:
        """What a whole model keeps while such a method runs: the first block's inputs, and the present one's."""
        matches = scheme is not None and isinstance(steps_of(scheme.method).rounder, Qronos)
        return (_MATCHING_STATES if matches else 2) * 4 * tokens * self._width

    def fits(self, nbytes: float) -> bool:
        """Whether a model of this size can be scored whole."""
        return nbytes + self.scoring <= self.free

    def spare_beside(self, nbytes: int) -> int:
        """What is left beside one block of this size and the work on it. Raises if that is nothing."""
        nbytes += self._stacking
        if (spare := self.free - nbytes - self.scoring) >= 0:
            return spare
        kind = "GPU memory" if self._device.type == "cuda" else "memory"
        is_bound = self._limit is not None and free_bytes(self._device, None) - self.free > -spare
        remedy = f"Raise --memory by at least {_size(-spare)}" if is_bound else "Free some"
        raise OutOfMemoryError(
            f"out of {kind}: one block and the work on it take {_size(nbytes + self.scoring)}, and "
            f"{_size(max(self.free, 0))} are left beside the run's processes. {remedy}, or lower a `context`."
        )


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e9:,.1f} GB" if nbytes >= 1e9 else f"{-(-nbytes // 10**6)} MB"
