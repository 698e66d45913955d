"""Single files of a repository on the hub: their sizes and hashes, and downloading them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from qbench.data.hub import Hub, HubError, bars_only_on_a_terminal, describe_failure, is_offline
from qbench.store.cache import Cache, digest
from qbench.store.housekeeping import scratch_folder
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.common.files import writing

_SHA256, _HASH = re.compile(r"[0-9a-f]{64}"), re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


@dataclass(frozen=True)
class Repository:
    """A repository at one commit."""

    name: str
    commit: str
    files: dict[str, tuple[int, str]] = field(compare=False)  # each one's size, and the hub's hash of it
    notice: str | None = None  # that the hub did not say which commit is current

    def content(self, file: str) -> str:
        """A name for the file's bytes. For a large file it is their SHA-256, as for a copy on disk."""
        stated = self.files[file][1]  # a gated repository hides it from those who have no access
        return stated if _HASH.fullmatch(stated) else digest(self.name, self.commit, file)

    def is_downloaded(self, file: str) -> bool:
        """Whether the hub's cache holds the file, perhaps from another commit."""
        places = (Path("snapshots", self.commit, file), Path("blobs", self.content(file)))
        return any((_storage(self.name) / place).is_file() for place in places)

    def download(self, files: Sequence[str], cache: Cache, into: Path | None = None) -> tuple[Path, ...]:
        """Returns the files, each checked against its hash. They go to the hub's cache, or else `into` a folder."""
        return tuple(self._download(file, cache, into) for file in files)

    @contextmanager
    def borrowed(self, files: Sequence[str], cache: Cache) -> Iterator[tuple[Path, ...]]:
        """As `download`, and what the hub's cache lacks is removed after use. Nothing in that cache ever is."""
        with ExitStack() as stack:
            folder = None
            if not all(map(self.is_downloaded, files)):
                with writing(cache.folder / "downloads", "the download"):
                    folder = stack.enter_context(scratch_folder(cache.folder / "downloads"))
            yield self.download(files, cache, folder)

    def _download(self, file: str, cache: Cache, into: Path | None) -> Path:
        from huggingface_hub import hf_hub_download

        is_new = into is not None or not self.is_downloaded(file)
        try:
            with bars_only_on_a_terminal():
                path = Path(hf_hub_download(self.name, file, revision=self.commit, cache_dir=into))
        except Exception as error:  # the client raises its HTTP library's errors as well as its own
            raise QbenchError(f"cannot download {self.name}:{file}: {describe_failure(error)}. Try again.") from None
        size, stated = self.files[file]
        if path.stat().st_size == size and (not _SHA256.fullmatch(stated) or cache.file_digest(path) == stated):
            return path
        if not is_new:
            raise QbenchError(f"{path} is not the file that the hub lists. Delete {path.resolve()}, and run again.")
        for place in (path.resolve(), path):
            place.unlink(missing_ok=True)
        raise QbenchError(f"{self.name}:{file} was damaged as it downloaded: its hash is not the hub's. Try again.")


def open_repository(name: str, revision: str | None, cache: Cache, hub: Hub) -> Repository:
    """Downloads no file. Where the hub does not answer, its last answer serves, or else the files in its cache."""
    from huggingface_hub import constants

    key = digest("repository", constants.ENDPOINT, name, revision)
    try:
        found = hub.listing(name, "model", revision, patient=True, sizes=True)
    except HubError as error:
        if (known := Cache(cache.folder).get(key) or _downloaded(name, revision)) is None:
            raise QbenchError(
                f'"{name}" is not a file or a folder, and cannot be listed on the hub: {error}. Check the name and '
                "the connection."
            ) from None
        commit, files = known
        notice = (
            f'"{name}" is listed as it was at commit {commit[:7]}, which may be out of date: {error}. Pin a revision, '
            "or set HF_HUB_OFFLINE=1, to use that on purpose."
        )
        details = {file: (size, stated) for file, (size, stated) in files.items()}
        return Repository(name, commit, details, None if is_offline() or commit == revision else notice)
    cache.put(key, [found.commit, found.details])
    return Repository(name, found.commit, found.details)


def hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def _storage(name: str) -> Path:
    return hub_cache() / "--".join(["models", *name.split("/")])


def _downloaded(name: str, revision: str | None) -> tuple[str, dict[str, tuple[int, str]]] | None:
    """The commit and the files that the hub's cache holds. Each is a link to a file that is named by its hash."""
    commit = revision or "main"
    with suppress(OSError):
        commit = (_storage(name) / "refs" / commit).read_text().strip()
    snapshot = _storage(name) / "snapshots" / commit
    files = {one.relative_to(snapshot).as_posix(): one for one in snapshot.rglob("*") if one.is_file()}
    details = {file: (path.stat().st_size, path.resolve().name) for file, path in files.items()}
    return (commit, details) if details else None
