"""Quantizes one GGUF file into another, with llama-quantize's bytes."""

import os
import warnings
from pathlib import Path

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.common.files import check_output
from qbench_quantizers.gguf.container.file_types import parse_file_type
from qbench_quantizers.gguf.container.header import open_model, shard_path
from qbench_quantizers.gguf.container.writer import FileLayout, lay_out, writing_files
from qbench_quantizers.gguf.quantizing import streaming
from qbench_quantizers.gguf.quantizing.file_plan import FilePlan, plan_file, shard_metadata
from qbench_quantizers.gguf.quantizing.pipeline import HOST_SHARE, Accelerator, on_device, run_pipeline
from qbench_quantizers.gguf.quantizing.request import Request
from qbench_quantizers.gguf.quantizing.streaming import Advance, Encoder, Worker, choose_encoder
from qbench_quantizers.planning.mixes import F32

DEFAULT_MEMORY = 4 << 30


def quantize_file(
    source: Path,
    output: Path,
    mix: str,
    *,
    imatrix: Path | None = None,
    threads: int | None = None,
    effort: str | None = None,
    allow_requantize: bool = False,
) -> FilePlan:
    """Do what `qbench gguf quantize [--imatrix IMATRIX] SOURCE OUTPUT MIX [THREADS]` does, and print nothing."""
    named = None if imatrix is None else str(imatrix)
    request = Request(parse_file_type(mix), imatrix=named, allow_requantize=allow_requantize, effort=effort)
    plan = plan_file(open_model(source), request)
    threads = thread_count(threads)
    write_plan(plan, lay_out_files(plan, output), choose_encoder("cpu", threads, effort), threads)
    return plan


def thread_count(asked: int | None) -> int:
    """Return `asked` if it is positive, else OMP_NUM_THREADS, else all usable cores. Never more than those cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    setting = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    default = int(setting) if setting.isdecimal() else 0
    return min(next(count for count in (asked or 0, default, cores) if count > 0), cores)


def lay_out_files(plan: FilePlan, output: Path) -> dict[Path, FileLayout]:
    """Lay out the one output, or with --keep-split a shard for each of the input's, named after `output`."""
    if not plan.request.keep_split:
        return {output: lay_out(plan.metadata, [step.target for step in plan.steps])}
    count = plan.steps[-1].source.shard + 1 if plan.steps else 1
    return {
        shard_path(str(output).removesuffix(".gguf"), index, count): lay_out(
            shard_metadata(plan.metadata, index, count, len(plan.steps)),
            [step.target for step in plan.steps if step.source.shard == index],
        )
        for index in range(count)
    }


def check_plan(plan: FilePlan, files: dict[Path, FileLayout]) -> None:
    if plan.obstacles:
        raise QbenchError("\n".join(plan.obstacles))
    inputs = [*plan.model.paths, *([Path(plan.request.imatrix)] if plan.request.imatrix else [])]
    for path in files:
        check_output(path, inputs)


def prepare_encoder(encoder: Encoder, plan: FilePlan) -> list[str]:
    """Prepare the encoder for the plan's types, and return why any of them takes a slower path."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        encoder.prepare({step.target.type for step in plan.steps if step.converts} - {F32})
    return [str(warning.message) for warning in caught]


def write_plan(
    plan: FilePlan,
    files: dict[Path, FileLayout],
    encoder: Encoder,
    threads: int,
    memory: int = DEFAULT_MEMORY,
    advance: Advance = lambda step, weights: None,
) -> None:
    """Writes all the files, or leaves the disk as it was. A GPU's own encoders run only after `prepare_encoder`."""
    check_plan(plan, files)
    batched = isinstance(encoder, Accelerator) and any(on_device(encoder, step) for step in plan.steps)
    schedule = streaming.choose_schedule(plan.steps, encoder, threads, memory, HOST_SHARE if batched else 1)
    with writing_files(files) as destinations:
        worker = Worker(encoder, schedule, destinations, advance)
        if batched and isinstance(encoder, Accelerator):
            run_pipeline(plan.steps, worker, encoder, threads, memory)
        else:
            streaming.stream(plan.steps, worker)
