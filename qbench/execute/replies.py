"""Has a float model answer the prompts in a text, once, and keeps the replies in the cache."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from qbench.artifacts.code import borrowed_code
from qbench.artifacts.models import ModelSource, check_unchanged
from qbench.backends.registry import get_backend
from qbench.data.conversations import Corpus, TextRecord
from qbench.data.hub import Hub
from qbench.data.prompts import has_prompts
from qbench.data.sources import data_roots
from qbench.data.text import as_corpus
from qbench.protocols.backend import Answering
from qbench.protocols.inputs import DataAccess, LoadOptions
from qbench.protocols.jobs import CellBackend
from qbench.store.cache import Cache, digest
from qbench.store.suite_schema import Calibration, Fidelity
from qbench.workers.calls import InProcessWorker, LazyModule, Progress, Worker
from qbench_kernels.errors import QbenchError

if TYPE_CHECKING:
    from qbench.system import devices
else:
    devices = LazyModule("qbench.system.devices")

# The code that decides a reply. An upgrade of anything else keeps the replies, so that its runs stay comparable.
_CODE = (
    *("data/prompts.py", "workloads/text/chat.py", "workloads/text/replies.py", "execute/replies.py"),
    "backends/torch/scoring/generation.py",
)


@dataclass
class Replier:
    """Answers prompts for runs and for commands alike, so that they share the cached replies.

    The device is in no key: replies are data, and the key of every figure holds the replies themselves.
    """

    cache: Cache
    device: str
    trust_remote_code: bool
    # Gives a worker, which is closed after use. None serves only what is cached.
    worker: Callable[[], AbstractContextManager[Worker]] | None = lambda: nullcontext(InProcessWorker())
    show: Callable[[str], None] = lambda _: None
    memory: int | None = None  # as in `LoadOptions`
    own_gpus: bool = False  # whether a backend may use the GPUs that it finds without torch

    def answered(
        self, source: ModelSource, corpus: Corpus, section: Fidelity | Calibration, backend: CellBackend | None = None
    ) -> Corpus:
        """The corpus with replies to as many of its prompts as the section needs, and without the other prompts."""
        if isinstance(corpus, str) or not has_prompts(corpus):
            return corpus

        def answer() -> list[TextRecord]:
            records = self._generate(source, corpus, section, backend or get_backend(source.ref.backend))
            # In the order in which a file of them is read, so that such a file gives the same figures.
            return sorted(records, key=lambda one: one.key, reverse=isinstance(section, Calibration))

        if not source.fingerprint:  # a model in memory
            return answer()
        return as_corpus(self.cache.remember(self._key(source, corpus, section), answer))

    def _key(self, source: ModelSource, records: list[TextRecord], section: Fidelity | Calibration) -> str:
        root = Path(__file__).parents[1]
        code = self.cache.files_digest(root, [root / name for name in _CODE])
        borrowed = [one.commit for one in borrowed_code(source, self.cache, Hub())] if self.trust_remote_code else []
        own_code = self.trust_remote_code and any(name.endswith(".py") for name in source.files)
        context = section.given_context if isinstance(section, Fidelity) else section.context
        wanted = type(section).__name__, section.tokens, context, section.template_arguments
        return digest("replies", code, source.fingerprint, source.ref.dtype, own_code, borrowed, records, wanted)

    def _generate(
        self, source: ModelSource, records: list[TextRecord], section: Fidelity | Calibration, backend: CellBackend
    ) -> list[TextRecord]:
        if self.worker is None:
            raise QbenchError("its replies are not in the cache.")
        trust, access = self.trust_remote_code, DataAccess(data_roots(None, None), self.cache.datasets, {})
        own_gpus = self.own_gpus and bool(backend.gpus(self.device))

        def options(weights: bool) -> LoadOptions:
            folder = source.fetch(weights=weights, trust_remote_code=trust).absolute()
            options = LoadOptions(source.ref, folder, None, self.device, trust, self.cache, access)
            return options._replace(memory=self.memory, own_gpus=own_gpus)

        def progress(done: float) -> None:
            self.show(f"{source.ref.name} is answering prompts {done:.0%}")

        progress(0)
        with self.worker() as worker:
            worker.call(check_prompts, backend, options(False), records, section)  # before weights are downloaded
            found = worker.call(answer_prompts, backend, options(True), records, section, progress=progress)
        if source.fingerprint:
            check_unchanged(source, self.cache)
        return found


def check_prompts(
    backend: CellBackend, options: LoadOptions, records: list[TextRecord], section: Fidelity | Calibration
) -> None:
    _answering(backend, options).check_prompts(records, section)


def answer_prompts(
    backend: CellBackend,
    options: LoadOptions,
    records: list[TextRecord],
    section: Fidelity | Calibration,
    progress: Progress,
) -> list[TextRecord]:
    if not backend.in_process:
        devices.occupy(options.device, None)
    return _answering(backend, options).answer(records, section, progress)


def _answering(backend: CellBackend, options: LoadOptions) -> Answering:
    if not isinstance(inspector := backend.inspect(options), Answering):
        raise QbenchError(f"{backend.name} cannot answer prompts. Name plain text, or records that have replies.")
    return inspector
