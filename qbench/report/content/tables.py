"""The columns of the comparison, declared once for every view, and one model's cells under them as text."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter

from qbench.report import text
from qbench.report.content import plans
from qbench.report.content.fronts import SIZE, Front
from qbench.report.content.runtimes import large_gap, outside_runtimes
from qbench.report.content.summary import standings
from qbench.report.content.tasks import Task, find_tasks
from qbench.stats.choices import ANSWER_KL
from qbench.stats.intervals import exact
from qbench.stats.metrics import (
    FILE_METRIC,
    MEMORY_METRIC,
    MODEL_MEMORY_METRIC,
    NOISE_FLOOR_METRIC,
    RESERVED_METRIC,
    RUNTIME_METRIC,
)
from qbench.stats.parts import POSITION_RANGES, part_of
from qbench.stats.spec import Detail, MetricSpec
from qbench.stats.table import SPECS, names_of, percentile
from qbench.store.results import BASELINE, Cell, Metric

_OVERVIEW, _BRIEF, _FULL = Detail
MISSING = "n/a"
_OVERVIEW_TASKS = 3
_NO_FILE = "It has no file, so this is the size of its weights alone"


@dataclass(frozen=True)
class Column:
    title: str
    read: Callable[[Cell], Metric | str | None]
    show: Callable[[float], str] | None = None  # None: the column holds words
    detail: Detail = _FULL
    decisive: bool = False  # its interval is shown even where room is short
    overview_title: str | None = None
    key: str | None = None
    attached: bool = False  # a table is not split between this column and the one before, if that can be helped


@dataclass(frozen=True)
class Group:
    title: str
    columns: list[Column]


def column_groups(cells: list[Cell]) -> list[Group]:
    """The columns that one model's cells fill, by subject. One that no cell stores is left out."""
    tasks = find_tasks(cells)
    speed = [group for group in _speed_groups(cells) if _stored(group, cells).columns]
    groups = [
        Group("Size", _size_columns(cells)),
        Group("Fidelity", _fidelity_columns(cells)),
        *_part_groups(cells),
        Group("Server", _server_columns(cells)),
        Group("Runtime check", _runtime_columns(cells)),
        Group("KL percentiles", _percentile_columns(cells)),
        *(_task_group(task) for task in tasks if task.scores),
        *speed,
    ]
    if paths := kernel_paths(cells):
        # A path that all share is named above the tables.
        (speed or groups)[0].columns.append(Column("kernel", _kernel, detail=_BRIEF if paths[1:] else _FULL))
    claimed = {column.key for group in groups for column in group.columns}.union(*(task.keys for task in tasks))
    others = dict.fromkeys(key for cell in cells for key in cell.metrics if key not in claimed)
    groups.append(Group("Other figures", [_metric(key, key, text.significant, _BRIEF) for key in others]))
    return [kept for group in groups if (kept := _stored(group, cells)).columns]


def kernel_paths(cells: list[Cell]) -> list[str]:
    return list(dict.fromkeys(path for cell in cells for path in cell.kernels.values()))


def share_of_checkpoint(cell: Cell, size: str = SIZE.key) -> Metric | None:
    nbytes = cell.value(size)
    return Metric(value=nbytes / cell.checkpoint_bytes) if nbytes is not None and cell.checkpoint_bytes else None


def _stored(group: Group, cells: list[Cell]) -> Group:
    return replace(group, columns=[c for c in group.columns if any(c.read(cell) is not None for cell in cells)])


def _metric(key: str, title: str, show: Callable[[float], str], detail: Detail = _FULL) -> Column:
    return Column(title, lambda cell: cell.metrics.get(key), show, detail, key=key)


def _built_in(table: str, suffix: str = "", more: Iterable[MetricSpec] = ()) -> dict[str, Column]:
    """The columns of the metrics that are placed in a table, by name and in order. `suffix` names a batch size."""
    placed = [(spec.place, spec) for spec in (*SPECS.values(), *more) if spec.place and spec.place.table == table]
    columns = {}
    for place, spec in sorted(placed, key=lambda pair: pair[0].position):
        detail = max(place.detail, _BRIEF) if suffix else place.detail
        column = _metric(spec.name + suffix, spec.heading or spec.name, text.number_format(spec.number_format), detail)
        decisive = spec.name in ("kl", "kl_topk") or (spec.is_speedup and place.detail is _OVERVIEW)
        columns[spec.name] = replace(column, decisive=decisive)
    return columns


