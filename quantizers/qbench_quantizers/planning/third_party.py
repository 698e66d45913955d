"""Schemes that another library carries out, or has carried out. Reading one imports no torch."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qbench_quantizers.common.errors import QbenchError, at, described, did_you_mean
from qbench_quantizers.planning import torchao_calls as calls
from qbench_quantizers.planning.matching import Pattern, parse_match

TORCHAO, CHECKPOINT = "torchao", "checkpoint"
THIRD_PARTY_KEYS: tuple[str, ...] = (TORCHAO, CHECKPOINT)

_COMPANIONS = {TORCHAO: "match", CHECKPOINT: "revision"}
# Those that transformers may call on to load or run a quantized checkpoint.
_LOADERS = (
    *("compressed-tensors", "torchao", "bitsandbytes", "gptqmodel", "auto-gptq", "autoawq", "auto-round", "hqq"),
    *("optimum", "optimum-quanto", "aqlm", "eetq", "fbgemm-gpu", "mslk", "kernels", "accelerate"),
)


@dataclass(frozen=True)
class Torchao:
    config: str  # a call, as `calls.canonical` spells it
    match: tuple[Pattern, ...] = ()  # all must hold of a layer
    given: Any = field(default=None, compare=False)  # the caller's own config object, which `config` only describes

    libraries = ("torchao", "mslk", "fbgemm-gpu")

    def to_dict(self) -> dict[str, Any]:
        return {TORCHAO: self.config} | ({"match": [pattern.text for pattern in self.match]} if self.match else {})


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that another library has already quantized."""

    path: str  # a folder or a hub id, as the user wrote it
    revision: str | None = None
    folder: Path = field(default=Path(), compare=False)  # what `path` is relative to

    libraries = _LOADERS

    def to_dict(self) -> dict[str, Any]:
        return {CHECKPOINT: self.path} | ({"revision": self.revision} if self.revision else {})


ThirdParty = Torchao | Checkpoint


def parse_third_party(spec: Mapping[str, Any], folder: Path | None) -> ThirdParty | None:
    """Reads a table with one of THIRD_PARTY_KEYS, or with only a `file` that is a checkpoint. Otherwise None."""
    folder = (folder or Path()).absolute()
    if list(spec) == ["file"] and _is_checkpoint(spec["file"], folder):
        spec = {CHECKPOINT: spec["file"]}
    kind = next((key for key in spec if key in THIRD_PARTY_KEYS), None)
    if kind is None:
        return None
    allowed = (kind, _COMPANIONS[kind])
    for key in spec:
        if key not in allowed:
            raise QbenchError(
                f"{key}: {kind} decides how the model is quantized, and takes only {allowed[1]} beside it."
                f"{did_you_mean(str(key), allowed)} Remove {key} or {kind}."
            )
    if kind == CHECKPOINT:
        revision = parse_text(spec["revision"], "revision", '"main"') if "revision" in spec else None
        path = parse_text(spec[kind], kind, 'a folder or a hub id, such as "./model-w4a16"')
        return Checkpoint(path, revision, folder)
    with at(kind):
        is_data = isinstance(spec[kind], str | Mapping)
        config = calls.canonical(spec[kind]) if is_data else calls.describe(spec[kind])
    match = parse_match(spec["match"], "match") if "match" in spec else ()
    return Torchao(config, match, None if is_data else spec[kind])


def _is_checkpoint(path: object, folder: Path) -> bool:
    # os.path never raises on a name that no file can have.
    named = isinstance(path, str | os.PathLike) and os.fspath(path)
    return bool(named) and os.path.isfile(folder / os.path.expanduser(str(named)) / "config.json")  # noqa: PTH111, PTH113


def parse_text(value: object, place: str, expected: str) -> str:
    """A path or other text that is not blank."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise QbenchError(f"{place}: expected {expected}, not {described(value)}.")
    return text
