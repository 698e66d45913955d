"""A model that the user's own `module:function` builds."""

import contextlib
import hashlib
import importlib.util
import operator
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qbench.artifacts.code import code_digest
from qbench.artifacts.model_files import processor_files
from qbench.store.cache import Cache, digest, hash_file
from qbench.system.errors import ran_out
from qbench_kernels.errors import QbenchError


def call(spec: str, folder: Path, trust_remote_code: bool) -> tuple[nn.Module, Any, str]:
    """The module, the processor that came with it if any, and a fingerprint of its code and weights.

    It runs in the suite's folder and from a fixed seed, so that every process gets the same model.
    """
    name, _, attribute = spec.partition(":")
    sys.dont_write_bytecode = True  # Python would miss an edit that keeps a file's size and second
    sys.path.insert(0, str(folder))
    try:
        with contextlib.chdir(folder):
            if not trust_remote_code:
                _check_inside(name, folder)
            source = Path(getattr(module := importlib.import_module(name), "__file__", None) or "/")
            code = code_digest(name, Cache())
            if not hasattr(module, attribute.partition(".")[0]):
                raise QbenchError(f'{source} has no "{attribute}". Name a function in it.')
            torch.manual_seed(0)
            made = operator.attrgetter(attribute)(module)()
    except Exception as error:
        if isinstance(error, QbenchError) or ran_out(error):
            raise
        raise QbenchError(f"{spec} failed: {type(error).__name__}: {error}") from None
    model, processor = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, nn.Module):
        raise QbenchError(f"{spec} returned a {type(made).__name__}. Return a torch module, or it and its processor.")
    beside = {name: hash_file(folder / name) for name in processor_files(folder)}
    return model, processor, digest(code, _content(model), _settings(processor), beside)


def _check_inside(name: str, folder: Path) -> None:
    """Importing a module runs it and each package above it, so all of them are found before any is imported."""
    parts, places = name.split("."), None
    for depth in range(1, len(parts) + 1):
        dotted = ".".join(parts[:depth])
        if depth == 1 or dotted in sys.modules:  # for a part of a package, this call would import the package
            found = importlib.util.find_spec(dotted)
        else:
            found = PathFinder.find_spec(parts[depth - 1], places)
        if found is None:
            raise QbenchError(f'there is no module "{dotted}" in {folder}. Check its name.')
        places = list(found.submodule_search_locations or ())
        if found.origin is None:  # a folder with no __init__.py has no code of its own
            continue
        if not (found.has_location and Path(found.origin).resolve().is_relative_to(folder.resolve())):
            where = Path(found.origin).resolve() if found.has_location else "Python itself"
            raise QbenchError(
                f'"{dotted}" is a module outside {folder}, in {where}. Give yours another name, move it into that '
                "folder, or pass --trust-remote-code."
            )


def fingerprint(spec: str, folder: Path, trust_remote_code: bool) -> str:
    return call(spec, folder, trust_remote_code)[2]


def _content(model: nn.Module) -> str:
    hashed = hashlib.sha256(repr(model).encode() if " at 0x" not in repr(model) else b"")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        hashed.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        hashed.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def _settings(processor: Any) -> object:
    """Of one of transformers', which reads them from files. Any other is its module's code."""
    if hasattr(processor, "get_vocab"):
        backend = getattr(processor, "backend_tokenizer", None)
        rules = backend.to_str() if backend else [getattr(processor, "do_lower_case", None), type(processor).__name__]
        limits = [getattr(processor, name, None) for name in ("model_max_length", "truncation_side", "padding_side")]
        return sorted(processor.get_vocab().items()), rules, limits
    return processor.to_json_string() if hasattr(processor, "to_json_string") else None
