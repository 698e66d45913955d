"""Makes and weighs the GGUF files that a runtime runs, in a worker."""

import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from qbench.backends.gguf import fit
from qbench.backends.gguf.weights import describe_file, plan_rows
from qbench.backends.torch import importance
from qbench.backends.torch.loading import causal, checkpoints, dtypes
from qbench.backends.torch.preflight import TorchInspector
from qbench.backends.torch.weights import quantize_and_weigh
from qbench.protocols.inputs import LoadOptions
from qbench.runtimes.converter.installing import SETUP
from qbench.runtimes.converter.running import BY_CONVERTER, Converter, converter_for, find_converter, is_own
from qbench.store.cache import Cache
from qbench.store.measurement_result import MeasurementResult
from qbench.store.samples import PlanRow
from qbench.system.errors import UnavailableError
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.atomic import atomic_file
from qbench_quantizers.common.devices import dtype_name
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.formats.ggml import with_effort
from qbench_quantizers.gguf.container.header import GgufFile, open_model
from qbench_quantizers.gguf.container.importance import write_imatrix
from qbench_quantizers.gguf.conversion import architectures
from qbench_quantizers.gguf.conversion.convert import check_convertible, convert
from qbench_quantizers.gguf.conversion.hyperparameters import sliding_window
from qbench_quantizers.gguf.quantizing.quantize import quantize_file
from qbench_quantizers.plan import Plan
from qbench_quantizers.planning.methods import method_applies
from qbench_quantizers.planning.scheme import Scheme

_CPU = torch.device("cpu")
_NO_TOKENIZER = "The tokenizer has no GGUF form, so the file and its size leave it out."


class GgufInspector(TorchInspector):
    def plan(self, scheme: Scheme | None) -> Plan:
        if scheme is None or scheme.file:  # a file that does not fit is its own cell's error, and the others run
            return super().plan(None)
        if converter_for(self.options.folder, self.options.cache) is None:
            check_convertible(self.options.folder, tokenizer=False)
        elif scheme.method:
            raise QbenchError(
                "method: qbench cannot match this model's weights with a file's, so llama.cpp must measure their "
                "importance. Write a file with `qbench gguf convert --outtype auto`, and name it as the model."
            )
        return super().plan(replace(scheme, kv_cache=None) if scheme.mix else None)

    def explain(
        self, scheme: Scheme | None, checkpoint: Path | None
    ) -> tuple[list[PlanRow], dict[str, Any], list[str]]:
        if scheme is None or scheme.path is None:
            return super().explain(scheme, checkpoint)
        if fit.why_unmatched(file := open_model(scheme.path, any_type=True), self.options):
            return plan_rows(file.tensors.values()), {}, self.check_file(file)
        return TorchInspector(self.options).explain(replace(scheme, kv_cache=None), checkpoint)

    def check_file(self, file: GgufFile) -> list[str]:
        tokenizer = None
        with suppress(QbenchError):  # a suite that measures only size and speed needs none
            tokenizer = self.tokenizer("the file")
        return fit.check_against_checkpoint(file, self.skeleton().config, self.plan(None), tokenizer)


def require_float_file(folder: Path, cache: Cache) -> None:
    """Raises UnavailableError unless the checkpoint can be converted."""
    try:
        if converter_for(folder, cache) is None:
            check_convertible(folder, tokenizer=False)
    except QbenchError:
        setup = "" if is_own(folder) or find_converter(cache) else f", or run `{SETUP}`"
        raise UnavailableError(
            f"qbench cannot convert this model. Name its F16 or BF16 GGUF file as the model{setup}"
        ) from None


def lossless_type(folder: Path) -> str:
    """The GGUF type that holds the checkpoint's weights exactly."""
    dtype = dtypes.exact_dtype(folder)
    return {torch.float16: "f16", torch.bfloat16: "bf16"}.get(dtype, "f32")


