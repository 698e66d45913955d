"""Loads a causal language model's cell: whole where that fits in memory, and otherwise block by block."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from qbench.backends.torch import importance
from qbench.backends.torch.loading import checkpoints, dtypes, placement, quantized, random_models, splitting
from qbench.backends.torch.loading.room import Room
from qbench.backends.torch.weights import Errors, describe_weights, load_and_weigh, quantize_and_weigh
from qbench.protocols.inputs import FLOAT, QUANTIZED, SAVED, STREAMED, Artifact, CalibrationWindows, LoadOptions
from qbench.store.measurement_result import MeasurementResult
from qbench.system import memory
from qbench_quantizers.common.devices import dtype_name
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.layers.blocks import Blocks, blocks_of
from qbench_quantizers.planning.methods import steps_of
from qbench_quantizers.saving.streaming import can_stream

_PACKING_MARGIN = 1.25  # times the float weights: with less room than that, a cell is packed block by block


def load(artifact: Artifact, options: LoadOptions, device: torch.device) -> tuple[Any, MeasurementResult | None]:
    """The cell's model; and the size and error of its weights, unless the artifact came quantized."""
    settings = (options.folder, options.ref.dtype, device, options.trust_remote_code)
    device_map = placement.device_map_on(device, options.ref.device_map)
    if artifact.kind == SAVED:
        return splitting.load_saved(artifact.path, None, options, device), None
    if artifact.kind == QUANTIZED:
        return quantized.load_candidate(artifact.path, options, device)[0], None
    if artifact.scheme is None and quantized.is_release(options):
        return quantized.load_release(options, device)
    if device_map is not None and artifact.scheme is not None and can_stream(artifact.scheme):
        model, weights = load_and_weigh(*settings, artifact.scheme, device_map, _inputs(artifact))
        checkpoints.check_causal(model)
        return model, weights
    cell = _FloatCell(artifact, options, device)
    return cell.load_whole(device_map) if device_map is not None or cell.is_whole() else cell.load_split()


def load_floats(options: LoadOptions, dtype: str | None, device: torch.device) -> Any:
    """The float model, for a caller that quantizes or watches it. It is split if it does not fit."""
    options = options._replace(ref=replace(options.ref, dtype=dtype))
    cell = _FloatCell(Artifact(FLOAT, options.folder), options, device, wide=True)
    if not cell.is_whole():
        model = cell.split()[0]
        splitting.check_split(model, options)
        return model
    if options.ref.random:
        return random_models.build_model(options.folder, dtype, device, options.trust_remote_code)
    return checkpoints.load_model(options.folder, dtype, device, options.trust_remote_code)[0]


def load_for_packing(artifact: Artifact, options: LoadOptions, device: torch.device) -> Any:
    """The float model that `load` would quantize, for a caller that does so itself. It is split if need be."""
    if (cell := _FloatCell(artifact, options, device)).is_whole():
        return checkpoints.load_model(options.folder, options.ref.dtype, device, options.trust_remote_code)[0]
    return cell.split_for_packing()[0]


def is_packed_whole(artifact: Artifact, options: LoadOptions, device: torch.device) -> bool:
    """Whether the scheme would be applied to the whole model, or else block by block. Raises if neither fits."""
    if not (is_whole := (cell := _FloatCell(artifact, options, device)).is_whole()):
        cell.spare_bytes()
    return is_whole


def can_widen(model: Any, options: LoadOptions, device: torch.device) -> bool:
    """Whether a baseline that is held in 16 bits has room for its float32 weights, or has no other way."""
    if dtypes.kept_dtype(model) is None or options.ref.device_map is not None:
        return True
    skeleton = checkpoints.load_skeleton(options.folder, "float32", options.trust_remote_code)
    room = Room(skeleton, options, device)
    return room.fits(4 * room.parameters) or splitting.obstacle(skeleton, None) is not None


