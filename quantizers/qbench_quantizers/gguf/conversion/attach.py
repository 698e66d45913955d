"""Loads a GGUF file's weights, still packed, into the transformers model that it was made from, if it fits that."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.formats import get_format, needs_importance
from qbench_quantizers.forms import Kind
from qbench_quantizers.gguf.container.file_types import is_supported
from qbench_quantizers.gguf.container.header import GgufFile, open_model
from qbench_quantizers.gguf.container.tensors import ggml_name
from qbench_quantizers.gguf.conversion import architectures
from qbench_quantizers.gguf.conversion.architectures import HEAD, ROPE_FACTORS, TensorMapping
from qbench_quantizers.layers.blocks import loaded, read_again, stored_values, untie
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

# The first changes no logit, and the tensors' shapes settle the second.
_NOT_COMPARED = ("context_length", "vocab_size")
_SCALING = "rope.scaling."
_REMEDY = "Name the model that the file was made from."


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
    """A GGUF file and a model that it fits. The constructor reads only the header, so a meta model will do."""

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
        """Refuse a file with NaN, Inf or another model's weights. Return a notice if it holds another fine-tune."""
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
            cause = "its weights have this model's shapes, but are unrelated to its values"
            raise QbenchError(f"{self._file.path}: {cause}. {_REMEDY}")
        if not changed:
            return []
        return [
            f"{len(changed)} of the file's tensors, such as {changed[0]}, differ from the model's by more than "
            "quantization does: it may come from another fine-tune"
        ]

    def load(self, observe: Callable[[PlanEntry, Tensor, PackedTensor], None] | None) -> list[str]:
        """Replaces every parameter, releasing each float weight before the next is read. Returns any notices."""
        if self._unties:
            untie(self._model.lm_head, "weight")
            # Or `tie_weights` would try to join them again.
            self._model.config.tie_word_embeddings, self._model.all_tied_weights_keys = False, {}
        rounded = []
        for entry in self.plan.entries:
            mapping, own = self._mappings[entry.name], self._own(entry)
            names = (entry.name, *entry.aliases)
            if entry.format:
                packed = PackedTensor(entry.format, mapping.shape, {"data": self._bytes(mapping).to(own.device)})
                if observe is not None:
                    observe(entry, own, packed)
                shared = PackedWeight(packed, like=own)
                for name in names:
                    pack_layer(self._model.get_submodule(name.rpartition(".")[0]), shared)
                read_again(shared, partial(self._bytes, mapping))
                continue
            own = loaded(self._model.get_parameter(entry.name)).detach()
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
        stored = self._file.tensors[self._mappings[entry.name].tensor]
        entry = replace(entry, reason=f"file: {stored.name}")
        if len(entry.shape) < 2 or stored.type == "f32":
            return entry
        return replace(entry, format=stored.type, requested=stored.type, nbytes=stored.nbytes)

    def _own(self, entry: PlanEntry) -> Tensor:
        """The model's floats, as [out, in]."""
        own = stored_values(self._model.get_parameter(entry.name))
        return own.T if self._mappings[entry.name].transposed else own

    def _bytes(self, mapping: TensorMapping) -> Tensor:
        return mapping.to_model(torch.from_numpy(self._file.tensors[mapping.tensor].read()))

    def _decoded_chunks(self, mapping: TensorMapping) -> Iterator[Tensor]:
        """Float32 rows in the model's order. A vector is one chunk."""
        stored, multiple = self._file.tensors[mapping.tensor], mapping.head_size or 1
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


