"""A torchao config as text, such as `Int8WeightOnlyConfig(granularity=PerGroup(32))`.

It looks like Python and is never evaluated: it is read into the plain data below, which can hold nothing but names,
their arguments and literals.
"""

import ast
import keyword
import math
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from qbench_quantizers.common.errors import QbenchError

_EXAMPLE = '"Int8WeightOnlyConfig", "Int4WeightOnlyConfig(group_size=32)" or { config = "...", group_size = 32 }'
_MAX_CHARACTERS = 1 << 16
_NAME_KEY = "config"


class Call(NamedTuple):
    name: str
    arguments: tuple[Any, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()


class Member(NamedTuple):
    """`torch.int4`, or `MappingType.SYMMETRIC`."""

    owner: str
    name: str


def canonical(spec: str | Mapping[str, Any]) -> str:
    """One spelling for a config's text and its table, which `read` takes."""
    try:
        return _write(read(spec) if isinstance(spec, str) else _from_table(spec))
    except RecursionError:
        raise QbenchError("it is nested too deeply to be a config. Shorten it.") from None


def describe(config: object) -> str:
    if not any(base.__name__ == "AOBaseConfig" for base in type(config).__mro__):
        raise QbenchError(f"expected a torchao config, such as {_EXAMPLE}, not {reprlib.repr(config)}.")
    return repr(config)


def read(text: str) -> Call:
    found = _value(_parse(text))
    if not isinstance(found, Call):
        raise QbenchError(f"{reprlib.repr(text)} does not start with a config's name. Write one as {_EXAMPLE}.")
    return found


def _parse(text: str) -> ast.expr:
    with suppress(SyntaxError, ValueError, MemoryError):
        if len(text) <= _MAX_CHARACTERS:
            return ast.parse(text.strip(), mode="eval").body
    raise QbenchError(f"{reprlib.repr(text)} cannot be read. Write a config as {_EXAMPLE}.")


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=None | bool() | int() | float() | str() as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
            return -value
        case ast.Name(id="true" | "false" as word):
            return word == "true"
        case ast.Name(id=name):
            return Call(name)
        case ast.Attribute(value=ast.Name(id=owner), attr=name):
            return Member(owner, name)
        case ast.Call(func=ast.Name(id=name)) if all(one.arg for one in node.keywords):
            options = {str(one.arg): _value(one.value) for one in node.keywords}
            if len(options) < len(node.keywords):
                raise QbenchError(f"{name} is given an option twice. Keep one.")
            return Call(name, tuple(map(_value, node.args)), tuple(sorted(options.items())))
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [*map(_value, items)]
        case ast.Dict(keys=keys) if all(isinstance(key, ast.Constant) and type(key.value) is str for key in keys):
            return {_value(key): _value(value) for key, value in zip(keys, node.values, strict=True) if key}
    raise QbenchError(
        f"{reprlib.repr(ast.unparse(node))} cannot stand in a config, which is read and not run. Use torchao's "
        "classes by their bare names, dtypes such as torch.int4, numbers, strings, lists and dicts."
    )


def _from_table(table: Mapping[str, Any]) -> Call:
    name = table.get(_NAME_KEY)
    if not isinstance(name, str):
        raise QbenchError(f'the table needs the config\'s name. Add one, as in {_NAME_KEY} = "Int8WeightOnlyConfig".')
    call, options = read(name), {key: _from_entry(value) for key, value in table.items() if key != _NAME_KEY}
    for key in options:
        if not (isinstance(key, str) and key.isidentifier()) or keyword.iskeyword(key) or key in dict(call.options):
            raise QbenchError(f'"{key}" cannot be an option of {call.name}, or is given twice. Correct or remove it.')
    return call._replace(options=tuple(sorted((dict(call.options) | options).items())))


def _from_entry(value: Any) -> Any:
    """Reads a table's value. TOML has no calls, so they are strings, or tables that have a name of their own."""
    if isinstance(value, Mapping):
        return _from_table(value) if _NAME_KEY in value else {str(key): _from_entry(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_from_entry, value)]
    if isinstance(value, str) and ("(" in value or "." in value):
        return _value(_parse(value))
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise QbenchError(f"{reprlib.repr(value)} cannot stand in a config's table. Write it as text, or pass the config.")


def _write(value: Any) -> str:
    if isinstance(value, Call):
        parts = [*map(_write, value.arguments), *(f"{key}={_write(one)}" for key, one in value.options)]
        return f"{value.name}({', '.join(parts)})"
    if isinstance(value, Member):
        return f"{value.owner}.{value.name}"
    if isinstance(value, list):
        return f"[{', '.join(map(_write, value))}]"
    if isinstance(value, dict):  # in its own order, in which FqnToConfig tries its patterns
        return "{" + ", ".join(f"{key!r}: {_write(one)}" for key, one in value.items()) + "}"
    if isinstance(value, float) and not math.isfinite(value):
        raise QbenchError(f"{value} cannot stand in a config. Give a finite number.")
    return repr(value)
