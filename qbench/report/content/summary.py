"""The plain summary of one model. It claims a difference only where an interval excludes zero."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import combinations, starmap
from typing import Literal

from qbench.report import text
from qbench.report.content import plans
from qbench.report.content.fronts import (
    Front,
    Measure,
    Verdict,
    comparable,
    quality_measure,
    speed_measures,
    task_measure,
    verdict_on,
)
from qbench.report.content.tasks import find_tasks
from qbench.stats.table import is_speedup
from qbench.store.results import BASELINE, Cell

_MOST_NAMED = 6  # of a list of groups, pairs or tasks; the rest are counted


@dataclass(frozen=True)
class Finding:
    topic: str
    remarks: list[str]
    lead: str = ""  # introduces the picks
    picks: list[tuple[str, str]] = field(default_factory=list)  # each scheme on a front, with its figures

    @property
    def sentences(self) -> list[str]:
        picks = text.listed(f"{scheme} ({figures})" for scheme, figures in self.picks)
        return [f"{self.lead}: {picks}.", *self.remarks] if picks else self.remarks


def summarize(cells: list[Cell], fronts: list[Front]) -> list[Finding]:
    sound = [cell for cell in cells if cell.sound]
    findings = [Finding("Not ranked", _not_ranked(cells, fronts))]
    if gated := [f"{cell.scheme} ({cell.status})" for cell in sound if cell.status != "passed"]:
        findings.append(Finding("Gates", [f"Ranked, but not past the gates: {text.listed(gated)}. The notes say why."]))
    if any(cell.scheme != BASELINE for cell in sound):
        findings += map(_front, fronts)
        quality = quality_measure(cells)
        noise = _between_schemes(sound, quality) if quality and quality.kind != "weights" else []
        noise += [line for measure in speed_measures(sound) for line in _speed(sound, measure)]
        findings += [Finding("Noise", noise), Finding("Tasks", _tasks(sound))]
    findings.append(Finding("Fallbacks", [line for cell in cells if (line := _fallbacks(cell))]))
    if fronts and fronts[0].quality.kind == "weights":
        advice = "Weight error covers only the packed tensors and is a rough guide."
        if not cells[0].generates:
            advice += " Scores need the model's `data`."
        elif "workload" not in cells[0].protocol.get("model", {}):
            advice += " Add [fidelity] to the suite for KL."
        findings.append(Finding("Quality", [advice]))
    return [finding for finding in findings if finding.sentences]


def standings(front: Front) -> dict[str, str]:
    """By id, whether each ranked cell is on the front: "yes", "no", or "tied" where it is beaten only within noise."""
    tied = {loser.id for loser, winner in front.beaten if front.quality.verdict(winner, loser) is Verdict.NOISE}
    beaten = {loser.id: "tied" if loser.id in tied else "no" for loser, _ in front.beaten}
    return {cell.id: "yes" for cell in front.members if cell.scheme != BASELINE} | beaten


def ranking_lines(front: Front) -> list[str]:
    """What a ranked table's marks mean, and which schemes tie."""
    quality, size = front.quality.name, front.against.name
    lines = [f"On the front: no other scheme matches it in both {size} and {quality}, and beats it in one."]
    if "tied" in standings(front).values():
        lines[0] += f" Tied: one that is no larger beats it in {quality}, but within noise."
    ties = _between_schemes([cell for cell in front.measured if cell.sound], front.quality)
    return lines + (ties if front.quality.kind != "weights" else [])


def _not_ranked(cells: list[Cell], fronts: list[Front]) -> list[str]:
    lines = []
    if stopped := [f"{cell.scheme} ({cell.status})" for cell in cells if not cell.sound]:
        lines.append(f"{text.listed(stopped)} did not pass. The notes say why.")
    if not any(cell.scheme != BASELINE and cell.sound for cell in cells):
        return [*lines, "No quantized scheme has passed, so there is nothing to choose from."]
    if any(cell.random_weights for cell in cells):
        return [*lines, "There is no Pareto front: the weights are random, so no figure shows quality."]
    if not fronts:
        return [*lines, "There is no Pareto front: it takes a figure for quality, and one for size or speed."]
    for front in fronts:
        measured = {cell.id for cell in front.measured}
        wanted = (cell for cell in cells if cell.sound and front.against.covers(cell))
        if lacking := [cell.scheme for cell in wanted if cell.id not in measured]:
            lines.append(f"No comparable {front.quality.name} and {front.against.name} for {text.listed(lacking)}.")
    return lines