def check_fit(file: GgufFile, config: Any, mappings: Sequence[TensorMapping], tied: bool) -> None:
    architecture = architectures.architecture_of(config.model_type)
    if "general.architecture" not in file.metadata:
        raise QbenchError("it names no architecture, so it is not a model. Name a model's file.")
    if (found := file.metadata["general.architecture"]) != architecture:
        raise QbenchError(f'its architecture is "{found}", but the model\'s is "{architecture}". {_REMEDY}')
    expected = architectures.hyperparameters(config)
    _check_hyperparameters(file, architecture, expected.values)

    shapes = {mapping.tensor: mapping.shape for mapping in mappings}
    if tied and HEAD not in file.tensors:
        del shapes[HEAD]
    if expected.rope_factors is not None:
        shapes[ROPE_FACTORS] = tuple(expected.rope_factors.shape)
    _check_tensors(file, shapes)
    if expected.rope_factors is not None:
        stored = file.tensors[ROPE_FACTORS]
        if stored.type != "f32" or not np.allclose(stored.read().view(np.float32), expected.rope_factors.numpy(), 1e-4):
            raise QbenchError(f"its {ROPE_FACTORS} is not the model's rope scaling. {_REMEDY}")


def _check_hyperparameters(file: GgufFile, architecture: str, expected: Mapping[str, Any]) -> None:
    prefix = f"{architecture}."
    stated = {key.removeprefix(prefix): file.metadata[key] for key in file.metadata if key.startswith(prefix)}
    ours, theirs = _with_defaults(expected, expected), _with_defaults(stated, expected)
    for key in (key for key in ours if key not in _NOT_COMPARED):
        own, other = ours[key], theirs.get(key)
        close = isinstance(own, float) and isinstance(other, float) and math.isclose(own, other, rel_tol=1e-6)
        if own != other and not close:
            own, other = (f"{value:.7g}" if isinstance(value, float) else value for value in (own, other))
            raise QbenchError(f"its {prefix}{key} is {other or 'not set'}, but the model's is {own}. {_REMEDY}")


def _with_defaults(values: Mapping[str, Any], model: Mapping[str, Any]) -> dict[str, Any]:
    """Add llama.cpp's defaults for the keys that are left out. `model` has the model's own hyperparameters."""
    if "rope.freq_base" not in model:
        return dict(values)
    head_size = model["embedding_length"] // model["attention.head_count"]
    defaults = {
        "attention.head_count_kv": model["attention.head_count"],
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "rope.dimension_count": values.get("attention.key_length", head_size),
        "rope.freq_base": 10000.0,
        f"{_SCALING}attn_factor": 1.0,
    }
    kind = values.get(f"{_SCALING}type", "linear")
    factor = values.get(f"{_SCALING}factor", values.get("rope.scale_linear")) or 1.0
    scaled = kind != "none" and factor != 1
    original = values.get(f"{_SCALING}original_context_length", values.get("context_length"))
    return {
        **values,
        **{key: value for key, value in defaults.items() if key not in values},
        f"{_SCALING}type": kind if scaled else "none",
        f"{_SCALING}factor": factor if scaled else 1.0,
        f"{_SCALING}original_context_length": original if scaled and kind == "yarn" else None,
    }


def _check_tensors(file: GgufFile, shapes: Mapping[str, tuple[int, ...]]) -> None:
    if missing := [name for name in shapes if name not in file.tensors]:
        raise QbenchError(f"it lacks {_some(missing)}, which the model has. {_REMEDY}")
    if extra := [name for name in file.tensors if name not in shapes]:
        raise QbenchError(f"it holds {_some(extra)}, which the model does not have. {_REMEDY}")
    for name, stored in file.tensors.items():
        if stored.shape != shapes[name]:
            raise QbenchError(
                f"{name} has the shape {list(stored.shape)}, but the model's is {list(shapes[name])}. {_REMEDY}"
            )
    if unsupported := [one for one in file.tensors.values() if not is_supported(one.type)]:
        types = " and ".join(sorted({ggml_name(one.type) for one in unsupported}))
        raise QbenchError(
            f"qbench cannot run {types}, the type of {_some([one.name for one in unsupported])}. "
            "Use a file whose types `qbench formats` lists."
        )


def _some(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more tensors" if len(names) > 1 else "")
