"""The columns of the comparison, declared once for the terminal, Markdown and HTML."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial

from qbench.report import plans, text
from qbench.report.runtimes import large_gap, outside_runtimes
from qbench.report.tasks import Task, find_tasks
from qbench.stats.metrics import ENERGY_METRIC, FILE_METRIC, MODEL_MEMORY_METRIC, RESERVED_METRIC, RUNTIME_METRIC
from qbench.store.results import BASELINE, TORCH, Cell, Metric
from qbench.store.samples import KL_PERCENTILES


class Rank(IntEnum):
    """How little room a view can have and still show a column."""

    OVERVIEW = 0
    BRIEF = 1
    FULL = 2


@dataclass(frozen=True)
class Column:
    title: str
    read: Callable[[Cell], Metric | str | None]
    show: Callable[[float], str] | None = None  # None: the column holds words
    rank: Rank = Rank.FULL
    decisive: bool = False  # its interval is shown even where room is short
    overview_title: str | None = None
    key: str | None = None
    attached: bool = False  # a table is not split between this column and the one before, if that can be helped


@dataclass(frozen=True)
class Group:
    title: str
    columns: list[Column]


_two_places = partial(text.decimals, places=2)
_one_place = partial(text.decimals, places=1)
_four_places = partial(text.decimals, places=4)
_PERCENTILE_NAMES = {100.0: "maximum", 50.0: "median", 0.0: "minimum"}


def column_groups(cells: list[Cell]) -> list[Group]:
    """The columns that one model's cells fill, by subject. One that no cell stores is left out."""
    tasks = find_tasks(cells)
    speed = [group for group in _speed_groups(cells) if _stored(group, cells).columns]
    groups = [
        _size_group(cells),
        _fidelity_group(),
        *_runtime_groups(cells),
        *_percentile_groups(cells),
        *(_task_group(task) for task in tasks if task.scores),
        *speed,
    ]
    if paths := kernel_paths(cells):
        # A path that all share is named above the tables.
        rank = Rank.BRIEF if len(paths) > 1 else Rank.FULL
        (speed[0] if speed else groups[0]).columns.append(Column("kernel", _kernel, rank=rank))
    claimed = {column.key for group in groups for column in group.columns}.union(*(task.keys for task in tasks))
    others = dict.fromkeys(key for cell in cells for key in cell.metrics if key not in claimed)
    groups.append(Group("Other figures", [_metric(key, key, text.significant, Rank.BRIEF) for key in others]))
    return [kept for group in groups if (kept := _stored(group, cells)).columns]


def kernel_paths(cells: list[Cell]) -> list[str]:
    return list(dict.fromkeys(path for cell in cells for path in cell.kernels.values()))


def share_of_checkpoint(cell: Cell) -> float | None:
    nbytes = cell.value("weight_bytes")
    return nbytes / cell.checkpoint_bytes if nbytes is not None and cell.checkpoint_bytes else None


def _stored(group: Group, cells: list[Cell]) -> Group:
    return replace(group, columns=[c for c in group.columns if any(c.read(cell) is not None for cell in cells)])


def _metric(
    key: str,
    title: str,
    show: Callable[[float], str],
    rank: Rank = Rank.FULL,
    *,
    decisive: bool = False,
    overview_title: str | None = None,
) -> Column:
    return Column(title, lambda cell: cell.metrics.get(key), show, rank, decisive, overview_title, key)


