"""What the answer says about servers. One has no size and no exact KL, so it is described, and never ranked."""

from qbench.report import text
from qbench.report.content.shipping_rule import DEFAULT_KL
from qbench.stats.served import KL_TOPK, REPLY_AGREEMENT, TEMPLATE_AGREEMENT, UNFINISHED
from qbench.store.results import Cell

_GATES = {"passed": "passes its gates", "failed": "fails a gate", "inconclusive": "is undecided on a gate"}


def server_lines(cell: Cell) -> list[str]:
    """The figures of a server's sound cell in one line, and then what is wrong with it."""
    parts = []
    if (bound := cell.value(KL_TOPK)) is not None:
        parts.append(f"KL at least {text.significant(bound)}")
    if (same := cell.value(REPLY_AGREEMENT)) is not None:
        parts.append(f"{text.percent(same)} of greedy replies unchanged")
    if (rate := cell.value("decode_tps")) is not None and (wait := cell.value("ttft_ms")) is not None:
        parts.append(f"{text.significant(rate)} tok/s after {text.significant(wait)} ms")
    is_gated = any(gate.status != "skipped" for gate in cell.gates)
    verdict = f" {_GATES.get(cell.status, cell.status)}" * is_gated
    figures = ", ".join(parts) or "its figures are in the tables"
    name = cell.scheme if cell.scheme.partition("-")[0] == "server" else f"server {cell.scheme}"
    return [f"The {name}{verdict}: {figures}.", *filter(None, [" ".join(_faults(cell))])]


def _faults(cell: Cell) -> list[str]:
    lines, bound = [], cell.metrics.get(KL_TOPK)
    if (same := cell.value(TEMPLATE_AGREEMENT)) is not None and same < 1:
        lines.append(
            f"Its chat template gives other tokens than the reference's for {text.percent(1 - same)} of prompts."
        )
    if unfinished := cell.value(UNFINISHED):
        lines.append(f"It fails to stop in {text.percent(unfinished)} of the replies that the reference ends.")
    if bound is not None and bound.low is not None and bound.low > DEFAULT_KL:
        lines.append(f"Its KL is above the default limit of {DEFAULT_KL}.")
    if bound is not None and bound.value is None and bound.reason:
        lines.append(text.sentence(f"Its KL is unknown: {bound.reason}"))
    return lines
