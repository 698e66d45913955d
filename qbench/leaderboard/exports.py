"""The leaderboard as JSON, CSV and Markdown."""

from collections.abc import Sequence
from typing import Any

from pydantic_core import to_json

from qbench.leaderboard.board import INSTALL, RULES, Board
from qbench.leaderboard.ranks import is_exact
from qbench.leaderboard.reproduce import StoredSuite, reproduce
from qbench.leaderboard.rows import KIND, Row, Standing
from qbench.report import text
from qbench.report.content.fronts import Measure
from qbench.report.views.markdown import escape, table_text
from qbench.report.views.spreadsheet import MetricColumns, csv_text
from qbench.stats.metrics import FILE_METRIC, MODEL_MEMORY_METRIC
from qbench.stats.table import is_speedup
from qbench.store.results import RANDOM

FORMAT_VERSION = 1

_IDENTITY = ("id", "model", "scheme", "status", "reason", "dtype", "head", "rules")
_FLOWS = ("activations", "kv_cache", "float_dtype")  # each is None where it is the dtype
_FOOTPRINT = {"file": FILE_METRIC, "model memory": MODEL_MEMORY_METRIC}


def figure(row: Row, measure: Measure) -> tuple[str, str]:
    """The value and its interval, as text. A speed-up in another backend says what it is over."""
    metric = row.cell.metrics.get(measure.key)
    if metric is None or metric.value is None:
        return "", ""
    if metric.low is None or metric.high is None:
        interval = "" if is_exact(row.cell, measure) else "no interval"
    else:
        interval = "" if metric.low == metric.high else f"{measure.show(metric.low)} to {measure.show(metric.high)}"
    if is_speedup(measure.key) and row.cell.has_own_backend:
        interval = f"{interval} over {row.cell.timed_against}".lstrip()
    return measure.show(metric.value), interval


def size_and_bits(row: Row) -> tuple[str, str]:
    nbytes, bits = row.cell.value("weight_bytes"), row.cell.value("bits_per_weight")
    return "" if nbytes is None else text.size(nbytes), "" if bits is None else text.decimals(bits, 2)


def footprint(row: Row) -> dict[str, str]:
    """The sizes of its file and of its memory, by title, as far as it has them."""
    sizes = {title: row.cell.value(key) for title, key in _FOOTPRINT.items()}
    return {title: text.size(nbytes) for title, nbytes in sizes.items() if nbytes is not None}


def row_records(board: Board) -> list[bytes]:
    """Each row as JSON, for leaderboard.json and for the page's details."""
    suites, records = [StoredSuite(source.results.resolved_suite) for source in board.sources], []
    for row in board.rows:
        cell, command = row.cell, reproduce(row, suites[row.run])
        record = {
            **{name: getattr(cell, name) for name in _IDENTITY},
            **{name: getattr(cell, name) for name in (*_FLOWS, "checkpoint_format") if getattr(cell, name)},
            "runtime": cell.runtime,
            "hardware": row.hardware,
            "run": row.run + 1,
            "rank": row.standings.get(board.measures[0].key, Standing()).rank,
            "ranks": {key: _standing(standing) for key, standing in row.standings.items()},
            "metrics": cell.metrics,
            "kernels": cell.kernels,
            "notices": cell.notices,
            "protocol": cell.protocol,
            "plan": row.plan,
            "command": command.text,
            "command_note": command.note,
        }
        records.append(to_json(record, inf_nan_mode="null"))
    return records


def _standing(standing: Standing) -> dict[str, Any]:
    if standing.group is None:
        return {"rank": None, "reason": standing.reason}
    return {"rank": standing.rank, "group": standing.group + 1, "tied": standing.tied}


def run_records(board: Board) -> list[dict[str, Any]]:
    return [
        {"run": number, "file": source.name, **source.results.model_dump(include={"suite", "created", "environment"})}
        for number, source in enumerate(board.sources, 1)
    ]


def render_json(board: Board, records: list[bytes]) -> bytes:
    lists: dict[str, list[Any]] = {
        "measures": [{"key": m.key, "name": m.name, "higher_is_better": m.higher_is_better} for m in board.measures],
        "groups": [
            {"group": number, "measure": group.measure.key, "model": group.model, "conditions": group.conditions}
            for number, group in enumerate(board.groups, 1)
        ],
        "runs": run_records(board),
        "plans": [[line._asdict() for line in plan] for plan in board.plans],
    }
    # One line for each entry, so that a published file changes by lines.
    encoded = {name: [to_json(entry, inf_nan_mode="null") for entry in entries] for name, entries in lists.items()}
    parts = [b'"format_version": %d' % FORMAT_VERSION, b'"kind": "%s"' % KIND.encode()]
    for name, lines in (encoded | {"rows": records}).items():
        parts.append(b'"%s": [\n%s\n]' % (name.encode(), b",\n".join(lines)))
    return b"{\n" + b",\n".join(parts) + b"\n}\n"


