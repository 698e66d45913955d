"""Where a data set is found, and a stamp that changes when its content may have. Imports no data library."""

import glob
import os
from dataclasses import dataclass
from pathlib import Path

from qbench.data.hub import Hub, HubError, is_offline
from qbench.store.cache import Cache, digest

UNREACHABLE = "unreachable"


def files_under(folder: Path) -> list[Path]:
    found = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        found += [Path(parent, name) for name in files if not name.startswith(".")]
    return [file for file in found if file.is_file()]


@dataclass(frozen=True)
class DataRoots:
    """The folders that are looked in before the hub, in order."""

    folders: tuple[Path, ...]

    def dataset(self, name: str) -> Path | None:
        return next((root / name for root in self.folders if (root / name).is_dir()), None)

    def file(self, name: str) -> Path | None:
        """A data set that is one file."""
        return (
            None
            if self.dataset(name)
            else next((root / name for root in self.folders if (root / name).is_file()), None)
        )

    def files(self, pattern: str) -> list[Path]:
        for root in self.folders:
            if (root / pattern).is_file():
                return [root / pattern]
            # Path.glob refuses the absolute patterns that task files use.
            matches = sorted(root / name for name in glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207
            if found := [match for match in matches if match.is_file()]:
                return found
        return []


class Stamper:
    """A source is `dataset:<id>` or `files:<pattern>`."""

    def __init__(self, roots: DataRoots, cache: Cache, hub: Hub, *, patient: bool) -> None:
        self._roots, self._cache, self._hub, self._patient = roots, cache, hub, patient
        self.stamps: dict[str, str] = {}
        self.problems: dict[str, str] = {}

    def stamp(self, source: str) -> str:
        if source not in self.stamps:
            self.stamps[source] = self._compute(source)
        return self.stamps[source]

    def _compute(self, source: str) -> str:
        kind, _, name = source.partition(":")
        if kind == "files":
            return digest([self._cache.files_digest(file.parent, [file]) for file in self._roots.files(name)])
        if folder := self._roots.dataset(name):
            return self._cache.files_digest(folder, files_under(folder))
        try:
            if _datasets_are_offline():
                raise HubError("HF_DATASETS_OFFLINE is set")
            return self._hub.listing(name, "dataset", None, patient=self._patient).commit
        except HubError as error:
            self.problems[source] = str(error)
            return f"{UNREACHABLE} {_downloaded_copies(name)}"


def unconfirmed_datasets(stamps: dict[str, str]) -> list[str]:
    """The data sets that the hub gave no answer about, unless the user chose to work offline."""
    names = [source.partition(":")[2] for source, stamp in stamps.items() if stamp.startswith(UNREACHABLE)]
    return [] if not names or is_offline() or _datasets_are_offline() else names


def _datasets_are_offline() -> bool:
    from huggingface_hub.constants import ENV_VARS_TRUE_VALUES

    return os.environ.get("HF_DATASETS_OFFLINE", "").upper() in ENV_VARS_TRUE_VALUES


def _downloaded_copies(name: str) -> list[str]:
    """The publisher's entries in the caches of `datasets` and of the hub, which serve when the hub is out of reach."""
    from huggingface_hub.constants import HF_HOME, HF_HUB_CACHE

    cache = Path(os.environ.get("HF_DATASETS_CACHE") or Path(HF_HOME, "datasets")).expanduser()
    publisher = glob.escape(name.split("/")[0])
    entries = [*cache.glob(f"{publisher}*/*"), *Path(HF_HUB_CACHE).glob(f"datasets--{publisher}*/snapshots/*/*")]
    return sorted(map(str, entries))


def data_roots(data_dir: Path | None, suite_folder: Path | None) -> DataRoots:
    """Returns the folders in which data is looked for, in order."""
    return DataRoots(tuple(dict.fromkeys(root for root in (data_dir, suite_folder, Path.cwd()) if root)))
