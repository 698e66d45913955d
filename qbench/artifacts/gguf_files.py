"""The GGUF or ONNX file that a scheme names, pinned to its content."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from qbench.artifacts.gguf_listing import ListedFile
from qbench.artifacts.repositories import Repository
from qbench.store.cache import Cache, digest
from qbench.store.results import ONNX_RUNTIME
from qbench_quantizers.common.errors import QbenchError, did_you_mean
from qbench_quantizers.common.files import user_path
from qbench_quantizers.gguf.container.header import open_model
from qbench_quantizers.planning.scheme import Scheme


@dataclass(frozen=True)
class FileSource:
    shards: tuple[Path, ...]  # all in one folder. A file on the hub has none until `on_disk`
    fingerprint: str
    listed: ListedFile | None = None  # where it is one of a table's many, so that its faults stop no other cell
    drop: bool = False  # whether its download is removed after use
    problem: str | None = None  # why it cannot be scored
    any_pre_tokenizer: bool = False  # whether one that is not the model's is only a notice

    @property
    def repository(self) -> Repository | None:
        return self.listed.repository if self.listed else None

    @property
    def needs_download(self) -> bool:
        return self.listed is not None and not self.listed.is_on_disk

    @property
    def protocol(self) -> dict[str, str | int]:
        """What results record of it."""
        pin = {"repository": self.repository.name, "revision": self.repository.commit} if self.repository else {}
        return {"shards": len((self.listed or self).shards), "fingerprint": self.fingerprint, **pin}

    @contextmanager
    def on_disk(self, cache: Cache) -> Iterator["FileSource"]:
        """Yields the file with its `shards`, after downloading them if need be."""
        if self.listed is None or self.repository is None:
            yield self
        else:
            with self.listed.on_disk(cache, drop=self.drop) as shards:
                yield replace(self, shards=shards)

    def check_unchanged(self, cache: Cache) -> None:
        if self.repository is None and _fingerprint(self.shards, cache) != self.fingerprint:
            raise QbenchError(f"{self.shards[0]} changed during the run. Run again.")


def find_shards(scheme: Scheme) -> tuple[Path, ...]:
    """Reads the headers, and so refuses a file that is missing, cut short or of another kind."""
    assert scheme.file is not None
    path = scheme.folder / user_path(scheme.file)
    is_onnx = path.suffix.lower() == ".onnx"
    if not path.exists():
        hint = did_you_mean(path.name, [found.name for found in path.parent.glob("*.onnx" if is_onnx else "*.gguf")])
        raise QbenchError(
            f"no such file: {path}.{hint} Name {'an ONNX' if is_onnx else 'a GGUF'} file, relative to the suite."
        )
    if is_onnx:
        from qbench_quantizers.onnx.graph.files import read_model  # onnx is slow to import

        if scheme.runtime is None:
            raise QbenchError(f'an ONNX file runs in ONNX Runtime. Add runtime = "{ONNX_RUNTIME}".')
        return tuple(read_model(path).files)
    return open_model(path, any_type=True).paths


def pin_file(scheme: Scheme, cache: Cache) -> FileSource:
    shards = find_shards(scheme)
    return FileSource(shards, _fingerprint(shards, cache))


def pin_listed(file: ListedFile, cache: Cache, *, drop: bool, any_pre_tokenizer: bool) -> FileSource:
    """A file on the hub is identified by the hub's hashes, so nothing is downloaded."""
    if file.problem is not None:
        return FileSource((), digest("unreadable"), file, drop, file.problem)
    shards = tuple(file.home / shard for shard in file.shards) if isinstance(file.home, Path) else ()
    return FileSource(shards, file.fingerprint(cache), file, drop, None, any_pre_tokenizer)


def _fingerprint(shards: tuple[Path, ...], cache: Cache) -> str:
    return digest([cache.file_digest(shard) for shard in shards])