def convert_checkpoint(
    folder: Path, out: Path, type: str, converter: Converter | None, trust_remote_code: bool
) -> dict[str, Any]:
    """Converts with the tokenizer if that has a GGUF form, since the file's size is reported. Returns any notices."""
    with atomic_file(out) as scratch:
        if converter is not None:
            converter.convert(folder, scratch, type, "model", trust_remote_code)
            return {"notices": [BY_CONVERTER]}
        write = partial(convert, folder, scratch, type, partial=True, name="model")
        try:
            check_convertible(folder)
        except QbenchError:  # any other cause than the tokenizer comes again
            return {"notices": [*write(tokenizer=False).notices, _NO_TOKENIZER]}
        return {"notices": list(write().notices)}


def quantize_mix(folder: Path, source: Path, out: Path, scheme: Scheme, calibrated: Path | None) -> float:
    """Writes the mix, and returns the seconds that quantizing took."""
    assert scheme.mix is not None
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        imatrix = None if calibrated is None else _as_imatrix(folder, scheme, calibrated, Path(scratch, "imatrix.gguf"))
        start = time.perf_counter()
        quantize_file(source, out, scheme.mix, imatrix=imatrix, threads=torch.get_num_threads(), effort=scheme.effort)
        return time.perf_counter() - start


def weigh_file(file: Path, scheme: Scheme, options: LoadOptions) -> MeasurementResult:
    """The size and error of the file that a scheme names, or that was made for its mix."""
    assert scheme.runtime is not None
    dtype, header = options.ref.dtype, open_model(file, any_type=True)
    if why := fit.why_unmatched(header, options):
        return _weigh_header(header, why, scheme.runtime, options)
    # Whatever the baseline's dtype, the runtime keeps the file's floats as they are.
    model, stored_dtype = (
        causal.load_floats(options, dtype and "float32", _CPU),
        dtypes.checkpoint_dtype(options.folder),
    )
    chosen = {entry.name: entry for entry in plan_model(model, scheme).entries} if scheme.mix else {}
    measurement = quantize_and_weigh(model, Scheme(scheme.name, file=str(file)), stored_dtype)
    weights = measurement.weights
    assert weights is not None
    for row in weights.plan:  # a file does not say why a tensor has its type, nor that it fell back
        stored = row.format and with_effort(row.format, scheme.effort)
        if (entry := chosen.get(row.name)) is not None and entry.format == stored:
            row.format, row.requested, row.reason = entry.format, entry.requested, entry.reason
    weights.dtype, weights.kernels = dtype or weights.dtype, dict.fromkeys(weights.kernels, scheme.runtime)
    window = scheme.file and sliding_window(model.config)
    if window and window < model.config.max_position_embeddings:
        measurement.notices.append(
            f"the model's sliding window is {window:,} tokens, and a GGUF file has none: on longer inputs "
            f"{scheme.runtime} differs from the baseline whatever the weights"
        )
    return measurement


def _weigh_header(file: GgufFile, why: str, runtime: str, options: LoadOptions) -> MeasurementResult:
    """The size of a file whose error is unknown. It loads no weights."""
    inspector, stored = GgufInspector(options), dtypes.checkpoint_dtype(options.folder)
    notices, result = inspector.check_file(file), describe_file(file, None, runtime)
    assert result.weights is not None
    result.notices, weights = notices, result.weights
    weights.unknown_error, weights.dtype = why, options.ref.dtype or weights.dtype
    dtypes.note_checkpoint(skeleton := inspector.skeleton(), options.folder, label=False)
    weights.checkpoint_dtype, weights.checkpoint_format = dtype_name(stored), dtypes.checkpoint_format(skeleton)
    weights.checkpoint_bytes = dtypes.checkpoint_bytes(skeleton, inspector.plan(None).numel, stored)
    return result


def _as_imatrix(folder: Path, scheme: Scheme, calibrated: Path, path: Path) -> Path:
    """Writes an imatrix for the weights that would use one in torch, so that the blocks are the same in both."""
    model, squares = checkpoints.load_skeleton(folder, None, False), importance.read(calibrated)
    weighted = (
        entry.name for entry in plan_model(model, scheme).entries if method_applies(entry, scheme.method, scheme.mix)
    )
    entries = architectures.by_tensor(model, {name: squares[name] for name in weighted})
    write_imatrix(path, entries, datasets=[], chunk_count=0, chunk_size=0)
    return path
