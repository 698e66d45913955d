"""Data sets in local files. The `datasets` library says which files make up each split, and qbench reads their rows."""

import dataclasses
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import datasets
import pandas as pd
from datasets.data_files import SPLIT_KEYWORDS
from PIL import Image

from qbench.data.records import BOOLEANS, Record, is_readable, read_records
from qbench.data.sources import files_under
from qbench.store.cache import digest
from qbench_quantizers.common.atomic import atomic_file

_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(chain(*SPLIT_KEYWORDS.values()))})(?![a-z])", re.IGNORECASE)
# A reader's other settings, such as `column_names` or `field`, say how its files are laid out.
_NOT_LAYOUT = {"name", "version", "description", "data_dir", "data_files"}
_NO_NUMBER = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None")


def in_lower_case(folder: Path, links: Path) -> Path:
    """The folder, or else links to its files in which `Test.CSV` is `test.csv`: the library knows no other spelling."""
    names = {file: _lowered(file.relative_to(folder)) for file in files_under(folder)}
    card = folder / "README.md"
    names_its_files = card.is_file() and b"data_files" in card.read_bytes()
    if names_its_files or len(set(names.values())) < len(names):
        return folder
    if all(folder / name == file for file, name in names.items()):
        return folder
    for file, name in names.items():
        (link := links / folder.name / name).parent.mkdir(parents=True, exist_ok=True)
        if not link.is_symlink():
            link.symlink_to(file.absolute())
    return links / folder.name


def _lowered(name: Path) -> Path:
    """The path with its suffix and its split's name in lower case. Deeper folders are classes, and keep theirs."""
    first, *rest = name.with_suffix(name.suffix if _is_image(name) else name.suffix.lower()).parts
    first = _SPLIT_WORD.sub(lambda word: word[0].lower(), first)
    if rest and not _is_image(name):
        rest[-1] = _SPLIT_WORD.sub(lambda word: word[0].lower(), rest[-1])
    return Path(first, *rest)


def _is_image(name: Path) -> bool:
    return name.suffix.lower() in Image.registered_extensions()


def own_settings(builder: Any) -> dict[str, Any]:
    """The settings of the library's reader that a data set's card or a task changed."""
    config, usual = builder.config, type(builder.config)()
    names = {field.name for field in dataclasses.fields(config)} - _NOT_LAYOUT
    return {name: getattr(config, name) for name in sorted(names) if getattr(config, name) != getattr(usual, name)}


def table_defaults(builder: Any) -> dict[str, Any]:
    """The reader's settings for CSV files that the library reads.

    Left alone, pandas takes the texts "NA" and "null" for missing values, and shifts rows that end in a comma.
    """
    if builder.name != "csv":
        return {}
    missing: Any = [""]
    if features := builder.info.features:  # in a column of numbers, "NA" is no text
        is_text = {name: "string" in str(getattr(one, "dtype", "")) for name, one in features.items()}
        missing = {name: [""] if text else list(_NO_NUMBER) for name, text in is_text.items()}
    defaults = {"keep_default_na": False, "na_values": missing, "index_col": False}
    return {name: value for name, value in defaults.items() if name not in own_settings(builder)}


def plain_files(builder: Any, links: Path) -> dict[str, list[Path]] | None:
    """Each split's files, where `read_records` can read them all and nothing says to read them otherwise."""
    config = builder.config
    if builder.name not in ("csv", "json", "text") or builder.info.features is not None:
        return None
    if own_settings(builder).keys() - {"sep", "delimiter"} or getattr(config, "sep", ",") not in (",", ";", "\t"):
        return None
    splits = {str(split): [Path(name) for name in names] for split, names in config.data_files.items()}
    if not all(is_readable(file) and file.is_file() for files in splits.values() for file in files):
        return None
    return {
        split: [file.readlink() if file.is_relative_to(links) else file for file in files]
        for split, files in splits.items()
    }


def records_in(files: Iterable[Path], column: str | None = None) -> Iterator[Record]:
    for file in files:
        yield from read_records(file, *filter(None, [column]))


def clean_copies(splits: Mapping[str, list[Path]], folder: Path) -> tuple[str, dict[str, str]]:
    """The reader and the `data_files` with which the library gets the rows that qbench reads.

    A column whose name has capitals can also be called by its name in lower case.
    """
    is_typed = all(next(records_in(files)).is_typed for files in splits.values())
    name = digest({split: list(map(str, files)) for split, files in splits.items()})
    reader = "json" if is_typed else "parquet"
    copies = {split: folder / f"{name}-{index}.{reader}" for index, split in enumerate(splits)}
    if all(copy.is_file() for copy in copies.values()):
        return reader, {split: str(copy) for split, copy in copies.items()}
    rows = {split: map(_with_lower_names, records_in(files)) for split, files in splits.items()}
    if not is_typed:  # a column has one type in all splits
        table = pd.concat({split: pd.DataFrame(list(part), dtype=object) for split, part in rows.items()}).apply(_typed)
    for split, copy in copies.items():
        with atomic_file(copy) as scratch, scratch.open("wb") as file:
            if is_typed:
                file.writelines(f"{json.dumps(row)}\n".encode() for row in rows[split])
            else:
                table.loc[split].to_parquet(file, index=False)
    return reader, {split: str(copy) for split, copy in copies.items()}


def _with_lower_names(record: Record) -> dict[str, Any]:
    values = record.values
    return values | {name.lower(): one for name, one in values.items() if name.lower() not in values}


def _typed(cells: Any) -> Any:
    """The column as numbers or truth values if every cell is one, or else as text. Only an empty cell is missing."""
    filled = cells.dropna().astype(str).str.strip().str.lower()
    if len(filled) and filled.isin(BOOLEANS).all():
        return filled.map(BOOLEANS).astype("boolean").reindex(cells.index)
    with suppress(ValueError):
        if len(filled) and filled.str.contains(r"\d").all():
            return pd.to_numeric(filled, dtype_backend="numpy_nullable").reindex(cells.index)
    return cells.fillna("")


def known_splits(names: Iterable[str], spec: str | None) -> list[str]:
    """The splits that an expression such as "train[:10%]+test" takes from."""
    names = list(names)
    if spec is None or spec == str(datasets.Split.ALL):
        return names
    wanted = [part.partition("[")[0].strip() for part in spec.split("+")]
    if unknown := next((name for name in wanted if name not in names), None):
        raise ValueError(f'Unknown split "{unknown}". Should be one of {names}.')
    return list(dict.fromkeys(wanted))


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
