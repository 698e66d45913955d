"""Patches and private names of other libraries stay in `compat`, where tests/compat watches them."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest

PACKAGES = ("qbench", "qbench_quantizers", "qbench_kernels")
# nn.Module's three tables, and what the standard library documents despite an underscore.
ALLOWED = {"_parameters", "_buffers", "_modules", "_replace", "_asdict", "_fields", "_make", "_exit", "_fields_"}


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name)) and name not in ALLOWED and not name.startswith("_qbench")


def own_members(tree):
    """The names that a module's classes define, or that it sets on `self`."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id="self" | "cls"), ctx=ast.Store()):
                yield node.attr
            case ast.ClassDef():
                for member in node.body:
                    targets = getattr(member, "targets", [getattr(member, "target", member)])
                    yield from (getattr(one, "name", getattr(one, "id", "")) for one in targets)


def uses(node, own):
    """The patches and foreign private names in one node. A subclass may use what it inherits."""
    match node:
        case ast.Import(names=names):
            paths = [one.name for one in names]
        case ast.ImportFrom(module=module, names=names, level=0):
            paths = [f"{module}.{one.name}" for one in names]
        case ast.Attribute(value=ast.Name(id="self" | "cls") | ast.Call(func=ast.Name(id="super"))):
            return []
        case ast.Attribute(value=ast.Attribute(attr="qbench")):  # our own operators, in torch.ops
            return []
        case ast.Attribute(value=ast.Name(id="mock"), attr="patch"):
            return ["mock.patch"]
        case ast.Attribute(attr=name):
            return [name] if is_private(name) and name not in own else []
        case ast.Call(func=ast.Name(id="getattr" | "hasattr" | "setattr"), args=[_, ast.Constant(str(name)), *_]):
            return [name] if is_private(name) and name not in own else []
        case ast.Call(func=ast.Attribute(attr="import_module"), args=[ast.Constant(str(path))]):
            paths = [path]
        case _:
            return []
    foreign = [path for path in paths if path.partition(".")[0] not in PACKAGES]
    return [path for path in foreign if path.endswith("mock.patch") or any(map(is_private, path.split(".")))]


def findings(sources):
    trees = {
        name: ast.parse(text) for name, text in sources.items() if "compat" not in Path(name).with_suffix("").parts
    }
    own = {member for tree in trees.values() for member in own_members(tree)}
    return [
        f"{name}:{node.lineno}: {use}"
        for name, tree in trees.items()
        for node in ast.walk(tree)
        for use in uses(node, own)
    ]


@pytest.mark.parametrize("package", PACKAGES)
def test_only_compat_patches_other_libraries_or_uses_their_private_names(package):
    folder = Path(importlib.util.find_spec(package).origin).parent
    assert not findings({str(file.relative_to(folder)): file.read_text() for file in folder.rglob("*.py")})


@pytest.mark.parametrize(
    "line",
    [
        "from torch._compile import disable",
        "from re import _parser",
        "import torch._dynamo",
        "importlib.import_module('torch._inductor')",
        "sys._getframe(1)",
        "getattr(module, '_rescale_layers', None)",
        "mock.patch.object(a, 'b')",
        "from unittest.mock import patch",
    ],
)
def test_the_scan_finds_each_kind_of_use_outside_compat(line):
    assert len(findings({"module.py": line})) == 1
    assert not findings({"compat/library.py": line, "compat.py": line})