def _with_others(columns: dict[str, Column], after: dict[str, list[Column]]) -> list[Column]:
    """The metrics' columns, each followed by those that `after` lists under its name."""
    return [one for name, column in columns.items() for one in (column, *after.get(name, ()))]


def _or_blank(column: Column) -> Column:
    """A column that is blank, not "n/a", in the cells to which its metric does not apply."""
    return replace(column, read=lambda cell: column.read(cell) or "")


def _size_columns(cells: list[Cell]) -> list[Column]:
    figures = _built_in("size")
    if files := [cell.scheme for cell in cells if FILE_METRIC in cell.metrics]:
        detail = _BRIEF if files == [BASELINE] else _OVERVIEW
        figures[FILE_METRIC] = replace(_or_blank(figures[FILE_METRIC]), detail=detail)
    heads = any(cell.head not in (None, cell.dtype, cell.float_dtype) for cell in cells)
    words = [Column("method", _method, detail=_BRIEF)] if any(map(_method, cells)) else []
    words.append(Column("head", lambda cell: cell.head if cell.generates or heads else None, detail=_OVERVIEW))
    if any(cell.activations for cell in cells):
        words.append(Column("activations", lambda cell: cell.activations or cell.dtype, detail=_OVERVIEW))
    if any(cell.kv_cache for cell in cells):
        words.append(Column("KV cache", attrgetter("cache_format"), detail=_OVERVIEW))
    if len({cell.dtype for cell in cells if cell.dtype}) > 1:
        words.insert(1, Column("dtype", attrgetter("dtype"), detail=_OVERVIEW))
    if outside_runtimes(cells):
        words.insert(0, Column("runtime", attrgetter("runtime"), detail=_OVERVIEW))
    fell_back = any(row.fell_back for cell in cells for row in cell.plan)
    after = {
        FILE_METRIC: [Column("of checkpoint", share_of_checkpoint, text.percent, _BRIEF)],
        "coverage": [Column("fallbacks", _fallbacks, detail=_BRIEF)] * fell_back + [Column("packed tensors", _formats)],
    }
    return words + _with_others(figures, after)


def _fidelity_columns(cells: list[Cell]) -> list[Column]:
    figures = _built_in("fidelity")
    if any(NOISE_FLOOR_METRIC in cell.metrics for cell in cells):
        figures[NOISE_FLOOR_METRIC] = _or_blank(figures[NOISE_FLOOR_METRIC])
    stopped = any(cell.samples.fidelity and cell.samples.fidelity.stopped_early for cell in cells)
    tokens = Column(
        "tokens", lambda cell: exact(cell.protocol.get("fidelity", {}).get("tokens")), "{:,.0f}".format, _BRIEF
    )
    return _with_others(figures, {"kl": [tokens] * stopped})


def _ranked(columns: list[Column], front: Front) -> list[Column]:
    """The overview's columns, led by the size that is ranked, and with the front's marks after the quality."""
    size, marks = front.against, standings(front)

    def nbytes(cell: Cell) -> Metric | None:
        value = cell.value(key := size.key_in(cell))
        return cell.metrics.get(key) if value is None or key == size.key else Metric(value=value, reason=_NO_FILE)

    kept = [one for one in columns if one.key not in (SIZE.key, FILE_METRIC)]
    after = next((place + 1 for place, one in enumerate(kept) if one.key == front.quality.key), len(kept))
    mark = Column("on the front", lambda cell: marks.get(cell.id, ""), attached=True)
    return [Column(size.name, nbytes, text.size, decisive=True), *kept[:after], mark, *kept[after:]]


def _part_groups(cells: list[Cell]) -> list[Group]:
    keys = {key: part for cell in cells for key in cell.metrics if (part := part_of(key)) is not None}
    columns = [(part in POSITION_RANGES, _metric(key, part, text.significant, _BRIEF)) for key, part in keys.items()]
    titles = {False: "KL by category", True: "KL by position in the context"}
    return [Group(title, [one for kind, one in columns if kind == is_range]) for is_range, title in titles.items()]


def _server_columns(cells: list[Cell]) -> list[Column]:
    return [_or_blank(one) for one in _built_in("server").values() if any(one.key in cell.metrics for cell in cells)]


