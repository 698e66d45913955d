"""What changed, in words: both models' replies where a cell's KL is highest, and the task items that flipped."""

import heapq
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain, zip_longest
from typing import TYPE_CHECKING, Any, Self

from qbench.measurements.fidelity import Fidelity
from qbench.protocols.jobs import EXAMPLES, FIDELITY, SERVED_REPLIES, Job
from qbench.protocols.measurement import Measurement
from qbench.protocols.models import Logits
from qbench.protocols.pool import Running, WorkerPool
from qbench.stats import scores
from qbench.store.cache import digest
from qbench.store.examples import CellExamples, ChangedReply, FlippedItem, ReplyText
from qbench.store.measurement_result import GreedyReply, MeasurementResult
from qbench.store.results import Cell
from qbench.system.errors import NotFiniteError
from qbench.workers.calls import LazyModule, Progress
from qbench.workers.client import WorkerError
from qbench_kernels.errors import QbenchError

if TYPE_CHECKING:
    from qbench.measurements import greedy
else:
    greedy = LazyModule("qbench.measurements.greedy")

USUAL_REPLIES = 3  # for conversations, unless the user gives a number
_USUAL_FLIPS = 10
_FAULTS = (QbenchError, WorkerError, NotFiniteError)


class Replies(Measurement):
    """Both models' greedy replies in the cell's worst windows. It gives no figure, and its faults fail no cell."""

    needs, loads_baseline = (Logits,), True

    @classmethod
    def for_job(cls, name: str, job: Job) -> list[Self]:
        return [cls(name, job)] if job.replies and job.scheme is not None else []

    def key(self) -> Any:
        return [Fidelity(FIDELITY, self.job).key(), self._count]

    def prepare(self, pool: WorkerPool) -> None:
        """Where the KL is already known, the baseline answers before the cell loads, so the two need not both fit."""
        with suppress(*_FAULTS):  # `run` tries again, and reports it
            self._baseline_replies(pool, self._worst())

    def run(self, cell: Running, pool: WorkerPool, progress: Progress) -> MeasurementResult:
        if FIDELITY not in self.job.earlier or self.job.earlier[FIDELITY].unpaired:
            return MeasurementResult(unpaired="its KL was not measured")
        if not (numbers := self._worst()):
            return MeasurementResult()
        try:
            is_due = bool(self._unanswered(pool, numbers)) and not pool.holds_baseline(self.job)
            if is_due and not cell.model.has_room(self.job.parameters):
                return MeasurementResult(unpaired="the baseline does not fit in memory beside it. Run again for them")
            expected = self._baseline_replies(pool, numbers)
            answer = partial(cell.measure, greedy.greedy_replies, self.windows, numbers, progress=progress)
            own = pool.alone_if_need_be(self.job, cell, answer)
        except _FAULTS as error:
            if cell.worker.closed:  # the later steps cannot run
                raise
            return MeasurementResult(unpaired=f"generating them failed: {error}")
        self.job.check_unchanged(pool.cache)  # the tokenizer was read only now
        return MeasurementResult(replies=own.replies, baseline_replies=expected, kernel_faults=own.kernel_faults)

    def add_to(self, cell: Cell, own: MeasurementResult, baseline: MeasurementResult) -> None:
        """Nothing: a cell is stored in results.json, which holds none of the user's text. See `find_examples`."""

    @property
    def _count(self) -> int:
        return max(self.job.replies, USUAL_REPLIES)  # so that asking for fewer generates nothing again

    def _worst(self) -> list[int]:
        """The numbers of the windows with the highest KL, as far as it is known and above 0."""
        samples = self.job.earlier.get(FIDELITY, MeasurementResult()).samples.fidelity
        kl = samples.kl if samples else []
        return heapq.nlargest(self._count, (number for number, one in enumerate(kl) if one > 0), key=kl.__getitem__)

    def _key(self, number: int) -> str:
        return digest("baseline's reply", self.job.model_key, self.job.data_key, number)

    def _unanswered(self, pool: WorkerPool, numbers: list[int]) -> list[int]:
        return [number for number in numbers if pool.cache.get(self._key(number)) is None]

    def _baseline_replies(self, pool: WorkerPool, numbers: list[int]) -> list[GreedyReply]:
        """Each is generated once for all of the model's cells."""
        if missing := self._unanswered(pool, numbers):
            with pool.baseline(self.job) as baseline:
                found = baseline.measure(greedy.greedy_replies, self.windows, missing, progress=lambda _: None)
            self.job.check_unchanged(pool.cache)
            for reply in found.replies:
                pool.cache.put(self._key(reply.window), reply.model_dump())
        return [GreedyReply.model_validate(pool.cache.get(self._key(number))) for number in numbers]


