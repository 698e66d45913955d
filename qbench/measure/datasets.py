"""Loads data sets from local folders before the hub, and gives up at once on those that are out of reach."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
from filelock import FileLock

from qbench.data.hub import Hub
from qbench.data.sources import UNREACHABLE, Stamper
from qbench.measure.inputs import DataAccess, DataUnavailableError
from qbench.store.cache import Cache, digest
from qbench.suite.schema import DatasetText
from qbench_quantizers.errors import QbenchError, did_you_mean

_FILE_READERS = ("json", "csv", "parquet", "arrow", "text")
_load_dataset = datasets.load_dataset


class DataLoader:
    def __init__(self, access: DataAccess, cache: Cache) -> None:
        self._access, self._cache = access, cache
        self._stamper = Stamper(access.roots, cache, Hub(), patient=True)
        self._stamper.stamps.update(access.stamps)
        self.volatile = False  # whether data came from somewhere that has no stamp
        self.used: dict[str, str] = {}

    @contextmanager
    def in_place_of_load_dataset(self) -> Iterator[None]:
        """lm-eval's tasks call `datasets.load_dataset` themselves, and offer no other way to say where data is."""
        with mock.patch.object(datasets, "load_dataset", self.load):
            yield

    def load(self, path: str, *args: Any, **options: Any) -> Any:
        options.pop("trust_remote_code", None)
        if path in _FILE_READERS:
            stamps: list[str] = []
            options["data_files"] = self._resolve_files(options.get("data_files"), stamps)
            self.volatile |= not stamps
            return self._load_local(path, args, options, stamps)
        source = f"dataset:{path}"
        stamp = self._stamp(source)
        if folder := self._access.roots.dataset(path):
            return self._load_local(str(folder), args, options, [stamp])
        offline = stamp.startswith(UNREACHABLE)
        try:
            # Offline, the library goes straight to its own cache instead of retrying.
            with mock.patch.object(datasets.config, "HF_HUB_OFFLINE", offline):
                return _load_dataset(path, *args, **options)
        except Exception as error:  # the library raises its HTTP client's errors as well as its own
            if isinstance(error, ValueError) and not offline:
                raise  # such as a config that the data set does not have
            self.volatile |= not offline
            why = self._stamper.problems.get(source, "it is out of reach") if offline else "its download failed"
            raise DataUnavailableError(
                f'the data set "{path}" is not in a data folder, and {why}. '
                f"Put it in DIR/{path}/ and pass --data-dir DIR (or set QBENCH_DATA_DIR)."
            ) from error

    def _load_local(self, path: str, args: tuple[Any, ...], options: dict[str, Any], stamps: list[str]) -> Any:
        # The library knows local files by their modification times, so each content gets a folder of its own.
        folder = self._access.scratch / digest(stamps)
        key, records = digest("checksums", str(folder)), Cache(self._cache.folder)  # which --no-cache too may trust
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            # It would read a damaged file as it is.
            if not _is_intact(_checksums(folder, records), records.get(key) or {}):
                shutil.rmtree(folder, ignore_errors=True)
            try:
                return _load_dataset(path, *args, **options | {"cache_dir": str(folder)})
            finally:
                if (after := _checksums(folder, records)) != records.get(key):
                    records.put(key, after)

    def _stamp(self, source: str) -> str:
        self.used[source] = self._stamper.stamp(source)
        return self.used[source]

    def _resolve_files(self, files: Any, stamps: list[str]) -> Any:
        if isinstance(files, dict):
            return {split: self._resolve_files(part, stamps) for split, part in files.items()}
        if isinstance(files, list | tuple):
            return [name for part in files for name in self._resolve_files(part, stamps)]
        if files is None:
            return None
        if "://" in str(files):
            self.volatile = True
            return [files]
        stamps.append(self._stamp(f"files:{files}"))
        if found := self._access.roots.files(str(files)):
            return [str(file) for file in found]
        raise DataUnavailableError(
            f'no file matches "{files}". Paths are relative to --data-dir, or to the suite file.'
        )


def _checksums(folder: Path, cache: Cache) -> dict[str, str]:
    files = [file for pattern in ("*.arrow", "*.json") for file in folder.rglob(pattern)]
    return {str(file.relative_to(folder)): cache.file_digest(file) for file in files}


def _is_intact(found: dict[str, str], known: dict[str, str]) -> bool:
    """A task adds files of its own processing, named cache-*, after a load. The next load takes their checksums."""
    added = {name for name in found.keys() - known.keys() if Path(name).name.startswith("cache-")}
    return {name: checksum for name, checksum in found.items() if name not in added} == known


def dataset_text(loader: DataLoader, source: DatasetText) -> str:
    """The rows of one column, joined by a blank line."""
    try:
        rows = loader.load(source.dataset, source.config, split=source.split)
    except ValueError as error:
        raise QbenchError(f'"{source.dataset}": {" ".join(str(error).split())}') from None
    if source.column not in rows.column_names:
        hint = did_you_mean(source.column, rows.column_names)
        raise QbenchError(f'no column "{source.column}".{hint} The columns are {", ".join(rows.column_names)}.')
    values = [value for value in rows[source.column][:] if value is not None]
    if not all(isinstance(value, str) for value in values):
        raise QbenchError(f'the column "{source.column}" does not hold text. Name another with `column`.')
    return "\n\n".join(values)
