"""A suite's models that are no causal language models: what they are, and which schemes and sections apply to them."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from qbench.artifacts.gguf_models import gguf_ref
from qbench.artifacts.models import ModelRef, model_ref
from qbench.backends.registry import BACKENDS, backend_of_file, get_backend
from qbench.protocols.jobs import CellSpec
from qbench.protocols.models import CAPABILITIES
from qbench.store.results import BASELINE
from qbench.store.suite_schema import Document, Model
from qbench.workloads.registry import CAUSAL_LM, GENERATION, workload_name
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.common.files import user_path
from qbench_quantizers.planning.scheme import Scheme

_FUNCTION = re.compile(r"((?!\d)\w+(?:\.\w+)*):((?!\d)\w+(?:\.\w+)*)")
_SCORING = ("fidelity", "tasks", "calibration")
_WORKLOADS = '"image-classification", "text-classification" or "embeddings"'


def read_model(entry: Model, folder: Path, trust_remote_code: bool) -> ModelRef | None:
    """The model that an entry names, or None for a causal language model's checkpoint or config."""
    with at("workload"):
        workload = entry.workload and workload_name(entry.workload)
    ref = None
    if entry.path and (entry.weights != "random" or entry.path.lower().endswith(".gguf")):
        ref = gguf_ref(entry.path, folder, entry.revision)
    ref = ref or (own_form(entry.path, folder, entry.revision, trust_remote_code) if entry.path else None)
    if ref is not None and ref.is_gguf:
        given = entry.model_dump(include={"dtype", "device_map", "data", "processor"}, exclude_none=True)
        if key := "workload" if workload else "weights" if entry.weights == "random" else next(iter(given), None):
            raise QbenchError(
                f"{key}: llama.cpp runs a GGUF file as it is, as a causal language model. Remove this key."
            )
        return replace(ref, name=entry.name or ref.name)
    if workload in (None, *GENERATION):
        what = "a function" if ref and ref.function else "`data`" if entry.data else entry.processor and "`processor`"
        if what:
            raise QbenchError(f"{what} needs a workload of {_WORKLOADS}.")
        if workload is None and ref is None:
            return None
    if entry.path is None or entry.weights == "random" or entry.device_map is not None:
        key = "`device_map`" if entry.device_map is not None else "random weights"
        raise QbenchError(f"only causal language models take {key}. Name a checkpoint's `path` alone.")
    ref = ref or model_ref(entry.path, folder, revision=entry.revision)
    ref = replace(ref, name=entry.name or ref.name, dtype=entry.dtype)
    with at("processor"):
        processor = None if entry.processor is None else _processor(entry.processor, folder)
    return replace(ref, workload=workload, data=entry.data, processor=processor)


def cell_of(model: ModelRef, label: str, scheme: Scheme | None, baseline: CellSpec | None = None) -> CellSpec:
    """A cell with its backend, which refuses here what it cannot serve."""
    if scheme is not None:
        if not model.generates and model.workload != "image-classification":
            scheme = scheme.for_encoder()
        if scheme.runtime == model.backend:
            scheme = replace(scheme, runtime=None)
        baseline = baseline or cell_of(model, BASELINE, None)
    backend = get_backend((scheme and scheme.runtime) or model.backend)
    cell = CellSpec(model, label, scheme, backend, baseline)
    capabilities: Any = backend.check(cell)
    if not isinstance(capabilities, Collection) or not set(capabilities) <= CAPABILITIES.keys():
        raise BACKENDS.broken(backend.name, "gives capabilities that are not a set of classes such as {Logits, Timing}")
    return replace(cell, capabilities=frozenset(capabilities))


def sections_for(document: Document, model: ModelRef) -> Document:
    """The suite without the sections and settings that do not apply to the model's workload."""
    kind = GENERATION.get(model.workload or CAUSAL_LM)
    changes: dict[str, object] = {name: None for name in _SCORING if kind is None or name not in kind.sections}
    if document.speed is not None and not (kind and kind.has_fast_loops):
        eager = {"compile": False, "cuda_graph": False} | ({} if kind else {"generate": 1})
        changes["speed"] = document.speed.model_copy(update=eager)
    return document.model_copy(update=changes) if changes else document


def scored_sections(document: Document, model: ModelRef) -> Document:
    """The suite as `sections_for` gives it, and for random weights without the sections that show quality."""
    document = sections_for(document, model)
    return document.model_copy(update={"fidelity": None, "tasks": None}) if model.random else document


def own_form(path: str, folder: Path, revision: str | None, trust_remote_code: bool) -> ModelRef | None:
    """A model that is a function, or one file such as an ONNX graph. None for anything else."""
    place = folder / user_path(path)
    function = None if place.exists() else _FUNCTION.fullmatch(path)
    backend = None if function or place.is_dir() else backend_of_file(place)
    if not function and backend is None:
        return None
    if revision is not None:
        raise QbenchError(f'"{path}" is not on a hub, so it has no revision. Remove `revision`.')
    if function:
        top = folder / function[1].partition(".")[0]
        if not trust_remote_code and not (top.with_suffix(".py").is_file() or top.is_dir()):
            raise QbenchError(
                f"there is no {top.name}.py in {folder}. Pass --trust-remote-code to run a module from elsewhere."
            )
        return ModelRef(function[2], path, folder, function=path)
    if not place.is_file():
        raise QbenchError(f'no such file: "{path}" (looked in {folder}).')
    return ModelRef(place.stem, path, place.parent, file=place.name, backend=str(backend))


def _processor(path: str, folder: Path) -> ModelRef:
    place = folder / user_path(path)
    return replace(ModelRef("", path, place) if place.is_dir() else model_ref(path, folder), weightless=True)
