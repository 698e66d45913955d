"""A suite's models that are no causal language models: what they are, and which schemes and sections apply to them."""

import re
from dataclasses import replace
from pathlib import Path

from qbench.artifacts.models import ModelRef, model_ref
from qbench.stats import metrics
from qbench.store.results import SEQ2SEQ
from qbench.store.suite_schema import Document, Model
from qbench.suite.messages import at
from qbench.workloads.registry import get_workload, workload_name
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.files import user_path
from qbench_quantizers.planning.scheme import ONNX_RUNTIME, Scheme, for_onnx
from qbench_quantizers.planning.third_party import Checkpoint

_FUNCTION = re.compile(r"((?!\d)\w+(?:\.\w+)*):((?!\d)\w+(?:\.\w+)*)")
_WORKLOADS = '"image-classification", "text-classification" or "embeddings"'


def read_model(entry: Model, folder: Path, trust_remote_code: bool) -> ModelRef | None:
    """None for a causal language model."""
    with at("workload"):
        workload = entry.workload and workload_name(entry.workload)
    ref = own_form(entry.path, folder, entry.revision, trust_remote_code) if entry.path else None
    if ref and ref.file and entry.dtype:
        raise QbenchError("an ONNX file runs in the types that it holds. Remove `dtype`.")
    if workload in (None, SEQ2SEQ):
        if ref or entry.data or entry.processor:
            what = ref and ("an ONNX file" if ref.file else "a function")
            raise QbenchError(
                f"{what or ('`data`' if entry.data else '`processor`')} needs a workload of {_WORKLOADS}."
            )
        if workload is None:
            return None
    if entry.path is None or entry.weights == "random" or entry.device_map is not None:
        key = "`device_map`" if entry.device_map is not None else "random weights"
        raise QbenchError(f"only causal language models take {key}. Name a checkpoint's `path` alone.")
    ref = ref or model_ref(entry.path, folder, revision=entry.revision)
    ref = replace(ref, name=entry.name or ref.name, dtype=entry.dtype)
    with at("processor"):
        processor = None if entry.processor is None else _processor(entry.processor, folder)
    return replace(ref, workload=workload, data=entry.data, processor=processor)


def fit_scheme(scheme: Scheme, model: ModelRef) -> Scheme:
    """The scheme as this model runs it."""
    if not model.generates and model.workload != "image-classification":
        scheme = scheme.for_encoder()
    if model.file is not None and not (scheme.file or scheme.outside) and scheme.runtime in (None, ONNX_RUNTIME):
        if scheme.method:
            raise QbenchError(f'method: it needs a torch model, and "{model.name}" is an ONNX file. {_others(model)}')
        return replace(for_onnx(scheme), runtime=None)  # its baseline runs there too
    if scheme.runtime == ONNX_RUNTIME and model.generates:
        raise QbenchError(
            f'runtime: in {ONNX_RUNTIME}, "{model.name}" would generate without a KV cache, which would make its '
            f"speed meaningless. {_others(model)}"
        )
    is_foreign = scheme.file or isinstance(scheme.outside, Checkpoint) or scheme.runtime not in (None, ONNX_RUNTIME)
    if model.workload is not None and (is_foreign or model.file):
        raise QbenchError(f'"{model.name}" cannot run it: it is for causal language models in torch. {_others(model)}')
    return scheme


def sections_for(document: Document, model: ModelRef) -> Document:
    """Without those that do not apply to the model."""
    if model.random:
        return document.model_copy(update={"fidelity": None, "tasks": None})
    if model.workload is None:
        return document
    changes: dict[str, object] = {"compile": False, "cuda_graph": False} | ({} if model.generates else {"generate": 1})
    speed = document.speed and document.speed.model_copy(update=changes)
    dropped = ("fidelity",) if model.generates else ("fidelity", "tasks", "calibration")
    return document.model_copy(update={"speed": speed, **dict.fromkeys(dropped)})


def quality_metrics(model: ModelRef) -> list[str]:
    """Those that the model's `data` gives."""
    if model.data is None:
        return []
    workload, task = get_workload(str(model.workload)), model.data.task
    if workload.output != "logits":
        return [f"{task}.{score}{form}" for score in workload.scores for form in ("", ".delta")]
    return ["kl", "kl_p99", "top1_agreement", *metrics.task_metric_names(task, list(workload.scores))]


def own_form(path: str, folder: Path, revision: str | None, trust_remote_code: bool) -> ModelRef | None:
    """An ONNX file or a function. None for anything else."""
    place = folder / user_path(path)
    function = None if place.exists() else _FUNCTION.fullmatch(path)
    if not function and (place.suffix.lower() != ".onnx" or place.is_dir()):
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
    return ModelRef(place.stem, path, place.parent, file=place.name, backend=ONNX_RUNTIME)


def _processor(path: str, folder: Path) -> ModelRef:
    place = folder / user_path(path)
    return replace(ModelRef("", path, place) if place.is_dir() else model_ref(path, folder), weightless=True)


def _others(model: ModelRef) -> str:
    return f'Declare the scheme as a table, and leave "{model.name}" out of its `models`.'
