"""Schemes that another library carries out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

OUTSIDE_KEYS: tuple[str, ...] = ()


class Outside(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


def parse_outside(spec: Mapping[str, Any], folder: Path | None) -> Outside | None:
    """None unless the table has one of OUTSIDE_KEYS."""
    return None
