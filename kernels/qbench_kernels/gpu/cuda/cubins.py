"""Where the CUDA sources are, and the cache of the machine code that is built from them."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from qbench_kernels.folders import cache_folder, keep_in_cache

_DIGEST_BYTES = hashlib.sha256().digest_size


def sources() -> Path:
    """The folder that holds cuda/ and cpu/: in the package where a wheel put them, and beside it in a checkout."""
    package = Path(__file__).parents[2]
    return package / "sources" if (package / "sources").is_dir() else package.parent


def cached(name: str, facts: object, build: Callable[[], bytes]) -> bytes:
    """What `build` returns. It runs again only when the sources or `facts`, such as the compiler's flags, change."""
    files = sorted(path for pattern in ("cuda/**/*", "cpu/*.h", "cpu/encode/*.h") for path in sources().glob(pattern))
    contents = [(path.name, path.read_bytes()) for path in files if path.suffix in (".h", ".cu")]
    path = cache_folder() / "cuda" / f"{name}-{hashlib.sha256(repr((facts, contents)).encode()).hexdigest()[:32]}"
    cubin = _read(path)
    if cubin is None:
        cubin = build()
        keep_in_cache(path, hashlib.sha256(cubin).digest() + cubin)
    return cubin


def _read(path: Path) -> bytes | None:
    """None for an entry that is absent or damaged. The driver would take a cubin's own sizes on trust."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, cubin = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return cubin if hashlib.sha256(cubin).digest() == digest else None
