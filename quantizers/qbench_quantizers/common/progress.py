"""Lets a long step say how far it is, to a caller that listens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Listener = Callable[[str, float], None]

_listeners: list[Listener] = []


def report(step: str, done: float) -> None:
    """Says that the share `done`, from 0 to 1, of a step such as "rounding" is finished."""
    for listener in _listeners:
        listener(step, done)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """A context in which `listener` gets every report."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
