"""What schemes and plans need to know of methods. It imports no torch."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from qbench_quantizers.errors import QbenchError, did_you_mean
from qbench_quantizers.formats import get_format
from qbench_quantizers.formats.base import needs_importance
from qbench_quantizers.mixes import MIXES
from qbench_quantizers.plan import PlanEntry
from qbench_quantizers.roles import Role

if TYPE_CHECKING:
    from qbench_quantizers.scheme import Scheme

IMATRIX = "imatrix"

_METHODS = ("rtn", IMATRIX)
_LOOKUP_ROLES = (Role.EMBEDDING, Role.POSITION_EMBEDDING, Role.LOOKUP)


def parse_method(value: object) -> str | None:
    """The canonical spelling, which this reads back. None is rounding to nearest."""
    listed = " or ".join(f'"{name}"' for name in _METHODS)
    if not isinstance(value, str):
        raise QbenchError(f"expected {listed}, not the {type(value).__name__} {reprlib.repr(value)}.")
    text = value.strip().lower()
    if text not in _METHODS:
        raise QbenchError(f'unknown method "{value}".{did_you_mean(text, _METHODS)} Use {listed}.')
    return None if text == "rtn" else text


def needs_data(method: str | None) -> bool:
    return method is not None


def gives_importance(method: str | None) -> bool:
    return method == IMATRIX


def check_formats(scheme: "Scheme", named: Mapping[str, str]) -> None:
    """`named` holds the formats that the scheme names, by key."""
    if scheme.method is None:
        remedy = f'needs an importance matrix. Write the scheme as a table, with method = "{IMATRIX}".'
        if scheme.mix and MIXES[scheme.mix].needs_importance:
            raise QbenchError(f'the mix "{scheme.mix}" {remedy}')
        for key, name in named.items():
            if needs_importance(get_format(name)):
                raise QbenchError(f'{key}: the format "{name}" {remedy}')
    elif not scheme.mix and not any(get_format(name).uses_importance for name in named.values()):
        raise QbenchError(
            f'method: "{scheme.method}" has nothing to steer, as {" and ".join(sorted(set(named.values())))} '
            'takes no importance. Remove method, or use a format that does, such as "q4_k".'
        )


def is_steered(entry: PlanEntry, scheme: "Scheme") -> bool:
    """Whether the scheme's method chooses this entry's codes."""
    if scheme.method is None or entry.format is None or entry.role in _LOOKUP_ROLES:
        return False
    format = get_format(entry.format)
    # llama-imatrix leaves the head out, and a mix has the bytes that llama.cpp's tools would give it.
    return format.uses_importance and (entry.role != Role.HEAD or not scheme.mix or needs_importance(format))


def check_plan(entries: Sequence[PlanEntry], scheme: "Scheme") -> None:
    for entry in entries:
        if entry.format and needs_importance(get_format(entry.format)) and not is_steered(entry, scheme):
            raise QbenchError(
                f'{entry.name}: "{entry.format}" needs an importance, and a table that is only looked up has none. '
                'Give it another format, as with head = "q4_k".'
            )
    if scheme.method and not any(is_steered(entry, scheme) for entry in entries):
        formats = " and ".join(sorted({entry.format for entry in entries if entry.format}))
        raise QbenchError(
            f'method: "{scheme.method}" has nothing to steer: this model is packed as {formats}, and no matmul weight '
            "takes an importance. Remove method."
        )