def find_examples(
    job: Job, cell: Cell, own: Mapping[str, MeasurementResult], baseline: Mapping[str, MeasurementResult]
) -> CellExamples | None:
    """The examples of an assembled cell, from its results and its baseline's, by step. None if there are none."""
    if job.scheme is None or job.suite.examples == 0:
        return None
    found, result = CellExamples(key=cell.key), own.get(EXAMPLES, MeasurementResult())
    if cell.samples.fidelity is not None:
        pairs = list(zip(result.baseline_replies, result.replies, strict=True))[: job.replies]
        found.replies = [changed_reply(old, new, cell.samples.fidelity.kl[new.window]) for old, new in pairs]
        found.no_replies = result.unpaired
    if served := own.get(SERVED_REPLIES):
        changed = map(changed_reply, served.baseline_replies, served.replies)
        found.replies = list(changed)[: job.suite.examples or USUAL_REPLIES]
    by_task = {
        name: list(_flips(name, result, baseline[step]))
        for step, result in own.items()
        for name in result.answers
        if step in baseline and cell.value(f"{name}.flips")
    }
    # The tasks take turns, and what was lost comes before what was gained.
    flips = sorted(filter(None, chain.from_iterable(zip_longest(*by_task.values()))), key=lambda one: not one.was_right)
    found.flips, found.flipped = flips[: max(job.suite.examples or 0, _USUAL_FLIPS)], len(flips)
    return found if found.replies or found.no_replies or found.flips else None


def changed_reply(old: GreedyReply, new: GreedyReply, kl: float | None = None) -> ChangedReply:
    """The baseline's reply and the cell's, split at the first token that differs."""
    pairs = enumerate(zip(old.ids, new.ids, strict=False))
    parting = next((index for index, (one, other) in pairs if one != other), None)

    def shown(reply: GreedyReply) -> list[str]:
        """The token that ends a reply is shown only where it is the difference."""
        return reply.pieces[:-1] if reply.has_ended and parting != len(reply.pieces) - 1 else reply.pieces

    def own_part(reply: GreedyReply) -> ReplyText:
        token, *rest = [*filter(None, [] if parting is None else shown(reply)[parting:]), ""]
        return ReplyText(token=token, rest="".join(rest), is_cut=not reply.has_ended)

    return ChangedReply(
        place=old.place,
        kl=kl,
        is_conversation=old.is_conversation,
        question=old.question,
        shared="".join(shown(old)[:parting]),
        shared_tokens=len(old.ids[:parting]),
        parts=parting is not None,
        baseline=own_part(old),
        quantized=own_part(new),
    )


def _flips(task: str, own: MeasurementResult, baseline: MeasurementResult) -> Iterator[FlippedItem]:
    """The items that `<task>.flips` counts."""
    score = str(scores.headline(own.samples.tasks[task]))
    verdicts = (one.samples.tasks[task].scores[score].items for one in (baseline, own))
    for old, new, was, now in zip(baseline.answers[task], own.answers[task], *verdicts, strict=True):
        if was != now:
            asked = old.model_dump(exclude={"answer"})
            yield FlippedItem(task=task, **asked, baseline=old.answer, quantized=new.answer, was_right=bool(was))