def _runtime_columns(cells: list[Cell]) -> list[Column]:
    if not any(RUNTIME_METRIC in cell.metrics for cell in cells):
        return []
    gap = Column("gap", lambda cell: "LARGE" if large_gap(cell) else "", detail=_OVERVIEW, attached=True)
    return [*map(_or_blank, _built_in("runtime").values()), *([gap] if any(map(large_gap, cells)) else [])]


def _percentile_columns(cells: list[Cell]) -> list[Column]:
    stored = any(name in cell.metrics for name in names_of("percentiles") for cell in cells)
    return list(_built_in("percentiles", more=[percentile("kl_p99", 99)]).values()) if stored else []


def _task_group(task: Task) -> Group:
    columns = []
    for score in task.headline_first:
        key, heading, (show, show_change) = f"{task.name}.{score}", task.heading(score), task.formats(score)
        unit = f" ({unit})" if score in task.declared and (unit := task.declared[score].unit) else ""
        value = _metric(key, heading + unit, show, _OVERVIEW if score == task.headline else _BRIEF)
        columns += [
            replace(value, overview_title=f"{task.name} {value.title}"),
            replace(_metric(f"{key}.delta", f"{heading} change", show_change, _BRIEF), decisive=True, attached=True),
            _metric(f"{key}.recovery", f"{heading} kept", text.percent),
        ]
        if score == task.headline:
            columns.append(_metric(f"{task.name}.flips", "flips", text.percent, _BRIEF))
    if ANSWER_KL in task.scores:
        columns.append(
            replace(_metric(f"{task.name}.{ANSWER_KL}", "answer KL", text.significant, _BRIEF), decisive=True)
        )
    return Group(f"{'Measurement' if task.declared else 'Task'} {task.name}", columns)


def _speed_groups(cells: list[Cell]) -> list[Group]:
    first = next((cell.samples.speed[0].batch for cell in cells if cell.samples.speed), None)
    suffixes = {key.rpartition("@")[2] for cell in cells for key in cell.metrics if "@" in key and "." not in key}
    groups = [Group("Speed and memory" + ("" if first is None else f", batch {first}"), _speed_columns("", cells))]
    for batch in sorted(filter(str.isdecimal, suffixes), key=int):
        groups.append(Group(f"Speed and memory, batch {batch}", _speed_columns(f"@{batch}", cells)))
    return groups


def _against(speedup: str | None, cell: Cell) -> str:
    return "" if cell.value(speedup or "") is None else cell.timed_against


def _speed_columns(suffix: str, cells: list[Cell]) -> list[Column]:
    figures, stored = _built_in("speed", suffix), {key for cell in cells for key in cell.metrics}
    # Beside each speed-up, so that no table shows two runtimes' as if they were alike.
    after = {
        name: [Column("against", partial(_against, column.key), detail=column.detail, attached=True)]
        for name, column in figures.items()
        if SPECS[name].is_speedup and any(cell.has_own_backend and column.key in cell.metrics for cell in cells)
    }
    loops = {_loop(cell) for cell in cells if not cell.other_runtime and cell.samples.speed}
    if f"decode_tps{suffix}" in stored and len(loops) > 1:
        loop = Column("loop", _loop, detail=figures["decode_speedup"].detail, attached=True)
        after.setdefault("decode_speedup", []).append(loop)
    if unit := next((speed.unit for cell in cells for speed in cell.samples.speed if speed.unit), None):
        figures["items_per_second"] = replace(figures["items_per_second"], title=f"{unit} a second")
    if any(cell.is_served for cell in cells):  # which has no speed-up
        figures |= {
            name: replace(figures[name], detail=_BRIEF if suffix else _OVERVIEW) for name in ("decode_tps", "ttft_ms")
        }
    if RESERVED_METRIC + suffix in stored:
        figures[MEMORY_METRIC] = replace(figures[MEMORY_METRIC], title="peak allocated")
    if MODEL_MEMORY_METRIC + suffix not in stored:  # older results have only the peak
        figures[MEMORY_METRIC] = replace(figures[MEMORY_METRIC], detail=figures[MODEL_MEMORY_METRIC].detail)
    return _with_others(figures, after)


def _method(cell: Cell) -> str:
    return str(cell.protocol.get("scheme", {}).get("method") or "")


def _loop(cell: Cell) -> str | None:
    return cell.samples.speed[0].loop if cell.samples.speed else None


