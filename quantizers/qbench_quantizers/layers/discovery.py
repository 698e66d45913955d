"""Reads a module's code, without running it, for the matmuls in its forward."""

import ast
import dis
import functools
import inspect
import sys
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

MATMULS = frozenset(
    {"linear", "matmul", "linalg_matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "addmm", "baddbmm"}
    | {"addmv", "addbmm", "tensordot", "einsum", "scaled_dot_product_attention"}
)

_LIBRARIES = ("torch", "transformers", "transformers_modules")
_NOT_READ = frozenset({"torch", "numpy", "qbench_quantizers", "qbench_kernels", *sys.stdlib_module_names} - {"test"})
_MOST_FUNCTIONS = 300
_PARAMETERS, _FACTS = ("weight", "bias"), ("dtype", "device", "shape")
_CASTS = ("to", "type_as", "float", "double", "half", "bfloat16", "contiguous", "detach")


def is_users(module: nn.Module) -> bool:
    """Whether its forward is written outside torch, transformers and qbench."""
    owners = (base for base in type(module).__mro__ if "forward" in vars(base))
    packages = (base.__module__.partition(".")[0] for base in owners)
    return next((name for name in packages if name != "qbench_quantizers"), "torch") not in _LIBRARIES


def has_matmuls(module: nn.Module) -> bool:
    """Whether its forward, or a function or method that this calls, names a matmul. Child modules do not count."""
    for function in _functions(module):
        for code in _codes(function.__code__):
            if _has_operator(code) or MATMULS.intersection(code.co_names).difference(module._modules):
                return True
        if any(_is_matmul(value) for value in _references(function, module)):
            return True
    return False


def mentions(module: nn.Module, name: str) -> bool:
    """Whether its forward, or a method that this calls, has an attribute or a global of that name."""
    return any(name in function.__code__.co_names for function in _methods(module))


def is_bypassed(model: nn.Module, path: str) -> bool:
    """Whether the layer's parent multiplies by its weight and never calls it, so that no hook on it would run."""
    above, _, name = path.rpartition(".")
    parent = model.get_submodule(above)
    if isinstance(parent, nn.MultiheadAttention) and name == "out_proj" and not is_users(parent):
        return True
    codes = (code for function in _methods(parent) for code in _codes(function.__code__))
    uses = [use for code in codes if name in code.co_names for use in _attributes_after(code, name)]
    reads = any(first == "weight" and second not in _FACTS for first, second in uses)
    return reads and all(first in _PARAMETERS for first, _ in uses) and has_matmuls(parent)


def matmul_parameters(module: nn.Module) -> dict[str, bool]:
    """The matrices among a user's module's own parameters that its source multiplies by, always along one axis.

    True: it is stored [in, out].
    """
    names = {name for name, one in module._parameters.items() if one is not None and one.ndim == 2}
    if not names or not is_users(module):
        return {}
    found = defaultdict(set)
    for function in _methods(module):
        for name, transposed in _weight_uses(function):
            found[name].add(transposed)
    return {name: ways.pop() for name, ways in found.items() if name in names and len(ways) == 1}


def _methods(module: nn.Module) -> Iterator[FunctionType]:
    own = {
        inspect.unwrap(one) for base in type(module).__mro__ for one in vars(base).values() if inspect.isfunction(one)
    }
    return (function for function in _functions(module) if function in own)


def _functions(module: nn.Module) -> Iterator[FunctionType]:
    seen: set[FunctionType] = set()
    waiting = [*_members(module, "forward")]
    while waiting and len(seen) < _MOST_FUNCTIONS:
        function = _function(waiting.pop(0))
        if function is not None and function not in seen:
            seen.add(function)
            yield function
            waiting += _references(function, module)


def _function(value: Any) -> FunctionType | None:
    while isinstance(value, functools.partial | staticmethod | classmethod | property) or inspect.ismethod(value):
        value = getattr(value, "func", None) or getattr(value, "fget", None) or getattr(value, "__func__", None)
    if not inspect.isfunction(value) or not inspect.isfunction(value := inspect.unwrap(value)):
        return None
    return None if str(value.__globals__.get("__name__")).partition(".")[0] in _NOT_READ else value


def _members(module: nn.Module, name: str) -> Iterator[Any]:
    """The attributes of that name on the module and on each of its classes, which `super()` can reach."""
    return (vars(owner)[name] for owner in (module, *type(module).__mro__) if name in vars(owner))


def _references(function: FunctionType, module: nn.Module) -> Iterator[Any]:
    names = dict.fromkeys(name for code in _codes(function.__code__) for name in code.co_names)
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            values.append(cell.cell_contents)
    for value in values:
        if isinstance(value, ModuleType) and value.__name__.partition(".")[0] not in _NOT_READ:
            yield from (vars(value)[name] for name in names if name in vars(value))
        yield value
    for name in names:
        yield from _members(module, name)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


@functools.lru_cache(maxsize=1024)
def _has_operator(code: CodeType) -> bool:
    return any(one.opname == "BINARY_OP" and one.argrepr in ("@", "@=") for one in dis.get_instructions(code))


@functools.lru_cache(maxsize=1024)
def _attributes_after(code: CodeType, name: str) -> tuple[tuple[str, str], ...]:
    """For each `.name` in the code, the next two attributes of the chain. Where the chain ends, they are empty."""
    steps = (one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG")
    names = [one.argval if one.opname in ("LOAD_ATTR", "LOAD_METHOD") else "" for one in steps] + ["", ""]
    return tuple((names[index + 1], names[index + 2]) for index, one in enumerate(names) if one and one == name)


def _is_matmul(value: Any) -> bool:
    value = value.func if isinstance(value, functools.partial) else value
    return inspect.isroutine(value) and getattr(value, "__name__", "") in MATMULS


@functools.lru_cache(maxsize=1024)
def _weight_uses(function: FunctionType) -> tuple[tuple[str, bool], ...]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):  # typed at a prompt, say
        return ()
    this = next(iter(function.__code__.co_varnames), "")
    uses, aliases = [], _aliases(tree, this)
    for node in ast.walk(tree):
        operands = [(_attribute(operand, this, aliases), sums_rows) for operand, sums_rows in _operands(node)]
        # A product of two parameters, such as a low-rank update, multiplies no input.
        if sum(found is not None for found, _ in operands) == 1:
            uses += [(found[0], found[1] != sums_rows) for found, sums_rows in operands if found]
    return tuple(uses)


def _aliases(tree: ast.AST, this: str) -> dict[str, tuple[str, bool]]:
    """The local names that are set once, to `self.name`, each with what `_attribute` gives for that."""
    nodes = list(ast.walk(tree))
    writes = Counter(one.id for one in nodes if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store))
    writes.update(one.arg for one in nodes if isinstance(one, ast.arg))
    return {
        target.id: found
        for one in nodes
        if isinstance(one, ast.Assign) and (found := _attribute(one.value, this, {}))
        for target in one.targets
        if isinstance(target, ast.Name) and writes[target.id] == 1
    }


