"""The answer for one model: what to ship, under which rule, and how sure that is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from qbench.report import text
from qbench.report.content.fronts import KL, SIZE, Measure, Verdict, comparable, quality_measure, speed_measures
from qbench.report.content.runtimes import caches_of, runtimes_of
from qbench.report.content.servers import server_lines
from qbench.report.content.shipping_rule import DEFAULT_KL, Rule, find_rule
from qbench.report.content.tables import share_of_checkpoint
from qbench.report.content.tasks import find_tasks
from qbench.stats.pairs import is_within_floor
from qbench.stats.parts import POSITION_RANGES, part_of
from qbench.stats.table import is_speedup
from qbench.store.results import BASELINE, Cell, GateOutcome
from qbench_quantizers.gguf.tokenizer.rules import OTHER_PRE_TOKENIZER

_MOST_NAMED = 4
_NOISE = {Verdict.CLEAR: "is beyond noise", Verdict.NOISE: "is within noise", Verdict.UNKNOWN: "has no interval"}


@dataclass(frozen=True)
class Answer:
    headline: str
    details: list[str] = field(default_factory=list)  # a line for each
    scheme: str | None = None  # the one to ship


def find_answer(cells: list[Cell], not_run: Sequence[str] = (), rank_by: Measure | None = None) -> Answer:
    """`cells` are one model's, `not_run` the names of its schemes that have no cell, and `rank_by` the suite's size."""
    servers = [cell for cell in cells if cell.is_served and cell.sound]
    lines = [line for cell in servers for line in server_lines(cell)]
    others = [cell for cell in cells if not (cell.is_served and cell.sound)]
    if servers and not any(cell.sound and cell.scheme != BASELINE for cell in others):
        left_out = _left_out([cell for cell in others if cell.scheme != BASELINE], not_run)
        return Answer(lines[0], [*lines[1:], *left_out, *_data(servers)])
    answer = _choose(others, not_run, rank_by)
    return replace(answer, details=[*answer.details, *lines])


def _choose(cells: list[Cell], not_run: Sequence[str], rank_by: Measure | None) -> Answer:
    size = rank_by or SIZE
    quantized = [cell for cell in cells if cell.scheme != BASELINE]
    sound, quality = [cell for cell in quantized if cell.sound], quality_measure(cells)
    if any(cell.random_weights for cell in cells):
        return Answer("No answer: the weights are random, so no figure shows quality.")
    if not sound:
        return Answer("No answer: no quantized scheme has figures that can be ranked.", _left_out(quantized, not_run))
    measures = (quality, size) if quality and quality.kind != "weights" else (size,)
    ranked = [cell for cell in comparable([cell for cell in cells if cell.sound], *measures) if cell.scheme != BASELINE]
    ids = {cell.id for cell in ranked}
    closing = [*_left_out([cell for cell in quantized if cell.id not in ids], not_run), *_data(ranked)]
    closing += runtimes_of(ranked, always=rank_by is not None)
    closing += caches_of(ranked) if rank_by and quality is KL else []
    closing += _other_tokens(ranked)
    if not ranked:
        return Answer("No answer: no quantized scheme has both a size and a comparable figure for quality.", closing)
    if quality and any(cell.value(quality.key) is None for cell in ranked):
        quality = None
    if (rule := find_rule(cells, ranked, quality)) is None:
        return Answer(_why_no_rule(cells, quality), closing)
    choice = _Choice(cells, ranked, rule, quality, size)
    pick = min(filter(rule.admits, ranked), key=choice.order, default=None)
    if pick is None:
        return Answer(choice.refusal(), [*choice.without_a_pick(), *closing])
    return Answer(choice.headline(pick), [*choice.reasons(pick), *closing], pick.scheme)


@dataclass(frozen=True)
class _Choice:
    """The sentences about one model's choice."""

    cells: list[Cell]  # all of the model's
    ranked: list[Cell]  # the quantized ones with sound and comparable figures
    rule: Rule
    quality: Measure | None
    size: Measure

    def order(self, cell: Cell) -> tuple[Any, Any]:
        size, loss = self.size.cost(cell), self._loss(cell)
        return (loss, size) if self.rule.prefers_quality else (size, loss)

    def headline(self, pick: Cell) -> str:
        share, whole = share_of_checkpoint(pick, self.size.key_in(pick)), pick.release or "checkpoint"
        parts = [
            self.size.of(pick) + (f" ({text.percent(share.value)} of the {whole})" if share and share.value else "")
        ]
        parts += [f"{self.quality.name} {self.quality.of(pick)}"] if self.quality else []
        if (agreement := pick.value("top1_agreement")) is not None:
            parts.append(
                f"top {'token' if pick.generates else 'class'} unchanged {text.percent(agreement)} of the time"
            )
        for speed in speed_measures([pick]):
            if is_speedup(speed.key):
                parts.append(f"{speed.of(pick)} the {'decode ' * speed.decodes}speed of {pick.timed_against}")
        return f"Ship {pick.scheme}: {', '.join(parts)}."

    def reasons(self, pick: Cell) -> list[str]:
        rivals = [cell for cell in self.ranked if self.order(cell) < self.order(pick)]
        lines = [f"{self.rule.chosen} {self._lead(pick)}", " ".join(self._remarks(pick))]
        return list(filter(None, [*lines, *self._undecided(rivals), self._unjudged(), *self._steps(pick)]))

    def refusal(self) -> str:
        if any(map(self.rule.doubts, self.ranked)):
            return f"Nothing to ship yet: the data do not show that any scheme {self.rule.demand}."
        return f"Nothing to ship: no scheme {self.rule.demand}."

    def without_a_pick(self) -> list[str]:
        lines = [*self._undecided(self.ranked), self._unjudged()]
        judged = [cell for cell in self.ranked if self.rule.covers(cell)]
        if not judged:
            return lines[-1:]
        if self.quality and not self.rule.prefers_quality:
            lines.insert(0, f"The best by {self.quality.name} is {self._figures(min(judged, key=self._loss))}.")
        else:
            lines.insert(0, f"The smallest is {self._figures(min(judged, key=self.size.cost))}.")
        takes_text = "workload" not in judged[0].protocol.get("model", {})
        if takes_text and self.rule.default and self.quality is not KL:
            lines.append("Add [fidelity] to the suite: KL decides on far less data than a task does.")
        return list(filter(None, [*lines, self._within_floor(self.ranked)]))

    def _loss(self, cell: Cell) -> Any:
        """Something to compare cells by: the less, the better the quality."""
        return self.quality.order(cell) if self.quality else 0.0

    def _figures(self, cell: Cell) -> str:
        quality = f", {self.quality.name} {self.quality.of(cell)}" if self.quality else ""
        return f"{cell.scheme} ({self.size.of(cell)}{quality})"

    def _lead(self, pick: Cell) -> str:
        """The lead over the best of the schemes that are no larger."""
        others = [cell for cell in self.ranked if cell is not pick and self.size.cost(cell) <= self.size.cost(pick)]
        if not others:
            return "Its lead is in size, which has no noise." if self.ranked[1:] else "No other scheme was compared."
        if self.quality is None:
            return "Nothing shows whether it leads in quality."
        rival = min(others, key=self._loss)
        if self._loss(rival) < self._loss(pick):
            return f"It has no lead over {self._figures(rival)}, {self.rule.objection(rival)}."
        if self._loss(rival) == self._loss(pick):
            return f"It is level with {self._figures(rival)}."
        return f"Its lead over {self._figures(rival)} {_NOISE[self.quality.verdict(pick, rival)]}."

    def _remarks(self, pick: Cell) -> list[str]:
        """What else one should know before shipping it."""
        lines, share = [], share_of_checkpoint(pick, self.size.key_in(pick))
        if pick.release and share and (share.value or 0) >= 1:
            lines.append(f"The {pick.release} itself is no larger, and loses nothing: prefer it wherever it runs.")
        if doubted := dict.fromkeys(gate.metric for gate in pick.gates if gate.status == "inconclusive"):
            lines.append(f"Its gate on {text.listed(doubted)} is inconclusive, which the suite lets pass.")
        if self.rule.prefers_quality and (pick.value("kl") or 0) > DEFAULT_KL:
            lines.append(f"Its KL is above the default limit of {DEFAULT_KL}.")
        if self.quality is None or self.quality.kind == "weights":
            lines.append("Nothing measured its outputs, and weight error is a rough guide.")
        if losses := _clear_losses(pick):
            lines.append(f"It is clearly worse than the baseline on {text.listed(losses, _MOST_NAMED)}.")
        by_category = {
            part: metric.value
            for name, metric in pick.metrics.items()
            if (part := part_of(name)) and part not in POSITION_RANGES and metric.value
        }
        if len(by_category) > 1:
            worst = max(by_category, key=by_category.__getitem__)
            lines.append(f"Its KL is highest on {worst}: {KL.show(by_category[worst])}.")
        return [*lines, *filter(None, [self._within_floor(self.ranked)])]

    def _within_floor(self, cells: list[Cell]) -> str:
        baseline = next((cell for cell in self.cells if cell.scheme == BASELINE), None)
        if baseline is None or not (floor := baseline.value("kl_noise_floor")) or self.quality is not KL:
            return ""
        within = text.listed((cell.scheme for cell in cells if is_within_floor(cell, baseline)), _MOST_NAMED)
        return within and (
            f"The KL of {within} is within the noise floor of {KL.show(floor)}, bfloat16's own KL, on the windows "
            "that measured it."
        )

    def _undecided(self, cells: list[Cell]) -> list[str]:
        """The one that would be chosen if more data decided for it."""
        doubtful = [cell for cell in cells if self.rule.doubts(cell)]
        # Without an interval every limit is undecided, however far beyond it the figure lies.
        hopeful = [cell for cell in doubtful if not any(map(_only_unsure, self.rule.doubts(cell)))]
        if not hopeful:
            return []
        cell = min(hopeful, key=self.order)
        gate = max(self.rule.doubts(cell), key=lambda gate: gate.needed_tokens or gate.needed or 0)
        needed, unit = (gate.needed_tokens, "tokens") if gate.needed_tokens else (gate.needed, gate.unit or "samples")
        count = f"about {needed:,} {unit} in all" if needed else f"more {'tokens' if unit == 'windows' else unit}"
        if gate.needed_tokens and "precision" in cell.protocol.get("fidelity", {}):
            count += ", without `precision`,"
        return [f"{self._figures(cell)} may qualify: {count} would decide it."]

    def _unjudged(self) -> str:
        names = text.listed((cell.scheme for cell in self.ranked if not self.rule.covers(cell)), _MOST_NAMED)
        return names and f"Not eligible, as no gate limits their {self.rule.limited}: {names}."

    def _steps(self, pick: Cell) -> list[str]:
        """Up: the most quality gained for each added byte. Down: the least lost for each byte saved."""
        if (quality := self.quality) is None:
            return []

        def slope(cell: Cell) -> float:
            return quality.gap(cell, pick) / (self.size.cost(cell) - self.size.cost(pick))

        def step(name: str, cells: list[Cell], best: Callable[..., Cell], otherwise: str) -> str:
            if not cells:
                return f"Step {name}: {otherwise}."
            cell = best([one for one in cells if self.rule.admits(one)] or cells, key=slope)
            objection = "" if self.rule.admits(cell) else f", {self.rule.objection(cell)}"
            gap = _NOISE[quality.verdict(cell, pick)]
            return f"Step {name}: {self._figures(cell)}{objection}. The gap in {quality.name} {gap}."

        larger = [cell for cell in self.ranked if self.size.cost(cell) > self.size.cost(pick) and slope(cell) < 0]
        smaller = [cell for cell in self.ranked if self.size.cost(cell) < self.size.cost(pick)]
        if not self.ranked[1:]:
            return []
        return [step("up", larger, min, "no larger scheme does better"), step("down", smaller, max, "none is smaller")]


