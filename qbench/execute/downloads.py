"""What a run is about to download of its schemes' GGUF files, and whether the disk has room for that."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from qbench.artifacts.gguf_files import FileSource
from qbench.artifacts.repositories import hub_cache
from qbench.report import text
from qbench.store.cache import Cache
from qbench_kernels.errors import QbenchError


def check_downloads(files: Iterable[FileSource], cache: Cache) -> str | None:
    """Returns a sentence on the downloads, if there are any. It refuses those that cannot fit."""
    wanted = {one.fingerprint: one for one in files if one.needs_download}.values()
    kept, dropped = ([one.listed.nbytes for one in wanted if one.listed and one.drop == drop] for drop in (False, True))
    keep_less = "Pass --drop-downloads (in a suite, drop_downloads = true), or leave some out with --max-size."
    _require_room(hub_cache(), sum(kept), keep_less)
    _require_room(cache.folder, max(dropped, default=0), "Set QBENCH_CACHE to a larger disk, or lower --max-size.")
    if not wanted:
        return None
    words = f"Downloading {text.counted(len(wanted), 'file')}, {text.size(sum(kept + dropped))} in all."
    words += f" The hub's cache keeps {text.size(sum(kept))}; --drop-downloads would not." if kept else ""
    return words + (f" Dropping each once it is scored takes {text.size(max(dropped))} of disk." if dropped else "")


def _require_room(folder: Path, nbytes: int, remedy: str) -> None:
    nearest = next(one for one in (folder.absolute(), *folder.absolute().parents) if one.exists())
    if nbytes > (free := shutil.disk_usage(nearest).free):
        raise QbenchError(f"the downloads need {text.size(nbytes)}, and {folder} has {text.size(free)} free. {remedy}")
