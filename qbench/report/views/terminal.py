"""The comparison and the plan in a terminal.

Lines are padded here and printed whole. rich's own tables shrink to fit by wrapping or cutting their cells, and a
name or figure must survive any width: what does not fit goes into a further table.
"""

from dataclasses import dataclass
from textwrap import TextWrapper

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from qbench.report import text
from qbench.report.content import plans
from qbench.report.content.document import ModelReport, Report
from qbench.report.content.examples import TITLE, changes
from qbench.report.content.summary import ranking_lines
from qbench.report.content.tables import Comparison, FilledColumn, Table, row_label
from qbench.report.content.tasks import find_tasks
from qbench.report.gates import STATUS_STYLES, print_gates
from qbench.report.next_steps import NextSteps
from qbench.stats.spec import Detail
from qbench.store.examples import Examples
from qbench.store.results import Results
from qbench.store.samples import PlanRow

_GAP = "  "
_GROUP_GAP = "    "
_PROSE_WIDTH, _LEAST_ROOM = 120, 20
_STATUS_STYLES = STATUS_STYLES | {"passed": ""}
# In the order in which the one table gives them up. It never has the first.
_MINOR_COLUMNS = (
    *("head", "perplexity", "file_bytes", "activations", "KV cache", "runtime_kl", "bits_per_weight"),
    *("model_memory_bytes", "peak_memory_bytes", "items_per_second", "ttft_ms", "decode_tps"),
)


@dataclass(frozen=True)
class _Block:
    """A rectangle of text: two lines of heading, then a line for each row."""

    lines: list[str]
    title: str = ""

    @property
    def width(self) -> int:
        return max(cell_len(self.lines[0]), cell_len(self.title))


class _Printer:
    def __init__(self, console: Console) -> None:
        self.console = console

    def safe(self, words: str) -> str:
        encoding = self.console.encoding
        return text.visible(words).encode(encoding, "backslashreplace").decode(encoding)

    def line(self, words: str = "", style: str = "") -> None:
        self.console.print(Text(self.safe(words).rstrip(), style), soft_wrap=True)

    def prose(self, words: str, first: str = "", style: str = "") -> None:
        """Wrapped between words for a terminal. A pipe gets one line, which grep can find."""
        wrapper = TextWrapper(min(self.console.width, _PROSE_WIDTH), first, " " * len(first))
        wrapper.break_long_words = wrapper.break_on_hyphens = False
        for line in wrapper.wrap(self.safe(words)) if self.console.is_terminal else [first + words]:
            self.line(line, style)

    def pad(self, fields: list[str], right: bool = False) -> list[str]:
        fields = [self.safe(field) for field in fields]
        width = max(map(cell_len, fields))
        spaces = [" " * (width - cell_len(field)) for field in fields]
        return [gap + field if right else field + gap for field, gap in zip(fields, spaces, strict=True)]


def print_comparison(
    results: Results, console: Console, steps: NextSteps | None = None, *, verbose: bool = False
) -> None:
    """Each model's answer and one table, then warnings and failures. `verbose` has every table, and the summary."""
    report, out, steps = Report(results), _Printer(console), steps or NextSteps.of(results)
    for model in report.models:
        out.line()
        out.line(model.name, "bold underline")
        out.prose(model.answer.headline, style="bold green" if model.answer.scheme else "bold yellow")
        for line in model.answer.details:
            out.prose(line)
        if verbose and model.conditions:
            out.line()
            out.prose(model.conditions)
        _print_tables(model, out, verbose)
        if model.ranking and not verbose:  # the summary says more
            out.line()
            for line in ranking_lines(model.ranking):
                out.prose(line)
    # The verdicts at the end say what the notes of these kinds do.
    left_out = ("changed", "next") if verbose else ("changed", "next", "failed", "inconclusive", "kernels")
    notes = [note for note in report.notes if note.kind not in left_out]
    if notes or (report.cautions and not verbose):
        out.line()
        out.line("Notes", "bold underline")
    for caution in () if verbose else report.cautions:
        out.prose(caution, "- ", "yellow")
    for note in notes:
        out.prose(f"{note.kind}: {note.text}", "- ", _STATUS_STYLES.get(note.kind, ""))
    if verbose:
        _print_summary(report, out)
        judged = [cell for cell in results.cells if cell.gates or not cell.accepted]
    else:
        judged = [cell for cell in results.cells if cell.status in ("failed", "inconclusive")]
    if judged:
        out.line()
        out.line("Gates and failures", "bold underline")
        print_gates(judged, console, steps, passed=verbose)


