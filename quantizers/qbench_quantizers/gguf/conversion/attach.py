"""Puts a GGUF file's weights in the transformers model that it was made from, with its blocks still packed."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.formats import get_format, needs_importance
from qbench_quantizers.forms import Kind
from qbench_quantizers.gguf.container.header import StoredTensor, open_model
from qbench_quantizers.gguf.conversion import architectures
from qbench_quantizers.gguf.conversion.architectures import HEAD, TensorMapping
from qbench_quantizers.gguf.conversion.fit import check_fit
from qbench_quantizers.layers.encoding import CHUNK_WEIGHTS
from qbench_quantizers.layers.inventory import describe_model
from qbench_quantizers.modules import pack_layer
from qbench_quantizers.packed import PackedTensor, encode
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.plan import Plan, PlanEntry
from qbench_quantizers.planning.planner import make_plan
from qbench_quantizers.planning.roles import Role

# The cosine between a matrix and its coarsest quantization is above 0.4, and between unrelated ones near 0.
_RELATED = 0.2
# Far above the rounding of bfloat16.
_SAME_FLOATS = 0.01
# An importance matrix raises a format's plain error by tens of percent.
_SAME_BLOCKS = 2.0
_SAMPLE_ROWS = 16


def _beyond_rounding(stored: Tensor, own: Tensor, entry: PlanEntry) -> bool:
    """Whether the file's rows are much further from the model's than their type would put them, as after LoRA."""
    stored, own = stored[:_SAMPLE_ROWS], own[:_SAMPLE_ROWS]
    allowed = _SAME_FLOATS * own.norm()
    if entry.format:
        format = get_format(entry.format)
        importance = torch.ones(own.shape[1]) if needs_importance(format) else None
        allowed += _SAME_BLOCKS * (encode(own, format, importance, name=entry.name).decode() - own).norm()
    return bool((stored - own).norm() > allowed)


class Attachment:
    """A file that is seen to fit a model. Making one reads only the header, so the model may be on the meta device."""

    def __init__(self, model: Any, path: Path) -> None:
        self._model, self._file = model, open_model(path)
        with at(path):
            self._mappings = {mapping.parameter: mapping for mapping in architectures.tensor_mappings(model)}
            parameters, facts = describe_model(model)
            self._tied = any(len(one.locations) > 1 for one in parameters if one.role == Role.HEAD)
            check_fit(self._file, model.config, list(self._mappings.values()), self._tied)
            entries = make_plan(parameters, facts, None).entries
            for one, entry in zip(parameters, entries, strict=True):
                obstacle = one.obstacle or (one.kind != Kind.LAYER and "not a Linear, Conv1D or Embedding layer's")
                if (len(one.shape) == 2 and obstacle) or (entry.aliases and one.role != Role.HEAD):
                    cause = obstacle or f"tied to {entry.aliases[0]}"
                    raise QbenchError(f"{one.name} cannot take the file's tensor ({cause}). Use the unmodified model.")
        self._unties = self._tied and HEAD in self._file.tensors
        notices = ["the file stores the tied head apart from the embedding, so both are counted"] * self._unties
        self.plan = Plan(tuple(self._filled(part) for entry in entries for part in self._parts(entry)), tuple(notices))

    def check_values(self) -> list[str]:
        """Refuses a file that is not finite, or holds other weights. Notices one that holds a variant of these."""
        likeness, changed = {}, []
        for entry in self.plan.entries:
            mapping, own = self._mappings[entry.name], self._own(entry)
            chunks = self._decoded_chunks(mapping)
            first = next(chunks)
            sample = own[: len(first)].to("cpu", torch.float32)
            if own.ndim == 1 and (first - sample).norm() > _SAME_FLOATS * sample.norm():
                changed.append(mapping.tensor)
            elif own.ndim == 2 and sample.any():
                likeness[mapping.tensor] = float(torch.cosine_similarity(first.flatten(), sample.flatten(), 0))
                if likeness[mapping.tensor] < _RELATED or _beyond_rounding(first, sample, entry):
                    changed.append(mapping.tensor)
            for _ in chunks:
                pass
        if likeness and statistics.median(likeness.values()) < _RELATED:
            raise QbenchError(
                f"{self._file.path}: its weights have this model's shapes, but are unrelated to its values. "
                "Name the model that the file was made from."
            )
        if not changed:
            return []
        return [
            f"{len(changed)} of the file's tensors, such as {changed[0]}, differ from the model's by more than "
            "quantization does: it may come from another fine-tune"
        ]

    def load(self, observe: Callable[[PlanEntry, Tensor, PackedTensor], None] | None) -> list[str]:
        """Replaces every parameter, releasing each float weight before the next is read. Returns any notices."""
        if self._unties:
            self._untie()
        rounded = []
        for entry in self.plan.entries:
            mapping, own = self._mappings[entry.name], self._own(entry)
            names = (entry.name, *entry.aliases)
            if entry.format:
                data = mapping.to_model(torch.from_numpy(self._stored(mapping).read())).to(own.device)
                packed = PackedTensor(entry.format, mapping.shape, {"data": data})
                if observe is not None:
                    observe(entry, own, packed)
                shared = PackedWeight(packed, like=own)
                for name in names:
                    pack_layer(self._model.get_submodule(name.rpartition(".")[0]), shared)
                continue
            exact = torch.cat(list(self._decoded_chunks(mapping)))
            if not torch.equal(exact.to(own.dtype).float(), exact):
                rounded.append(entry)
            with torch.inference_mode(own.is_inference()):
                values = (exact.T if mapping.transposed else exact).to(own, copy=True).contiguous()
            for name in names:
                self._model.get_parameter(name).data = values
        if not rounded:
            return []
        return [f"{len(rounded)} of the file's float tensors are rounded to the model's {rounded[0].dtype}"]

    def _parts(self, entry: PlanEntry) -> list[PlanEntry]:
        if not (self._unties and entry.aliases):
            return [entry]
        roles = {name: Role.HEAD if self._mappings[name].tensor == HEAD else Role.EMBEDDING for name in self._mappings}
        return [replace(entry, name=name, aliases=(), role=roles[name].value) for name in (entry.name, *entry.aliases)]

    def _filled(self, entry: PlanEntry) -> PlanEntry:
        stored = self._stored(self._mappings[entry.name])
        entry = replace(entry, reason=f"file: {stored.name}")
        if len(entry.shape) < 2 or stored.type == "f32":
            return entry
        return replace(entry, format=stored.type, requested=stored.type, nbytes=stored.nbytes)

    def _stored(self, mapping: TensorMapping) -> StoredTensor:
        return self._file.tensors[mapping.tensor]

    def _own(self, entry: PlanEntry) -> Tensor:
        """The model's floats, as [out, in]."""
        own: Tensor = self._model.get_parameter(entry.name).detach()
        return own.T if self._mappings[entry.name].transposed else own

    def _decoded_chunks(self, mapping: TensorMapping) -> Iterator[Tensor]:
        """Float32 rows in the model's order. A vector is one chunk."""
        stored, multiple = self._stored(mapping), mapping.head_size or 1
        step = max(1, CHUNK_WEIGHTS // (stored.cols * multiple)) * multiple
        for start in range(0, stored.rows, step):
            data = torch.from_numpy(stored.read(start, start + step))
            if stored.type == "f32":
                rows = data.view(torch.float32)
            else:
                rows = PackedTensor(stored.type, (len(data), stored.cols), {"data": data}).decode()
            if not torch.stack(torch.aminmax(rows)).isfinite().all():
                raise QbenchError(f"{stored.path}: {stored.name} holds NaN or Inf. Download or make the file again.")
            yield mapping.to_model(rows if len(mapping.shape) == 2 else rows[0])

    def _untie(self) -> None:
        model = self._model
        weight = model.lm_head.weight
        model.lm_head.weight = nn.Parameter(weight.detach(), weight.requires_grad)
        # Or `tie_weights` would try to join them again.
        model.config.tie_word_embeddings = False
        model.all_tied_weights_keys = {}
