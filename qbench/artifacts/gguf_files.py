"""The GGUF file that a scheme names, pinned to its content."""

from dataclasses import dataclass
from pathlib import Path

from qbench.store.cache import Cache, digest
from qbench_quantizers.common.errors import QbenchError, did_you_mean
from qbench_quantizers.common.files import user_path
from qbench_quantizers.gguf.container.header import open_model
from qbench_quantizers.planning.scheme import Scheme


@dataclass(frozen=True)
class FileSource:
    shards: tuple[Path, ...]  # all in one folder
    fingerprint: str

    def check_unchanged(self, cache: Cache) -> None:
        if _fingerprint(self.shards, cache) != self.fingerprint:
            raise QbenchError(f"{self.shards[0]} changed during the run. Run again.")


def find_shards(scheme: Scheme) -> tuple[Path, ...]:
    """Reads the headers, and so refuses a file that is missing, cut short or no GGUF."""
    assert scheme.file is not None
    path = scheme.folder / user_path(scheme.file)
    if not path.exists():
        hint = did_you_mean(path.name, [found.name for found in path.parent.glob("*.gguf")])
        raise QbenchError(f"no such file: {path}.{hint} Name a GGUF file, relative to the suite.")
    return open_model(path, any_type=True).paths


def pin_file(scheme: Scheme, cache: Cache) -> FileSource:
    shards = find_shards(scheme)
    return FileSource(shards, _fingerprint(shards, cache))


def _fingerprint(shards: tuple[Path, ...], cache: Cache) -> str:
    return digest([cache.file_digest(shard) for shard in shards])
