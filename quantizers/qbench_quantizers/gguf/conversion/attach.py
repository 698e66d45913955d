"""Loads a GGUF file's weights, still packed, into the transformers model that it was made from, if it fits that."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.formats import get_format, needs_importance
from qbench_quantizers.forms import Kind
from qbench_quantizers.gguf.container.header import open_model
from qbench_quantizers.gguf.container.tensors import ggml_name
from qbench_quantizers.gguf.conversion.architectures import EMBEDDING, HEAD, TensorMapping, by_parameter, tower_dtypes
from qbench_quantizers.gguf.conversion.file_fit import REMEDY, check_fit
from qbench_quantizers.gguf.conversion.matrix_scales import format_of, packed_rows
from qbench_quantizers.layers.blocks import loaded, read_again, stored_values, untie
from qbench_quantizers.layers.encoding import CHUNK_WEIGHTS
from qbench_quantizers.layers.inventory import describe_model
from qbench_quantizers.layers.parameters import parameter_ref
from qbench_quantizers.layers.stored_dtypes import note_dtypes, unlabelled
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
# The cosine between two embeddings' products of rows. Rounding to 2 bits leaves it above this.
_SAME_PRODUCTS = 0.7
_PRODUCT_ROWS = 128
_ROTATED = "the file's weights are rotated, as by spinquant, and do not compare with the model's"


def _beyond_rounding(stored: Tensor, own: Tensor, entry: PlanEntry) -> bool:
    """Whether the file's rows are much further from the model's than their type would put them, as after LoRA."""
    stored, own = stored[:_SAMPLE_ROWS], own[:_SAMPLE_ROWS]
    allowed = _SAME_FLOATS * own.norm()
    if entry.format:
        format = get_format(entry.format)
        importance = torch.ones(own.shape[1]) if needs_importance(format) else None
        allowed += _SAME_BLOCKS * (encode(own, format, importance, name=entry.name).decode() - own).norm()
    return bool((stored - own).norm() > allowed)


def _has_same_products(stored: Tensor, own: Tensor) -> bool:
    """Whether two tables have the same products between their rows, as one and its rotation have."""
    spaced = (table[:: max(1, len(own) // _PRODUCT_ROWS)] for table in (stored, own))
    theirs, ours = ((rows @ rows.T).triu(1).flatten() for rows in (one - one.mean(0) for one in spaced))
    return bool(torch.cosine_similarity(theirs, ours, 0) > _SAME_PRODUCTS)


class Attachment:
    """A GGUF file and a model that it fits. The constructor reads only the header, so a meta model will do."""

    def __init__(self, model: Any, path: Path) -> None:
        self._model, self._file = model, open_model(path)
        self._is_rotated = False
        with at(path):
            self._mappings, self._tower = by_parameter(model), tower_dtypes(model)
            with unlabelled(model):  # a file's floats are float32, whatever the checkpoint's
                note_dtypes(model, self._tower)
                parameters, facts = describe_model(model)
            self._tied = any(len(one.locations) > 1 for one in parameters if one.role == Role.HEAD)
            check_fit(self._file, model.config, [one for own in self._mappings.values() for one in own], self._tied)
            entries = make_plan(parameters, facts, None).entries
            for one, entry in zip(parameters, entries, strict=True):
                is_usual = one.kind in (Kind.LAYER, Kind.EXPERTS) or one.role == Role.ROUTER
                obstacle = one.obstacle or (not is_usual and "not a Linear, Conv1D or Embedding layer's")
                is_tied = entry.aliases and one.role != Role.HEAD
                if one.name in self._mappings and ((len(one.shape) > 1 and obstacle) or is_tied):
                    cause = obstacle or f"tied to {entry.aliases[0]}"
                    raise QbenchError(f"{one.name} cannot take the file's tensor ({cause}). Use the unmodified model.")
            self._unties = self._tied and HEAD in self._file.tensors
            filled = tuple(self._filled(part) for entry in entries for part in self._parts(entry))
        notices = ["the file stores the tied head apart from the embedding, so both are counted"] * self._unties
        self.plan, self._entries = Plan(filled, tuple(notices)), [one for one in filled if one.name in self._mappings]

    def check_values(self) -> list[str]:
        """Refuse a file with NaN, Inf or another model's weights. Return a notice if it holds another fine-tune."""
        likeness, changed, is_same_table = {}, [], False
        for entry, mapping in [(each, one) for each in self._entries for one in self._mappings[each.name]]:
            own, chunks = mapping.part(self._own(entry)), self._decoded_chunks(mapping)
            own = own[0] if own.ndim == 3 else own
            first = next(chunks)[: len(own)]
            sample = own[: len(first)].to("cpu", torch.float32)
            if own.ndim == 1 and (first - sample).norm() > _SAME_FLOATS * (sample + mapping.offset).norm():
                changed.append(mapping.tensor)
            elif own.ndim == 2 and sample.any():
                likeness[mapping.tensor] = float(torch.cosine_similarity(first.flatten(), sample.flatten(), 0))
                if likeness[mapping.tensor] < _RELATED or _beyond_rounding(first, sample, entry):
                    changed.append(mapping.tensor)
            is_same_table |= mapping.tensor == EMBEDDING and _has_same_products(first, sample)
            for _ in chunks:
                pass
        # No fine-tuning takes a matrix so far. Every rotation turns the heads, which attention's output reads.
        outputs = [one for name, one in likeness.items() if Role.ATTN_OUTPUT in name]
        self._is_rotated = is_same_table and statistics.median(outputs or [1.0]) < _RELATED
        if self._is_rotated:
            return [_ROTATED]
        if likeness and statistics.median(likeness.values()) < _RELATED:
            cause = "its weights have this model's shapes, but are unrelated to its values"
            raise QbenchError(f"{self._file.path}: {cause}. {REMEDY}")
        if not changed:
            return []
        return [
            f"{len(changed)} of the file's tensors, such as {changed[0]}, differ from the model's by more than "
            "quantization does: it may come from another fine-tune"
        ]

    def load(self, observe: Callable[[PlanEntry, Tensor, PackedTensor], None] | None) -> list[str]:
        """Replaces every parameter, releasing each float weight before the next is read. Returns any notices."""
        note_dtypes(self._model, self._tower)
        if self._unties:
            untie(self._model.lm_head, "weight")
            # Or `tie_weights` would try to join them again.
            self._model.config.tie_word_embeddings, self._model.all_tied_weights_keys = False, {}
        rounded = []
        for entry in self._entries:
            mappings, own = self._mappings[entry.name], self._own(entry)
            if entry.format:
                stored = self._file.tensors[mappings[0].tensor]
                packed = packed_rows(self._file, stored, self._bytes(entry).to(own.device), own.shape)
                if observe is not None and not self._is_rotated:
                    observe(entry, own, packed)
                shared = PackedWeight(packed, like=own)
                parameter_ref(self._model, entry).install(shared)
                if entry.format == stored.type:
                    read_again(shared, partial(self._bytes, entry))
                continue
            own = loaded(self._model.get_parameter(entry.name)).detach()
            exact = _joined([torch.cat(list(self._decoded_chunks(one))).view(one.shape) for one in mappings])
            offset = mappings[0].offset
            if not torch.equal(exact.to(own.dtype).float() + offset, exact + offset):
                rounded.append(entry)
            with torch.inference_mode(own.is_inference()):
                values = (exact.T if mappings[0].transposed else exact).to(own, copy=True).contiguous()
            for name in (entry.name, *entry.aliases):
                self._model.get_parameter(name).data = values
        if not rounded:
            return []
        return [f"{len(rounded)} of the file's float tensors are rounded to the model's {rounded[0].dtype}"]

    def _parts(self, entry: PlanEntry) -> list[PlanEntry]:
        if not (self._unties and entry.aliases):
            return [entry]
        roles = {name: Role.HEAD if own[0].tensor == HEAD else Role.EMBEDDING for name, own in self._mappings.items()}
        return [replace(entry, name=name, aliases=(), role=roles[name].value) for name in (entry.name, *entry.aliases)]

    def _filled(self, entry: PlanEntry) -> PlanEntry:
        if entry.name not in self._mappings:
            return replace(entry, reason="a tower, which the file does not hold")
        stored, *others = (self._file.tensors[one.tensor] for one in self._mappings[entry.name])
        if other := next((one for one in others if one.type != stored.type), None):
            raise QbenchError(
                f"{stored.name} is {ggml_name(stored.type)} and {other.name} is {ggml_name(other.type)}, and "
                'transformers has them as one weight. Score the file with runtime = "llama.cpp".'
            )
        entry = replace(entry, reason=f"file: {' and '.join(one.name for one in (stored, *others))}")
        if len(entry.shape) < 2 or stored.type == "f32":
            return entry
        format = format_of(self._file, stored)
        nbytes = stored.matrices * get_format(format).nbytes(*stored.shape[-2:]) * (1 + len(others))
        return replace(entry, format=format, requested=format, nbytes=nbytes)

    def _own(self, entry: PlanEntry) -> Tensor:
        """The model's floats, as [out, in] or [experts, out, in]."""
        own = stored_values(self._model.get_parameter(entry.name))
        return own.T if self._mappings[entry.name][0].transposed else own

    def _bytes(self, entry: PlanEntry) -> Tensor:
        """The packed rows, in the model's order."""
        parts = []
        for mapping in self._mappings[entry.name]:
            rows = mapping.to_model(torch.from_numpy(self._file.tensors[mapping.tensor].read()))
            parts.append(rows.view(*mapping.shape[:-1], -1))
        return _joined(parts).flatten(0, -2)

    def _decoded_chunks(self, mapping: TensorMapping) -> Iterator[Tensor]:
        """Float32 rows in the model's order. A vector is one chunk."""
        stored, multiple = self._file.tensors[mapping.tensor], mapping.head_size or 1
        step = max(1, CHUNK_WEIGHTS // (stored.cols * multiple)) * multiple
        for start in range(0, stored.rows, step):
            data = torch.from_numpy(stored.read(start, start + step))
            if stored.type == "f32":
                rows = data.view(torch.float32)
            else:
                rows = packed_rows(self._file, stored, data, (len(data), stored.cols)).decode()
            if not torch.stack(torch.aminmax(rows)).isfinite().all():
                raise QbenchError(f"{stored.path}: {stored.name} holds NaN or Inf. Download or make the file again.")
            yield mapping.to_model(rows if len(mapping.shape) > 1 else rows[0])


def _joined(parts: list[Tensor]) -> Tensor:
    """Reverse `TensorMapping.part`."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, -2)