def render_csv(board: Board) -> str:
    metrics = MetricColumns(row.cell for row in board.rows)
    header = ["rank", "group", *_IDENTITY, "runtime", "hardware", "run", "suite", "created", "unranked"]
    labelled = any(row.cell.random_weights for row in board.rows)
    released = any(row.cell.checkpoint_format for row in board.rows)
    flows = [name for name in _FLOWS if any(getattr(row.cell, name) for row in board.rows)]
    header += [*(["weights"] if labelled else []), *flows, *["checkpoint_format"] * released]
    header += [f"{measure.key}.{part}" for measure in board.measures for part in ("rank", "group")]
    lines: list[Sequence[object]] = [header + metrics.titles]
    for row in board.rows:
        cell, results = row.cell, row.source.results
        places: list[int | None] = []
        for measure in board.measures:
            standing = row.standings.get(measure.key)
            places += [None, None] if not standing or standing.group is None else [standing.rank, standing.group + 1]
        unranked = None if places[0] else row.why_unranked(board.measures[0].key)
        words = [getattr(cell, name) for name in _IDENTITY]
        words += [cell.runtime, row.hardware, row.run + 1, results.suite, results.created, unranked]
        words += [RANDOM if cell.random_weights else "checkpoint"] if labelled else []
        words += [getattr(cell, name) for name in flows]
        words += [cell.checkpoint_format] * released
        lines.append([*places[:2], *words, *places, *metrics.of(cell)])
    return csv_text(lines)


def render_markdown(board: Board) -> str:
    blocks = ["# Quantization leaderboard", escape(board.byline)]
    footprints = {row: footprint(row) for row in board.rows}
    more = [title for title in _FOOTPRINT if any(title in own for own in footprints.values())]
    sizes = {row: [*size_and_bits(row), *(own.get(title, "") for title in more)] for row, own in footprints.items()}
    rule = ["--:", "---", "---", "---", *["--:"] * (3 + len(more)), "---", "---"]
    for measure in board.headlines:
        name = escape(measure.name)
        blocks += [f"## Ranked by {name}", f"{'Higher' if measure.higher_is_better else 'Lower'} is better."]
        titles = ["rank", "model", "scheme", "head", "size", "bits per weight", *more, name, "runtime", "hardware"]
        for number, group in enumerate(board.groups, 1):
            if group.measure is measure:
                blocks.append(f"### Group {number}: {escape(group.model)}")
                blocks += [f"Conditions: {escape(group.conditions)}."] if group.conditions else []
                blocks.append(table_text([titles, rule, *(_line(row, measure, sizes[row]) for row in group.rows)]))
        # Every row is listed under the first measure. Under the others, those that never measured it are left out.
        listed = (row for row in board.rows if measure is board.measures[0] or measure.key in row.standings)
        unranked = [row for row in listed if row.standings.get(measure.key, Standing()).rank is None]
        if unranked:
            lines = [[*_names(row), escape(row.why_unranked(measure.key))] for row in unranked]
            blocks += ["### Not ranked", table_text([["model", "scheme", "reason"], ["---"] * 3, *lines])]
    runs = [
        [str(number), *map(escape, (source.results.suite, source.results.created or "", source.name))]
        for number, source in enumerate(board.sources, 1)
    ]
    blocks += ["## Runs", table_text([["run", "suite", "created", "file"], ["--:", *["---"] * 3], *runs])]
    blocks += ["## How to read it", "\n".join(f"- **{term}:** {words}" for term, words in RULES), INSTALL]
    return "\n\n".join(blocks) + "\n"


def _names(row: Row) -> list[str]:
    remarks = ", ".join(filter(None, (row.tag, row.cell.status if row.cell.status != "passed" else None)))
    return [escape(row.cell.model), escape(row.cell.scheme) + (f" ({escape(remarks)})" if remarks else "")]


def _line(row: Row, measure: Measure, size: list[str]) -> list[str]:
    standing, (value, interval) = row.standings[measure.key], figure(row, measure)
    return [
        f"{standing.rank}{' (tie)' if standing.tied else ''}",
        *_names(row),
        escape(row.cell.head or ""),
        *size,
        f"{value} ({escape(interval)})" if interval else value,
        escape(row.cell.runtime),
        escape(row.hardware),
    ]