def _front(front: Front) -> Finding:
    quality, against = front.quality, front.against
    order = "smallest" if against.kind == "size" else "fastest"
    label = quality.name if quality.kind == "kl" else quality.name.rpartition(" ")[2]
    if is_speedup(against.key) and front.measured[0].has_own_backend:
        order = f"speed-ups over {front.measured[0].timed_against}, {order}"
    marks = {"failed": ", failed a gate", "inconclusive": ", a gate is undecided"}
    picks = [
        (cell.scheme, f"{against.of(cell)}, {label} {quality.of(cell)}{marks.get(cell.status, '')}")
        for cell in front.members
    ]
    lead = f"On the Pareto front, {order} first" if len(front.members) > 1 else "Alone on the Pareto front"
    losers = defaultdict(list)
    for loser, winner in front.beaten:
        claims = [_claim(measure, winner, loser) for measure in (against, quality)]
        standings = {standing for _, standing in claims}
        verb = "beats" if "open" not in standings else "may beat" if "ahead" in standings else "is not clearly ahead of"
        losers[winner.scheme, verb, ", and ".join(words for words, _ in claims)].append(loser)
    lines = [f"{name} {verb} {_schemes(own)}: {claim}." for (name, verb, claim), own in losers.items()]
    return Finding(front.title, lines + _doubtful_members(front), lead, picks)


def _doubtful_members(front: Front) -> list[str]:
    """Sentences on the front's members whose one advantage over another member is within noise."""
    lines = []
    for cell in front.members:
        for lead, lag in ((front.quality, front.against), (front.against, front.quality)):
            ahead = [other for other in front.members if lag.cost(other) < lag.cost(cell)]
            nearest = min(ahead, key=lead.cost, default=None)
            if nearest is None or lag.verdict(nearest, cell) is not Verdict.CLEAR:
                continue
            if lead.verdict(cell, nearest) is Verdict.NOISE:
                edge, gap = _claim(lag, nearest, cell)[0], _claim(lead, cell, nearest)[0]
                lines.append(
                    f"{nearest.scheme} may beat {cell.scheme}, though both are on the front: {edge}, and {gap}."
                )
    return lines


def _claim(measure: Measure, winner: Cell, loser: Cell) -> tuple[str, Literal["ahead", "level", "open"]]:
    """How the winner compares on one measure, where its point estimate is no worse."""
    verdict = measure.verdict(winner, loser)
    if verdict is Verdict.NOISE:
        return f"the gap in {measure.name} is within noise", "open"
    if verdict is Verdict.UNKNOWN:
        return f"the gap in {measure.name} has no interval", "open"
    if measure.cost(winner) == measure.cost(loser):
        return f"the {measure.name} is the same", "level"
    quality = f"its {measure.name} is {'higher' if measure.higher_is_better else 'lower'}"
    faster = "it decodes faster" if measure.decodes else "it is faster"
    return {"size": "it is smaller", "speed": faster}.get(measure.kind, quality), "ahead"


def _between_schemes(cells: list[Cell], measure: Measure) -> list[str]:
    """Which pairs of quantized schemes the measure cannot tell apart."""
    ranked = sorted((cell for cell in comparable(cells, measure) if cell.scheme != BASELINE), key=measure.cost)
    verdicts = {(i, j): measure.verdict(ranked[i], ranked[j]) for i, j in combinations(range(len(ranked)), 2)}
    found = set(verdicts.values())
    if not found:
        return []
    if found == {Verdict.CLEAR}:
        return [f"Every gap in {measure.name} between two schemes is larger than the noise."]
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
        lines[-1] += f" Every other gap in {measure.name} is larger than the noise."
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
    """The quantized cells that are "better" or "worse" than the baseline, "close" to it, or of "unknown" noise."""
    sides: dict[str, list[Cell]] = defaultdict(list)
    for cell in cells:
        if cell.scheme != BASELINE and cell.value(measure.key) is not None:
            change = measure.change(cell)
            clear = "better" if ((change.value or 0) > 0) == measure.higher_is_better else "worse"
            sides[{Verdict.NOISE: "close", Verdict.UNKNOWN: "unknown"}.get(verdict_on(change), clear)].append(cell)
    return sides


