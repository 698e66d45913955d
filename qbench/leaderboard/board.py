"""The leaderboard: rows, the measures they can be ranked by, and the groups within which they are."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from qbench.leaderboard.ranks import Conditions, measure_conditions, model_conditions, rank, too_uncertain
from qbench.leaderboard.rows import UNTRAINED, PlanLine, Row, Source, Standing, merge, read_sources
from qbench.report import text
from qbench.report.content.fronts import KL, SIZE, SPEED_KEYS, WEIGHT_ERROR, Measure, built_in, task_measure
from qbench.report.content.runtimes import LARGE_GAP
from qbench.report.content.tasks import find_tasks
from qbench.stats.choices import ANSWER_KL
from qbench.store.results import Cell
from qbench_kernels.errors import QbenchError

_SPEEDS = [built_in(key, "speed", "forward speed-up" if key == "forward_speedup" else None) for key in SPEED_KEYS]
_PERPLEXITY = replace(built_in("perplexity", "kl"), show=text.score)
_OF_SERVERS = [built_in("kl_topk", "server"), built_in("reply_agreement", "server")]
_TASK_COLUMNS = 2

# Between backticks is code. Nothing in results says where the repository is.
INSTALL = (
    "To measure rows yourself, run `pip install .` in a clone of qbench, or `pip install git+URL` with its address. "
    "The distribution is `qbench-harness`; `qbench` on PyPI is another project."
)
RULES = (
    (
        "Groups",
        "Rows are ranked only against rows of the same weights and dtype that were measured on the same data by the "
        "same protocol and version of qbench's rules, and for speed on the same runtime, hardware, kernels, threads "
        "and lengths. Ranks in different groups say nothing about each other. Where a column mixes groups, each figure "
        "names its own.",
    ),
    (
        "Ties",
        "Going down from the best estimate, a row shares the rank above unless it is clearly worse than a row of that "
        "rank; in a group of over 32, than its first row or its row with the best worst case. Rows with equal figures "
        "always share a rank. Rows on either side of a boundary may still be close.",
    ),
    (
        "Clearly worse",
        "The 95% interval of the difference, taken on the stored samples, excludes zero. Without samples, the two "
        "rows' own intervals do not overlap. A figure with too few samples for an interval takes no rank, and one "
        "that never has an interval goes by its value.",
    ),
    ("Weight MSE", "A mean over the packed tensors alone, so packing more can lower it. It is only a rough guide."),
    ("KL", "Mean divergence from the float model's token or class distribution, in nats. Lower is better."),
    ("KL at least", "A lower bound on a server's KL, from its top tokens. It is ranked only against other servers'."),
    (
        "Speed-up",
        "Tokens or items a second, as a multiple of the float model's in the same run and runtime. For llama.cpp "
        "that is its own F16, and for ONNX Runtime its own float32, so their speed-ups do not compare with torch's.",
    ),
    (
        "Large runtime gap",
        f"The runtime's predictions are over {LARGE_GAP} nats of KL from those of the same file decoded exactly.",
    ),
)


@dataclass(frozen=True)
class Group:
    measure: Measure
    model: str
    conditions: str
    rows: list[Row]  # the best first


@dataclass(frozen=True)
class Board:
    sources: list[Source]
    plans: list[tuple[PlanLine, ...]]
    rows: list[Row]  # in the order of the first measure's groups and ranks, then the unranked
    measures: list[Measure]
    groups: list[Group]

    @property
    def headlines(self) -> list[Measure]:
        """The first measure, and one for each task and for speed."""
        chosen: dict[tuple[str, str | None], Measure] = {}
        for measure in self.measures:
            if not chosen or measure.kind in ("server", "task", "speed"):
                chosen.setdefault((measure.kind, measure.task), measure)
        return list(chosen.values())

    @property
    def columns(self) -> list[Measure]:
        """The headlines that fit side by side."""
        tasks = [measure for measure in self.headlines if measure.task is not None]
        return [measure for measure in self.headlines if measure not in (*tasks[_TASK_COLUMNS:], SIZE)]

    @property
    def byline(self) -> str:
        models, runs = len({row.cell.model for row in self.rows}), len({row.run for row in self.rows})
        latest = self.sources[-1].results.created
        counts = f"{text.counted(len(self.rows), 'row')} for {text.counted(models, 'model')}"
        sentences = [f"{counts}, from {text.counted(runs, 'run')}.", latest and f"Latest run: {latest[:10]}."]
        for rules, count in Counter(row.rules for row in self.rows if row.rules).items():
            sentences.append(
                f"Under {rules}: {text.counted(count, 'row')}, whose figures do not compare with those of a new run."
            )
        return " ".join(filter(None, sentences))


def build_board(paths: Sequence[Path]) -> Board:
    sources, plans = read_sources(paths)
    rows = merge(sources)
    if not rows:
        names = text.listed(map(str, paths), limit=3)
        raise QbenchError(f"{names}: there are no cells to list. Name the results of a run that measured some.")
    rows.sort(key=lambda row: (row.cell.model.casefold(), row.cell.scheme, row.run))
    measures, models = _measures(rows), {row: model_conditions(row) for row in rows}
    groups: list[Group] = []
    for measure in measures:
        for words, members in _comparable(rows, models, measure):
            ranks = rank([row.cell for row in members], measure)
            sharing = Counter(place for _, place in ranks)
            for index, place in ranks:
                members[index].standings[measure.key] = Standing(place, len(groups), sharing[place] > 1)
            names = text.listed(dict.fromkeys(row.cell.model for row in members), limit=2)
            groups.append(Group(measure, names, words, [members[index] for index, _ in ranks]))
    ranked = [row for group in groups if group.measure is measures[0] for row in group.rows]
    return Board(sources, plans, list(dict.fromkeys([*ranked, *rows])), measures, groups)


def _measures(rows: list[Row]) -> list[Measure]:
    """Those that some row can be ranked by, the most telling first."""
    kinds: dict[tuple[str, ...], Cell] = {}
    for row in rows:
        if row.problem is None:
            kinds.setdefault(tuple(key for key, m in row.cell.metrics.items() if m.value is not None), row.cell)
    cells = list(kinds.values())
    tasks = [
        task_measure(task, score)
        for task in find_tasks(cells)
        for score in (task.scores if task.declared else dict.fromkeys([task.headline, "acc_norm", ANSWER_KL]))
        if score is not None
    ]
    stored = {key for keys in kinds for key in keys}
    if all(row.cell.random_weights for row in rows):
        stored.discard(WEIGHT_ERROR.key)
    fidelity = KL if KL.key in stored else _PERPLEXITY
    known = (fidelity, *_OF_SERVERS, *tasks, *_SPEEDS, WEIGHT_ERROR, SIZE)
    return [measure for measure in known if measure.key in stored] or [KL]


def _comparable(rows: list[Row], models: dict[Row, Conditions], measure: Measure) -> list[tuple[str, list[Row]]]:
    """The groups and their conditions in words. A row that stores the measure but cannot be ranked is told why."""
    members: dict[Hashable, list[Row]] = defaultdict(list)
    words: dict[Hashable, str] = {}
    for row in rows:
        if (metric := row.cell.metrics.get(measure.key)) is None:
            continue
        missing = (metric.reason or "the figure is missing") if metric.value is None else None
        untrained = UNTRAINED if row.cell.random_weights and measure.kind not in ("speed", "size") else None
        if reason := row.problem or missing or untrained or too_uncertain(row.cell, measure):
            row.standings[measure.key] = Standing(reason=reason)
            continue
        model, measured = models[row], measure_conditions(row, measure)
        members[model.key, measured.key].append(row)
        words.setdefault((model.key, measured.key), "; ".join(filter(None, (model.words, measured.words))))
    return [(words[key], group) for key, group in members.items()]
