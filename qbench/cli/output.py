"""What every command puts out: its exit code, and plain lines and columns. It is quick to import."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum

from qbench.report import text
from qbench.report.text import Listing

_WIDEST_COLUMN = 64


class Exit(IntEnum):
    """The same as pytest's."""

    PASSED = 0
    FAILED = 1
    INTERRUPTED = 2
    INTERNAL_ERROR = 3
    USAGE = 4
    NOTHING_SELECTED = 5


def print_lines(lines: Iterable[str]) -> None:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    for line in lines:
        print(text.visible(line))
    sys.stdout.flush()


def listing_lines(listing: Listing) -> list[str]:
    """Returns an empty line, the title and the table, or nothing if it has no rows."""
    return ["", listing.title, *aligned([listing.head, *listing.rows], listing.numeric)] if listing.rows else []


def aligned(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> Iterator[str]:
    """Yields the rows as lines of columns. Those whose indices are in `right` are flush right."""
    shown = [[text.visible(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*shown, strict=True)]
    for row in shown:
        cells = (cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(row))
        yield "  ".join(cells).rstrip()