def _operands(node: ast.AST) -> list[tuple[ast.expr, bool]]:
    """A matmul's operands, each with whether the sum runs over its first axis if it is a matrix."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
        return [(node.left, False), (node.right, True)]
    if not isinstance(node, ast.Call):
        return []
    name, args = getattr(node.func, "attr", getattr(node.func, "id", "")), node.args
    if name == "linear":
        return [(one, False) for one in (*args[1:2], *(key.value for key in node.keywords if key.arg == "weight"))]
    if name in ("matmul", "mm", "addmm"):
        named = {key.arg: key.value for key in node.keywords}
        args = [*args, *(named[key] for key in ("input", "mat1", "other", "mat2") if key in named)]
        both = [*([node.func.value] if isinstance(node.func, ast.Attribute) else []), *args][-2:]
        return list(zip(both, (False, True), strict=True)) if len(both) == 2 else []
    if name == "einsum" and len(args) == 3 and isinstance(args[0], ast.Constant) and isinstance(args[0].value, str):
        axes = summed_axes(args[0].value)
        return [(one, axis == -2) for one, axis in zip(args[1:], axes, strict=False) if axis in (-1, -2)]
    return []


def _attribute(node: ast.expr, this: str, aliases: Mapping[str, tuple[str, bool]]) -> tuple[str, bool] | None:
    """The name in `self.name`, under any casts and transposes, and whether those leave it transposed."""
    if isinstance(node, ast.Name):
        return aliases.get(node.id)
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == this:
        return node.attr, False
    if isinstance(node, ast.Attribute) and node.attr in ("T", "mT", "data"):
        inner, flips = node.value, node.attr != "data"
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        inner, flips = node.func.value, node.func.attr in ("t", "transpose")
        if not flips and node.func.attr not in _CASTS:
            return None
    else:
        return None
    found = _attribute(inner, this, aliases)
    return found and (found[0], found[1] != flips)


def summed_axes(equation: str) -> list[int | None]:
    """For each operand of an einsum, its last axis that is summed against another operand."""
    inputs, arrow, output = equation.replace(" ", "").replace("...", ".").partition("->")
    terms = inputs.split(",")
    axes: list[int | None] = []
    for term in terms:
        shared = (label for label in term if sum(label in other for other in terms) > 1)
        summed = [label for label in shared if label != "." and not (arrow and label in output)]
        index = term.rindex(summed[-1]) if summed else None
        axes.append(index if index is None or "." in term[index:] else index - len(term))
    return axes
