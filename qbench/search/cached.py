"""Keeps what a search measures of a model before it chooses, so that a second budget starts no worker."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter

from qbench.artifacts.code import borrowed_code
from qbench.artifacts.models import ModelSource, check_unchanged
from qbench.data.hub import Hub
from qbench.execute import identity
from qbench.execute.engine import Options
from qbench.standalone.models import start_worker
from qbench.store.cache import Cache, digest
from qbench.system.machine import runtime_settings
from qbench.workers.calls import Worker

_T = TypeVar("_T")
_Made = TypeVar("_Made")


class CachedWorker(ExitStack, Generic[_Made]):
    """An object in a worker, whose answers are cached. It is made when the cache lacks one, and lasts until `close`."""

    def __init__(self, source: ModelSource, options: Options, cache: Cache, make: Callable[[Worker], _Made]) -> None:
        super().__init__()
        self._source, self._cache, self._make = source, cache, make
        self._made: _Made | None = None
        code, machine, trust = identity.code_fingerprint(cache), runtime_settings(), options.trust_remote_code
        # A run's cells do not depend on these packages, so the code's fingerprint leaves them out.
        root = Path(__file__).parents[1]
        own = cache.files_digest(root, [*root.glob("search/**/*.py"), *root.glob("standalone/*.py")])
        borrowed = [one.commit for one in borrowed_code(source, cache, Hub())] if trust else []
        self._key = digest(code, own, source.fingerprint, borrowed, options.device, machine, trust)

    def answer(self, kind: type[_T], parts: list[Any], ask: Callable[[_Made], _T]) -> _T:
        """Returns what `ask` gives. `parts` are all that it depends on, besides the model, the code and the machine."""
        key, adapter = digest("search", self._key, parts), TypeAdapter(kind)
        if (found := self._cache.get(key)) is None:
            found = adapter.dump_python(ask(self.made()))
            check_unchanged(self._source, self._cache)
            self._cache.put(key, found)
        return adapter.validate_python(found)

    def file(self, folder: str, parts: list[Any], write: Callable[[_Made, Path], None]) -> Path:
        """As `answer`, for a file in one of the cache's folders."""

        def make(path: Path) -> dict[str, Any]:
            path.parent.mkdir(parents=True, exist_ok=True)
            write(self.made(), path)
            check_unchanged(self._source, self._cache)
            return {}

        return self._cache.keep_file(folder, digest(self._key, parts), make)[0]

    def made(self) -> _Made:
        if self._made is None:
            self._made = self._make(self.enter_context(start_worker(self._source.ref)))
            self.callback(setattr, self, "_made", None)
        return self._made
