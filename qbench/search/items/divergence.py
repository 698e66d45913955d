"""What the search of an embedder keeps low."""

from typing import Any

from qbench.report import text
from qbench.report.content.fronts import Measure
from qbench.search.subject import Divergence
from qbench.stats.pairs import difference
from qbench.store.results import Cell, Metric


class CosineDistance(Divergence):
    """One less the cosine of a text's embedding with the float model's, which is the score `cosine`."""

    label = "cosine distance"

    def __init__(self, task: str) -> None:
        self._key = f"{task}.cosine"
        self.plotted = Measure(self._key, "cosine", text.cosine, "task", higher_is_better=True, task=task)

    def of(self, cell: Cell) -> Metric | None:
        return None if (cosine := cell.metrics.get(self._key)) is None else _subtracted(cosine, 1, least=0)

    def difference(self, cell: Cell, other: Cell) -> Metric:
        return _subtracted(difference(cell, other, self._key), 0, least=-2)

    def gate(self, limit: float) -> dict[str, Any]:
        return {"metric": self._key, "min": round(1 - limit, 15)}

    def as_plotted(self, value: float) -> float:
        return 1 - value


def _subtracted(metric: Metric, minuend: float, least: float) -> Metric:
    figures = {"value": metric.value, "low": metric.high, "high": metric.low}
    return metric.model_copy(update={key: max(minuend - one, least) for key, one in figures.items() if one is not None})
