"""A content-addressed cache. Entries are written atomically and carry a checksum: a damaged one is a miss."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from qbench_kernels.errors import QbenchError
from qbench_kernels.folders import cache_folder
from qbench_quantizers.common.atomic import write_text

# A file this fresh could change again without its times changing, so its digest is not remembered.
_SETTLED_SECONDS = 2


def digest(*parts: Any) -> str:
    """A name for JSON-like content."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Cache:
    """With `reuse` off, only what this object wrote is found, so everything is measured afresh and stored again."""

    def __init__(self, folder: Path | None = None, *, reuse: bool = True) -> None:
        self.folder = folder or cache_folder()
        self.datasets = self.folder / "datasets"  # where the `datasets` library unpacks local data
        self.reuse = reuse
        self._written: set[str] = set()

    def get(self, key: str) -> Any:
        return self._read(key) if self.reuse or key in self._written else None

    def put(self, key: str, value: Any) -> None:
        body = json.dumps(value, allow_nan=False)
        try:
            write_text(self._path(key), f"{digest(key, body)}\n{body}")
        except QbenchError as error:
            raise QbenchError(f"{error} Set QBENCH_CACHE to move the cache.") from None
        self._written.add(key)

    def remember(self, key: str, compute: Callable[[], Any]) -> Any:
        """Returns a cached fact, or computes it. It is no measurement, so it is reused even when `reuse` is off."""
        value = self._read(key)
        if value is None:
            value = compute()
            self.put(key, value)
        return value

    def keep_file(self, folder: str, name: str, make: Callable[[Path], dict[str, Any]]) -> tuple[Path, dict[str, Any]]:
        """Returns a cached file or folder, and the record from `make`. A missing or damaged one is made again."""
        path, key = self.folder / folder / name, digest(folder, name)
        record = self.get(key)
        if record is None or not path.exists() or self._content(path) != record["content"]:
            record = make(path)
            self.put(key, record := record | {"content": self._content(path)})
        return path, record

    def _content(self, path: Path) -> str:
        if path.is_dir():
            return self.files_digest(path, filter(Path.is_file, path.iterdir()))
        return self.file_digest(path)

    def files_digest(self, folder: Path, files: Iterable[Path]) -> str:
        """A digest of the files' contents, and of their names within the folder."""
        return digest(sorted((os.path.relpath(file, folder), self.file_digest(file)) for file in files))

    def file_digest(self, path: Path) -> str:
        try:
            stat = path.stat()
            if stat.st_size < 1 << 20 or time.time() - stat.st_ctime < _SETTLED_SECONDS:
                return hash_file(path)
            # ctime moves with every write, even when a copy tool puts the old mtime back.
            key = digest("file", str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            known: str | None = self.get(key)
            if known is None:
                self.put(key, known := hash_file(path))
        except OSError as error:
            raise QbenchError(f"{path}: cannot read the file: {error.strerror}.") from None
        return known

    def _read(self, key: str) -> Any:
        try:
            checksum, _, body = self._path(key).read_text(encoding="utf-8").partition("\n")
        except (OSError, UnicodeDecodeError):
            return None
        return json.loads(body) if checksum == digest(key, body) else None

    def _path(self, key: str) -> Path:
        return self.folder / "records" / key
