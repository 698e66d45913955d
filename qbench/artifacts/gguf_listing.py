"""Lists the models among the GGUF files of a folder, a glob or a repository on the hub. It downloads nothing."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeVar

from qbench.artifacts.repositories import Repository, open_repository
from qbench.data.hub import Hub
from qbench.store.cache import Cache, digest, hash_file
from qbench_quantizers.checkpoint.files import is_hub_id
from qbench_quantizers.common.errors import QbenchError, did_you_mean
from qbench_quantizers.common.files import starts_with, user_path
from qbench_quantizers.gguf.container import header, tensors
from qbench_quantizers.gguf.container.header import MAGIC, GgufFile, open_model

_Name = TypeVar("_Name", str, Path)
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.DOTALL)
_ON_THE_HUB = re.compile(r"([^/:@\s]+/[^/:@\s]+)(?:@([^:\s]+))?(?::(.+))?")
_WILDCARD = re.compile(r"[*?\[]")
_TYPE_IN_A_NAME = re.compile(r"(?<![a-z0-9])([it]?q[1-8]_|b?fp?(16|32)(?!\d)|(mx|nv)fp4)")
_PROJECTOR, _IMATRIX = "a projector", "an importance matrix"
_BY_GENERAL_TYPE = {"mmproj": _PROJECTOR, "projector": _PROJECTOR, "imatrix": _IMATRIX, "adapter": "an adapter"}


@dataclass(frozen=True)
class ListedFile:
    """One GGUF file, or all the shards of one."""

    shards: tuple[str, ...]  # in order, as paths within `home`
    home: Path | Repository
    path: str  # names this one alone, as a suite's `file` would
    nbytes: int = 0  # of all its shards
    other_kind: str | None = None  # what it is, if it is no model: "a projector"
    problem: str | None = None  # why it cannot be read. Of a file on the hub, little is known before its download
    is_named: bool = False  # it was asked for by its own name, and not as one of many
    types: frozenset[str] = frozenset()  # of its tensors, where its header was read

    @property
    def stem(self) -> str:
        """Its name without folders, the shard's number and ".gguf"."""
        name = PurePosixPath(self.shards[0]).name
        return found[1] if (found := _SHARD.fullmatch(name)) else name[:-5] if _is_gguf(name) else name

    @property
    def repository(self) -> Repository | None:
        return self.home if isinstance(self.home, Repository) else None

    @property
    def is_on_disk(self) -> bool:
        return isinstance(self.home, Path) or all(map(self.home.is_downloaded, self.shards))

    @property
    def place(self) -> tuple[str, ...]:
        """The parts of its whole path, which are the same however it was found."""
        if isinstance(self.home, Repository):
            return self.home.commit, *self.home.name.split("/"), *self.shards[0].split("/")
        return *(first := self.home / self.shards[0]).parent.resolve().parts, first.name

    def fingerprint(self, cache: Cache) -> str:
        """A name for its content. On the hub it comes from the hub's hashes."""
        if isinstance(self.home, Repository):
            return digest(list(map(self.home.content, self.shards)))
        return digest([cache.file_digest(self.home / shard) for shard in self.shards])

    @contextmanager
    def on_disk(self, cache: Cache, *, drop: bool = False) -> Iterator[tuple[Path, ...]]:
        """Yields its shards, downloaded if need be. With `drop`, such a download is removed afterwards."""
        if self.problem is not None:
            raise QbenchError(self.problem)
        if isinstance(self.home, Path):
            yield tuple(self.home / shard for shard in self.shards)
        elif drop:
            with self.home.borrowed(self.shards, cache) as paths:
                yield self._checked(paths, cache)
        else:
            yield self._checked(self.home.download(self.shards, cache), cache)

    def _checked(self, paths: tuple[Path, ...], cache: Cache) -> tuple[Path, ...]:
        """Refuses a download that is no model, and remembers that, so that it is not downloaded again."""
        kind, problem, _ = _examine(paths)
        if kind or problem:
            cache.put(_verdict_key(self, cache), [kind, problem])
            raise QbenchError(problem or f"{paths[0].name} is {kind}, not a model. Later runs leave it out.")
        return paths


