"""Plain lines and columns, for commands that list a file."""

import sys
from collections.abc import Iterable, Iterator, Sequence

from qbench.report import text
from qbench.report.listing import Listing

_WIDEST_COLUMN = 64


def print_lines(lines: Iterable[str]) -> None:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    for line in lines:
        print(text.visible(line))
    sys.stdout.flush()


def listing_lines(listing: Listing) -> list[str]:
    """After an empty line and its title. Nothing if it has no rows."""
    return ["", listing.title, *aligned([listing.head, *listing.rows], listing.numeric)] if listing.rows else []


def aligned(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> Iterator[str]:
    """The rows as lines of columns. Those whose indices are in `right` are flush right."""
    shown = [[text.visible(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*shown, strict=True)]
    for row in shown:
        cells = (cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(row))
        yield "  ".join(cells).rstrip()
