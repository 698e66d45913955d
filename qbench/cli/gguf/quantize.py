"""`qbench gguf quantize`: llama-quantize's command line, and the plan, progress and sizes that it prints.

argparse reads the line, not typer, which loses the order between --tensor-type and --tensor-type-file, and which
imports pydantic to parse anything: a third of this command's start-up.
"""

import argparse
import functools
import os
import re
import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, TextIO, TypeVar

from qbench.cli.gguf.info import shape_text, size_text, type_totals
from qbench.cli.output import aligned, print_lines
from qbench.report import text
from qbench.store.files import read_text
from qbench_quantizers.common.atomic import scratch_folder
from qbench_quantizers.common.errors import QbenchError, at, did_you_mean
from qbench_quantizers.common.files import check_output, user_path
from qbench_quantizers.gguf.container import file_types
from qbench_quantizers.gguf.container.header import open_model
from qbench_quantizers.gguf.container.tensors import ggml_name
from qbench_quantizers.gguf.quantizing import quantize, request
from qbench_quantizers.gguf.quantizing.file_plan import FilePlan, Step, plan_file
from qbench_quantizers.gguf.quantizing.request import Request
from qbench_quantizers.gguf.quantizing.streaming import Encoder, choose_encoder
from qbench_quantizers.planning.matching import Expression
from qbench_quantizers.planning.mixes import Overrides

_Parsed = TypeVar("_Parsed")
_USAGE = "qbench gguf quantize [OPTIONS] IN.gguf [OUT.gguf] TYPE [THREADS]"


@dataclass(frozen=True)
class Arguments:
    source: Path
    output: Path
    request: Request
    threads: int | None
    memory: int
    device: str
    dry_run: bool
    notices: Sequence[str]
    converter: str | None = None
    trust_remote_code: bool = False


class _Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        types = ", ".join(f"{name.upper()}={number}" for name, number in file_types.FILE_TYPES.items())
        epilog = f"TYPE is a name in any case, or its number: {types}, {file_types.COPY.upper()}."
        super().__init__(
            usage=_USAGE,
            description="Quantize a file, with llama-quantize's arguments and its bytes.\n"
            "IN may also be a checkpoint's folder or hub id, which is converted first.\n"
            "OUT is ggml-model-TYPE.gguf beside IN, unless it is given.",
            epilog=textwrap.fill(epilog, 78),
            formatter_class=functools.partial(argparse.RawDescriptionHelpFormatter, max_help_position=32),
            add_help=False,
            allow_abbrev=False,
        )
        self.names: list[str] = []
        self.notices: list[str] = []
        self.add_argument("words", nargs="*", help=argparse.SUPPRESS)
        self._value("--imatrix FILE", "an importance matrix, GGUF or legacy", os.path.expanduser)
        self._values("--include-weights TEXT", "use only the entries with this in their name")
        self._values("--exclude-weights TEXT", "use all entries but those")
        self._flag("--pure", "give every tensor the mix's base type")
        self._flag("--leave-output-tensor", "copy output.weight as it is")
        self._value("--output-tensor-type TYPE", "the head's type", file_types.parse_tensor_type)
        self._value("--token-embedding-type TYPE", "the token embedding's type", file_types.parse_tensor_type)
        self._values(
            "--tensor-type REGEX=TYPE", "the type of the tensors that match", lambda one: [request.parse_pattern(one)]
        )
        self._values(
            "--tensor-type-file FILE", "more of those, between spaces or lines", self._read_patterns, "tensor_type"
        )
        self._values("--prune-layers N,N...", "drop these layers, and renumber the rest", request.parse_layers)
        self._values("--override-kv KEY=TYPE:VALUE", "set metadata: int, float, bool or str", request.parse_metadata)
        self._flag("--keep-split", "write a shard for each of the input's")
        self._flag("--allow-requantize", "accept a quantized input")
        self._value("--effort E", "high searches further than llama-quantize does", request.parse_effort)
        self._flag("--dry-run", "print the types and sizes, and write nothing")
        memory = f"the most memory for tensors; {quantize.DEFAULT_MEMORY >> 30}G by default"
        self._value("--mem SIZE", memory, request.parse_size)
        self._value("--device D", "auto (the default), cpu, cuda, cuda:N or mps")
        self._value("--converter DIR", "for a checkpoint, as in `qbench gguf convert`")
        self._flag("--trust-remote-code", "let that converter run the checkpoint's own code")
        self.add_argument("-h", "--help", action="store_true", help="show this message")
        self.set_defaults(mem=quantize.DEFAULT_MEMORY, device="auto")

    def error(self, message: str) -> NoReturn:
        raise QbenchError(f"{message.removeprefix('argument ')}. See `qbench gguf quantize --help`.")

    def _read_patterns(self, name: str) -> list[tuple[Expression, str]]:
        path = user_path(name)
        lines = enumerate(read_text(path).split("\n"), 1)
        words = [(f"{path}: line {number}", word) for number, line in lines for word in line.split()]
        if not words:
            self.notices.append(f"--tensor-type-file has no effect: {path} is empty.")
        return [_parsed(place, request.parse_pattern, word) for place, word in words]

    def _flag(self, name: str, help: str) -> None:
        self.names.append(name)
        self.add_argument(name, action="store_true", help=help)

    def _value(self, usage: str, help: str, parse: Callable[[str], object] = str, **more: object) -> None:
        name, metavar = usage.split()
        self.names.append(name)
        self.add_argument(name, metavar=metavar, help=help, type=functools.partial(_parsed, name, parse), **more)  # type: ignore[arg-type]

    def _values(self, usage: str, help: str, parse: Callable[[str], object] = str, dest: str | None = None) -> None:
        self._value(usage, help, parse, action="append", default=[], dest=dest)


