"""Exit codes, as pytest's."""

from enum import IntEnum


class Exit(IntEnum):
    PASSED = 0
    FAILED = 1
    INTERRUPTED = 2
    INTERNAL_ERROR = 3
    USAGE = 4
    NOTHING_SELECTED = 5
