"""Looks up a format, method, backend or other extension by name, among built-in ones and installed plug-ins."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from qbench_quantizers.common.errors import QbenchError, did_you_mean
from qbench_quantizers.common.options import canonical_name, family_of, given_options

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

T = TypeVar("T")

# The entry-point group for each kind of plug-in.
GROUPS = {
    kind: f"qbench.{kind}s"
    for kind in ("format", "kernel", "method", "estimator", "workload", "runtime", "backend", "measurement")
}


class UnknownNameError(QbenchError):
    """Neither qbench nor an installed plug-in has anything of that name."""


class Registry(Generic[T]):
    """The built-in and installed members of one `kind` of GROUPS. A plug-in cannot take a built-in name.

    An entry is a member, or a class or function that makes one, whose parameters are the member's options. A built-in
    entry may also be a "module:name" string, which is imported on first use.
    `attributes` are those that every member must have. `hint` follows an unknown name, in place of a list of names.
    """

    def __init__(self, kind: str, built_in: Mapping[str, Any], attributes: Iterable[str] = (), hint: str = "") -> None:
        self.kind, self.group, self.built_in = kind, GROUPS[kind], built_in
        self._attributes, self._hint = tuple(attributes), hint

    def plug_ins(self) -> dict[str, "EntryPoint"]:
        """The installed ones, by name. None is imported."""
        return {name: one for one in entry_points(self.kind) if (name := one.name.lower()) not in self.built_in}

    def names(self) -> list[str]:
        """Every name, the built-in ones first."""
        return [*self.built_in, *self.plug_ins()]

    def get(self, text: str) -> T:
        """The member that a text such as "gptq" or "gptq:damp=0.1" names."""
        return self.parse(text)[1]

    def parse(self, text: str) -> tuple[str, T]:
        """The canonical spelling of the text, and the member that it names."""
        name = family_of(text)
        entry = self.entry(name)
        parameters = inspect.signature(entry).parameters.values() if callable(entry) else ()
        defaults = {one.name: one.default for one in parameters if one.default is not one.empty}
        given = given_options(text, defaults)
        try:
            member = entry(**given) if callable(entry) else entry
        except ValueError as error:
            raise QbenchError(f"{name}: {error}") from None
        except TypeError as error:
            raise self.broken(name, f"cannot be made: {error}") from error
        if missing := [one for one in self._attributes if not hasattr(member, one)]:
            raise self.broken(name, f"lacks {', '.join(missing)}")
        options = {key: (given[key], default) for key, default in defaults.items() if key in given}
        return canonical_name(name, **options).lower(), member

    def entry(self, name: str) -> Any:
        """What is registered under a name, imported but not called."""
        if name in self.built_in:
            entry = self.built_in[name]
            return pkgutil.resolve_name(entry) if isinstance(entry, str) else entry
        if (point := self.plug_ins().get(name)) is None:
            names = self.names()
            forget_entry_points()  # The user may install it and try again.
            hint = self._hint or f"Use one of: {', '.join(names)}."
            raise UnknownNameError(f'unknown {self.kind} "{name}".{did_you_mean(name, names)} {hint}')
        try:
            return point.load()
        except Exception as error:  # a plug-in can fail in any way
            raise self.broken(name, f"({point.value}) failed to load: {error!r}") from error

    def broken(self, name: str, fault: str) -> QbenchError:
        """The error for a plug-in that does not keep to its protocol."""
        return QbenchError(f'the plug-in {self.kind} "{name}" {fault}. Repair or uninstall its package.')


def entry_points(kind: str) -> Sequence["EntryPoint"]:
    """The entry points of one kind of plug-in, sorted by name. None is imported."""
    return _entry_points(tuple(sys.path))[kind]


def forget_entry_points() -> None:
    """Makes the next look-up search again, for packages that were installed or removed since the last."""
    _entry_points.cache_clear()


@functools.cache
def _entry_points(path: tuple[str, ...]) -> dict[str, list["EntryPoint"]]:
    """By kind. Cached for each value of `sys.path`, since a search reads every installed package's metadata."""
    from importlib import metadata  # Slower to import than all the formats together.

    found = metadata.entry_points()
    return {kind: sorted(found.select(group=group), key=lambda one: one.name.lower()) for kind, group in GROUPS.items()}
