"""The content of a report, worked out once. The terminal, Markdown and HTML only lay it out."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from qbench.gates.targets import is_for
from qbench.report import text
from qbench.report.content.answer import find_answer
from qbench.report.content.examples import changes
from qbench.report.content.fronts import FILE_SIZE, SIZE, Measure, find_fronts
from qbench.report.content.runtimes import outside_runtimes, ran_decoded, ran_on_reference, runtime_cautions
from qbench.report.content.summary import Finding, standings, summarize
from qbench.report.content.tables import kernel_paths
from qbench.report.content.tasks import find_tasks
from qbench.report.gates import unconfirmed
from qbench.report.next_steps import NextSteps
from qbench.store.examples import Examples
from qbench.store.results import BASELINE, Cell, Results

GLOSSARY = (
    ("Pareto front", "The schemes that no other matches on both axes and beats on one, going by the measured values."),
    ("Tied", "Off the front, but each scheme on it that beats this one does so within noise."),
    (
        "Within noise",
        "The 95% interval of the paired difference holds zero. The two may still differ: more tokens, items or "
        "rounds would tell. Each pair is judged alone, so about one in twenty equal pairs will look different.",
    ),
    ("[low, high]", "A 95% interval. Two can overlap while the paired difference is clear, as both share their data."),
    ("KL", "The mean divergence of the token or class distribution from the baseline's, in nats. 0 is no change."),
    ("KL of bfloat16 alone", "The noise floor: the KL of the baseline itself when it is run in bfloat16."),
    ("KL at least", "A server's KL over its top tokens and one bucket for the rest. Its true KL is no lower."),
    ("Top-1 agreement", "The share of positions or items at which the likeliest token or class is the baseline's."),
    ("Size", "The stored bytes of all unique parameters, packed or not. 1 MB is 1,000,000 bytes."),
    ("File", "The size on disk of the cell's weight files, where it has any."),
    ("Model memory", "The peak memory while generating, less that of the same process before it held a model."),
    ("Coverage", "The share of the parameters that are packed."),
    ("Fallbacks", "Tensors whose shape does not fit the format asked for, with their share of the parameters."),
    ("Change, kept, flips", "Against the baseline on the same items. A flip is an answer that went right or wrong."),
    ("Answer KL", "The mean divergence, in nats, of the distribution over an item's choices from the baseline's."),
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
_MOST_NAMED = 8
_DIGEST_CHARACTERS = 12
_OF_SOME_CELLS = (
    "scheme",
    "file",
    "checkpoint",
    "libraries",
    "runtime",
    "calibration",
    "server",
    "replies",
)  # sections of the protocol


class ModelReport:
    """What a report says about one model's cells."""

    def __init__(
        self,
        name: str,
        cells: list[Cell],
        not_run: Sequence[str] = (),
        examples: Examples | None = None,
        rank_by: Measure | None = None,
    ) -> None:
        """With `rank_by`, the cells are in order of that size, and those that cannot be ranked come last."""
        if (size := rank_by) is not None:
            cells = sorted(cells, key=lambda cell: (not cell.sound, cell.value(size.key_in(cell)) or math.inf))
        self.name, self.cells = name, sorted(cells, key=lambda cell: cell.scheme != BASELINE)
        self.conditions, self.protocol = conditions(self.cells), protocol(self.cells)
        self.answer, self.fronts = find_answer(self.cells, not_run, rank_by), find_fronts(self.cells, rank_by or SIZE)
        self.ranking = next((front for front in self.fronts if front.against is rank_by and standings(front)), None)
        stored = ((cell.scheme, (examples or {}).get(cell.id)) for cell in self.cells)
        self.changes = {scheme: changes(scheme, own) for scheme, own in stored if own is not None}

    @cached_property
    def findings(self) -> list[Finding]:
        return summarize(self.cells, self.fronts)


class Report:
    """What a report says about a whole run. Cells under different measuring rules count as different models."""

    def __init__(self, results: Results, examples: Examples | None = None) -> None:
        by_model, rules = defaultdict(list), {cell.rules for cell in results.cells}
        for cell in results.cells:
            label = cell.other_rules if len(rules) > 1 else None
            by_model[f"{cell.model}, under {label}" if label else cell.model].append(cell)
        rank_by = {size.key: size for size in (SIZE, FILE_SIZE)}.get(str(results.resolved_suite.get("rank_by")))
        self.models = [
            ModelReport(name, cells, _not_run(results, cells), examples, rank_by) for name, cells in by_model.items()
        ]
        self.suite, self.passed = results.suite, results.passed
        self.byline, self.outcome, self.cautions = byline(results), outcome(results), cautions(results)
        self.notes, self.gates, self.environment = notes(results), gates(results), environment(results)


def _not_run(results: Results, cells: list[Cell]) -> list[str]:
    """The suite's schemes for the model of these cells that have no cell."""
    names, tables = results.resolved_suite.get("schemes"), results.resolved_suite.get("scheme")
    if not isinstance(names, list) or not isinstance(tables, dict):
        return []
    own = {name.casefold(): table for name, table in tables.items() if isinstance(table, dict)}
    known = {BASELINE, *(cell.scheme for cell in cells)}
    missing = (name for name in map(str, names) if name not in known)
    return [name for name in missing if is_for(own.get(name.casefold(), {}), cells[0].model)]