def split_repository(path: str, base: Path) -> tuple[str, str | None, str] | None:
    """The repository, revision and pattern in "org/repo@revision:pattern". None for a local path, which comes first."""
    found, place = _ON_THE_HUB.fullmatch(path), base / user_path(path)
    if not found or os.path.lexists(place) or not is_hub_id(found[1]) or _is_gguf(found[1]):
        return None
    return found[1], found[2], found[3] or "*"


def has_wildcard(path: str) -> bool:
    return bool(_WILDCARD.search(path))


def list_gguf(path: str, base: Path, cache: Cache, hub: Hub, revision: str | None = None) -> list[ListedFile]:
    """The GGUF files that `path` names, by name, with their shards joined. Those with an `other_kind` are no models.

    `path` is a file, a folder or a glob relative to `base`, or "org/repo", "org/repo:*Q4*", "org/repo@revision:...".
    Only a folder or a repository with no GGUF file at all gives an empty list. Whatever else finds none is refused.
    """
    if on_the_hub := split_repository(path, base):
        name, own, pattern = on_the_hub
        prefix = f"{name}@{own or revision}" if own or revision else name
        return _in_repository(open_repository(name, own or revision, cache, hub), prefix, pattern, cache)
    place = base / user_path(path)
    if place.is_dir():
        return _in_folder(place, Path(path), _below(place, Path()))
    if os.path.lexists(place):
        return [replace(one, is_named=True) for one in _in_folder(place.parent, Path(path).parent, [place.name])]
    # The folders that lead to the glob are taken as they are, whatever characters their names hold.
    start = next((one for one in Path(path).parents if (base / user_path(one)).is_dir()), Path())
    folder, pattern = base / user_path(start), str(Path(path).relative_to(start))
    matches = map(Path, glob.glob(pattern, root_dir=folder, recursive=True))  # noqa: PTH207 - it skips hidden files
    if names := [name for match in matches for name in _below(folder, match)]:
        return _in_folder(folder, start, names)
    if has_wildcard(pattern):
        raise QbenchError(f'"{path}" matches no GGUF file (looked in {folder}).')
    hint = did_you_mean(pattern, (one.name for one in folder.glob("*") if one.is_dir() or _is_gguf(one.name)))
    raise QbenchError(f'no such file or folder: "{path}" (looked in {folder}).{hint}')


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _below(folder: Path, start: Path) -> Iterator[str]:
    """Yields the GGUF files at or under `start`, which is within `folder`, but for hidden ones."""
    if not (folder / start).is_dir():
        yield from filter(_is_gguf, [start.as_posix()])
    for root, folders, names in os.walk(folder / start):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files = (Path(root, name).relative_to(folder).as_posix() for name in names if not name.startswith("."))
        yield from filter(_is_gguf, files)


def _joined(names: Iterable[str]) -> list[tuple[str, ...]]:
    """For each file, its name, or the names that all its shards must have."""

    def whole(name: str) -> tuple[str, ...]:
        if not (found := _SHARD.fullmatch(name)) or not 0 < int(found[2]) <= int(found[3]):
            return (name,)
        return tuple(f"{found[1]}-{number + 1:05}-of-{found[3]}{found[4]}" for number in range(int(found[3])))

    return sorted(set(map(whole, names)))


def _in_folder(folder: Path, given: Path, names: Iterable[str]) -> list[ListedFile]:
    listed = []
    for shards in _joined(names):
        paths = [folder / shard for shard in shards]
        nbytes, missing = sum(one.stat().st_size for one in paths if one.is_file()), _missing(paths, os.path.lexists)
        kind, problem, types = _Found(_kind_by_name(shards[0]), missing) if missing else _examine(paths)
        if (shown := tuple(os.fsencode(one).decode(errors="replace") for one in shards)) != shards:
            shards, problem = shown, f"{shown[0]}: its name is not UTF-8, which no report can hold. Rename it."
        listed.append(ListedFile(shards, folder, str(given / shards[0]), nbytes, kind, problem, types=types))
    return listed


