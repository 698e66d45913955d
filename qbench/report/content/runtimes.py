"""What a reader must know about the cells that ran outside torch, or outside the fused kernels."""

from qbench.report import text
from qbench.stats.metrics import RUNTIME_METRIC
from qbench.stats.table import is_speedup
from qbench.store.results import DECODED, Cell

# In nats. From here on the runtime adds about as much error as a 4-bit mix has of its own.
LARGE_GAP = 0.05


def outside_runtimes(cells: list[Cell]) -> list[str]:
    return list(dict.fromkeys(cell.runtime for cell in cells if cell.other_runtime))


def runtimes_of(cells: list[Cell], *, always: bool) -> list[str]:
    """A line on which runtimes the ranked cells ran in. Unless `always`, there is one only where they differ."""
    groups = {one.runtime: [cell.scheme for cell in cells if cell.runtime == one.runtime] for one in cells}
    if len(groups) < 2:
        return [f"Scored in {runtime}." for runtime in groups if always]
    most = max(groups, key=lambda runtime: len(groups[runtime]))
    others = ", ".join(f"{text.listed(names, 4)} in {runtime}" for runtime, names in groups.items() if runtime != most)
    return [
        f"The runtimes differ: {others}, and the rest in {most}. Each runtime adds rounding of its own, so a small gap "
        "across them need not come from the weights."
    ]


def caches_of(cells: list[Cell]) -> list[str]:
    """A line on the quantized KV caches of ranked cells, which their sizes do not show."""
    groups = {one.kv_cache: [cell.scheme for cell in cells if cell.kv_cache == one.kv_cache] for one in cells}
    if len(groups) < 2:
        return [f"Each KL includes the error of a {type} KV cache." for type in groups if type]
    named = ", ".join(f"{type or 'floats'} for {text.listed(names, 4)}" for type, names in groups.items())
    return [f"The KV caches differ: {named}. A quantized one adds its own error to KL."]


def ran_on_reference(cell: Cell) -> bool:
    return any("reference" in path for path in cell.kernels.values())


def ran_decoded(cell: Cell) -> bool:
    """Whether another library turned the cell's packed weights back into floats, and kept those."""
    return any(DECODED in path for path in cell.kernels.values())


def large_gap(cell: Cell) -> float | None:
    """The runtime's KL from the exact decode of the cell's file, where it is too large to pass for rounding."""
    gap = cell.value(RUNTIME_METRIC)
    return gap if gap is not None and gap > LARGE_GAP else None


def runtime_notices(cell: Cell) -> list[str]:
    if (gap := large_gap(cell)) is None:
        return []
    return [
        f"{cell.runtime} disagrees with the exact decode of the same file, by a KL of {text.significant(gap)} "
        f"(over {LARGE_GAP} is flagged). The figures show this build of {cell.runtime} as much as the file: "
        "run the scheme without `runtime` to see the file alone."
    ]


def runtime_cautions(cells: list[Cell]) -> list[str]:
    lines = []
    for runtime in outside_runtimes(cells):
        own = [cell for cell in cells if cell.runtime == runtime]
        if gaps := [f"{cell.id} (KL {text.significant(gap)})" for cell in own if (gap := large_gap(cell))]:
            lines.append(f"Large gap between {runtime} and the exact decode of the same file: {text.listed(gaps, 8)}.")
        if timed := [
            one for one in own if one.has_own_backend and any(map(one.value, filter(is_speedup, one.metrics)))
        ]:
            floats = timed[0].timed_against.rpartition(" ")[2]
            lines.append(
                f"Speed-ups in {runtime} are against {runtime}'s own {floats} at the same threads, "
                "and do not compare with those in torch."
            )
    return lines
