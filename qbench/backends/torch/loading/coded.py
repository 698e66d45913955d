"""Loads a checkpoint whose codes qbench reads itself, such as GPTQ's or FP8's, onto qbench's own kernels."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from qbench.backends.torch.kernel_log import ThirdPartyLayers, note_third_party
from qbench.backends.torch.loading import checkpoints, dtypes, splitting
from qbench.backends.torch.loading.room import Room
from qbench.protocols.inputs import LoadOptions
from qbench.store.results import DECODED
from qbench_quantizers.checkpoint.models import auto_config, read_model
from qbench_quantizers.checkpoint.quantized.folder import drop_quantization
from qbench_quantizers.checkpoint.tensors import as_floats, check_floats, quantized_folder
from qbench_quantizers.common.devices import dtype_name
from qbench_quantizers.compat.model_building import meta_model
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.inference.narrowing import narrow
from qbench_quantizers.layers.blocks import blocks_of
from qbench_quantizers.plan import Plan
from qbench_quantizers.saving import streaming
from qbench_quantizers.saving.origin import remember
from qbench_quantizers.saving.placement import Placement
from qbench_quantizers.third_party.coded import CodedModel, stores_tied_apart

_DECODING_COPIES = 2  # of the weight that is being read: its values, and those that transformers joins or casts


def float_skeleton(folder: Path, dtype: str, trust_remote_code: bool, *, untied: bool = False) -> Any:
    """The structure that a quantized checkpoint would have as floats."""
    try:
        config = drop_quantization(auto_config(folder, trust_remote_code))
        for part in (config, config.get_text_config()) if untied else ():
            part.tie_word_embeddings = False
        return meta_model(checkpoints.auto_class(config), config, getattr(torch, dtype), trust_remote_code)
    except (OSError, ValueError) as error:
        raise checkpoints.refusal(error, "no causal language model can be built from it") from None


class CodedCheckpoint:
    """A checkpoint and its plan, which comes from the files' headers."""

    def __init__(self, folder: Path, dtype: str | None, trust_remote_code: bool, *, is_reference: bool = False) -> None:
        """With no dtype it runs in float32, and its floats stay as stored. A reference rounds no activations."""
        self.folder, self._dtype, self._trust = folder, dtype, trust_remote_code
        files = quantized_folder(folder)
        assert files is not None
        check_floats(tensors := as_floats(files))
        self.skeleton = float_skeleton(folder, dtype or "float32", trust_remote_code)
        if stores_tied_apart(self.skeleton, tensors):
            self.skeleton = float_skeleton(folder, dtype or "float32", trust_remote_code, untied=True)
        dtypes.note_checkpoint(self.skeleton, folder, label=dtype is None)
        floats = plan_model(self.skeleton, None)
        self._coded = CodedModel(self.skeleton, floats, files, tensors, rounds=not is_reference)
        self.plan = self._coded.plan

    def load(self, device: torch.device, device_map: Any = None) -> tuple[Any, Plan]:
        """Packs each weight as it is read, so that the float model never exists as a whole."""
        with checkpoints.needing_room():
            sizes = streaming.packed_bytes(self.plan)
            placement = Placement(self.skeleton, sizes, device if device_map is None else device_map)
        # transformers compares tied weights before it ties them.
        alone = {name for name, entry in self._coded.entries.items() if not entry.aliases}
        with streaming.packing_each(
            self._read, placement, lambda model, name: self._coded.pack(model, name) if name in alone else None
        ) as model:
            plan = self._install(model)
        return model, plan

    def load_within_memory(self, options: LoadOptions, device: torch.device, device_map: Any) -> tuple[Any, Plan]:
        """As `load`, but block by block where that does not fit."""
        room, width = Room(self.skeleton, options, device), checkpoints.dtype_of(self.skeleton).itemsize
        floats = sum(one.numel for one in self.plan.entries if not one.format)
        largest = max((one.numel for one in self._coded.entries.values()), default=0)
        needed = self.plan.nbytes + width * (floats + _DECODING_COPIES * largest)
        if device_map is not None or room.fits(needed) or splitting.obstacle(self.skeleton, None):
            return self.load(device, device_map)
        spare = room.spare_beside(width * room.largest_block)
        blocks = blocks_of(model := splitting.read_split(self.folder, self._read, options, device))
        assert blocks is not None
        blocks.spare_bytes = spare // 2
        splitting.check_split(model, options)
        plan = self._install(model)
        if room.fits(plan.nbytes + width * sum(one.numel for one in self._coded.decoded)):
            blocks.join()
            return model, plan
        return model, replace(plan, notices=(*plan.notices, splitting.NOTICE))

    def _read(self) -> Any:
        """The float model, with every weight decoded."""
        config, dtype = self.skeleton.config, getattr(torch, self._dtype or "float32")
        with checkpoints.reading_weights():
            kind = checkpoints.auto_class(config)
            model = read_model(kind, self.folder, config=config, dtype=dtype, trust_remote_code=self._trust)
        dtypes.note_checkpoint(model, self.folder, label=self._dtype is None)
        return model.eval().requires_grad_(False)

    def _install(self, model: Any) -> Plan:
        """Gives the model that `_read` returned its packed weights and its quantizers."""
        remember(model, None, plan := self._coded.install(model))
        narrow(model)
        if decoded := self._coded.decoded:
            share = sum(one.numel for one in decoded) / sum(one.numel for one in self._coded.entries.values())
            notice = (
                f"No format of qbench holds the scales of {len(decoded)} of the checkpoint's weights ({share:.0%} of "
                f"those packed), such as {decoded[0].name}, so they run as floats. Size and quality are the "
                "checkpoint's; speed and memory are not."
            )
            path = f"{dtype_name(checkpoints.dtype_of(model))}, {DECODED}"
            note_third_party(model, ThirdPartyLayers({str(one.format): path for one in decoded}, [notice]))
        return plan
