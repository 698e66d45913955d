"""Reads the rows of CSV, JSON and text files as people save them, one at a time and each with its place."""

import csv
import itertools
import json
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from qbench.store.files import read_lines
from qbench_quantizers.common.errors import QbenchError, did_you_mean

BOOLEANS = {"false": False, "true": True}  # as files spell them, in lower case
_DELIMITERS = ",\t;|"
_UNDELIMITED = "\x1f"  # no text holds it, so each row is one cell
_TITLE_LINES, _SAMPLE_ROWS = 10, 1000
_QUOTING = "Put a text that holds the separator, a quote or a line break in quotes, and double the quotes within it."

csv.field_size_limit(sys.maxsize)  # a cell may be a whole document


class Record(NamedTuple):
    place: str  # such as "test.csv: line 3"
    values: dict[str, Any]
    is_typed: bool = True  # in a CSV file a number is text too, and an empty cell is None

    def get(self, column: str) -> Any:
        name = matching_name(column, self.values)
        return None if name is None else self.values[name]


def matching_name(wanted: str, names: Iterable[str]) -> str | None:
    """The name itself, or else the one that differs from it only in letter case or the spaces around it."""
    alike = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    if wanted in alike:
        return wanted
    if len(alike) > 1:
        raise QbenchError(f'both "{alike[0]}" and "{alike[1]}" could be the column "{wanted}". Rename one.')
    return alike[0] if alike else None


def require_column(wanted: str, names: list[str], key: str, place: str) -> str:
    """Returns the column's name as `names` spell it. `key` is the suite's key that chooses the column."""
    if (name := matching_name(wanted, names)) is None:
        hint, listed = did_you_mean(wanted, names), ", ".join(names)[:300]
        raise QbenchError(f'no column "{wanted}" in {place}.{hint} The columns are {listed}. Name one with `{key}`.')
    return name


def is_readable(path: Path) -> bool:
    return path.suffix.lower() in _READERS


def read_records(path: Path, *columns: str) -> Iterator[Record]:
    """Yields a file's rows. It should have one of `columns`, which tells a header from a title above it."""
    is_empty = True
    for record in _READERS[path.suffix.lower()](path, columns):
        is_empty = False
        yield record._replace(values=_composed(record.values))
    if is_empty:
        raise QbenchError(f"{path} has no rows. Fill it, or remove it.")


def _composed(value: Any) -> Any:
    if isinstance(value, dict):
        return {_composed(key): _composed(one) for key, one in value.items()}
    if isinstance(value, list):
        return [_composed(one) for one in value]
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def _text_records(path: Path, _columns: Sequence[str]) -> Iterator[Record]:
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            yield Record(f"{path}: line {number}", {"text": line.removesuffix("\n")})


def _json_records(path: Path, _columns: Sequence[str]) -> Iterator[Record]:
    """Yields the rows of a file that holds a value on each line, or one list of them, whatever its suffix."""
    lines = ((number, line) for number, line in enumerate(read_lines(path), 1) if line.strip())
    if (first := next(lines, None)) is None:
        return
    opening = first[1].strip()
    if opening.startswith("[") or opening == "{" or (path.suffix.lower() == ".json" and opening[-1] in "[{"):
        document = _parsed("".join(read_lines(path)), path, 1)
        rows = enumerate(document if isinstance(document, list) else [document], 1)
        placed = ((f"{path}: record {number}", row) for number, row in rows)
    else:
        numbered = itertools.chain([first], lines)
        placed = ((f"{path}: line {number}", _parsed(line.rstrip(", \t\n"), path, number)) for number, line in numbered)
    for place, row in placed:
        if not isinstance(row, dict | str):
            raise QbenchError(f'{place} is no object. Write each row as {{"text": "..."}}.')
        yield Record(place, row if isinstance(row, dict) else {"text": row})


def _parsed(text: str, path: Path, first_line: int) -> Any:
    try:
        value = json.loads(text.lstrip("\ufeff"), strict=False)  # files that were joined keep their byte-order marks
        if "\\ud" in text.lower():
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        line, cause = first_line + error.lineno - 1, f"{error.msg} (column {error.colno})"
    except UnicodeEncodeError:
        line, cause = first_line, "an escape such as \\ud83d is only half of a character"
    except (ValueError, RecursionError) as error:
        line, cause = first_line, str(error)
    else:
        return value
    raise QbenchError(f"{path}: line {line} is not valid JSON: {cause}. Mend it, or remove it.")


