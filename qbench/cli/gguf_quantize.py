"""`qbench gguf quantize`: llama-quantize's command line, progress, and the closing sizes."""

import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from qbench.cli.gguf_info import aligned, print_lines, shape_text, size_text, type_totals
from qbench.report import text
from qbench.store.files import read_text, user_path
from qbench_quantizers.errors import QbenchError
from qbench_quantizers.gguf import quantize
from qbench_quantizers.gguf.encoders import choose_encoder
from qbench_quantizers.gguf.file_plan import FilePlan, Step, plan_file
from qbench_quantizers.gguf.file_types import find_file_type, parse_file_type, parse_tensor_type
from qbench_quantizers.gguf.header import open_model
from qbench_quantizers.gguf.request import Request, parse_layers, parse_metadata, parse_pattern, parse_size
from qbench_quantizers.gguf.tensors import ggml_name
from qbench_quantizers.mixes import Overrides

_Parsed = TypeVar("_Parsed")
_USAGE = "Write: qbench gguf quantize [OPTIONS] IN.gguf [OUT.gguf] TYPE [THREADS]"


class _Positionals(NamedTuple):
    source: Path
    output: Path
    mix: str
    threads: int | None


def run_quantize(options: Mapping[str, Any], typed: Sequence[str]) -> None:
    """`options` are the command's parameters, and `typed` is the command line from which they were parsed."""
    started = time.monotonic()
    source, output, mix, asked_threads = _positionals(options["arguments"] or ())
    request = _request(mix, options, typed)
    memory, threads = _parsed("--mem", parse_size, options["mem"]), quantize.thread_count(asked_threads)
    encoder = choose_encoder(options["device"], threads)
    plan = plan_file(open_model(source), request)
    files = quantize.lay_out_files(plan, output)
    names = text.listed(map(str, files), limit=2)
    size = text.size(sum(layout.size for layout in files.values()))

    if options["dry_run"]:
        print_lines(_tensor_lines(plan.steps))
        _warn([*plan.notices, *(f"A real run would stop. {obstacle}" for obstacle in plan.obstacles)])
        print_lines([*_totals(plan), f"A dry run: it would write {names}, {size}."])
        return
    quantize.check_plan(plan, files)
    _warn(plan.notices)
    _tell([f"Quantizing {source} to {mix.upper()}, with {text.counted(threads, 'thread')} on {encoder.name}."])
    with closing(_Progress(plan.steps)) as progress:
        quantize.write_plan(plan, files, encoder, threads, memory, progress.advance)
    _tell([*_totals(plan), f"Wrote {names}, {size}, in {time.monotonic() - started:.1f}s."])


def _positionals(arguments: Sequence[str]) -> _Positionals:
    # Unknown options are let through to here, so that THREADS may be -1.
    if unknown := next((word for word in arguments if word.startswith("--")), None):
        raise QbenchError(f"unknown option {unknown}. `qbench gguf quantize --help` lists them.")
    if len(arguments) < 2:
        raise QbenchError(f"an input file and a type are needed. {_USAGE}")
    source, rest = user_path(arguments[0]), list(arguments[1:])
    named = not find_file_type(rest[0]) and len(rest) > 1 and (find_file_type(rest[1]) or not _is_number(rest[1]))
    if rest[0].lower().endswith(".gguf") and len(rest) == 1:
        raise QbenchError(f"the type is missing after {rest[0]}. {_USAGE}")
    output = rest.pop(0) if named or rest[0].lower().endswith(".gguf") else None
    mix = parse_file_type(rest.pop(0))
    if len(rest) > 1 or (rest and not _is_number(rest[0])):
        raise QbenchError(
            f'only a number of threads may follow the type {mix.upper()}, not "{" ".join(rest)}". {_USAGE}'
        )
    if output is not None and (not output or output.endswith("/")):
        raise QbenchError(f'"{output}" is not the name of a file. Name the output file itself.')
    path = source.parent / f"ggml-model-{mix.upper()}.gguf" if output is None else user_path(output)
    return _Positionals(source, path, mix, int(rest[0]) if rest else None)


def _is_number(word: str) -> bool:
    return bool(re.fullmatch("[-+]?[0-9]{1,9}", word.strip()))


def _request(mix: str, options: Mapping[str, Any], typed: Sequence[str]) -> Request:
    def each(name: str, parse: Callable[[str], _Parsed]) -> list[_Parsed]:
        given = options[name]
        words = [given] if isinstance(given, str) else given or ()
        return [_parsed(f"--{name.replace('_', '-')}", parse, word) for word in words]

    overrides = Overrides(
        pure=options["pure"],
        leave_head=options["leave_output_tensor"],
        head=next(iter(each("output_tensor_type", parse_tensor_type)), None),
        embedding=next(iter(each("token_embedding_type", parse_tensor_type)), None),
        patterns=tuple(_patterns(options, typed)),
    )
    return Request(
        mix,
        overrides,
        imatrix=options["imatrix"],
        include_weights=tuple(each("include_weights", str)),
        exclude_weights=tuple(each("exclude_weights", str)),
        metadata=tuple(each("override_kv", parse_metadata)),
        prune_layers=frozenset().union(*each("prune_layers", parse_layers)),
        keep_split=options["keep_split"],
        allow_requantize=options["allow_requantize"],
    )


def _patterns(options: Mapping[str, Any], typed: Sequence[str]) -> Iterator[tuple[re.Pattern[str], str]]:
    """The first match wins, so the two options' order matters, and only the command line still has it."""
    left = {f"--{name.replace('_', '-')}": list(options[name] or ()) for name in ("tensor_type", "tensor_type_file")}
    for option in (word.partition("=")[0] for word in typed):
        if option == "--tensor-type" and left[option]:
            yield _parsed(option, parse_pattern, left[option].pop(0))
        elif left.get(option):
            path = user_path(left[option].pop(0))
            for number, line in enumerate(read_text(path).split("\n"), 1):
                yield from (_parsed(f"{path}: line {number}", parse_pattern, word) for word in line.split())


def _parsed(place: str, parse: Callable[[str], _Parsed], word: str) -> _Parsed:
    try:
        return parse(word)
    except QbenchError as error:
        raise QbenchError(f"{place}: {error}") from None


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
    for notice in notices:
        print("warning: " + "\n".join(map(text.visible, notice.split("\n"))), file=sys.stderr)


def _tell(lines: Sequence[str]) -> None:
    """A reader that has gone, such as `head`, is no reason to lose the file."""
    try:
        print_lines(lines)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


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
            with suppress(OSError):
                print(f"\r\x1b[K{words[: shutil.get_terminal_size().columns - 1]}", end="", flush=True)