def _schemes(cells: list[Cell]) -> str:
    return text.listed(cell.scheme for cell in cells)


def _speed(cells: list[Cell], measure: Measure) -> list[str]:
    cells = list(filter(measure.covers, cells))
    if cells[0].has_own_backend and not any(one.value(key) for one in cells for key in one.metrics if is_speedup(key)):
        return []
    sides = _against_baseline(cells, measure)
    against = cells[0].timed_against if cells[0].has_own_backend else "the baseline's"
    doing, speed = ("Decoding", "decode speed") if measure.decodes else ("A forward pass", "speed")
    wordings = {
        "better": "{2} is faster than {1} with {0}.",
        "worse": "{2} is slower than {1} with {0}.",
        "close": "{2} is within noise of {1} with {0}.",
        "unknown": "No interval sets the {3} of {0} against {1}.",
    }
    lines = [words.format(_schemes(sides[key]), against, doing, speed) for key, words in wordings.items() if sides[key]]
    return lines + _between_schemes(cells, measure)


def _tasks(cells: list[Cell]) -> list[str]:
    """Each task's headline score, any other that shows a further loss, and all of a plug-in's."""
    shown: dict[Measure, dict[str, list[Cell]]] = {}
    for task in find_tasks(cells):
        known: set[str] = set()
        for score in task.headline_first:
            sides = _against_baseline(cells, measure := task_measure(task, score))
            worse = {cell.id for cell in sides["worse"]}
            if score == task.headline or task.declared or worse - known:
                shown[measure] = sides
            known = worse if score == task.headline else known
    if len(shown) <= _MOST_NAMED:
        return list(filter(None, starmap(_task, shown.items())))
    worst = sorted(shown.items(), key=lambda pair: -len(pair[1]["worse"]))[:_MOST_NAMED]
    rest = f"The tables hold {text.counted(len(shown) - _MOST_NAMED, 'more score')}; those above show the most losses."
    return [*filter(None, starmap(_task, worst)), rest]


def _task(measure: Measure, sides: dict[str, list[Cell]]) -> str:
    def with_changes(cells: list[Cell]) -> str:
        return text.listed(f"{cell.scheme} ({measure.show_change(measure.change(cell).value or 0)})" for cell in cells)

    changes = [measure.change(cell) for cell in sides["close"]]
    loss = max((abs((c.low if measure.higher_is_better else c.high) or 0) for c in changes), default=0)
    hidden = f", which could hide a loss of up to {measure.show(loss)}" if loss else ""
    wordings = {
        "worse": f"Worse than the baseline with {with_changes(sides['worse'])}.",
        "better": f"Better than the baseline with {with_changes(sides['better'])}.",
        "close": f"Within noise of the baseline with {_schemes(sides['close'])}{hidden}.",
        "unknown": f"No interval for the change with {_schemes(sides['unknown'])}.",
    }
    parts = " ".join(words for key, words in wordings.items() if sides[key])
    return f"{measure.name}: {parts}" if parts else ""


def _fallbacks(cell: Cell) -> str | None:
    fallbacks, bits = plans.fallbacks(cell.plan), cell.value("bits_per_weight")
    if fallbacks is None:
        return None
    if bits is None:
        return f"In {cell.scheme}, {fallbacks}."
    # Fallbacks explain the size only where they hold most of it; a float head may weigh more.
    mostly = 2 * sum(row.nbytes for row in cell.plan if row.fell_back) > sum(row.nbytes for row in cell.plan)
    return f"{cell.scheme} takes {text.decimals(bits, 2)} bits per weight{', because' if mostly else ';'} {fallbacks}."
