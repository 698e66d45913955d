"""A table of text that a terminal and a page both show."""

from collections.abc import Sequence
from typing import NamedTuple


class Listing(NamedTuple):
    title: str
    head: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[int] = ()  # the columns that are flush right