def parse_arguments(words: Sequence[str]) -> Arguments | None:
    """Returns the parsed arguments, or None after printing the help."""
    parser = _Parser()
    given, unknown = parser.parse_known_intermixed_args(words)
    if given.help:
        print(parser.format_help(), end="")
        return None
    if unknown:
        hint = did_you_mean(unknown[0].partition("=")[0], parser.names)
        raise QbenchError(f"unknown option {unknown[0]}.{hint} `qbench gguf quantize --help` lists them all.")
    source, output, mix, threads = _positionals(given.words)
    overrides = Overrides(
        pure=given.pure,
        leave_head=given.leave_output_tensor,
        head=given.output_tensor_type,
        embedding=given.token_embedding_type,
        patterns=tuple(pattern for patterns in given.tensor_type for pattern in patterns),
    )
    asked = Request(
        mix,
        overrides,
        imatrix=given.imatrix,
        include_weights=tuple(given.include_weights),
        exclude_weights=tuple(given.exclude_weights),
        metadata=tuple(given.override_kv),
        prune_layers=frozenset().union(*given.prune_layers),
        keep_split=given.keep_split,
        allow_requantize=given.allow_requantize,
        effort=given.effort,
    )
    if given.converter and not _is_checkpoint(source):
        parser.notices.append("--converter has no effect: the input is a GGUF file already.")
    options = (
        threads,
        given.mem,
        given.device,
        given.dry_run,
        parser.notices,
        given.converter,
        given.trust_remote_code,
    )
    return Arguments(source, output, asked, *options)


def _positionals(words: Sequence[str]) -> tuple[Path, Path, str, int | None]:
    if len(words) < 2 or (len(words) == 2 and words[1].lower().endswith(".gguf")):
        raise QbenchError(f"{'the type is' if words else 'the input and the type are'} missing. Write: {_USAGE}")
    source, rest = user_path(words[0]), list(words[1:])
    # In "in.gguf Q4KM 8" the second word is a misspelt type, and not the output of type number 8.
    misspelt = len(rest) == 2 and _is_number(rest[1]) and re.fullmatch(r"(?i)[it]?q\d\w*", rest[0])
    output = rest.pop(0) if len(rest) > 1 and not file_types.find_file_type(rest[0]) and not misspelt else None
    mix = file_types.parse_file_type(rest.pop(0))
    if len(rest) > 1 or (rest and not _is_number(rest[0])):
        raise QbenchError(f'only a number of threads may follow {mix.upper()}, not "{" ".join(rest)}". Write: {_USAGE}')
    if output is not None and (not output or output.endswith("/")):
        raise QbenchError(f'"{output}" is not the name of a file. Name the output file itself.')
    beside = Path() if _is_hub_id(source) else source.parent
    path = beside / f"ggml-model-{mix.upper()}.gguf" if output is None else user_path(output)
    return source, path, mix, int(rest[0]) if rest else None


def _is_hub_id(source: Path) -> bool:
    """Whether it reads as org/name, and not as a misspelt file."""
    is_pair = len(source.parts) == 2 and not source.is_absolute() and source.suffix.lower() not in (".gguf", ".bin")
    return is_pair and not os.path.lexists(source.parent)


def _is_checkpoint(source: Path) -> bool:
    return any(os.path.lexists(source / name) for name in ("config.json", "adapter_config.json")) or _is_hub_id(source)


def _is_number(word: str) -> bool:
    return bool(re.fullmatch("[-+]?[0-9]{1,9}", word.strip()))


def _parsed(place: str, parse: Callable[[str], _Parsed], word: str) -> _Parsed:
    with at(place):
        return parse(word)


def run_quantize(words: Sequence[str]) -> None:
    started = time.monotonic()
    given = parse_arguments(words)
    if given is None:
        return
    threads = quantize.thread_count(given.threads)
    encoder = choose_encoder(given.device, threads, given.request.effort)
    with _converted(given) if _is_checkpoint(given.source) else nullcontext(given.source) as source:
        _quantize(given, plan_file(open_model(source), given.request), encoder, threads, started)


@contextmanager
def _converted(given: Arguments) -> Iterator[Path]:
    """Yields the checkpoint as a file that holds its weights exactly. It lies beside the output until that is done."""
    from qbench.cli.progress import Progress
    from qbench.export import Conversion
    from qbench.export.run import convert_to_gguf
    from qbench.standalone.models import find_model

    model = find_model(str(given.source))
    own_files = [path for path in model.folder.iterdir() if path.suffix != ".gguf"] if model.folder else []
    check_output(given.output, own_files)
    with scratch_folder(given.output.absolute().parent) as scratch:
        with Progress() as progress:
            asked = Conversion(partial=True, converter=given.converter, trust_remote_code=given.trust_remote_code)
            file = scratch / "converted.gguf"
            written = convert_to_gguf(model, str(file), asked, progress.activity)
        _tell([f"Converted {given.source}: {written.description}."])
        _warn(written.notices)
        yield file


def _quantize(given: Arguments, plan: FilePlan, encoder: Encoder, threads: int, started: float) -> None:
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
