"""Typed calls into a worker, for a parent that cannot import the code which it calls."""

import importlib
from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, ParamSpec, TypeVar, cast

_P = ParamSpec("_P")
_T = TypeVar("_T")

Progress = Callable[[float], None]  # called with the share of the work that is done


@dataclass(frozen=True)
class LazyFunction:
    """A function or class that is imported only where it is called."""

    module: str
    name: str

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return getattr(importlib.import_module(self.module), self.name)(*arguments, **options)


class LazyModule:
    """Stands in for a module that imports torch. Import the real one under `TYPE_CHECKING`, for mypy."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> LazyFunction:
        if name.startswith("_"):
            raise AttributeError(name)
        return LazyFunction(self._name, name)


class Worker(AbstractContextManager["Worker"]):
    """Runs functions, and holds at most one object. A keyword argument `progress` is called back in the parent."""

    def call(self, function: Callable[_P, _T], /, *arguments: _P.args, **options: _P.kwargs) -> _T:
        """Runs a module's function in the worker."""
        return cast(_T, self.request(_target(function), *arguments, **options))

    def create(self, factory: Callable[_P, _T], /, *arguments: _P.args, **options: _P.kwargs) -> _T:
        """Builds the worker's object, and returns a proxy whose methods run there. It has no other attributes."""
        self.request(_target(factory), *arguments, hold=True, **options)
        return cast(_T, _Proxy(self))

    @abstractmethod
    def request(self, target: str, /, *arguments: Any, **options: Any) -> Any:
        """The untyped transport under `call` and `create`. `target` is "module:name", or a method's name."""

    @property
    @abstractmethod
    def closed(self) -> bool:
        """Also true once a call has found the worker dead."""

    @property
    def alive(self) -> bool:
        return not self.closed

    @abstractmethod
    def close(self) -> object: ...

    def __exit__(self, *_: object) -> None:
        self.close()


class _Proxy:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def __getattr__(self, method: str) -> Any:
        return partial(self._worker.request, method)


def _target(function: Any) -> str:
    if isinstance(function, LazyFunction):
        return f"{function.module}:{function.name}"
    return f"{function.__module__}:{function.__name__}"


class Receiver:
    """The worker's end of `request`."""

    held: Any = None

    def answer(self, target: str, /, *arguments: Any, hold: bool = False, **options: Any) -> Any:
        module, _, name = target.rpartition(":")
        function = getattr(importlib.import_module(module) if module else self.held, name)
        result = function(*arguments, **options)
        if hold or isinstance(function, type):
            self.held, result = result, None
        return result


class InProcessWorker(Worker):
    """Runs each call directly, so exceptions and objects reach the caller as they are."""

    _closed = False

    def create(self, factory: Callable[_P, _T], /, *arguments: _P.args, **options: _P.kwargs) -> _T:
        return factory(*arguments, **options)

    def request(self, target: str, /, *arguments: Any, **options: Any) -> Any:
        return Receiver().answer(target, *arguments, **options)

    @property
    def closed(self) -> bool:
        return self._closed

    def close(self) -> None:
        self._closed = True
