"""Loads data sets from local folders before the hub, and gives up at once on those that are out of reach."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import datasets
from datasets.exceptions import DatasetGenerationError
from filelock import FileLock
from pyarrow import ArrowException
from pyarrow.parquet import read_schema

from qbench.compat.datasets import not_counting_downloads, offline_if
from qbench.data.conversations import Corpus, holds_records, sample
from qbench.data.hub import Hub
from qbench.data.records import is_readable, require_column
from qbench.data.sources import UNREACHABLE, Stamper
from qbench.data.text import TextRequest, characters_for
from qbench.protocols.inputs import DataAccess, DataUnavailableError
from qbench.store.cache import Cache, digest
from qbench.workloads.datasets import local_data
from qbench.workloads.datasets.local_data import FileRows, LibraryRows, Rows
from qbench_quantizers.common.errors import QbenchError

_FILE_READERS = ("json", "csv", "parquet", "arrow", "text")
_LOADING_OPTIONS = ("streaming", "keep_in_memory", "verification_mode", "num_proc", "save_infos")  # no builder's
_ONLY_SPLIT = "test"  # of a data set that is one file
_load_dataset = datasets.load_dataset


class _Local(NamedTuple):
    path: str  # as the library takes it
    scratch: Path
    splits: dict[str, list[Path]] | None  # None: the library reads the files
    defaults: dict[str, Any]  # for its reader


class DataLoader:
    def __init__(self, access: DataAccess, cache: Cache) -> None:
        self._access, self._cache = access, cache
        self._stamper = Stamper(access.roots, cache, Hub(), patient=True)
        self._stamper.stamps.update(access.stamps)
        self.volatile = False  # whether data came from somewhere that has no stamp
        self.used: dict[str, str] = {}

    def load(self, path: str, *args: Any, **options: Any) -> Any:
        """Loads a data set, given the arguments of `datasets.load_dataset`."""
        options.pop("trust_remote_code", None)
        if path in _FILE_READERS:
            stamps: list[str] = []
            options["data_files"] = self._resolve_files(options.get("data_files"), stamps)
            self.volatile |= not stamps
        else:
            stamps = [self._stamp(f"dataset:{path}")]
            if self._access.roots.dataset(path) is None:
                return self._download(path, args, options)
        split = options.pop("split", None)
        with self._local(path, args, options, stamps) as local:
            options["cache_dir"] = str(local.scratch)
            if local.splits is None:
                return _load_dataset(local.path, *args, split=split, **local.defaults | options)
            wanted = local_data.known_splits(local.splits, split if isinstance(split, str) else None)
            reader, files = local_data.clean_copies({name: local.splits[name] for name in wanted}, local.scratch)
            return _load_dataset(reader, data_files=files, split=split, cache_dir=options["cache_dir"])

    def splits(self, dataset: str, config: str | None) -> list[str]:
        if self._access.roots.file(dataset):
            return [_ONLY_SPLIT]
        with _naming(dataset):
            return list(self._plain_files(dataset, config) or self.load(dataset, config))

    def rows(self, dataset: str, config: str | None, split: str, column: str, *, in_order: bool = False) -> Rows:
        """A split's rows, which should have `column`. With `in_order` they are read lazily, and only iterated."""
        with _naming(dataset):
            if (splits := self._plain_files(dataset, config)) is not None:
                return FileRows(splits, split, column)
            if self._access.roots.file(dataset):
                return LibraryRows(self.load("parquet", data_files={_ONLY_SPLIT: dataset}, split=split), dataset)
            # What comes from the hub is downloaded whole, so that it also serves offline.
            streams = in_order and split.isidentifier() and split != "all" and self._access.roots.dataset(dataset)
            return LibraryRows(self.load(dataset, config, split=split, streaming=bool(streams)), f"{dataset} {split}")

    def _plain_files(self, dataset: str, config: str | None) -> dict[str, list[Path]] | None:
        if (file := self._access.roots.file(dataset)) is not None and file.suffix.lower() != ".parquet":
            if not is_readable(file):
                raise QbenchError(f"{file}: name a .jsonl, .json, .csv, .tsv, .txt or .parquet file, or a folder.")
            self._stamp(f"files:{dataset}")
            return {_ONLY_SPLIT: [file]}
        if self._access.roots.dataset(dataset) is None:
            return None
        with self._local(dataset, (config,), {}, [self._stamp(f"dataset:{dataset}")]) as local:
            return local.splits

    def _download(self, path: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        source = f"dataset:{path}"
        offline = self._stamp(source).startswith(UNREACHABLE)
        try:
            with offline_if(offline):
                if (table := self._hub_table(path, args, options, offline)) is None:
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
        features = table["features"] and datasets.Features.from_dict(table["features"])
        return self.load("csv", split=options.get("split"), **table | {"features": features})

    def _hub_table(self, path: str, args: tuple[Any, ...], options: dict[str, Any], offline: bool) -> Any:
        """Downloads a data set that is in CSV files, and returns the options that load them as local ones. Else None.

        The answer is kept, since the library cannot give it offline.
        """
        settings = {key: value for key, value in options.items() if key not in (*_LOADING_OPTIONS, "split")}
        key, records = digest("hub table", path, repr((args, settings))), Cache(self._cache.folder)
        known, stamp = records.get(key), self._stamp(f"dataset:{path}")
        files = known["table"]["data_files"].values() if known and known["table"] else ()
        if known and (offline or known["stamp"] == stamp) and all(map(Path.is_file, map(Path, chain(*files)))):
            return known["table"]
        if offline:
            return None
        builder, table = datasets.load_dataset_builder(path, *args, **settings), None
        if builder.name == "csv":
            downloaded = datasets.DownloadManager().download(builder.config.data_files)
            table = local_data.own_settings(builder) | {
                "data_files": {str(split): list(map(str, names)) for split, names in downloaded.items()},
                "features": builder.info.features and builder.info.features.to_dict(),
            }
        records.put(key, {"stamp": stamp, "table": table})
        return table

    @contextmanager
    def _local(self, path: str, args: tuple[Any, ...], options: dict[str, Any], stamps: list[str]) -> Iterator[_Local]:
        with self._scratch(stamps) as scratch, not_counting_downloads():
            links = self._access.scratch / digest("links", stamps, str(folder := self._access.roots.dataset(path)))
            if path not in _FILE_READERS and folder is not None:
                names_files = options.get("data_files") or options.get("data_dir")
                path = str(folder if names_files else local_data.in_lower_case(folder, links))
            settings = {key: value for key, value in options.items() if key not in _LOADING_OPTIONS}
            builder = datasets.load_dataset_builder(path, *args, **settings | {"cache_dir": str(scratch)})
            try:
                yield _Local(path, scratch, local_data.plain_files(builder, links), local_data.table_defaults(builder))
            except (DatasetGenerationError, ArrowException, UnicodeDecodeError) as error:
                files = [name for names in builder.config.data_files.values() for name in names]
                raise _unreadable(files, error.__cause__ or error) from None

    @contextmanager
    def _scratch(self, stamps: list[str]) -> Iterator[Path]:
        """A locked cache folder for this content alone, since the library knows local files only by their times."""
        folder = self._access.scratch / digest(stamps)
        key, records = digest("checksums", str(folder)), Cache(self._cache.folder)  # which --no-cache too may trust
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            # It would read a damaged file as it is.
            if not _is_intact(_checksums(folder, records), records.get(key) or {}):
                shutil.rmtree(folder, ignore_errors=True)
            try:
                yield folder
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
    files = [file for pattern in ("*.arrow", "*.json", "*.parquet") for file in folder.rglob(pattern)]
    return {str(file.relative_to(folder)): cache.file_digest(file) for file in files}


def _is_intact(found: dict[str, str], known: dict[str, str]) -> bool:
    """Whether the checksums match, apart from the cache-* files that a task has added since the last load."""
    added = {name for name in found.keys() - known.keys() if Path(name).name.startswith("cache-")}
    return {name: checksum for name, checksum in found.items() if name not in added} == known


@contextmanager
def _naming(dataset: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, FileNotFoundError) as error:
        raise QbenchError(f'"{dataset}": {" ".join(str(error).split())}') from None


def _unreadable(files: list[str], cause: BaseException) -> QbenchError:
    """An error that names the damaged file if it can be found, which the library's does not."""
    for file in (name for name in files if name.endswith(".parquet")):
        try:
            read_schema(file)
        except (ArrowException, OSError):
            files = [file]
            break
    named = ", ".join(files[:3]) + ", ..." * (len(files) > 3)
    return QbenchError(
        f"{named}: cannot be read: {' '.join(str(cause).split()).rstrip('.')[:400]}. Mend it, or save it again."
    )


def dataset_text(loader: DataLoader, source: TextRequest) -> Corpus:
    """Enough of a data set for the tokens that are asked for: a sample of its records, or its first rows joined."""
    texts, room = list[str](), characters_for(source.tokens)
    with _naming(source.dataset):
        rows = iter(loader.rows(source.dataset, source.config, source.split, source.column, in_order=True))
        first, column = list(islice(rows, 1)), source.column if source.has_column else None
        if first and (holds_records(first[0], column) if source.records is None else source.records):
            if column is not None:
                require_column(column, list(first[0].values), "column", first[0].place)
            return sample(chain(first, rows), room, column, calibration=source.calibration)
        for record in chain(first, rows):
            text = record.values[require_column(source.column, list(record.values), "column", record.place)]
            if text is not None and not isinstance(text, str):
                raise QbenchError(
                    f'{record.place}: "{source.column}" does not hold text. Mend it, or name another `column`.'
                )
            if text is not None:
                texts.append(text[:room])
                if (room := room - len(text) - 2 * bool(texts[1:])) <= 0:
                    break
    return "\n\n".join(texts)
