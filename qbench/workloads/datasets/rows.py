"""One split of a data set, whichever way it is stored."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import datasets

from qbench.data.records import Record
from qbench.workloads.datasets.local_data import known_splits, records_in


class Rows(Protocol):
    """One split of a data set, whichever way it is stored."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Record]: ...

    def take(self, indices: Sequence[int]) -> Iterator[Record]:
        """The rows at the indices, which are in rising order."""

    def class_names(self, column: str) -> list[str] | None:
        """What the numbers in a column stand for, where the data set says."""


class FileRows:
    """The rows of CSV, JSON or text files, which are read only as far as rows are asked for."""

    def __init__(self, splits: Mapping[str, list[Path]], spec: str, column: str) -> None:
        self._splits, self._column = splits, column
        names = known_splits(splits, spec)
        self._parts: list[tuple[str, int, int | None]] = [(name, 0, None) for name in names]
        if "[" in spec:
            lengths = {name: sum(1 for _ in records_in(splits[name], column)) for name in names}
            parts = datasets.ReadInstruction.from_spec(spec).to_absolute(lengths)
            self._parts = [(part.splitname, part.from_ or 0, part.to) for part in parts]

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Record]:
        for name, start, stop in self._parts:
            yield from itertools.islice(records_in(self._splits[name], self._column), start, stop)

    def take(self, indices: Sequence[int]) -> Iterator[Record]:
        wanted, needed = set(indices), itertools.islice(self, max(indices, default=-1) + 1)
        return (record for index, record in enumerate(needed) if index in wanted)

    def class_names(self, column: str) -> None:
        return None

    @cached_property
    def _length(self) -> int:
        return sum(1 for _ in iter(self))


class LibraryRows:
    """Rows that the `datasets` library has loaded. An image is left as its file."""

    def __init__(self, rows: Any, name: str) -> None:
        for column, feature in (rows.features or {}).items():
            if isinstance(feature, datasets.Image | datasets.Audio):
                rows = rows.cast_column(column, type(feature)(decode=False))
        self._rows, self._name = rows, name

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Record]:
        return (Record(f"{self._name}: row {number}", row) for number, row in enumerate(self._rows, 1))

    def take(self, indices: Sequence[int]) -> Iterator[Record]:
        return (Record(f"{self._name}: row {index + 1}", self._rows[index]) for index in indices)

    def class_names(self, column: str) -> list[str] | None:
        feature = self._rows.features[column]
        return getattr(getattr(feature, "feature", feature), "names", None)