def _size_group(cells: list[Cell]) -> Group:
    def against_checkpoint(cell: Cell) -> Metric | None:
        share = share_of_checkpoint(cell)
        return None if share is None else Metric(value=share)

    def file_bytes(cell: Cell) -> Metric | str | None:
        return cell.metrics.get(FILE_METRIC, "" if files else None)

    heads = any(cell.head not in (None, cell.dtype, cell.float_dtype) for cell in cells)
    files = [cell.scheme for cell in cells if FILE_METRIC in cell.metrics]
    columns = [
        Column("head", lambda cell: cell.head if cell.generates or heads else None, rank=Rank.OVERVIEW),
        _metric("weight_bytes", "size", text.size, Rank.OVERVIEW),
        Column("file", file_bytes, text.size, Rank.BRIEF if files == [BASELINE] else Rank.OVERVIEW, key=FILE_METRIC),
        Column("of checkpoint", against_checkpoint, text.percent, Rank.BRIEF),
        _metric("bits_per_weight", "bits per weight", _two_places, Rank.OVERVIEW),
        _metric("coverage", "coverage", text.percent, Rank.BRIEF),
    ]
    if any(row.fell_back for cell in cells for row in cell.plan):
        columns.append(Column("fallbacks", _fallbacks, rank=Rank.BRIEF))
    if any(cell.kv_cache for cell in cells):
        columns.insert(1, Column("KV cache", lambda cell: cell.kv_cache or cell.dtype, rank=Rank.OVERVIEW))
    if any(cell.activations for cell in cells):
        columns.insert(1, Column("activations", lambda cell: cell.activations or cell.dtype, rank=Rank.OVERVIEW))
    if any(map(_method, cells)):
        columns.insert(0, Column("method", _method, rank=Rank.BRIEF))
    if len({cell.dtype for cell in cells if cell.dtype}) > 1:
        columns.insert(1, Column("dtype", lambda cell: cell.dtype, rank=Rank.OVERVIEW))
    if outside_runtimes(cells):
        columns.insert(0, Column("runtime", lambda cell: cell.runtime, rank=Rank.OVERVIEW))
    columns.append(Column("packed tensors", _formats))
    columns.append(_metric("quantize_seconds", "seconds to quantize", _one_place))
    return Group("Size", columns)


def _fidelity_group() -> Group:
    return Group(
        "Fidelity",
        [
            _metric("kl", "KL", text.significant, Rank.OVERVIEW, decisive=True),
            _metric("kl_p99", "KL, 99th percentile", text.significant),
            _metric("top1_agreement", "top-1 agreement", text.percent, Rank.OVERVIEW),
            _metric("perplexity", "perplexity", _two_places, Rank.OVERVIEW),
            _metric("perplexity_ratio", "perplexity ratio", _four_places),
            _metric("weight_sqnr_db", "weight SQNR (dB)", _one_place, Rank.BRIEF),
            _metric("weight_mse", "weight MSE", text.significant),
        ],
    )


def _runtime_groups(cells: list[Cell]) -> list[Group]:
    def gap(cell: Cell) -> Metric | str | None:
        return cell.metrics.get(RUNTIME_METRIC) if cell.runs_gguf else ""

    columns = [Column("KL from exact decode", gap, text.significant, Rank.OVERVIEW, key=RUNTIME_METRIC)]
    if any(map(large_gap, cells)):
        columns.append(
            Column("gap", lambda cell: "LARGE" if large_gap(cell) else "", rank=Rank.OVERVIEW, attached=True)
        )
    return [Group("Runtime check", columns)] if any(cell.runs_gguf for cell in cells) else []


def _percentile_groups(cells: list[Cell]) -> list[Group]:
    if not any(KL_PERCENTILES.keys() & cell.metrics.keys() for cell in cells):
        return []
    columns = [
        _metric(key, _PERCENTILE_NAMES.get(at, f"{at:g}%"), text.significant, Rank.BRIEF if at >= 50 else Rank.FULL)
        for key, at in sorted((KL_PERCENTILES | {"kl_p99": 99.0}).items(), key=lambda item: -item[1])
    ]
    return [Group("KL percentiles", columns)]


def _task_group(task: Task) -> Group:
    columns = []
    for score in sorted(task.scores, key=lambda score: score != task.headline):
        key, rank = f"{task.name}.{score}", Rank.OVERVIEW if score == task.headline else Rank.BRIEF
        columns += [
            _metric(key, score, text.score, rank, overview_title=f"{task.name} {score}"),
            replace(_metric(f"{key}.delta", f"{score} change", text.change, Rank.BRIEF, decisive=True), attached=True),
            _metric(f"{key}.recovery", f"{score} kept", text.percent),
        ]
        if score == task.headline:
            columns.append(_metric(f"{task.name}.flips", "flips", text.percent, Rank.BRIEF))
    return Group(f"Task {task.name}", columns)