class Note(NamedTuple):
    kind: str  # a status, "pending", "skipped task", "notice", "kernels", "changed" or "next"
    text: str


def byline(results: Results) -> str:
    """When the suite ran, and on what hardware."""
    found = results.environment
    parts = [results.created and _moment(results.created), found.get("device_name") or found.get("cpu")]
    parts += [f"{key}: {found[key]}" for key in ("threads", "kernels") if found.get(key)]
    return "; ".join(str(part) for part in parts if part)


def _moment(stored: str) -> str:
    try:
        return datetime.fromisoformat(stored).strftime("%Y-%m-%d %H:%M %Z").rstrip()
    except ValueError:
        return stored


def outcome(results: Results) -> str:
    pending = set(results.pending)  # one may also be among the cells, with an earlier run's figures
    counts = Counter(str(cell.status) for cell in results.cells if cell.id not in pending)
    counts += Counter({"not yet run": len(pending)})
    total = counts.total()
    if not total:
        return "The results hold no cells."
    if counts["passed"] == total:
        ungated = "" if any(cell.gates for cell in results.cells) else " No gate was applied, so no limit was checked."
        return ("The one cell passed." if total == 1 else f"All {total} cells passed.") + ungated
    words = {"error": "ended in an error", "skipped": "skipped"}
    parts = (f"{count} {words.get(status, status)}" for status, count in counts.most_common())
    return f"Of {text.counted(total, 'cell')}, {text.listed(parts)}."


def cautions(results: Results) -> list[str]:
    """What limits the whole run. These open each report."""
    lines = runtime_cautions(results.cells)
    # A file that another program wrote has no keys, and nothing is known of its rules.
    if other := dict.fromkeys(cell.other_rules for cell in results.cells if cell.key and cell.other_rules):
        lines.append(
            f"Measured under {text.listed(other)} than this qbench's, so the figures do not compare with those of a "
            "new run. Run the suite again to replace them."
        )
    if copies := unconfirmed(results.cells):
        lines.append(text.sentence(copies))
    local = [cell for cell in results.cells if not cell.is_served]
    if results.environment.get("device_name") and (runtimes := outside_runtimes(local)):
        lines.append(f"{text.listed(runtimes)} ran on the CPU, and torch on the GPU. Speed and memory do not compare.")
    if untrained := dict.fromkeys(cell.model for cell in results.cells if cell.random_weights):
        lines.append(f"Random weights: {text.listed(untrained, _MOST_NAMED)}. Read only their size, speed and memory.")
    if released := dict.fromkeys(f"{cell.model} ({cell.release})" for cell in results.cells if cell.release):
        lines.append(
            f"The baseline is itself quantized: {text.listed(released, _MOST_NAMED)}. Quality, size and speed are "
            "relative to it, and leave out what it lost to its float original."
        )
    if decoded := [cell.id for cell in results.cells if ran_decoded(cell)]:
        lines.append(
            f"Decoded to floats on loading: {text.listed(decoded, _MOST_NAMED)}. Speed and memory are a float model's."
        )
    kernels = str(results.environment.get("kernels", ""))
    if "reference" in kernels:
        lines.append(f"Kernels: {kernels}. Speed and memory are those of the plain torch code, not of fused kernels.")
    elif slow := [cell.id for cell in results.cells if ran_on_reference(cell)]:
        lines.append(f"Plain torch code ran in place of a fused kernel in {text.listed(slow, _MOST_NAMED)}.")
    if skipped_gates := sum(gate.status == "skipped" for cell in results.cells for gate in cell.gates):
        lines.append(f"No baseline run was given, so {text.counted(skipped_gates, 'regression check')} did not run.")
    if results.pending:
        lines.append("The run is not complete, so the answer may change.")
    if skipped := [task.name for task in find_tasks(results.cells) if any(map(task.skip_reason, results.cells))]:
        lines.append(f"Results are missing for {text.listed(skipped, _MOST_NAMED)}. The notes say why.")
    return lines


