"""`qbench gguf quantize`: the plan, progress, and the closing sizes."""

import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TextIO

from qbench.cli.gguf.arguments import parse_arguments
from qbench.cli.gguf.info import shape_text, size_text, type_totals
from qbench.cli.output import aligned, print_lines
from qbench.report import text
from qbench_quantizers.gguf.container.header import open_model
from qbench_quantizers.gguf.container.tensors import ggml_name
from qbench_quantizers.gguf.quantizing import quantize
from qbench_quantizers.gguf.quantizing.encoders import choose_encoder
from qbench_quantizers.gguf.quantizing.file_plan import FilePlan, Step, plan_file


def run_quantize(words: Sequence[str]) -> None:
    started = time.monotonic()
    given = parse_arguments(words)
    if given is None:
        return
    threads = quantize.thread_count(given.threads)
    encoder = choose_encoder(given.device, threads, given.request.effort)
    plan = plan_file(open_model(given.source), given.request)
    files = quantize.lay_out_files(plan, given.output)
    written = f"{text.listed(map(str, files), limit=2)}, {text.size(sum(layout.size for layout in files.values()))}"
    notices = [*given.notices, *plan.notices]

    if given.dry_run:
        print_lines(_tensor_lines(plan.steps))
        _warn([*notices, *(f"A real run would stop. {obstacle}" for obstacle in plan.obstacles)])
        print_lines([*_totals(plan), f"A dry run: it would write {written}."])
        return
    quantize.check_plan(plan, files)
    _warn(notices)
    _warn(quantize.prepare_encoder(encoder, plan))
    where = f"with {text.counted(threads, 'thread')} on {encoder.name}"
    _tell([f"Quantizing {given.source} to {given.request.mix.upper()}, {where}."])
    with closing(_Progress(plan.steps)) as progress:
        quantize.write_plan(plan, files, encoder, threads, given.memory, progress.advance)
    _tell([*_totals(plan), f"Wrote {written}, in {time.monotonic() - started:.1f}s."])


def _tensor_lines(steps: Sequence[Step]) -> Iterator[str]:
    def row(number: int, step: Step) -> tuple[str, ...]:
        source, target = step.source, step.target
        change = f"-> {ggml_name(target.type)}" if step.converts else ""
        notes = [f"was {source.name}"] if source.name != target.name else []
        notes += [f"fallback from {ggml_name(str(step.choice.requested))}"] * step.falls_back
        position = f"[{number:{len(str(len(steps)))}}/{len(steps)}]"
        sizes = text.size(target.nbytes)
        return position, target.name, shape_text(target), ggml_name(source.type), change, sizes, ", ".join(notes)

    return aligned([row(number, step) for number, step in enumerate(steps, 1)], right=(5,))


def _totals(plan: FilePlan) -> list[str]:
    targets = [step.target for step in plan.steps]
    sizes = [f"input:  {size_text(list(plan.model.tensors.values()))}", f"output: {size_text(targets)}"]
    return ["", *type_totals(targets), "", *sizes]


def _warn(notices: Sequence[str]) -> None:
    with _while_read(sys.stderr):
        for notice in notices:
            print("warning: " + "\n".join(map(text.visible, notice.split("\n"))), file=sys.stderr, flush=True)


def _tell(lines: Sequence[str]) -> None:
    with _while_read(sys.stdout):
        print_lines(lines)


@contextmanager
def _while_read(stream: TextIO) -> Iterator[None]:
    """Discards the stream's output once writing to it fails. A closed pipe or a full log must not cost the file."""
    try:
        yield
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Progress:
    """A line for each finished tensor, and on a terminal a status line beneath them."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._lines = _tensor_lines(steps)
        self._total = sum(step.source.numel for step in steps)
        self._done = self._in_tensor = 0
        self._live = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
        self._started = self._drawn = time.monotonic()

    def advance(self, step: Step, weights: int) -> None:
        self._done += weights
        self._in_tensor += weights
        finished = self._in_tensor == step.source.numel
        if finished:
            self._in_tensor = 0
            self._status("")
            _tell([next(self._lines)])
        now = time.monotonic()
        if self._live and self._done and (finished or now - self._drawn > 0.1):
            self._drawn = now
            left = round((now - self._started) * (self._total - self._done) / self._done)
            self._status(f"{100 * self._done // self._total}%, about {left // 60}:{left % 60:02} left")

    def close(self) -> None:
        self._status("")

    def _status(self, words: str) -> None:
        if self._live:
            with _while_read(sys.stdout):
                print(f"\r\x1b[K{words[: shutil.get_terminal_size().columns - 1]}", end="", flush=True)
