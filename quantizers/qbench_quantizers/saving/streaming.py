"""Quantizes a transformers checkpoint while it is read, so that the float model never exists as a whole.

transformers does the reading, and with it the renaming, merging and casting. Each weight is packed as it is handed
to its module, and so has the bytes that it would have after an ordinary load.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.common.heap import return_freed_pages, weights_outside_heap
from qbench_quantizers.compat.checkpoint_loading import on_each_tensor
from qbench_quantizers.compat.model_building import rescales_weights
from qbench_quantizers.compat.torch_private import map_tensors
from qbench_quantizers.dispatch import plan_model, quantize
from qbench_quantizers.layers.parameters import parameter_ref
from qbench_quantizers.layers.stored_dtypes import HALF_FORMATS, holds_exactly
from qbench_quantizers.methods.joined import SharedPeaks
from qbench_quantizers.methods.packing import Observer
from qbench_quantizers.packed import PackedTensor
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.plan import Plan, PlanEntry
from qbench_quantizers.planning.methods import steps_of
from qbench_quantizers.planning.scheme import Scheme
from qbench_quantizers.quantize import pack_weight
from qbench_quantizers.saving.placement import Placement


@dataclass(frozen=True)
class Streamed:
    model: Any
    plan: Plan
    seconds: float  # spent in quantizing, without reading or observing


def can_stream(scheme: Scheme) -> bool:
    """Whether each weight can be packed by itself, as it is read."""
    rotates = steps_of(scheme.method).basis is not None
    return not (rotates or scheme.needs_calibration or scheme.file or scheme.outside or scheme.runtime)


def packed_bytes(plan: Plan) -> dict[tuple[str, ...], int]:
    return {(entry.name, *entry.aliases): entry.nbytes for entry in plan.entries if entry.format}


def stream(
    read: Callable[[], Any],
    skeleton: nn.Module,
    scheme: Scheme,
    placement: Placement,
    observe: Observer | None = None,
    calibration: Iterable[Any] | None = None,
) -> Streamed:
    """Quantize while `read` loads onto the CPU with `from_pretrained`. `skeleton` is that model on the meta device."""
    if calibration is not None and placement.is_split:
        raise QbenchError("device_map: static ranges are estimated on one device. Name one, or use dynamic ones.")
    packer = _Packer(skeleton, scheme, placement, observe)
    model, postponed = _read(read, packer.take)
    final = {entry.name: entry.format for entry in plan_model(model, scheme).entries}
    if changed := next((name for name, weight in packer.ready.items() if final.get(name) != weight.format.name), None):
        raise QbenchError(
            f"{changed}: the checkpoint's tensors are not tied as its config says, which changes this weight's format. "
            "Correct tie_word_embeddings in config.json."
        )
    if not placement.is_split:
        # Buffers that transformers computes, such as rotary frequencies, start on the CPU.
        device = placement.device(next(iter(final)))
        map_tensors(model, lambda tensor: tensor if tensor.is_meta else tensor.to(device))
    with packer.timing():
        plan = quantize(model, scheme, calibration=calibration, observe=packer.observer, ready=packer.ready)
    placement.finish(model)
    postponed.close()
    return_freed_pages()
    return Streamed(model, plan, packer.seconds)


def read_placed(read: Callable[[], Any], placement: Placement) -> Any:
    """Load a float model, and send each tensor to its device as it is read."""
    model, postponed = _read(read, partial(_move, placement))
    placement.finish(model)
    postponed.close()
    return model


@contextmanager
def packing_each(
    read: Callable[[], Any], placement: Placement, pack: Callable[[nn.Module, str], PackedWeight | None]
) -> Iterator[Any]:
    """Load a model, and release each tensor for which `pack` gives a weight. The caller installs those in the block."""

    def take(model: nn.Module, name: str) -> None:
        if (weight := pack(model, name)) is None:
            _move(placement, model, name)
        else:
            map_tensors(weight, partial(placement.put, name))
            _replace(model, name, lambda tensor: tensor.to("meta"))
            return_freed_pages()

    model, postponed = _read(read, take)
    yield model
    placement.finish(model)
    postponed.close()
    return_freed_pages()


def read_narrow(read: Callable[[], Any], dtypes: Mapping[str, torch.dtype]) -> Any:
    """Load a float32 model for `narrowing.narrow`, putting each tensor back in its 16-bit dtype as it is read."""

    def narrowed(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if holds_exactly(dtype, tensor) else tensor

    def take(model: nn.Module, name: str) -> None:
        if dtypes.get(name) in HALF_FORMATS:
            _replace(model, name, partial(narrowed, dtypes[name]))
            return_freed_pages()

    model, postponed = _read(read, take)
    postponed.close()
    return model


class _Packer:
    def __init__(self, skeleton: nn.Module, scheme: Scheme, placement: Placement, observe: Observer | None) -> None:
        self._scheme, self._placement, self._observe = scheme, placement, observe
        self.ready: dict[str, PackedWeight] = {}
        self.seconds, self.observer = 0.0, None if observe is None else self._observe_untimed
        # Two kinds wait for the end. transformers compares tied weights before it ties them, and RWKV rescales its own.
        rescales = any(map(rescales_weights, skeleton.modules()))
        entries = plan_model(skeleton, scheme).entries
        self._entries = {entry.name: entry for entry in entries if entry.format and not entry.aliases and not rescales}
        self._peaks = SharedPeaks(entries)

    def take(self, model: nn.Module, name: str) -> None:
        if not _move(self._placement, model, name, copy=name not in self._entries) or name not in self._entries:
            return
        # Weights that share a scale wait for each other.
        members = self._peaks.members(self._entries[name])
        if all(one.name in self._entries and not model.get_parameter(one.name).is_meta for one in members):
            for entry in members:
                self._pack(model, entry)

    def _pack(self, model: nn.Module, entry: PlanEntry) -> None:
        name, peak = entry.name, self._peaks.peak(model, entry.name)
        floats = parameter_ref(model, entry).weight()
        _replace(model, name, lambda tensor: tensor.to("meta"))
        return_freed_pages()
        with self.timing():
            weight = pack_weight(entry, floats, self._scheme, self.observer, peak=peak)
        self.ready[name] = map_tensors(weight, partial(self._placement.put, name))

    @contextmanager
    def timing(self, sign: int = 1) -> Iterator[None]:
        self._placement.wait()
        start = time.perf_counter()
        yield
        self._placement.wait()
        self.seconds += sign * (time.perf_counter() - start)

    def _observe_untimed(self, entry: PlanEntry, weight: torch.Tensor, packed: PackedTensor) -> None:
        assert self._observe is not None
        with self.timing(-1):
            self._observe(entry, weight, packed)


def _move(placement: Placement, model: nn.Module, name: str, copy: bool = True) -> bool:
    """Move a tensor to its device. A copy is in torch's own memory, which is aligned and holds no file open."""
    return _replace(model, name, lambda tensor: tensor.to(placement.device(name), copy=copy))


def _replace(model: nn.Module, name: str, change: Callable[[torch.Tensor], torch.Tensor]) -> bool:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    holder: dict[str, Any] = module._parameters if attribute in module._parameters else module._buffers
    old = holder.get(attribute)
    if old is None or old.is_meta:  # Its shape was wrong, which transformers goes on to report.
        return False
    new = change(old.detach())
    holder[attribute] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
    vars(holder[attribute]).update(vars(old))  # transformers marks what it need not initialize
    return True


def _read(read: Callable[[], Any], take: Callable[[nn.Module, str], object]) -> tuple[Any, ExitStack]:
    """Return the model, and transformers' choice of kernels, which the caller closes once the model is in place."""
    with on_each_tensor(take) as postponed, weights_outside_heap():
        return read(), postponed