def _in_repository(repository: Repository, prefix: str, pattern: str, cache: Cache) -> list[ListedFile]:
    every = [name for name in repository.files if _is_gguf(name) and "/." not in f"/{name}"]
    # A bare word is part of a name, as in llama.cpp's "org/repo:Q4_K_M".
    wanted = (pattern if has_wildcard(pattern) or _is_gguf(pattern) else f"*{pattern}*").lower()
    matches = (name for name in every if fnmatchcase(name.lower(), wanted) or fnmatchcase(name.lower(), f"*/{wanted}"))
    names = [pattern] if (is_named := pattern in every) else list(matches)
    if not names and pattern != "*":
        stems = [ListedFile(shards, repository, "").stem for shards in _joined(every)]
        held = f"It holds {', '.join(stems[:12])}{', ...' * (len(stems) > 12)}." if stems else "It holds none."
        raise QbenchError(f'"{pattern}" matches no GGUF file in {repository.name}. {held}')
    listed = []
    for shards in _joined(names):
        nbytes = sum(repository.files[shard][0] for shard in shards if shard in repository.files)
        file = ListedFile(shards, repository, f"{prefix}:{shards[0]}", nbytes, is_named=is_named)
        problem = _missing(shards, repository.files.__contains__)
        kind, problem = (not problem and cache.get(_verdict_key(file, cache))) or (_kind_by_name(shards[0]), problem)
        listed.append(replace(file, other_kind=kind, problem=problem))
    return listed


def _missing(shards: Sequence[_Name], exists: Callable[[_Name], bool]) -> str | None:
    for number, shard in enumerate(shards, 1):
        if not exists(shard):
            return f"{Path(shard).name}: shard {number} of {len(shards)} is missing. The model needs them all."
    return None


class _Found(NamedTuple):
    other_kind: str | None
    problem: str | None = None
    types: frozenset[str] = frozenset()


def _examine(shards: Sequence[Path]) -> _Found:
    """The file's header decides what it is, or its name where the header cannot be read."""
    stats = (one.stat() for one in shards if one.exists())
    return _examine_once(tuple(shards), tuple((one.st_ino, one.st_size, one.st_ctime_ns) for one in stats))


@lru_cache(1024)  # a large vocabulary is slow to pass over, and a comparison lists its files more than once
def _examine_once(shards: tuple[Path, ...], _state: object) -> _Found:
    try:
        file = open_model(path := shards[0], any_type=True)
    except QbenchError as error:
        with suppress(OSError):
            if not _is_gguf(path.name) and not (path.is_file() and starts_with(path, MAGIC)):
                return _Found("no GGUF file")
        return _Found(_kind_by_name(path.name), str(error).replace(f"{path.parent}/", ""))
    if len(shards) != len(file.paths):
        return _Found(None, f"{path.name}: its name gives it {len(shards)} shards, and its header {len(file.paths)}.")
    return _Found(_kind_by_header(file), None, frozenset(one.type for one in file.tensors.values()))


def _kind_by_header(file: GgufFile) -> str | None:
    if file.metadata.get("general.architecture") == "clip":
        return _PROJECTOR
    kind = _BY_GENERAL_TYPE.get(str(file.metadata.get("general.type")))
    return kind or (None if file.tensors else "a file with no weights")


def _kind_by_name(name: str) -> str | None:
    """Models that were quantized with an importance matrix often say so too, but they also name their type."""
    if "mmproj" in (words := PurePosixPath(name).name.lower()):
        return _PROJECTOR
    return _IMATRIX if "imatrix" in words and not _TYPE_IN_A_NAME.search(words) else None


def _verdict_key(file: ListedFile, cache: Cache) -> str:
    code = [hash_file(Path(str(one))) for one in (__file__, header.__file__, tensors.__file__)]
    return digest("no model", file.shards, file.fingerprint(cache), code)