class _Layout(NamedTuple):
    skipped: int  # the lines above the header
    delimiter: str
    is_spaced: bool = False  # a space follows each delimiter
    is_quoted: bool = True


def _table_records(path: Path, columns: Sequence[str]) -> Iterator[Record]:
    rows = _rows(path, _layout(path, columns))
    if (first := next(rows, None)) is None:
        return
    header = [name.strip() for name in first[1]]
    while not header[-1]:
        header.pop()
    if twice := next((name for name in header if name and header.count(name) > 1), None):
        raise QbenchError(f'{path}: line {first[0]} names the column "{twice}" twice. Rename one.')
    names = [name or f"Unnamed: {index}" for index, name in enumerate(header)]  # as pandas names them
    # Some programs leave out a row's last cells where they are empty. A lone cell is more likely a stray line.
    needed = [header.index(name) + 1 for column in columns if (name := matching_name(column, header))]
    fewest = max(*needed, 2) if needed else len(header)
    for number, cells in rows:
        place = f"{path}: line {number}"
        if len(cells) < min(fewest, len(header)) or any(cell.strip() for cell in cells[len(header) :]):
            count = f"{len(cells)} cell{'s' * (len(cells) > 1)}"
            raise QbenchError(f"{place} has {count}, and the header has {len(header)}. {_QUOTING}")
        if len(header) == 1 or [cell.strip().lstrip("\ufeff") for cell in cells[: len(header)]] != header:
            values = dict.fromkeys(names) | {name: cell or None for name, cell in zip(names, cells, strict=False)}
            yield Record(place, values, is_typed=False)


def _rows(path: Path, layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows that are not blank, each with the line on which it starts."""
    reader = csv.reader(
        itertools.islice(read_lines(path), layout.skipped, None),
        delimiter=layout.delimiter,
        skipinitialspace=layout.is_spaced,
        quoting=csv.QUOTE_MINIMAL if layout.is_quoted else csv.QUOTE_NONE,
        strict=True,
    )
    start = layout.skipped + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield start, cells
            start = layout.skipped + reader.line_num + 1
    except csv.Error:
        raise QbenchError(
            f"{path}: line {start} has a quote that does not close at its cell's end. {_QUOTING}"
        ) from None


def _layout(path: Path, columns: Sequence[str]) -> _Layout:
    """Finds the header, and from it the delimiter. Rows of prose, which are full of commas, mislead `csv.Sniffer`."""
    headers = []
    for number, line in enumerate(itertools.islice(read_lines(path), _TITLE_LINES)):
        if line.strip(f' \n"{_DELIMITERS}') and not line.lower().startswith("sep="):  # Excel's hint
            cells = {one: next(csv.reader([line], delimiter=one, skipinitialspace=True)) for one in _DELIMITERS}
            for delimiter in sorted(cells, key=lambda one: -len(cells[one])):
                headers.append((_Layout(number, delimiter, f"{delimiter} " in line), cells[delimiter]))
    if not headers:
        return _Layout(0, ",")
    likely = (one for one in headers if any(matching_name(column, one[1]) for column in columns))
    layout, names = next(likely, headers[0])
    if len(names) == 1:
        lines = itertools.islice(read_lines(path), layout.skipped + 1, _SAMPLE_ROWS)
        ends = {line.rstrip("\n")[-1] for line in lines if line.strip()}
        is_trailing = len(ends) == 1 and ends <= set(_DELIMITERS)
        layout = layout._replace(delimiter=ends.pop() if is_trailing else _UNDELIMITED)
    if layout.delimiter == "\t" or path.suffix.lower() == ".tsv":
        try:
            list(itertools.islice(_rows(path, layout), _SAMPLE_ROWS))
        except QbenchError:  # many tab-separated files, such as GLUE's, quote nothing
            return layout._replace(is_quoted=False)
    return layout


_READERS: dict[str, Callable[[Path, Sequence[str]], Iterator[Record]]] = {
    **dict.fromkeys((".csv", ".tsv"), _table_records),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), _json_records),
    ".txt": _text_records,
}
