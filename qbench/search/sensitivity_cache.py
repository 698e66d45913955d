"""What a search measures of a model before it chooses. All of it is cached, so a second budget starts no worker."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import TypeAdapter

from qbench.artifacts.code import borrowed_code
from qbench.artifacts.models import ModelSource, check_unchanged
from qbench.data.hub import Hub
from qbench.execute import identity
from qbench.search.space import Costs, Settings, Space
from qbench.search.texts import Lengths, Texts
from qbench.standalone.models import start_worker
from qbench.store.cache import Cache, digest
from qbench.system.machine import runtime_settings
from qbench.workers.calls import LazyModule, Progress

if TYPE_CHECKING:
    from qbench.search import worker as in_worker
else:
    in_worker = LazyModule("qbench.search.worker")

_T = TypeVar("_T")


class SensitivityCache(ExitStack):
    """Answers from the cache, or else from a `SensitivityWorker`, which lasts until the `with` block ends."""

    def __init__(self, source: ModelSource, device: str, trust_remote_code: bool, cache: Cache) -> None:
        super().__init__()
        self._source, self._device, self._trust, self._cache = source, device, trust_remote_code, cache
        self._started: in_worker.SensitivityWorker | None = None
        code, machine = identity.code_fingerprint(cache), runtime_settings()
        # A run's cells do not depend on these packages, so the code's fingerprint leaves them out.
        root = Path(__file__).parents[1]
        own = cache.files_digest(root, [*root.glob("search/*.py"), *root.glob("standalone/*.py")])
        borrowed = [one.commit for one in borrowed_code(source, cache, Hub())] if trust_remote_code else []
        self._key = digest(code, own, source.fingerprint, borrowed, device, machine, trust_remote_code)

    def space(self, settings: Settings) -> Space:
        return self._cached(Space, ["space", asdict(settings)], lambda: self._worker().space(settings))

    def lengths(self, texts: Texts, wanted: tuple[int, int], context: int | None, retries: bool) -> Lengths:
        arguments = ((texts.searched, texts.held_out), wanted, context, retries)
        return self._cached(Lengths, ["lengths", arguments], lambda: self._worker().lengths(*arguments))

    def tuning_texts(self, texts: Texts, lengths: Lengths) -> list[str]:
        arguments = (texts.searched, texts.held_out, lengths)
        return self._cached(list[str], ["tuning texts", arguments], lambda: self._worker().tuning_texts(*arguments))

    def costs(self, space: Space, settings: Settings, texts: Texts, lengths: Lengths, progress: Progress) -> Costs:
        arguments = (space.tensors, settings.effort, texts.searched, texts.calibration(lengths))
        key = ["costs", arguments, lengths.searched, lengths.context]
        return self._cached(Costs, key, lambda: self._worker().costs(*arguments, lengths, progress=progress))

    def imatrix(self, space: Space, texts: Texts, lengths: Lengths) -> Path:
        text = texts.calibration(lengths)

        def make(path: Path) -> dict[str, Any]:
            self._worker().write_imatrix(space.tensors, text, lengths, path)
            check_unchanged(self._source, self._cache)
            return {}

        return self._cache.keep_file("importance", f"{digest(self._key, text, lengths)}.gguf", make)[0]

    def _cached(self, kind: type[_T], parts: list[Any], measure: Callable[[], _T]) -> _T:
        key, adapter = digest("search", self._key, parts), TypeAdapter(kind)
        if (found := self._cache.get(key)) is None:
            found = adapter.dump_python(measure())
            check_unchanged(self._source, self._cache)
            self._cache.put(key, found)
        return adapter.validate_python(found)

    def _worker(self) -> "in_worker.SensitivityWorker":
        if self._started is None:
            # With the weights, since sizes depend on their dtypes, which a config may give wrongly.
            folder = self._source.fetch(trust_remote_code=self._trust).absolute()
            worker = self.enter_context(start_worker(self._source.ref))
            self._started = worker.create(in_worker.SensitivityWorker, folder, self._device, self._trust)
            self.callback(setattr, self, "_started", None)
        return self._started
