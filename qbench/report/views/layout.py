"""What a page without a script cannot work out for itself: its table of contents, and where to split a table."""

import re
from typing import NamedTuple

from markupsafe import Markup
from rich.cells import cell_len

from qbench.report.content.tables import FilledColumn, Table
from qbench.store.results import Cell

_HEADING = re.compile(r"<h2>(.*?)</h2>", re.DOTALL)
# In pixels, as report.css lays a table out in a window of 1280 with a scroll bar, in a wide font (DejaVu Sans).
_ROOM, _PADDING = 1217, 12
_TITLE, _FIGURE, _INTERVAL, _NAME = 14.2, 13.5, 11.5, 15.3  # font sizes; bold counts as larger
_EMS = dict.fromkeys(" .,:ilj", 0.32) | dict.fromkeys("[]()-ftr", 0.4) | dict.fromkeys("mwMW%=+", 0.95)  # else 0.64
_LONG_WORDS, _LONG_NAME = 30, 20  # characters, beyond which report.html lets them wrap


class Contents(NamedTuple):
    body: Markup
    links: list[tuple[str, Markup]]  # an id, and the heading that has it


def contents(body: Markup) -> Contents:
    """The page's body with an id on each main heading, and those headings. Users' text in it is already escaped."""
    links: list[tuple[str, Markup]] = []

    def link(heading: re.Match[str]) -> str:
        links.append((f"part-{len(links) + 1}", Markup(re.sub("<[^>]*>", "", heading[1]))))
        return f'<h2 id="{links[-1][0]}">{heading[1]}</h2>'

    return Contents(Markup(_HEADING.sub(link, str(body))), links)


def table_parts(table: Table, cells: list[Cell]) -> list[Table]:
    """The table, in as many parts as it takes for a laptop to show every column. Each repeats the schemes' names."""
    names = [cell.scheme[:_LONG_NAME] + f"   {cell.status}" * (cell.status != "passed") for cell in cells]
    room = _ROOM - _PADDING - _NAME * max(map(_ems, names), default=0)
    blocks: list[list[FilledColumn]] = []
    for column in table.columns:
        if column.attached and blocks:
            blocks[-1].append(column)
        else:
            blocks.append([column])
    total = sum(map(_least_width, table.columns))
    even = total / -(-total // room) if total else 0  # so that no part is left with one column
    parts: list[list[FilledColumn]] = [[]]
    for block in blocks:
        used = sum(map(_least_width, parts[-1]))
        if parts[-1] and (used >= even or used + sum(map(_least_width, block)) > room):
            parts.append([])
        parts[-1] += block
    return [Table(table.title + ", continued" * bool(number), part) for number, part in enumerate(parts)]


def _least_width(column: FilledColumn) -> float:
    """With its title wrapped at each space."""
    widths = [_TITLE * _ems(word) for word in column.title.split(" ")]
    for entry in column.entries:
        widths += [_FIGURE * _ems(entry.marked[:_LONG_WORDS]), _INTERVAL * _ems(entry.interval)]
    return max(widths) + _PADDING + (0 if column.numeric else 8)


def _ems(words: str) -> float:
    return sum(_EMS.get(char, 0.64 * cell_len(char)) for char in words)