def _speed_groups(cells: list[Cell]) -> list[Group]:
    first = next((cell.samples.speed[0].batch for cell in cells if cell.samples.speed), None)
    suffixes = {key.rpartition("@")[2] for cell in cells for key in cell.metrics if "@" in key and "." not in key}
    groups = [Group("Speed and memory" + ("" if first is None else f", batch {first}"), _speed_columns("", cells))]
    for batch in sorted(filter(str.isdecimal, suffixes), key=int):
        groups.append(Group(f"Speed and memory, batch {batch}", _speed_columns(f"@{batch}", cells)))
    return groups


def _speed_columns(suffix: str, cells: list[Cell]) -> list[Column]:
    main = Rank.BRIEF if suffix else Rank.OVERVIEW

    def against(stage: str, rank: Rank) -> list[Column]:
        """Beside each speed-up, so that no table shows two runtimes' as if they were alike."""
        if not any(cell.hosted and f"{stage}_speedup{suffix}" in cell.metrics for cell in cells):
            return []
        return [Column("against", lambda cell: cell.timed_against, rank=rank, attached=True)]

    on_gpu = any(f"{RESERVED_METRIC}{suffix}" in cell.metrics for cell in cells)
    peak_rank = Rank.BRIEF if any(f"{MODEL_MEMORY_METRIC}{suffix}" in cell.metrics for cell in cells) else main
    loops = {_loop(cell) for cell in cells if cell.runtime == TORCH and cell.samples.speed}
    timed = any(f"decode_tps{suffix}" in cell.metrics for cell in cells)
    unit = next((speed.unit for cell in cells for speed in cell.samples.speed if speed.unit), "items")
    return [
        _metric(f"items_per_second{suffix}", f"{unit} a second", text.significant, main),
        _metric(f"forward_speedup{suffix}", "speed-up", text.times, main, decisive=True),
        *against("forward", main),
        _metric(f"latency_ms{suffix}", "latency (ms)", text.significant, Rank.BRIEF),
        _metric(f"decode_tps{suffix}", "decode tok/s", text.significant, Rank.BRIEF),
        _metric(f"decode_speedup{suffix}", "decode speed-up", text.times, main, decisive=True),
        *against("decode", main),
        *([Column("loop", _loop, rank=main, attached=True)] if timed and len(loops) > 1 else []),
        _metric(f"decode_bandwidth{suffix}", "weights read", lambda rate: f"{text.size(rate)}/s", Rank.BRIEF),
        _metric(f"prefill_tps{suffix}", "prefill tok/s", text.significant),
        _metric(f"prefill_speedup{suffix}", "prefill speed-up", text.times, Rank.BRIEF),
        *against("prefill", Rank.BRIEF),
        _metric(f"ttft_ms{suffix}", "first token (ms)", text.significant),
        _metric(f"{ENERGY_METRIC}{suffix}", "joules a token", text.significant, Rank.BRIEF),
        _metric(f"{MODEL_MEMORY_METRIC}{suffix}", "model memory", text.size, main),
        _metric(f"peak_memory_bytes{suffix}", "peak allocated" if on_gpu else "peak memory", text.size, peak_rank),
        _metric(f"{RESERVED_METRIC}{suffix}", "peak reserved", text.size, Rank.BRIEF),
        _metric(f"compile_seconds{suffix}", "seconds to compile", _one_place),
    ]


def _method(cell: Cell) -> str:
    return str(cell.protocol.get("scheme", {}).get("method") or "")


def _loop(cell: Cell) -> str | None:
    return cell.samples.speed[0].loop if cell.samples.speed else None


def _fallbacks(cell: Cell) -> str | None:
    if not cell.plan:
        return None
    fell = [row for row in cell.plan if row.fell_back]
    return f"{len(fell)} ({text.percent(plans.share_of_parameters(fell, cell.plan))})" if fell else "none"


def _formats(cell: Cell) -> str | None:
    if not cell.plan:
        return None
    packed = plans.by_format([row for row in cell.plan if row.format is not None])
    return ", ".join(f"{len(rows)} {name}" for name, rows in packed.items()) or "none"


def _kernel(cell: Cell) -> str | None:
    if not cell.kernels:
        return "float" if cell.scheme == BASELINE and cell.metrics else None
    return " + ".join(dict.fromkeys(cell.kernels.values()))
