"""The content of a report, worked out once. The terminal, Markdown and HTML only lay it out."""

from collections import defaultdict

from qbench.report.content import notes
from qbench.report.content.fronts import find_fronts
from qbench.report.content.summary import summarize
from qbench.store.results import BASELINE, Cell, Results

GLOSSARY = (
    ("Pareto front", "The schemes that no other matches on both axes and beats on one, going by the measured values."),
    (
        "Within noise",
        "The 95% interval of the paired difference holds zero. The two may still differ: more tokens, items or "
        "rounds would tell. Each pair is judged alone, so about one in twenty equal pairs will look different.",
    ),
    ("[low, high]", "A 95% interval. Two can overlap while the paired difference is clear, as both share their data."),
    (
        "KL",
        "The mean divergence of the token or class distribution from the baseline's, in nats. 0 is no change.",
    ),
    ("Top-1 agreement", "The share of positions or items at which the likeliest token or class is the baseline's."),
    ("Size", "The stored bytes of all unique parameters, packed or not. 1 MB is 1,000,000 bytes."),
    ("File", "The size on disk of the cell's weight files, where it has any."),
    ("Model memory", "The peak memory while generating, less that of the same process before it held a model."),
    ("Coverage", "The share of the parameters that are packed."),
    ("Fallbacks", "Tensors whose shape does not fit the format asked for, with their share of the parameters."),
    ("Change, kept, flips", "Against the baseline on the same items. A flip is an answer that went right or wrong."),
    (
        "Speed-up",
        "The rate over the baseline's in the rounds timed beside it, which can differ from the baseline's own row. "
        "Below 1x is slower. In another backend it is over that backend's own float model, not over the baseline.",
    ),
    (
        "KL from exact decode",
        "How far a backend's predictions are from those of the same file with every weight decoded exactly.",
    ),
)


class ModelReport:
    """What a report says about one model's cells."""

    def __init__(self, name: str, cells: list[Cell]) -> None:
        self.name, self.cells = name, sorted(cells, key=lambda cell: cell.scheme != BASELINE)
        self.conditions, self.protocol = notes.conditions(self.cells), notes.protocol(self.cells)
        self.fronts = find_fronts(self.cells)
        self.findings = summarize(self.cells, self.fronts)


class Report:
    """What a report says about a whole run. Cells under different measuring rules count as different models."""

    def __init__(self, results: Results) -> None:
        by_model, rules = defaultdict(list), {cell.rules for cell in results.cells}
        for cell in results.cells:
            label = cell.other_rules if len(rules) > 1 else None
            by_model[f"{cell.model}, under {label}" if label else cell.model].append(cell)
        self.models = [ModelReport(name, cells) for name, cells in by_model.items()]
        self.suite, self.passed = results.suite, results.passed
        self.byline, self.outcome, self.cautions = (
            notes.byline(results),
            notes.outcome(results),
            notes.cautions(results),
        )
        self.notes, self.gates, self.environment = (
            notes.notes(results),
            notes.gates(results),
            notes.environment(results),
        )