def _only_unsure(gate: GateOutcome) -> bool:
    """Whether the figure misses its limit, and is undecided only because it has no interval."""
    value = gate.observed.value
    if value is None or gate.observed.low is not None:
        return False
    return value < gate.limit if gate.kind == "min" else value > gate.limit


def _clear_losses(cell: Cell) -> list[str]:
    """The task scores on which the cell is worse than the baseline, beyond noise."""
    losses = []
    for task in find_tasks([cell]):
        change = cell.metrics.get(f"{task.name}.{task.headline}.delta")
        # An embedder's scores are against the float model, which any change loses to.
        if task.headline in (None, "cosine") or task.declared or change is None:
            continue
        if change.value is not None and change.low is not None and change.high is not None:
            worse = change.high < 0 if task.higher_is_better(str(task.headline)) else change.low > 0
            losses += [f"{task.name} {task.headline} ({text.change(change.value)})"] * worse
    return losses


def _why_no_rule(cells: list[Cell], quality: Measure | None) -> str:
    if quality is not None and quality.kind != "weights":
        return f"No answer: qbench has no default limit for {quality.name}. Add a gate on {quality.key}."
    if any(cell.metrics.get("kl") or find_tasks([cell]) for cell in cells):
        remedy = "The notes say why."
    elif "workload" in cells[0].protocol.get("model", {}):
        remedy = "Add [tasks] to the suite." if cells[0].generates else "Give the model `data` in the suite."
    else:
        remedy = "Add [fidelity] to the suite."
    return f"No answer: there is no figure for the quality of the outputs. {remedy}"