def print_examples(results: Results, examples: Examples, console: Console) -> None:
    """Each cell's replies and flipped items. Brackets mark the token at which two replies part, also in a pipe."""
    out = _Printer(console)
    for cell in (one for one in results.cells if one.id in examples):
        found = changes(cell.scheme, examples[cell.id])
        out.line()
        out.line(f"{TITLE}: {cell.id}", "bold underline")
        out.prose(found.summary)
        for example in found.examples:
            out.line()
            out.prose(example.heading, style="bold")
            passages = [*example.asked, *example.answers]
            for label, one in zip(out.pad([f"  {one.label}{_GAP}" for one in passages]), passages, strict=True):
                marked = one.marked and f"[[{one.marked}]]"
                words = Text.assemble(out.safe(one.before), (out.safe(marked), "bold reverse"), out.safe(one.after))
                room = max(min(console.width, _PROSE_WIDTH) - cell_len(label), _LEAST_ROOM)
                for number, line in enumerate(words.wrap(console, room) if console.is_terminal else [words]):
                    start = " " * cell_len(label) if number else label
                    console.print(Text.assemble((start, "cyan"), line), soft_wrap=True)


def _print_summary(report: Report, out: _Printer) -> None:
    out.line()
    out.line("Summary", "bold underline")
    out.prose(report.outcome, style="green" if report.passed else "red")
    if report.byline:
        out.prose(report.byline, style="dim")
    for caution in report.cautions:
        out.prose(caution, style="yellow")
    for model in report.models:
        for finding in model.findings:
            out.line()
            out.line(f"{model.name}: {finding.topic}", "bold")
            for sentence in finding.sentences:
                out.prose(sentence, "- ")


def _print_tables(model: ModelReport, out: _Printer, verbose: bool) -> None:
    names = out.pad(["", "scheme", *map(row_label, model.cells)])
    width = out.console.width if verbose or out.console.is_terminal else _PROSE_WIDTH
    room, comparison = width - cell_len(names[0] + _GAP), Comparison(model.cells, model.ranking)
    if verbose:
        blocks = [block for table in comparison.tables(Detail.BRIEF) for block in _split(table, room, out)]
    else:
        blocks = _one_table(comparison, room, out)
    for band in _fit(blocks, room, _GROUP_GAP) or [[]]:
        out.line()
        stacks = [out.pad([block.title, *block.lines]) for block in band]
        rows = zip([" " * cell_len(names[0]), *names], *stacks, strict=True)
        lines = [name + _GAP + _GROUP_GAP.join(parts) for name, *parts in rows]
        styles = ["cyan", "bold", "bold", *(_STATUS_STYLES.get(cell.status, "") for cell in model.cells)]
        for line, style in zip(lines, styles, strict=True):
            if line.strip():
                out.line(line, style)
    if comparison.footnotes:
        out.line()
    for number, note in enumerate(comparison.footnotes, 1):
        out.prose(note, f"({number}) ", "dim")


def _one_table(comparison: Comparison, room: int, out: _Printer) -> list[_Block]:
    """The overview, less as many of its minor columns as it takes to fit."""
    scores = [f"{task.name}.{task.headline}" for task in find_tasks(comparison.cells) if task.headline]
    has_kl = any(cell.value("kl") is not None for cell in comparison.cells)
    minor = [*_MINOR_COLUMNS, *reversed(scores if has_kl else scores[1:]), "top1_agreement"]
    for count in range(1, len(minor) + 1):
        comparison.footnotes.clear()
        if len(blocks := _split(comparison.overview(minor[:count]), room, out)) <= 1:
            break
    return [_Block(block.lines) for block in blocks]


def _split(table: Table, room: int, out: _Printer) -> list[_Block]:
    """The table as one block, or as several where it is wider than the room."""
    blocks: list[_Block] = []
    for column in table.columns:
        block = _column(column, out)
        if column.attached and blocks and blocks[-1].width + len(_GAP) + block.width <= room:
            block = _join([blocks.pop(), block])
        blocks.append(block)
    title, bands = out.safe(table.title), _fit(blocks, room, _GAP)
    return [_join(band, title + (", continued" if index else "")) for index, band in enumerate(bands)]