def notes(results: Results) -> list[Note]:
    """Failures, pending cells, skipped tasks and notices: each once, with the cells that it is about."""
    cells = results.cells
    found: dict[tuple[str, str], list[Cell]] = defaultdict(list)
    for cell in cells:
        if cell.status != "passed":
            found[cell.status, cell.reason or "no reason was stored"].append(cell)
    named = {cause: text.listed(cell.id for cell in own) for cause, own in found.items()}
    lines = [Note(kind, f"{ids}: {text.sentence(reason)}") for (kind, reason), ids in named.items()]
    steps = NextSteps.of(results)
    for cell in cells:
        if cell.changes is not None:
            changes = "; ".join(cell.changes) or "nothing that the results record"
            lines.append(Note("changed", f"{cell.id}, since the baseline run: {changes}."))
        lines += [Note("next", f"{cell.id}: {why}: {command}") for why, command in steps.commands(cell).items()]
    if results.pending:
        pending = text.listed(results.pending, _MOST_NAMED)
        kept = " Figures shown for them are an earlier run's." if {c.id for c in cells} & {*results.pending} else ""
        lines.append(Note("pending", f"{pending}: not run yet.{kept} Run the suite again to finish."))

    found.clear()
    skips = set()
    for task in find_tasks(cells):
        for cell in cells:
            if reason := task.skip_reason(cell):
                skips.add(reason)
                found["skipped task", f"{task.name}: {reason}"].append(cell)
    for cell in cells:
        for notice in dict.fromkeys(cell.notices):
            if not any(reason in notice for reason in skips):
                found["notice", notice].append(cell)
        if len(set(cell.kernels.values())) > 1:
            found["kernels", "; ".join(f"{name} ran on {path}" for name, path in cell.kernels.items())].append(cell)
    return lines + [Note(kind, text.sentence(words) + _scope(own, cells)) for (kind, words), own in found.items()]


def gates(results: Results) -> list[Note]:
    """Every limit that was applied, those that did not pass first."""
    lines = [Note(gate.status, f"{cell.id}: {gate.message}") for cell in results.cells for gate in cell.gates]
    return sorted(lines, key=lambda note: ("failed", "inconclusive", "skipped", "passed").index(note.kind))


def _scope(own: list[Cell], cells: list[Cell]) -> str:
    """Which cells a note is about; nothing when it is about all that have figures."""
    ids = {cell.id for cell in own}
    others = {cell.model for cell in cells if cell.metrics and cell.id not in ids}
    if not others and len(own) > 1:
        return ""
    names = dict.fromkeys(cell.id if cell.model in others or len(own) == 1 else cell.model for cell in own)
    return f" ({text.listed(names, _MOST_NAMED)})"


def conditions(cells: list[Cell]) -> str:
    """One model's dtype, its checkpoint's, and the kernel path if all its cells took the same."""
    parts = ["Random weights."] if any(cell.random_weights for cell in cells) else []
    if used := dict.fromkeys(cell.dtype for cell in cells if cell.dtype):
        parts.append(f"Runs in {text.listed(used)}.")
    if kept := dict.fromkeys(cell.float_dtype for cell in cells if cell.float_dtype and cell.float_dtype != cell.dtype):
        parts.append(f"Unquantized weights stay in {text.listed(kept)}.")
    for cell in cells:
        if cell.checkpoint_bytes is not None:
            stored = f" in {cell.checkpoint_dtype}" if cell.checkpoint_dtype else ""
            subject = "The checkpoint takes"
            if cell.reference_type:
                subject, stored = f"The reference is a GGUF file in {cell.reference_type}, whose weights take", ""
            elif cell.release:
                subject, stored = f"The reference is the {cell.release}, whose weights take", ""
            parts.append(f"{subject} {text.size(cell.checkpoint_bytes)}{stored}.")
            break
    for runtime in outside_runtimes(cells):
        builds = [cell.protocol.get("runtime", {}) for cell in cells if cell.runtime == runtime]
        if (version := next(filter(None, (one.get("version") for one in builds)), runtime)) != runtime:
            gpus = next((f", on {one['device']}" for one in builds if one.get("device")), "")
            parts.append(f"The runtime {runtime} is {version}{gpus}.")
    if len(paths := kernel_paths(cells)) == 1:
        parts.append(f"Kernel path of every packed layer: {paths[0]}.")
    return " ".join(parts)


def protocol(cells: list[Cell]) -> list[tuple[str, str]]:
    """One model's protocol. A section that differs between its cells gets a line for each variant."""
    variants: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for cell in cells:
        for section, settings in cell.protocol.items():
            if words := _settings(settings):
                variants[section][words].append(cell.scheme)
    return [
        (section if len(found) == 1 and section not in _OF_SOME_CELLS else f"{section} {text.listed(schemes)}", words)
        for section, found in sorted(variants.items(), key=lambda item: item[0] in _OF_SOME_CELLS)
        for words, schemes in found.items()
    ]


def environment(results: Results) -> list[tuple[str, str]]:
    return [_setting(key, value) for key, value in results.environment.items() if value is not None]


def _settings(settings: Mapping[str, Any]) -> str:
    kept = (_setting(key, value) for key, value in settings.items() if value not in (None, [], {}))
    return "; ".join(f"{key}: {value}" for key, value in kept)


def _setting(key: str, value: Any) -> tuple[str, str]:
    if key.endswith("_bytes") and isinstance(value, int):
        return key.removesuffix("_bytes").replace("_", " "), text.size(value)
    if key == "fingerprint":
        return key, str(value)[:_DIGEST_CHARACTERS]
    return key, _settings(value) if key == "packages" and isinstance(value, Mapping) else _value(value)


def _value(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"({_settings(value)})"
    if isinstance(value, Iterable) and not isinstance(value, str):
        return f"[{', '.join(map(_value, value))}]"
    return str(value)
