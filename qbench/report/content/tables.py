"""One model's cells under the columns, as text that any view can lay out."""

from dataclasses import dataclass, replace

from qbench.report import text
from qbench.report.content.columns import Column, column_groups
from qbench.report.content.tasks import find_tasks
from qbench.stats.spec import Detail
from qbench.store.results import Cell

MISSING = "n/a"
_OVERVIEW_TASKS = 3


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

    def __init__(self, cells: list[Cell]) -> None:
        self.cells, self._groups, self._tasks = cells, column_groups(cells), find_tasks(cells)
        self.footnotes: list[str] = []

    def overview(self) -> Table:
        """The main columns side by side."""
        crowded_out = {key for task in [t for t in self._tasks if t.scores][_OVERVIEW_TASKS:] for key in task.keys}
        columns = [
            replace(self._fill(column, column.decisive), title=column.overview_title or column.title)
            for group in self._groups
            for column in group.columns
            if column.detail is Detail.OVERVIEW and column.key not in crowded_out
        ]
        return Table("Overview", columns)

    def tables(self, detail: Detail = Detail.FULL) -> list[Table]:
        """A table for each subject. Below `Detail.FULL`, only the decisive columns keep their intervals."""
        tables = [
            Table(
                group.title,
                [self._fill(c, c.decisive or detail is Detail.FULL) for c in group.columns if c.detail <= detail],
            )
            for group in self._groups
        ]
        return [table for table in tables if table.columns]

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
