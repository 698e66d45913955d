"""Checks, weighs and quantizes a model that is a GGUF file, in a worker. There is no checkpoint."""

import time
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from qbench.artifacts.gguf_models import reference_type
from qbench.backends.gguf import fit
from qbench.backends.gguf.model import RuntimeModel, file_config
from qbench.backends.gguf.weights import describe_file, dtype_name, plan_rows
from qbench.backends.torch.preflight import TorchInspector
from qbench.backends.torch.scoring.continuations import LogitsModel
from qbench.protocols.inputs import LoadOptions
from qbench.runtimes.llama import LlamaCpp, LlamaModel
from qbench.runtimes.llama_tokenizer import FileTokenizer
from qbench.store.measurement_result import MeasurementResult
from qbench.store.results import LLAMA_CPP
from qbench.store.samples import PlanRow
from qbench_kernels.errors import QbenchError
from qbench_quantizers.gguf.container.header import GgufFile, open_model
from qbench_quantizers.gguf.container.tensors import FLOAT_TYPES, ggml_name
from qbench_quantizers.gguf.quantizing.file_plan import FilePlan, plan_file
from qbench_quantizers.gguf.quantizing.quantize import quantize_file
from qbench_quantizers.gguf.quantizing.request import Request
from qbench_quantizers.planning.scheme import Scheme


class FileInspector(TorchInspector):
    """Answers from the file's header and its tokenizer."""

    def check_model(self, items: bool) -> int | None:
        reference_type(self._file)
        architecture = fit.architecture(self._file)
        model = LlamaModel(self._file.path, 1, vocabulary_only=True)
        is_causal = model.is_causal and self._file.metadata.get(f"{architecture}.attention.causal", True)
        model.close()
        if not is_causal:
            raise QbenchError(
                f'its architecture, "{architecture}", is no causal language model, which is all that qbench runs in '
                "llama.cpp. Name its checkpoint, with a `workload`."
            )
        return fit.setting(self._file, "context_length")

    def check_scheme(self, scheme: Scheme | None, checkpoint: Path | None) -> dict[str, Any]:
        if scheme is not None and scheme.mix is not None:
            self._plan_mix(scheme)
        return {"parameters": sum(tensor.numel for tensor in self._file.tensors.values())}

    def explain(
        self, scheme: Scheme | None, checkpoint: Path | None
    ) -> tuple[list[PlanRow], dict[str, Any], list[str]]:
        reference_type(self._file)
        if scheme is not None and scheme.mix is not None:
            plan = self._plan_mix(scheme)
            rows = plan_rows((step.target for step in plan.steps), self._file)
            return with_choices(rows, _choices(plan)), {}, list(plan.notices)
        file = open_model(scheme.path, any_type=True) if scheme and scheme.path else self._file
        return plan_rows(file.tensors.values(), self._file), {}, fit.check_against_file(file, self._file)

    def skeleton(self) -> Any:
        """What cutting a text into windows asks of a model."""
        embedding = SimpleNamespace(num_embeddings=fit.vocabulary_size(self._file))
        return SimpleNamespace(config=file_config(self._file), get_input_embeddings=lambda: embedding)

    def tokenizer(self, needed_by: str) -> Any:
        return self._file_tokenizer

    def float_model(self) -> Any:
        return LogitsModel(RuntimeModel(LLAMA_CPP, LlamaCpp(), self.options.file, self.options))

    @cached_property
    def _file(self) -> GgufFile:
        return open_model(self.options.file, any_type=True)

    @cached_property
    def _file_tokenizer(self) -> FileTokenizer:
        return FileTokenizer(self.options.file)

    def _plan_mix(self, scheme: Scheme) -> FilePlan:
        """The types that the mix chooses. A few of them depend on whether there will be an imatrix."""
        request = Request(str(scheme.mix), allow_requantize=True, effort=scheme.effort)
        return plan_file(self._file, replace(request, expects_imatrix=scheme.method is not None))


def quantize_mix(source: Path, out: Path, scheme: Scheme, imatrix: Path | None, threads: int) -> dict[str, Any]:
    """Writes the mix. Returns the seconds that it took, its notices, and why each tensor has its type."""
    out.parent.mkdir(exist_ok=True)
    start, mix = time.perf_counter(), str(scheme.mix)
    plan = quantize_file(
        source, out, mix, imatrix=imatrix, threads=threads, effort=scheme.effort, allow_requantize=True
    )
    seconds, notices = time.perf_counter() - start, list(plan.notices)
    if again := {step.source.type for step in plan.steps if step.converts} - FLOAT_TYPES.keys():
        notices.append(f"The mix is made from {ggml_name(min(again))} weights, so they are rounded twice.")
    return {"seconds": seconds, "notices": notices, "choices": _choices(plan)}


def _choices(plan: FilePlan) -> dict[str, tuple[str | None, str]]:
    return {step.target.name: (step.choice.requested, step.choice.reason) for step in plan.steps}


def with_choices(rows: list[PlanRow], choices: dict[str, tuple[str | None, str]]) -> list[PlanRow]:
    """A file does not say why a tensor has its type, nor that it fell back."""
    for row in rows:
        if row.name in choices:
            requested, row.reason = choices[row.name]
            row.requested = row.format and requested
    return rows


def weigh_file(path: Path, choices: dict[str, Any], options: LoadOptions, any_pre_tokenizer: bool) -> MeasurementResult:
    """The size and error of a file, which may be the reference itself. It refuses one that holds another model."""
    file, reference = (open_model(one, any_type=True) for one in (path, options.file))
    type, notices = reference_type(reference), fit.check_against_file(file, reference)
    result = describe_file(file, reference, LLAMA_CPP)
    assert result.weights is not None
    with_choices(result.weights.plan, choices)
    result.weights.checkpoint_dtype = dtype_name(type)
    result.weights.checkpoint_bytes = sum(tensor.nbytes for tensor in reference.tensors.values())
    result.notices += notices
    if type not in FLOAT_TYPES:
        result.notices.append(
            f"The reference is a {ggml_name(type)} file, which is quantized itself. Each figure is a distance from "
            "that file, and not from the float model."
        )
    fit.compare_tokenizers(file, reference, any_pre_tokenizer).note_in(result)
    return result
