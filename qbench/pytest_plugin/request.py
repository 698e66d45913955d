"""Reads the arguments of `qbench.check` as a suite of one cell, and refuses what cannot work before any work."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import nn

from qbench.artifacts.models import ModelRef
from qbench.backends.in_memory import InMemoryBackend
from qbench.backends.torch.loading.checkpoints import has_encoder
from qbench.protocols.jobs import CellSpec
from qbench.stats import metrics
from qbench.store.cache import Cache
from qbench.store.results import BASELINE, TORCH
from qbench.store.suite_schema import Document, Gate, explain
from qbench.suite.load import Suite, complete_suite
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.planning.scheme import Scheme, parse_scheme


def make_suite(
    model: Any, tokenizer: Any, scheme: Any, sections: dict[str, Any], path: Path, trust_remote_code: bool
) -> Suite:
    """The check's suite. Paths are relative to the folder of `path`, which is the test's file."""
    _check_models(model, quantized := scheme if isinstance(scheme, nn.Module) else None)
    name = Path(model.config.name_or_path).name or model.config.model_type or "model"
    backend = InMemoryBackend(TORCH, model, tokenizer, quantized)
    baseline = CellSpec(ModelRef(name, "", None), BASELINE, None, backend, None, backend.capabilities)
    with at("scheme"):
        parsed = parse_scheme(_plain(scheme), folder=path.parent) if quantized is None else Scheme("quantized")
        backend.check(cell := replace(baseline, scheme_name=parsed.name, scheme=parsed, compared_with=baseline))
    if not cell.calibrated and sections["calibration"] is not None:
        raise QbenchError("calibration: the scheme has no method that needs data, so it would go unused. Remove it.")
    document = _document({"models": [name], "schemes": [parsed.name], **_plain(sections)})
    for position, gate in enumerate(document.gates):
        with at(f"gates[{position}]"):
            _check_measurable(gate, quantized is not None)
    return complete_suite(path, (), document, [baseline, cell], [], Cache(), trust_remote_code)


def _check_models(model: Any, quantized: Any) -> None:
    with at("model"):
        _check_causal(model)
        if getattr(model.config, "quantization_config", None):
            raise QbenchError("it is already quantized. Pass its float original here, and this one as the scheme.")
    if quantized is not None:
        with at("scheme"):
            _check_causal(quantized)
            if quantized is model:
                raise QbenchError("it is the float model itself. Quantize a copy.deepcopy of it, and pass that.")
            if quantized.config.get_text_config().vocab_size != model.config.get_text_config().vocab_size:
                raise QbenchError("its vocabulary is not the float model's. Pass a quantized copy of that model.")
            if quantized.device != model.device:
                raise QbenchError(f"it is on {quantized.device} and the float model on {model.device}. Move one.")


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
        given = {"fidelity": metrics.FIDELITY_METRICS, "speed": (*metrics.SPEED_METRICS, metrics.ENERGY_METRIC)}
        for section, names in given.items():
            if table[section] is None and gated.intersection(names):
                table[section] = {}
        return Document.model_validate(table)
    except ValidationError as error:
        raise QbenchError(explain(error)) from None


def _check_measurable(gate: Gate, is_quantized: bool) -> None:
    if gate.max_regression is not None:
        raise QbenchError("max_regression needs stored results, and a check stores none. Use max or min, or a suite.")
    if gate.metric.lower().partition("@")[0] in metrics.MEMORY_METRICS:
        raise QbenchError(f"{gate.metric} needs a process that holds one model alone. Gate it in a suite.")
    if gate.metric.lower() == metrics.FILE_METRIC:
        raise QbenchError(f"{gate.metric} is of a file, and a check measures a model in memory. Gate weight_bytes.")
    if gate.metric.lower() in metrics.WEIGHT_METRICS and is_quantized:
        raise QbenchError(f"{gate.metric} is measured while quantizing. Pass a scheme, not a quantized model.")


def _plain(value: Any) -> Any:
    """Python's usual stand-ins, as the types that TOML would give."""
    if isinstance(value, Mapping):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
