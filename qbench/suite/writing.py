"""Lines of TOML for the suites that we write. Each value is on one line, whatever text it holds."""

import re
import unicodedata
from typing import Any

from qbench_quantizers.common.errors import QbenchError

_BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")


def toml_table(header: str, table: dict[str, Any]) -> list[str]:
    return ["", f"[{header}]", *_pairs(table)]


def _pairs(table: dict[str, Any]) -> list[str]:
    return [f"{toml_key(key)} = {toml_value(value)}" for key, value in table.items() if value is not None]


def toml_key(key: str) -> str:
    return key if _BARE_KEY.fullmatch(key) else toml_value(key)


def toml_value(value: Any) -> str:
    """A value on one line, with nothing in it that a terminal would act on."""
    if isinstance(value, dict):
        return f"{{ {', '.join(_pairs(value))} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml_value, value))}]"
    if isinstance(value, bool | int | float):
        return str(value).lower()
    if (shown := str(value).encode(errors="replace").decode()) != str(value):
        raise QbenchError(f'"{shown}" is not UTF-8, so no suite can name it. Rename it.')
    escaped = str(value).replace("\\", "\\\\").replace('"', '\\"')
    # Reading a suite composes its accents, after which a path with separate ones would name no file.
    safe = str.isprintable if unicodedata.is_normalized("NFC", escaped) else lambda char: " " <= char <= "~"
    if not all(map(safe, escaped)):
        escaped = "".join(char if safe(char) else f"\\U{ord(char):08X}" for char in escaped)
    return f'"{escaped}"'
