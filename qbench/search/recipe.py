"""The suite that a search writes, and the names of the files beside it."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qbench.artifacts.models import ModelRef
from qbench.report.text import visible
from qbench.search.survey import Lengths
from qbench.store.files import check_writable, relative_to
from qbench.store.outputs import discard_previous, set_aside
from qbench.suite.writing import toml_key, toml_table, toml_value
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.atomic import write_files
from qbench_quantizers.common.files import same_file

SEARCHED = "searched"
_MARK = "# Written by qbench search:"
_OWN = ".toml"
PAGE, DATA, HELD_OUT = ".html", ".json", ".held-out.txt"
SCRIPT, TYPES, IMATRIX_FILE = ".sh", ".tensor-types.txt", ".imatrix.gguf"
_SUFFIXES = (PAGE, DATA, HELD_OUT, SCRIPT, TYPES, IMATRIX_FILE)


@dataclass(frozen=True)
class Destination:
    path: Path

    def beside(self, suffix: str) -> Path:
        return self.path.with_suffix(suffix)

    def earlier_files(self) -> list[Path]:
        """The files that the recipe here lists, as far as they are still what a search wrote."""
        if not self.path.is_file():
            return []
        first, _, rest = self.path.read_bytes().partition(b"\n")
        listed = first.decode(errors="replace").split() if first.startswith(_MARK.encode()) else []
        beside = {suffix: self.beside(suffix) for suffix in _SUFFIXES if self.beside(suffix).is_file()}
        found = [self.path] * (_stamp(_OWN, rest) in listed)
        return found + [path for suffix, path in beside.items() if _stamp(suffix, path.read_bytes()) in listed]

    def withdraw(self, inputs: Sequence[Path], overwrite: bool) -> None:
        """Sets an earlier search's files aside, so that they cannot pass for those of one that fails or is killed."""
        earlier, kept = self.earlier_files(), {path.resolve() for path in inputs}
        if self.path in earlier or overwrite:
            set_aside(path for path in dict.fromkeys([self.path, *earlier]) if path.resolve() not in kept)

    def check(self, suffixes: Sequence[str], inputs: Sequence[Path], overwrite: bool) -> None:
        """An earlier search's files are replaced. Any others are the user's."""
        earlier = self.earlier_files()
        for path in (self.path, *map(self.beside, suffixes)):
            check_writable(path)
            if same_file(path, inputs):
                raise QbenchError(f"{path} is one of the inputs, and would be replaced. Give -o another name.")
            if path.exists() and path.stat().st_size and not (overwrite or path in earlier):
                raise QbenchError(
                    f"{path} exists, and is not as a search wrote it. Give -o another name, or add --overwrite."
                )

    def write(self, suite: str, contents: Mapping[str, bytes], inputs: Sequence[Path]) -> None:
        """All are on disk before any takes its name, so a full disk leaves an earlier recipe whole."""
        stamps = [_stamp(*pair) for pair in ((_OWN, suite.encode()), *contents.items())]
        written = {self.path: f"{_MARK} {' '.join(stamps)}\n{suite}".encode()}
        written |= {self.beside(suffix): content for suffix, content in contents.items()}
        stale = [path for path in self.earlier_files() if path not in written]
        write_files(written)
        for path in stale:
            if not same_file(path, inputs):
                path.unlink()
        discard_previous([self.path, *map(self.beside, _SUFFIXES)])

    def relative(self, path: Path) -> str:
        return relative_to(self.path.parent, path)


def _stamp(suffix: str, content: bytes) -> str:
    return f"{suffix}:{zlib.crc32(content):08x}"


def model_entry(model: ModelRef, destination: Destination | None) -> dict[str, Any]:
    """With no destination, it holds from any folder."""
    path = model.path
    if model.folder is not None:
        path = destination.relative(model.folder) if destination else str(model.folder.absolute())
    return {"path": path, "name": None if Path(path).name == model.name else model.name, "revision": model.revision}


def suite_lines(
    model: dict[str, Any], schemes: Mapping[str, dict[str, Any]], texts: Mapping[str, str], lengths: Lengths
) -> list[str]:
    entry = model if model["name"] or model["revision"] else model["path"]
    lines = [f"models = {toml_value([entry])}", f"schemes = {toml_value(list(schemes))}"]
    for name, table in schemes.items():
        lines += toml_table(f"scheme.{toml_key(name)}", table | {"rules": None})
        lines += ["rules = [", *(f"  {toml_value(one)}," for one in table["rules"]), "]"] if "rules" in table else []
    lines += toml_table("fidelity", {"text": texts["fidelity"], "tokens": lengths.held_out, "context": lengths.context})
    sizes = {"tokens": lengths.searched, "context": lengths.context}
    calibration = toml_table("calibration", {"text": texts["calibration"], **sizes})
    if any("method" in table for table in schemes.values()):
        return lines + calibration
    return [
        *lines,
        "",
        "# For a method such as gptq, which goes beside the rules:",
        *(f"# {one}" for one in calibration[1:]),
    ]


def recipe_text(remarks: Sequence[str], lines: Sequence[str], max_kl: float | None) -> str:
    gate = [] if max_kl is None else toml_table("[gates]", {"metric": "kl", "max": max_kl})
    return "\n".join([*(f"# {visible(remark)}".rstrip() for remark in remarks), "", *lines, *gate, ""])
