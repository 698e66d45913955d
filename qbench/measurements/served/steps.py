"""The steps of a server's cell. This module imports no torch."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from qbench.data.prompts import built_in_prompts, reply_limit
from qbench.measurements.fidelity import Fidelity
from qbench.protocols.jobs import FIDELITY, Job
from qbench.protocols.measurement import Measurement
from qbench.protocols.models import Replying, TopTokens
from qbench.protocols.pool import Running, WorkerPool
from qbench.stats import metrics, served
from qbench.store.cache import digest
from qbench.store.measurement_result import GreedyReply, MeasurementResult
from qbench.store.results import Cell, Metric
from qbench.workers.calls import LazyModule, Progress

if TYPE_CHECKING:
    from qbench.measurements.served import replies, top_tokens
else:
    replies = LazyModule("qbench.measurements.served.replies")
    top_tokens = LazyModule("qbench.measurements.served.top_tokens")

_LEAST_PROMPTS = 8
_NO_LOGITS = "it needs the whole distribution, and a server gives at most its top tokens. kl_topk is a lower bound"
_NO_PROMPT_SCORES = "the server gives no log-probabilities of a prompt's tokens"


class TopTokenFidelity(Fidelity):
    """`kl_topk` and top-1 agreement on the text of [fidelity], and perplexity where the server scores prompts."""

    needs = (TopTokens,)

    @classmethod
    def for_job(cls, name: str, job: Job) -> list[Self]:
        """It takes the place of the step of that name, and so is paired with the baseline's."""
        return [cls(FIDELITY, job)] if job.suite.fidelity and TopTokens in job.cell.capabilities else []

    def compare(self, cell: Running, path: Path, progress: Progress) -> MeasurementResult:
        return cell.measure(top_tokens.compare_with_reference, self.windows, path, self.precision, progress=progress)

    def add_to(self, cell: Cell, own: MeasurementResult, baseline: MeasurementResult) -> None:
        section = self.job.suite.fidelity
        assert section is not None
        names = metrics.fidelity_metric_names(section.protocol)
        cell.metrics |= dict.fromkeys(names, Metric(value=None, reason=_NO_LOGITS))
        cell.metrics |= own.missing(served.TOP_TOKEN_METRICS)
        cell.samples.top_tokens = found = own.samples.top_tokens
        if found is not None:
            cell.metrics |= dict.fromkeys(served.TOP_TOKEN_METRICS, Metric(value=None, reason=_NO_PROMPT_SCORES))
            cell.metrics |= served.top_token_metrics(found, baseline.samples.fidelity)
            cell.protocol["fidelity"] = {"text": section.text_name, **own.protocol}


class ReplyAgreement(Measurement):
    """The server's greedy replies beside the reference's, and the tokens that its chat template gives."""

    needs = (Replying,)

    @classmethod
    def for_job(cls, name: str, job: Job) -> list[Self]:
        return [cls(name, job)] if job.suite.fidelity and Replying in job.cell.capabilities else []

    def prepare(self, pool: WorkerPool) -> None:
        self._expected(pool)

    def run(self, cell: Running, pool: WorkerPool, progress: Progress) -> MeasurementResult:
        expected = self._expected(pool)
        return cell.measure(replies.compare_replies, self.windows, *self._sizes, expected, progress=progress)

    def add_to(self, cell: Cell, own: MeasurementResult, baseline: MeasurementResult) -> None:
        cell.samples.replies = found = own.samples.replies
        cell.metrics |= served.reply_metrics(found) if found else own.missing(served.REPLY_METRICS)
        cell.protocol |= {"replies": own.protocol} if found else {}

    @property
    def _sizes(self) -> tuple[int, int]:
        """The most tokens of one reply, and how many built-in prompts stand in for a text that has none."""
        assert self.job.suite.fidelity is not None
        tokens = self.job.suite.fidelity.tokens
        return reply_limit(tokens), max(tokens // reply_limit(tokens), _LEAST_PROMPTS)

    def _expected(self, pool: WorkerPool) -> list[GreedyReply]:
        """The reference's replies, which are generated once for every server and run."""

        def answer() -> list[dict[str, Any]]:
            with pool.baseline(self.job) as baseline:
                found = baseline.measure(replies.reference_replies, self.windows, *self._sizes, progress=lambda _: None)
            self.job.check_unchanged(pool.cache)
            return [one.model_dump() for one in found.replies]

        key = digest("replies for servers", self.job.model_key, self.job.data_key, built_in_prompts())
        return list(map(GreedyReply.model_validate, pool.cache.remember(key, answer)))
