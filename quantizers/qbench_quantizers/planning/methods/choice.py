"""What schemes and plans need to know of methods. It imports no torch."""

from collections.abc import Mapping, Sequence

from qbench_quantizers.common.errors import QbenchError, described
from qbench_quantizers.formats import Format, get_format
from qbench_quantizers.formats.base import needs_importance
from qbench_quantizers.formats.ggml import with_effort
from qbench_quantizers.plan import PlanEntry
from qbench_quantizers.planning.methods.registry import steps_of
from qbench_quantizers.planning.mixes import MIXES
from qbench_quantizers.planning.roles import Role

IMATRIX = "imatrix"

_LOOKUP_ROLES = (Role.EMBEDDING, Role.POSITION_EMBEDDING, Role.LOOKUP)


def parse_method(value: object) -> str | None:
    """The canonical spelling, which this reads back. None is rounding to nearest."""
    parts = value if isinstance(value, list | tuple) and value else [value]
    if not all(isinstance(part, str) for part in parts):
        raise QbenchError(f'expected a name such as "gptq" or "smoothquant+gptq", not {described(value)}.')
    return steps_of("+".join(map(str, parts))).name


def needs_data(method: str | None) -> bool:
    steps = steps_of(method)
    return steps.works_by_layer or steps.imatrix is not None or steps.finetune is not None


def gives_importance(method: str | None) -> bool:
    return method == IMATRIX


def check_formats(named: Mapping[str, str], method: str | None, mix: str | None, effort: str | None) -> None:
    """Refuses a method that suits none of a scheme's formats. `named` holds those formats, by key."""
    formats = {key: get_format(with_effort(name, effort)) for key, name in named.items()}
    listed = " and ".join(sorted(set(named.values())))
    if gives_importance(method):
        if not mix and not any(format.uses_importance for format in formats.values()):
            raise QbenchError(
                f'method: "{method}" has nothing to steer, as {listed or "a float weight"} takes no importance. '
                'Remove method, or use a format that does, such as "q4_k".'
            )
        return
    remedy = f'needs an importance matrix. Write the scheme as a table, with method = "{IMATRIX}".'
    if mix and MIXES[mix].needs_importance:
        raise QbenchError(f'the mix "{mix}" {remedy}')
    for key, format in formats.items():
        if needs_importance(format):
            raise QbenchError(f'{key}: the format "{named[key]}" {remedy}')
    if method is None:
        return
    offered = [*formats.values(), *([get_format(MIXES[mix].base)] if mix else [])]
    if not offered:
        raise QbenchError(f'method: "{method}" acts on packed weights, and the scheme has none. Set weights.')
    _check_served(method, offered)


def transforms(entry: PlanEntry) -> bool:
    """Whether scaling and rotation act on this entry. A head is left in its own space, as its input is often read."""
    return entry.format is not None and entry.role not in (*_LOOKUP_ROLES, Role.HEAD)


def rounds(entry: PlanEntry, method: str | None) -> bool:
    """Whether the method's rounder chooses this entry's codes."""
    steps = steps_of(method)
    if steps.rounder is None or entry.format is None or (steps.rounds_with_data and entry.role in _LOOKUP_ROLES):
        return False
    return _serves(steps.rounder, get_format(entry.format))


def method_applies(entry: PlanEntry, method: str | None, mix: str | None) -> bool:
    """Whether the scheme's method has a say in this entry's codes."""
    steps = steps_of(method)
    if steps.name is None or entry.format is None:
        return False
    format = get_format(entry.format)
    if steps.imatrix:
        # llama-imatrix leaves the head out, and a mix has the bytes that llama.cpp's tools would give it.
        wanted = entry.role != Role.HEAD or not mix or needs_importance(format)
        return format.uses_importance and entry.role not in _LOOKUP_ROLES and wanted
    moved = (steps.scaler is not None or steps.rotation is not None) and transforms(entry)
    return moved or rounds(entry, method) or (steps.finetune is not None and _serves(steps.finetune, format))


def check_plan(entries: Sequence[PlanEntry], method: str | None, mix: str | None) -> None:
    for entry in entries:
        if entry.format and needs_importance(get_format(entry.format)) and not method_applies(entry, method, mix):
            raise QbenchError(
                f'{entry.name}: "{entry.format}" needs an importance, and a table that is only looked up has none. '
                'Give it another format, as with head = "q4_k".'
            )
    if method is None:
        return
    formats = sorted({entry.format for entry in entries if entry.format})
    if not any(method_applies(entry, method, mix) for entry in entries):
        lack = "takes an importance" if gives_importance(method) else "is one that it acts on"
        raise QbenchError(
            f'method: "{method}" has nothing to steer: this model is packed as {" and ".join(formats)}, '
            f"and no matmul weight {lack}. Remove method."
        )
    _check_served(method, [get_format(name) for name in formats])


def unserved_notices(entries: Sequence[PlanEntry], method: str | None) -> list[str]:
    rounder = steps_of(method).rounder
    left = [one for one in entries if one.format and not _serves(rounder, get_format(one.format))]
    if not left:
        return []
    formats = " or ".join(sorted({str(entry.format) for entry in left}))
    return [
        f'"{method}" cannot choose codes for {formats}, so {len(left)} weights, such as {left[0].name}, '
        "are rounded to nearest"
    ]


def _check_served(method: str, formats: Sequence[Format]) -> None:
    steps = steps_of(method)
    for step in (steps.rounder, steps.finetune):
        if step is not None and not any(_serves(step, format) for format in formats):
            listed = " or ".join(sorted({format.name for format in formats}))
            other = f'use "{IMATRIX}"' if any(format.uses_importance for format in formats) else "remove method"
            raise QbenchError(f'method: "{method}" cannot choose codes for {listed}. Change the format, or {other}.')


def _serves(step: object, format: Format) -> bool:
    serves = getattr(step, "serves", None)
    return serves is None or bool(serves(format))
