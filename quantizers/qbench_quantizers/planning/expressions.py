"""Regular expressions that users wrote, which may not take unbounded time or memory."""

import re
import time
from collections.abc import Callable

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.compat.re_parser import expanded_size

_SECONDS = 2.0  # for all the slow matches of one expression together
_SLOW_SECONDS = 0.002  # a sound expression takes microseconds on a name
_MAX_PARTS = 20_000


class Expression:
    """A regular expression in Python's syntax. Building one raises what `re.compile` raises."""

    def __init__(self, pattern: str) -> None:
        import regex  # Few commands need it.

        re.compile(pattern)
        if expanded_size(pattern) > _MAX_PARTS:
            raise re.error(f"its repeats come to over {_MAX_PARTS:,} parts")
        try:
            self._compiled = regex.compile(pattern)
        except regex.error as error:
            raise re.error(str(error)) from None
        self.pattern, self._seconds_left = pattern, _SECONDS

    def fullmatch(self, name: str) -> bool:
        return self._timed(self._compiled.fullmatch, name)

    def search(self, name: str) -> bool:
        return self._timed(self._compiled.search, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and other.pattern == self.pattern

    def __hash__(self) -> int:
        return hash(self.pattern)

    def _timed(self, match: Callable[..., object], name: str) -> bool:
        started = time.thread_time()
        try:
            found = match(name, timeout=max(self._seconds_left, _SLOW_SECONDS))
        except (TimeoutError, MemoryError):
            raise self._too_slow(name) from None
        if (taken := time.thread_time() - started) > _SLOW_SECONDS:
            self._seconds_left -= taken
            if self._seconds_left <= 0:
                raise self._too_slow(name)
        return found is not None

    def _too_slow(self, name: str) -> QbenchError:
        return QbenchError(
            f'the regular expression "{self.pattern[:200]}" takes too long on names such as "{name[:200]}". '
            'Write it without a repeat inside a repeat, as in "(a+)+", or use a glob.'
        )
