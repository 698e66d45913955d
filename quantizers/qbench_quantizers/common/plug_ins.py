"""What installed packages register in qbench's entry-point groups."""

from typing import TYPE_CHECKING, Any

from qbench_quantizers.common.errors import QbenchError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


def installed(group: str) -> dict[str, "EntryPoint"]:
    """By lower-case name. None is imported."""
    from importlib import metadata  # Slower to import than all the formats together.

    return {point.name.lower(): point for point in metadata.entry_points(group=group)}


def load(kind: str, point: "EntryPoint", *, call: bool = False) -> Any:
    """With `call`, a class or a function is called for the object that it makes."""
    try:
        entry = point.load()
        return entry() if call and callable(entry) else entry
    except Exception as error:  # a plug-in can fail in any way
        raise broken(kind, point.name.lower(), f"({point.value}) failed to load: {error!r}") from error


def broken(kind: str, name: str, fault: str) -> QbenchError:
    return QbenchError(f'the plug-in {kind} "{name}" {fault}. Repair or uninstall its package.')
