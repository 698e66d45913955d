"""What a worker does for `qbench export`, `qbench gguf convert` and `qbench gguf imatrix`."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from qbench.backends.gguf.conversion import lossless_type
from qbench.backends.torch import importance
from qbench.backends.torch.loading import causal, checkpoints
from qbench.data.conversations import Corpus
from qbench.export import AUTO, Conversion, Output, Written
from qbench.protocols.inputs import FLOAT, Artifact, CalibrationWindows, LoadOptions
from qbench.report.text import counted, size
from qbench.runtimes.converter.running import BY_CONVERTER, Converter
from qbench.standalone.request import Request
from qbench.standalone.worker import RequestWorker
from qbench.store.cache import Cache
from qbench.store.suite_schema import Calibration
from qbench.workers.calls import Progress
from qbench.workloads.text.windows import calibration_windows, usual_context, worded_as_flags
from qbench_kernels.errors import QbenchError
from qbench_quantizers.checkpoint.tensors import shards_within
from qbench_quantizers.common.devices import resolve_device
from qbench_quantizers.common.progress import listening
from qbench_quantizers.dispatch import plan_model, quantize
from qbench_quantizers.export.api import check_export, export_model
from qbench_quantizers.export.contents import check_transform
from qbench_quantizers.gguf.container.importance import write_imatrix
from qbench_quantizers.gguf.conversion.architectures import HEAD, by_tensor, tensor_mappings
from qbench_quantizers.gguf.conversion.convert import check_apart as check_apart
from qbench_quantizers.gguf.conversion.convert import check_convertible as check_convertible
from qbench_quantizers.gguf.conversion.convert import convert, load_skeleton
from qbench_quantizers.gguf.tokenizer.metadata import load_tokenizer
from qbench_quantizers.layers.blocks import blocks_of
from qbench_quantizers.layers.parameters import parameter_ref
from qbench_quantizers.methods.imatrix import collect_squares
from qbench_quantizers.methods.resume import resuming
from qbench_quantizers.plan import PlanEntry
from qbench_quantizers.planning.mixes import is_quantizable

_SHARDS_IN_MEMORY = 8


class Exporter(RequestWorker):
    def __init__(
        self, folder: Path, request: Request, output: Output, replaces: bool, progress: Callable[[str], None]
    ) -> None:
        super().__init__(folder, request, progress)
        self._output, self._tokenizer = output, None if output.tokenizer else False
        self._skeleton.config.name_or_path = str(folder)
        check_export(self._skeleton, request.scheme, output.target, self._tokenizer, partial=True, replaces=replaces)
        self._packs = sum(entry.numel for entry in plan_model(self._skeleton, request.scheme).entries if entry.format)
        self._windows: CalibrationWindows | None = None
        if request.calibration is not None:
            tokenizer = checkpoints.load_tokenizer(folder, request.trust_remote_code, "what needs calibration")
            self._windows = self._calibration_windows(tokenizer, request.calibration, from_flags=request.suite is None)

    def write(self, folder: Path, out: Path, progress: Callable[[str], None]) -> Written:
        scheme, name, output = self._request.scheme, self._request.model.name, self._output
        # Only now are the weights there, to tell what else the checkpoint holds.
        self._skeleton.config.name_or_path = str(folder)
        check_export(self._skeleton, scheme, output.target, self._tokenizer, partial=output.partial)
        model, windows, done = self._load_for_packing(folder), self._windows, list[PlanEntry]()
        steps: set[str] = set()

        def report(step: str, share: float) -> None:
            steps.add(step)
            progress(f"{step} {share:.0%}")

        def observe(entry: PlanEntry, *_: object) -> None:
            # Whether a method's scales fold shows only as it runs, and the first layer tells.
            if done and (weight := parameter_ref(model, done[-1]).installed()) is not None:
                check_transform(done[-1].name, weight)
            done.append(entry)
            if not steps:  # or the method says how far it is
                progress(f"quantizing {sum(one.numel for one in done) / self._packs:.0%}")

        inputs = None if windows is None else list(importance.model_inputs(windows))
        with listening(report), resuming(output.resume):
            plan = quantize(model, scheme, calibration=inputs, observe=observe)
        if blocks := blocks_of(model):
            blocks.leave_in_files()
        progress("writing")
        allowed = {"overwrite": output.overwrite, "partial": output.partial}
        with shards_within(output.memory and output.memory // _SHARDS_IN_MEMORY):
            written = export_model(model, out, output.target, tokenizer=self._tokenizer, name=name, **allowed)
        notices = [*(windows.notices if windows else ()), *plan.notices, *written.notices]
        if plan.fallbacks:
            notices.insert(0, plan.summary().splitlines()[1])
        calibrated = f", calibrated on {sum(map(len, windows.ids)):,} tokens" if windows else ""
        loads = f", to load in {written.dtype}" if written.dtype else ""
        return Written(f"{name}::{scheme.name}{calibrated}, {size(written.nbytes)} of {output.target}{loads}", notices)

    def _load_for_packing(self, folder: Path) -> Any:
        request, windows = self._request, self._windows
        options = LoadOptions(
            request.model, folder, None, request.device, request.trust_remote_code, Cache(), request.access
        )
        options = options._replace(memory=self._output.memory, longest=max(map(len, windows.ids)) if windows else 0)
        return causal.load_for_packing(Artifact(FLOAT, folder, None, request.scheme, windows), options, self._device)


def write_gguf(
    folder: Path, out: Path, asked: Conversion, name: str, converter: Converter | None, progress: Progress
) -> Written:
    type = lossless_type(folder) if asked.type == AUTO else asked.type
    if converter is None:
        done = convert(
            folder, out, type, tokenizer=asked.tokenizer, partial=asked.partial, name=name, progress=progress
        )
        architecture, parameters, tensors, notices = done.architecture, done.parameters, done.tensors, done.notices
    else:
        file = converter.convert(folder, out, type, name, asked.trust_remote_code, progress)
        architecture, notices = file.metadata["general.architecture"], (BY_CONVERTER,)
        parameters, tensors = sum(tensor.numel for tensor in file.tensors.values()), len(file.tensors)
    contents = f"{architecture}, {parameters:,} parameters in {tensors} tensors"
    return Written(f"{contents}, {type.upper()}, {size(out.stat().st_size)}", notices)


class Calibrator:
    """Measures an importance matrix. Building one cuts the windows, which needs no weights."""

    def __init__(
        self, folder: Path, text: Corpus, context: int | None, chunks: int | None, parse_special: bool, device: str
    ) -> None:
        self._device = resolve_device(device)
        skeleton = load_skeleton(folder)
        limit = skeleton.config.get_text_config().max_position_embeddings
        self._context = usual_context(context, skeleton)
        if self._context > limit:
            raise QbenchError(f"--context is {context}, but the model holds {limit} tokens. Lower it.")
        tokens = chunks * self._context if chunks else sys.maxsize
        section = Calibration.model_construct(tokens=tokens, context=context, parse_special=parse_special or None)
        with worded_as_flags("calibration", skeleton, context):
            cut = calibration_windows(load_tokenizer(folder)[0], text, section, skeleton)
        self._windows = cut.ids
        short = chunks is not None and sum(map(len, cut.ids)) < tokens
        self._notices = [f"the text fills only {len(self._windows)} of the {chunks} windows asked for"] * short
        self._notices += [one.rstrip(".") for one in cut.notices if not one.endswith("tokens asked for.")]

    def write(self, folder: Path, out: Path, dataset: str, process_output: bool, progress: Progress) -> Written:
        check_apart(out, folder)
        model, _ = checkpoints.load_model(folder, None, self._device, False)
        tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
        if process_output and tied:
            self._notices.append("--process-output has no effect: the head is tied, so a file has no output.weight")
        wanted = {
            mapping.parameter
            for mapping in tensor_mappings(model)
            if (mapping.tensor.startswith("blk.") and is_quantizable(mapping.tensor, mapping.shape))
            or (mapping.tensor == HEAD and process_output and not tied)
        }
        layers = {one.name: parameter_ref(model, one) for one in plan_model(model, None).entries if one.name in wanted}

        def inputs() -> Iterator[torch.Tensor]:
            for done, window in enumerate(self._windows):
                progress(done / len(self._windows))
                yield torch.tensor([window])

        squares, count = by_tensor(model, collect_squares(model, layers, inputs())), len(self._windows)
        write_imatrix(out, squares, datasets=[dataset], chunk_count=count, chunk_size=self._context)
        windows = f"{counted(count, 'window')} of {self._context} tokens"
        return Written(f"the importance of {len(squares)} weights, from {windows}", self._notices)
