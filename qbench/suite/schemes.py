"""A suite's schemes, and which of its models each one is for."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from qbench.artifacts.gguf_files import find_shards
from qbench.artifacts.models import checkpoint_ref
from qbench.backends.registry import get_backend
from qbench.gates.targets import is_for
from qbench.store.results import BASELINE, TORCH
from qbench.store.suite_schema import Document
from qbench.suite.gates import check_globs
from qbench_quantizers.common.errors import QbenchError, at, did_you_mean
from qbench_quantizers.planning.endpoint import is_url
from qbench_quantizers.planning.scheme import Scheme, parse_scheme, scheme_names
from qbench_quantizers.planning.third_party import Checkpoint


def check_label(label: str) -> None:
    if "::" in label or not label.strip():
        raise QbenchError(f'"{label}" cannot be a name: a cell\'s id is model::scheme. Choose another.')


def read_schemes(
    document: Document, models: list[str], folder: Path, listed: Collection[str] = ()
) -> tuple[dict[str, dict[str, Scheme]], list[str]]:
    """For each model its schemes by name, and any notices. The files of the `listed` ones are not checked."""
    declared: dict[str, Scheme] = {}
    owners: dict[str, list[str]] = {}
    for label, table in document.scheme.items():
        with at(f"scheme.{label}"):
            check_label(label)
            if label.lower() in (BASELINE, *declared):
                raise QbenchError(f'the name "{label}" is taken. Choose another.')
            declared[label.lower()] = parse_table(table, label, folder)
            owners[label] = _owners(table, models)
    schemes: dict[str, Scheme] = {}
    for position, label in enumerate(document.schemes):
        if label.lower() == BASELINE:
            continue
        with at(f"schemes[{position}]"):
            scheme = declared.get(label.lower()) or _builtin_scheme(label, declared)
            if scheme.name in schemes:
                raise QbenchError(f'"{label}" is listed twice. Remove one.')
            schemes[scheme.name] = scheme
        if (scheme.file is not None and scheme.name not in listed) or isinstance(scheme.outside, Checkpoint):
            with at(f"scheme.{scheme.name}"):
                check_owners(document.scheme[scheme.name], models, "file" if scheme.file else "checkpoint")
                _check_file(scheme)
    notices = []
    for lowered, scheme in declared.items():
        if scheme.name not in schemes:
            notices.append(f"scheme.{scheme.name} is not listed in `schemes`, so it does not run.")
        elif scheme.name not in listed and lowered in scheme_names() and _differs_from_built_in(scheme):
            notices.append(f"scheme.{scheme.name} replaces the built-in scheme of that name.")
    own = {model: {name: one for name, one in schemes.items() if model in owners.get(name, models)} for model in models}
    return own, notices


def _differs_from_built_in(scheme: Scheme) -> bool:
    """Reports show a runtime and a KV cache beside the name, so those mislead no one."""
    return replace(scheme, runtime=None, kv_cache=None) != parse_scheme(scheme.name.lower(), scheme.name)


def parse_table(table: dict[str, Any], label: str, folder: Path) -> Scheme:
    if "model" in table:
        raise QbenchError('model: unknown key. Did you mean "models"?')
    scheme = parse_scheme({key: value for key, value in table.items() if key != "models"}, label, folder)
    with at("runtime"):
        get_backend(scheme.runtime or TORCH)
    return scheme


def _owners(table: dict[str, Any], models: list[str]) -> list[str]:
    given = table.get("models", "*")
    globs = given if isinstance(given, list) else [given]
    if not globs or not all(isinstance(glob, str) for glob in globs):
        raise QbenchError(f'models: expected a model\'s name, such as "{models[0]}", a glob, or a list of them.')
    check_globs("models", globs, models)
    return [model for model in models if is_for(table, model)]


def check_owners(table: dict[str, Any], models: list[str], kind: str) -> None:
    """Refuses stored weights that are not said to be one model's: another of its shape would be scored on them."""
    if len(owners := _owners(table, models)) > 1 and "models" not in table:
        raise QbenchError(
            f"a {kind} holds one model's weights, and the suite has {len(owners)} models. "
            f'Say which it was made from, as in models = "{owners[0]}".'
        )


def _check_file(scheme: Scheme) -> None:
    if isinstance(scheme.outside, Checkpoint):
        with at("checkpoint"):
            checkpoint_ref(scheme.outside)
    else:
        with at("file"):
            find_shards(scheme)


def _builtin_scheme(label: str, declared: dict[str, Scheme]) -> Scheme:
    try:
        return parse_scheme(label, label.strip().lower())
    except QbenchError:
        if not is_url(label) and did_you_mean(label, [scheme.name for scheme in declared.values()]):
            hint = did_you_mean(label, [*scheme_names(), *(scheme.name for scheme in declared.values())])
            raise QbenchError(f'unknown scheme "{label}".{hint} `qbench formats` lists the built-in ones.') from None
        raise