def _other_tokens(cells: list[Cell]) -> list[str]:
    names = [cell.scheme for cell in cells if any(one.startswith(OTHER_PRE_TOKENIZER) for one in cell.notices)]
    return [
        f"The pre-tokenizer of {text.listed(names, _MOST_NAMED)} is not the reference's, so in use some text may be "
        "cut into other tokens. KL is measured on the reference's tokens, and does not show that."
    ] * bool(names)


def _left_out(cells: list[Cell], not_run: Sequence[str]) -> list[str]:
    names = [f"{cell.scheme} ({'no comparable figures' if cell.sound else cell.status})" for cell in cells]
    names += [f"{scheme} (not run)" for scheme in not_run]
    return [f"Not compared: {text.listed(names, _MOST_NAMED)}."] if names else []


def _data(cells: list[Cell]) -> list[str]:
    """What the figures were measured on."""
    if not cells:
        return []
    cell, parts = cells[0], []
    fidelity, windows = cell.protocol.get("fidelity", {}), cell.samples.fidelity
    source, scored = fidelity.get("text") or "a text that was not recorded", windows and sum(windows.positions)
    counted = [n for one in cells if isinstance(n := one.protocol.get("fidelity", {}).get("tokens"), int)]
    if "precision" in fidelity and len(set(counted)) > 1:
        parts.append(f"{min(counted):,} to {max(counted):,} tokens of {source}")
    elif isinstance(items := fidelity.get("items"), int):
        parts.append(f"{text.counted(items, 'item')} of {source}")
    elif isinstance(records := fidelity.get("records"), int) and scored:
        parts.append(f"{text.counted(scored, 'scored token')} in {text.counted(records, 'record')} of {source}")
    elif isinstance(tokens := fidelity.get("tokens") or scored, int):
        parts.append(f"{text.counted(tokens, 'token')} of {source}")
    counts = cell.protocol.get("tasks", {}).get("items")
    if isinstance(counts, dict):
        parts += [f"{text.counted(n, 'item')} of {name}" for name, n in counts.items() if isinstance(n, int)]
    against = ", against a Q8_0 file and not the float model" * any(one.reference_type == "Q8_0" for one in cells)
    against += next((f", against the {one.release} and not a float model" for one in cells if one.release), "")
    return [f"Measured on {text.listed(parts, _MOST_NAMED)}{against}."] if parts else []
