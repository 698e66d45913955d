"""Where qbench keeps what it can make again."""

import os
from contextlib import suppress
from pathlib import Path


def cache_folder() -> Path:
    """QBENCH_CACHE, or else `qbench` in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("QBENCH_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qbench"


def keep_in_cache(path: Path, content: bytes) -> None:
    """Write a file atomically, so that processes need no lock. A failure is ignored: it costs only the next build."""
    partial = path.with_name(f".{os.urandom(16).hex()}.partial")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
