"""The plain summary of one model. It claims a difference only where an interval excludes zero."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import combinations

from qbench.report import plans, text
from qbench.report.fronts import KL, Front, Measure, Verdict, comparable, speed_measure, task_measures
from qbench.store.results import BASELINE, Cell

_MOST_NAMED = 6  # of a list of groups, pairs or tasks; the rest are counted


@dataclass(frozen=True)
class Finding:
    topic: str
    sentences: list[str]


def summarize(cells: list[Cell], fronts: list[Front]) -> list[Finding]:
    passed = [cell for cell in cells if cell.status == "passed"]
    findings = [Finding("Not ranked", _not_ranked(cells, fronts))]
    if any(cell.scheme != BASELINE for cell in passed):
        findings += [Finding(f"{front.quality.name} against {front.against.name}", _front(front)) for front in fronts]
        findings.append(Finding("Noise", _between_schemes(passed, KL) + _speed_noise(passed)))
        findings.append(Finding("Tasks", _tasks(passed)))
    findings.append(Finding("Fallbacks", [line for cell in cells if (line := _fallbacks(cell))]))
    if fronts and fronts[0].quality.kind == "weights":
        advice = "Weight error covers only the packed tensors and is a rough guide. Add [fidelity] to the suite for KL."
        findings.append(Finding("Quality", [advice]))
    return [finding for finding in findings if finding.sentences]


def _not_ranked(cells: list[Cell], fronts: list[Front]) -> list[str]:
    lines = []
    if stopped := [f"{cell.scheme} ({cell.status})" for cell in cells if cell.status != "passed"]:
        lines.append(f"{text.listed(stopped)} did not pass. The notes say why.")
    if not any(cell.scheme != BASELINE and cell.status == "passed" for cell in cells):
        return [*lines, "No quantized scheme has passed, so there is nothing to choose from."]
    if not fronts:
        return [*lines, "There is no Pareto front: it takes a figure for quality, and one for size or speed."]
    for front in fronts:
        measured = {cell.id for cell in front.measured}
        if lacking := [cell.scheme for cell in cells if cell.status == "passed" and cell.id not in measured]:
            lines.append(f"No comparable {front.quality.name} and {front.against.name} for {text.listed(lacking)}.")
    return lines


def _front(front: Front) -> list[str]:
    quality, against = front.quality, front.against
    if not front.members:
        return []
    order = "smallest" if against.kind == "size" else "fastest"
    label = quality.name if quality.kind == "kl" else quality.name.rpartition(" ")[2]
    members = text.listed(f"{cell.scheme} ({against.of(cell)}, {label} {quality.of(cell)})" for cell in front.members)
    lead = f"On the Pareto front, {order} first" if len(front.members) > 1 else "Alone on the Pareto front"
    losers: dict[tuple[str, str, bool], list[str]] = defaultdict(list)
    for loser, winner in front.beaten:
        claims = [_claim(measure, winner, loser) for measure in (against, quality)]
        losers[winner.scheme, " and ".join(words for words, _ in claims), all(sure for _, sure in claims)].append(
            loser.scheme
        )
    lines = [f"{lead}: {members}."]
    for (name, claim, sure), names in losers.items():
        lines.append(f"{name} {'beats' if sure else 'may beat'} {text.listed(names)}: {claim}.")
    return lines


def _claim(measure: Measure, winner: Cell, loser: Cell) -> tuple[str, bool]:
    """How the winner compares on one measure, and whether that is certain."""
    verdict = measure.verdict(winner, loser)
    if verdict is Verdict.NOISE:
        return f"the gap in {measure.name} is within noise", False
    if verdict is Verdict.UNKNOWN:
        return f"the gap in {measure.name} has no interval", False
    if measure.cost(winner) == measure.cost(loser):
        return f"the {measure.name} is the same", True
    words = {"size": "it is smaller", "speed": "it decodes faster"}
    return words.get(measure.kind, f"its {measure.name} is {'higher' if measure.higher_is_better else 'lower'}"), True


def _between_schemes(cells: list[Cell], measure: Measure) -> list[str]:
    """Which pairs of quantized schemes the measure cannot tell apart."""
    ranked = sorted((cell for cell in comparable(cells, measure) if cell.scheme != BASELINE), key=measure.cost)
    verdicts = {(i, j): measure.verdict(ranked[i], ranked[j]) for i, j in combinations(range(len(ranked)), 2)}
    found = set(verdicts.values())
    if not found:
        return []
    if found == {Verdict.CLEAR}:
        return [f"Every difference in {measure.name} between schemes is larger than the noise."]
    if found == {Verdict.UNKNOWN}:
        return [f"The differences in {measure.name} between schemes have no interval, so their noise is unknown."]

    def named(groups: list[tuple[int, ...]]) -> str:
        names = [
            f"{'between' if len(group) == 2 else 'among'} {text.listed(ranked[i].scheme for i in group)}"
            for group in groups
        ]
        more = len(names) - _MOST_NAMED
        return "; ".join(names[:_MOST_NAMED]) + (f"; and in {text.counted(more, 'more group')}" if more > 0 else "")

    lines = []
    for verdict, words in ((Verdict.NOISE, "is within noise"), (Verdict.UNKNOWN, "has no interval")):
        if pairs := {pair for pair, own in verdicts.items() if own is verdict}:
            lines.append(f"The gap in {measure.name} {words} {named(_groups(pairs, len(ranked)))}.")
    if Verdict.CLEAR in found:
        lines[-1] += " The other gaps are larger than the noise."
    return lines


def _groups(pairs: set[tuple[int, int]], count: int) -> list[tuple[int, ...]]:
    """Groups that cover the pairs and imply no other: A close to B, and B to C, does not put A close to C."""
    groups, left = [], set(pairs)
    while left:
        group = list(min(left))
        for other in range(count):
            if all((min(other, member), max(other, member)) in pairs for member in group):
                group.append(other)
        groups.append(tuple(sorted(group)))
        left -= set(combinations(groups[-1], 2))
    return groups


def _against_baseline(cells: list[Cell], measure: Measure) -> dict[str, list[Cell]]:
    """The quantized cells under "better", "worse", "within noise" and "unknown"."""
    cells = comparable(cells, measure)
    baseline = next((cell for cell in cells if cell.scheme == BASELINE), None)
    sorted_cells = defaultdict(list)
    for cell in cells:
        if baseline is not None and cell is not baseline:
            verdict = measure.verdict(cell, baseline)
            side = "better" if measure.cost(cell) < measure.cost(baseline) else "worse"
            sorted_cells[side if verdict is Verdict.CLEAR else verdict.value].append(cell)
    return sorted_cells


def _speed_noise(cells: list[Cell]) -> list[str]:
    measure = speed_measure(cells)
    if measure is None:
        return []
    sides = _against_baseline(cells, measure)
    wording = {
        "better": "faster for",
        "worse": "slower for",
        Verdict.NOISE.value: "within noise for",
        Verdict.UNKNOWN.value: "without an interval for",
    }
    parts = [f"{words} {text.listed(c.scheme for c in sides[side])}" for side, words in wording.items() if sides[side]]
    lines = [f"Against the baseline, decoding is {'; '.join(parts)}."] if parts else []
    return lines + _between_schemes(cells, measure)


def _tasks(cells: list[Cell]) -> list[str]:
    found = [(measure, sides) for measure in task_measures(cells) if (sides := _against_baseline(cells, measure))]
    if len(found) <= _MOST_NAMED:
        return [_task(measure, sides) for measure, sides in found]
    found.sort(key=lambda item: -len(item[1]["worse"]))
    rest = f"The tables hold {text.counted(len(found) - _MOST_NAMED, 'more task')}; those above have the most losses."
    return [*(_task(measure, sides) for measure, sides in found[:_MOST_NAMED]), rest]


def _task(measure: Measure, sides: dict[str, list[Cell]]) -> str:
    def delta(cell: Cell) -> str:
        return text.change(cell.value(f"{measure.key}.delta") or 0)

    parts = [
        f"{side} than the baseline for {text.listed(f'{cell.scheme} ({delta(cell)})' for cell in sides[side])}"
        for side in ("worse", "better")
        if sides[side]
    ]
    close, unknown = sides[Verdict.NOISE.value], sides[Verdict.UNKNOWN.value]
    if close:
        parts.append(f"within noise{'' if parts else ' of the baseline'} for {text.listed(c.scheme for c in close)}")
    if unknown:
        parts.append(f"without an interval, so unknown, for {text.listed(cell.scheme for cell in unknown)}")
    line = f"{measure.name} is {'; '.join(parts)}."
    deltas = [cell.metrics[f"{measure.key}.delta"] for cell in close]
    hidden = max((abs((d.low if measure.higher_is_better else d.high) or 0) for d in deltas), default=0)
    return f"{line} The noise could hide a loss of up to {text.score(hidden)}." if hidden else line


def _fallbacks(cell: Cell) -> str | None:
    fallbacks, bits = plans.fallbacks(cell.plan), cell.value("bits_per_weight")
    if fallbacks is None:
        return None
    if bits is None:
        return f"In {cell.scheme}, {fallbacks}."
    return f"{cell.scheme} takes {text.decimals(bits, 2)} bits per weight, because {fallbacks}."
