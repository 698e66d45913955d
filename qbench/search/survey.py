"""What a search knows of a model before it chooses. All of it is cached, so a second budget starts no worker here."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from qbench.artifacts.code import borrowed_code
from qbench.artifacts.models import ModelSource, check_unchanged
from qbench.data.held_out import CalibrationText, ScoredText, hold_out
from qbench.data.hub import Hub
from qbench.execute import identity
from qbench.search.allocation import Option, Options
from qbench.search.space import Candidate, Settings, Space
from qbench.search.texts import Texts
from qbench.store.cache import Cache, digest
from qbench.store.suite_schema import Calibration
from qbench.system.machine import runtime_settings
from qbench.workers.calls import Progress, Worker


@dataclass(frozen=True)
class Lengths:
    searched: int
    held_out: int
    context: int

    @property
    def section(self) -> Calibration:
        return Calibration(tokens=self.searched, context=self.context)


@dataclass(frozen=True)
class Costs:
    options: Options
    source_type: str  # the GGUF type that holds the checkpoint exactly
    notices: list[str]


def _calibration_text(texts: Texts, lengths: Lengths) -> CalibrationText:
    """As the recipe's suite has it."""
    return hold_out(texts.whole, ScoredText(texts.held_out, lengths.held_out), {})


class Survey:
    def __init__(
        self, source: ModelSource, device: str, trust_remote_code: bool, cache: Cache, worker: Callable[[], Worker]
    ) -> None:
        self._source, self._device, self._trust, self._cache = source, device, trust_remote_code, cache
        self._worker, self._has_surveyor = worker, False
        code, machine = identity.code_fingerprint(cache), runtime_settings()
        # A run's cells do not depend on the search's own code, so the fingerprint leaves it out.
        own = cache.files_digest(here := Path(__file__).parent, here.glob("*.py"))
        borrowed = [one.commit for one in borrowed_code(source, cache, Hub())] if trust_remote_code else []
        self._key = digest(code, own, source.fingerprint, borrowed, device, machine, trust_remote_code)

    def space(self, settings: Settings) -> Space:
        found = self._kept(["space", asdict(settings)], lambda: asdict(self._ask("space", settings)))
        return replace(Space(**found), tensors=[Candidate(*one) for one in found["tensors"]])

    def lengths(self, texts: Texts, wanted: tuple[int, int], context: int | None, retries: bool) -> Lengths:
        arguments = ((texts.searched, texts.held_out), wanted, context, retries)
        return Lengths(*self._kept(["lengths", arguments], lambda: self._ask("lengths", *arguments)))

    def tuning_texts(self, texts: Texts, lengths: Lengths) -> list[str]:
        arguments = (texts.searched, texts.held_out, (lengths.searched, lengths.held_out))
        return list(self._kept(["tuning texts", arguments], lambda: self._ask("tuning_texts", *arguments)))

    def costs(self, space: Space, settings: Settings, texts: Texts, lengths: Lengths, progress: Progress) -> Costs:
        unscored = _calibration_text(texts, lengths)

        def measure() -> Any:
            arguments = (self._fetch(), space.tensors, settings, texts.searched, unscored, lengths.section)
            return self._ask("costs", *arguments, progress=progress)

        found = self._kept(
            ["costs", space.tensors, settings.effort, texts.searched, unscored, lengths.searched, lengths.context],
            measure,
        )
        options = {
            one.name: [Option(one.sizes[format], kl, format) for format, kl in found["kl"][one.name].items()]
            for one in space.tensors
        }
        return Costs(options, found["source_type"], found["notices"])

    def imatrix(self, space: Space, texts: Texts, lengths: Lengths) -> Path:
        unscored = _calibration_text(texts, lengths)

        def make(path: Path) -> dict[str, Any]:
            self._ask("write_imatrix", self._fetch(), space.tensors, unscored, lengths.section, path)
            check_unchanged(self._source, self._cache)
            return {}

        name = digest(self._key, unscored, asdict(lengths))
        return self._cache.keep_file("importance", f"{name}.gguf", make)[0]

    def _kept(self, parts: list[Any], measure: Callable[[], Any]) -> Any:
        key = digest("search", self._key, parts)
        if (found := self._cache.get(key)) is None:
            found = measure()
            check_unchanged(self._source, self._cache)
            self._cache.put(key, found)
        return found

    def _ask(self, question: str, *arguments: object, progress: Progress | None = None) -> Any:
        if not self._has_surveyor:
            # With the weights, since sizes depend on their dtypes, which a config may give wrongly.
            settings = (self._fetch(), self._device, self._trust)
            self._worker().request("qbench.search.surveying:Surveyor", *settings)
            self._has_surveyor = True
        return self._worker().request(question, *arguments, progress=progress)

    def _fetch(self) -> Path:
        return self._source.fetch(trust_remote_code=self._trust).absolute()