class _FloatCell:
    """A cell that starts from float weights, and the memory that it would take."""

    def __init__(self, artifact: Artifact, options: LoadOptions, device: torch.device, *, wide: bool = False) -> None:
        """With `wide`, a model with no scheme will not be held in its checkpoint's 16 bits."""
        self._artifact, self._options, self._device, self._scheme = artifact, options, device, artifact.scheme
        folder, dtype, trust = options.folder, options.ref.dtype, options.trust_remote_code
        self._stored, self._chosen = checkpoints.dtypes_of(folder, dtype, device, trust)
        labels = dtypes.keeps_stored_dtypes(dtype, device)
        self._narrows = labels and self._stored.itemsize < self._chosen.itemsize and not wide
        self._skeleton = checkpoints.load_skeleton(folder, None if labels else dtype_name(self._chosen), trust)
        self._room = Room(self._skeleton, options, device)
        self._statistics = self._room.statistics(self._scheme)

    def is_whole(self) -> bool:
        """Whether to load it whole. Raises if it can be loaded in neither way."""
        room, scheme, calibration = self._room, self._scheme, self._artifact.calibration
        is_narrow = self._narrows and scheme is None and not self._options.ref.random
        floats = room.parameters * (self._stored if is_narrow else self._chosen).itemsize
        needed = floats * (1 if scheme is None else _PACKING_MARGIN) + self._statistics
        if self._statistics and isinstance(calibration, CalibrationWindows):
            needed += room.hidden_states(scheme, sum(map(len, calibration.ids)))
        if self._artifact.kind != STREAMED and room.fits(needed):
            return True
        cause = splitting.obstacle(self._skeleton, scheme)
        if self._artifact.kind != STREAMED and floats <= room.free and self._options.memory is None:
            # With no bound to keep, the estimate may be tried.
            return cause is not None or self._block_bytes() + room.scoring > room.free
        if cause is not None:
            raise splitting.refusal(cause)
        return False

    def load_whole(self, device_map: Any) -> tuple[Any, MeasurementResult]:
        folder, dtype, trust = self._options.folder, self._options.ref.dtype, self._options.trust_remote_code
        if self._options.ref.random:
            model = random_models.build_model(folder, dtype, self._device, trust)
            return model, quantize_and_weigh(model, self._scheme, None, _inputs(self._artifact))
        if self._narrows and self._scheme is None and device_map is None:
            model, plan = checkpoints.load_narrow(folder, trust)
            checkpoints.check_causal(model)
            return model, describe_weights(model, plan, Errors(), 0.0, self._stored, plan.numel)
        if device_map is not None and self._device.type == "cpu":
            memory.check_room(self._room.parameters * self._chosen.itemsize, self._options.memory)
        model, _ = checkpoints.load_model(folder, dtype, self._device, trust, device_map)
        checkpoints.check_causal(model)
        return model, quantize_and_weigh(model, self._scheme, self._stored, _inputs(self._artifact))

    def load_split(self) -> tuple[Any, MeasurementResult]:
        """Quantizes block by block. If the result fits in memory, it ends as an ordinary model."""
        (model, blocks, planned), is_random = self.split_for_packing(), self._options.ref.random
        stored, inputs = None if is_random else self._stored, _inputs(self._artifact)
        result = quantize_and_weigh(model, self._scheme, stored, inputs)
        if self._scheme is None:  # only now, as it is quicker in 16 bits
            splitting.check_split(model, self._options)
        if self._scheme is not None and self._room.fits(planned):
            blocks.join()
        else:
            result.notices.append(splitting.NOTICE)
        result.is_provisional = is_random and self._scheme is not None  # a whole model draws other weights
        return model, result

    def split_for_packing(self) -> tuple[Any, Blocks, int]:
        """The split model, its blocks, and the bytes that it will take once it is packed."""
        model, blocks = self.split()
        planned = (plan := plan_model(self._skeleton, self._scheme)).nbytes
        blocks.keeps_packed = self._room.fits(planned + self._block_bytes())
        if blocks.keeps_packed:
            blocks.spare_bytes = max(0, blocks.spare_bytes - planned // 2)
        elif self._scheme is not None and not self._scheme.file:
            blocks.scratch.check_space(sum(entry.nbytes for entry in plan.entries if entry.format))
        if self._scheme is not None:
            splitting.check_split(model, self._options)
        return model, blocks, planned

    def spare_bytes(self) -> int:
        """What is left beside one block and the work on it. Raises if that is nothing."""
        return self._room.spare_beside(self._block_bytes())

    def split(self) -> tuple[Any, Blocks]:
        spare = self.spare_bytes()
        blocks = blocks_of(model := splitting.load_split(self._options, self._options.ref.dtype, self._device))
        assert blocks is not None
        blocks.spare_bytes = spare // 2
        return model, blocks

    def _block_bytes(self) -> int:
        """The largest block, and a method's statistics. One that is only packed and scored is never widened."""
        is_wide = not self._narrows
        if self._scheme is not None:
            steps = steps_of(self._scheme.method)
            is_wide |= steps.works_by_layer or steps.rotation is not None or self._scheme.has_static_ranges
            is_wide |= steps.basis is not None
        return self._room.largest_block * (self._chosen if is_wide else self._stored).itemsize + self._statistics


def _inputs(artifact: Artifact) -> Any:
    """The calibration as `quantize` takes it. A path holds a recorded importance matrix."""
    if isinstance(artifact.calibration, Path):
        return importance.read(artifact.calibration)
    return artifact.calibration and list(importance.model_inputs(artifact.calibration))