def _join(blocks: list[_Block], title: str = "") -> _Block:
    return _Block([_GAP.join(parts) for parts in zip(*(block.lines for block in blocks), strict=True)], title)


def _fit(blocks: list[_Block], room: int, gap: str) -> list[list[_Block]]:
    bands: list[list[_Block]] = []
    for block in blocks:
        if bands and sum(other.width + len(gap) for other in bands[-1]) + block.width <= room:
            bands[-1].append(block)
        else:
            bands.append([block])
    return bands


def _column(column: FilledColumn, out: _Printer) -> _Block:
    words = column.title.split(" ")
    splits = [(" ".join(words[:cut]), " ".join(words[cut:])) for cut in range(len(words))]
    above, below = min(splits, key=lambda split: max(map(cell_len, split)))
    lines = out.pad([above, below, *(entry.marked for entry in column.entries)], column.numeric)
    if any(entry.interval for entry in column.entries):
        intervals = out.pad(["", "95% interval", *(entry.interval for entry in column.entries)])
        lines = [f"{line} {interval}" for line, interval in zip(lines, intervals, strict=True)]
    return _Block(lines)


def print_plan(rows: list[PlanRow], console: Console) -> None:
    """A line for each parameter, then the totals."""
    out = _Printer(console)
    columns = [
        out.pad(["parameter", *(row.name for row in rows)]),
        out.pad(["shape", *("x".join(map(str, row.shape)) or "scalar" for row in rows)], right=True),
        out.pad(["format", *map(plans.stored_as, rows)]),
        out.pad(["bytes", *(f"{row.nbytes:,}" for row in rows)], right=True),
    ]
    if any(row.activations for row in rows):
        columns.insert(3, out.pad(["activations", *(row.activations or "" for row in rows)]))
    starts = [_GAP.join(parts) + _GAP for parts in zip(*columns, strict=True)]
    reasons = [row.reason + (f" (also {text.listed(row.aliases)})" if row.aliases else "") for row in rows]
    widest = cell_len(starts[0]) + max(map(cell_len, reasons), default=0)
    # Reasons repeat, so a terminal too narrow for them gets a number for each. A pipe has no edge to fit.
    numbered = console.is_terminal and widest > console.width
    numbers = {reason: f"({n})" for n, reason in enumerate(dict.fromkeys(reasons), 1)} if numbered else {}
    out.line(starts[0] + ("why" if numbered else "reason"), "bold")
    for start, reason, row in zip(starts[1:], reasons, rows, strict=True):
        out.line(start + numbers.get(reason, reason), "yellow" if row.fell_back else "" if row.format else "dim")
    if numbers:
        out.line()
    for reason, number in numbers.items():
        out.prose(reason, f"{number} ")
    out.line()
    _print_totals(rows, out)


def _print_totals(rows: list[PlanRow], out: _Printer) -> None:
    nbytes, numel = sum(row.nbytes for row in rows), sum(row.numel for row in rows)
    if not numel:
        out.line("The plan holds no parameters.")
        return
    table = [("format", "tensors", "parameters", "bytes", "bits/weight")]
    for name, own in [*plans.by_format(rows).items(), ("total", rows)]:
        own_bytes, own_numel = sum(row.nbytes for row in own), sum(row.numel for row in own)
        bits = text.decimals(8 * own_bytes / own_numel, 2) if own_numel else "n/a"
        table.append((name, str(len(own)), text.percent(own_numel / numel), f"{own_bytes:,}", bits))
    columns = [out.pad(list(fields), right=index > 0) for index, fields in enumerate(zip(*table, strict=True))]
    for index, parts in enumerate(zip(*columns, strict=True)):
        out.line(_GAP.join(parts), "bold" if index in (0, len(table) - 1) else "")
    out.line()
    coverage = text.percent(plans.share_of_parameters([row for row in rows if row.format is not None], rows))
    bits = text.decimals(8 * nbytes / numel, 2)
    out.prose(f"{text.size(nbytes)}, {bits} bits per weight, coverage {coverage} of {numel:,} parameters.")
    if fallbacks := plans.fallbacks(rows):
        out.prose(f"{fallbacks}.", style="yellow")
