"""Reads the arguments of `qbench.check` as a suite of one cell, and refuses what cannot work before any work."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import nn

from qbench.backends.torch.loading.checkpoints import has_encoder, max_positions
from qbench.execute.preflight import check_lengths
from qbench.protocols.inputs import TaskRequest
from qbench.stats import metrics
from qbench.store.cache import Cache
from qbench.store.results import BASELINE
from qbench.store.suite_schema import Document, Gate
from qbench.suite.gates import Target, check_gate
from qbench.suite.load import find_tasks, task_requests
from qbench.suite.messages import at, explain
from qbench_kernels.errors import QbenchError
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.planning.scheme import Scheme, parse_scheme
from qbench_quantizers.third_party.running import check_third_party


@dataclass(frozen=True)
class Request:
    document: Document
    model_name: str
    scheme_name: str
    scheme: Scheme | nn.Module  # a module is the model, already quantized
    folder: Path  # that paths are relative to
    tasks: list[TaskRequest]


def make_request(model: Any, scheme: Any, sections: dict[str, Any], folder: Path, trust_remote_code: bool) -> Request:
    _check_models(model, scheme)
    model_name = Path(model.config.name_or_path).name or model.config.model_type or "model"
    if not isinstance(scheme, nn.Module):
        with at("scheme"):
            scheme = parse_scheme(_plain(scheme), folder=folder)
            if scheme.runtime is not None:
                raise QbenchError(f"runtime: {scheme.runtime} needs processes of its own. Put the scheme in a suite.")
    if isinstance(scheme, Scheme) and scheme.takes_calibration:
        sections = sections | {"calibration": sections["calibration"] or {}}
    elif sections["calibration"] is not None:
        raise QbenchError("calibration: the scheme has no method that needs data, so it would go unused. Remove it.")
    plan_model(model, scheme if isinstance(scheme, Scheme) and not scheme.outside else None)
    if isinstance(scheme, Scheme) and scheme.outside:
        with at("scheme"):
            check_third_party(model, scheme.outside)
    scheme_name = scheme.name if isinstance(scheme, Scheme) else "quantized"
    document = _document({"models": [model_name], "schemes": [scheme_name], **_plain(sections)})
    check_lengths(document, max_positions(model.config))
    index, entries = find_tasks(document.tasks, folder, Cache(), trust_remote_code)
    tasks = task_requests(document.tasks, index, entries, trust_remote_code)
    members = [member for task in tasks for member in task.entries]
    gates, targets = [], [Target(model_name, BASELINE), Target(model_name, scheme_name)]
    for position, gate in enumerate(document.gates):
        with at(f"gates[{position}]"):
            _check_measurable(gate, scheme)
            gates.append(check_gate(gate, document, targets, members))
    document = document.model_copy(update={"gates": gates})
    return Request(document, model_name, scheme_name, scheme, folder, tasks)


def _check_models(model: Any, scheme: Any) -> None:
    with at("model"):
        _check_causal(model)
        if getattr(model.config, "quantization_config", None):
            raise QbenchError("it is already quantized. Pass its float original here, and this one as the scheme.")
    if isinstance(scheme, nn.Module):
        with at("scheme"):
            _check_causal(scheme)
            if scheme is model:
                raise QbenchError("it is the float model itself. Quantize a copy.deepcopy of it, and pass that.")
            if _vocabulary(scheme) != _vocabulary(model):
                raise QbenchError("its vocabulary is not the float model's. Pass a quantized copy of that model.")
            if scheme.device != model.device:
                raise QbenchError(f"it is on {scheme.device} and the float model on {model.device}. Move one.")


def _vocabulary(model: Any) -> int:
    return int(model.config.get_text_config().vocab_size)


def _check_causal(model: Any) -> None:
    config = getattr(model, "config", None)
    if not (isinstance(model, nn.Module) and hasattr(model, "generate") and config is not None) or has_encoder(config):
        raise QbenchError(
            f"a {type(model).__name__} is not a causal language model. Load one with AutoModelForCausalLM."
        )
    if any(parameter.is_meta for parameter in model.parameters()):
        raise QbenchError("some of its weights are on the meta device, and have no values. Load them first.")


def _document(table: dict[str, Any]) -> Document:
    if not table["gates"]:
        raise QbenchError('gates: with none, nothing would be checked. Add one: {"metric": "kl", "max": 0.01}.')
    if isinstance(table["gates"], dict):
        table["gates"] = [table["gates"]]
    try:
        gated = {gate.metric.lower().partition("@")[0] for gate in Document.model_validate(table).gates}
        for section, names in (
            ("fidelity", metrics.FIDELITY_METRICS),
            ("speed", (*metrics.SPEED_METRICS, metrics.ENERGY_METRIC)),
        ):
            if table[section] is None and gated.intersection(names):
                table[section] = {}
        return Document.model_validate(table)
    except ValidationError as error:
        raise QbenchError(explain(error)) from None


def _check_measurable(gate: Gate, scheme: Scheme | nn.Module) -> None:
    if gate.max_regression is not None:
        raise QbenchError("max_regression needs stored results, and a check stores none. Use max or min, or a suite.")
    if gate.metric.lower().partition("@")[0] in metrics.MEMORY_METRICS:
        raise QbenchError(f"{gate.metric} needs a process that holds one model alone. Gate it in a suite.")
    if gate.metric.lower() == metrics.FILE_METRIC:
        raise QbenchError(f"{gate.metric} is of a file, and a check measures a model in memory. Gate weight_bytes.")
    if gate.metric.lower() in metrics.WEIGHT_METRICS and not isinstance(scheme, Scheme):
        raise QbenchError(f"{gate.metric} is measured while quantizing. Pass a scheme, not a quantized model.")


def _plain(value: Any) -> Any:
    """Python's usual stand-ins, as the types that TOML would give."""
    if isinstance(value, Mapping):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