def _fallbacks(cell: Cell) -> str | None:
    if not cell.plan:
        return None
    fell = plans.fell_back(cell.plan)
    return f"{len(fell)} ({text.percent(plans.share_of_parameters(fell, cell.plan))})" if fell else "none"


def _formats(cell: Cell) -> str | None:
    if not cell.plan:
        return None
    packed = plans.by_format([row for row in cell.plan if row.format is not None])
    return ", ".join(f"{len(rows)} {name}" for name, rows in packed.items()) or "none"


def _kernel(cell: Cell) -> str | None:
    if not cell.kernels:
        return "float" if cell.scheme == BASELINE and cell.metrics else None
    return " + ".join(dict.fromkeys(cell.kernels.values()))


@dataclass(frozen=True)
class Entry:
    text: str
    interval: str = ""
    footnote: int | None = None  # says why the figure, or its interval, is missing

    @property
    def marked(self) -> str:
        return self.text if self.footnote is None else f"{self.text} ({self.footnote})"


@dataclass(frozen=True)
class FilledColumn:
    title: str
    numeric: bool
    entries: list[Entry]  # one for each cell
    attached: bool


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[FilledColumn]


class Comparison:
    """The tables of one model. They share their rows and their footnotes."""

    def __init__(self, cells: list[Cell], ranking: Front | None = None) -> None:
        """With a `ranking`, the overview has its one size, and marks its front."""
        self.cells, self._groups, self._tasks = cells, column_groups(cells), find_tasks(cells)
        self._main = [one for group in self._groups for one in group.columns if one.detail is _OVERVIEW]
        self._main = _ranked(self._main, ranking) if ranking else self._main
        self.footnotes: list[str] = []

    def overview(self, without: Iterable[str] = ()) -> Table:
        """The main columns side by side. `without` names some to leave out, by their metric or else their title."""
        crowded_out = {key for task in [t for t in self._tasks if t.scores][_OVERVIEW_TASKS:] for key in task.keys}
        crowded_out.update(without)
        columns = [
            replace(self._fill(column, column.decisive), title=column.overview_title or column.title)
            for column in self._main
            if (column.key or column.title) not in crowded_out
        ]
        return Table("Overview", columns)

    def tables(self, detail: Detail = Detail.FULL) -> list[Table]:
        """A table for each subject. Below `Detail.FULL`, only the decisive columns keep their intervals."""
        shown = ((group.title, [one for one in group.columns if one.detail <= detail]) for group in self._groups)
        return [Table(name, [self._fill(c, c.decisive or detail is _FULL) for c in own]) for name, own in shown if own]

    def _fill(self, column: Column, with_interval: bool) -> FilledColumn:
        entries = [self._entry(column, cell, with_interval) for cell in self.cells]
        return FilledColumn(column.title, column.show is not None, entries, column.attached)

    def _entry(self, column: Column, cell: Cell, with_interval: bool) -> Entry:
        found = column.read(cell)
        if isinstance(found, str):
            return Entry(found)
        if found is None or found.value is None or column.show is None:
            reason = self._why_missing(column, cell, None if found is None else found.reason)
            return Entry(MISSING, footnote=self._footnote(reason))
        if not with_interval:
            return Entry(column.show(found.value))
        if found.low is None or found.high is None:
            return Entry(column.show(found.value), footnote=self._footnote(found.reason) if found.reason else None)
        interval = "" if found.low == found.high else f"[{column.show(found.low)}, {column.show(found.high)}]"
        return Entry(column.show(found.value), interval)

    def _why_missing(self, column: Column, cell: Cell, reason: str | None) -> str:
        for task in self._tasks:
            if column.key in task.keys and task.skip_reason(cell):
                return f"the task {task.name} has no result for this cell; the notes say why"
        if reason:
            return reason
        return "not recorded" if cell.status == "passed" else "not measured: the cell did not pass"

    def _footnote(self, reason: str) -> int:
        note = text.sentence(reason)
        if note not in self.footnotes:
            self.footnotes.append(note)
        return self.footnotes.index(note) + 1


def row_label(cell: Cell) -> str:
    """Every table names the status beside the scheme, so that no figure of a failed cell is read without it."""
    return cell.scheme if cell.status == "passed" else f"{cell.scheme} ({cell.status.upper()})"
