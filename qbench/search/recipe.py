"""The suite that a search writes, and the names of the files beside it."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qbench.data.models import ModelRef
from qbench.report.text import visible
from qbench.search.survey import Lengths
from qbench.store.files import check_writable, replacing
from qbench.suite.writing import toml_key, toml_table, toml_value
from qbench_kernels.errors import QbenchError

SEARCHED = "searched"
_MARK = "# Written by qbench search, with these files beside it:"
PAGE, DATA, HELD_OUT = ".html", ".json", ".held-out.txt"
SCRIPT, TYPES, IMATRIX_FILE = ".sh", ".tensor-types.txt", ".imatrix.gguf"
_SUFFIXES = (PAGE, DATA, HELD_OUT, SCRIPT, TYPES, IMATRIX_FILE)


@dataclass(frozen=True)
class Destination:
    path: Path

    def beside(self, suffix: str) -> Path:
        return self.path.with_suffix(suffix)

    def earlier_files(self) -> list[Path]:
        """The recipe that is there and the files that it lists, if a search wrote it."""
        if not self.path.is_file():
            return []
        with self.path.open(encoding="utf-8-sig", errors="replace") as file:
            first = file.readline(1000)
        listed = [self.beside(suffix) for suffix in _SUFFIXES if suffix in first.split()]
        return [self.path, *listed] if first.startswith(_MARK) else []

    def check(self, suffixes: Sequence[str], inputs: Sequence[Path], overwrite: bool) -> None:
        """An earlier search's files are replaced. Any others are the user's."""
        for path in (self.path, *map(self.beside, suffixes)):
            check_writable(path)
            if path.exists() and any(path.samefile(one) for one in inputs):
                raise QbenchError(f"{path} is one of the inputs, and would be replaced. Give -o another name.")
            if path.exists() and path.stat().st_size and not (overwrite or path in self.earlier_files()):
                raise QbenchError(f"{path} exists, and no search wrote it. Give -o another name, or add --overwrite.")

    def write(self, suite: str, contents: Mapping[str, bytes], inputs: Sequence[Path]) -> None:
        """All are drafted before any takes its name, so a full disk leaves an earlier recipe whole."""
        written = {self.path: suite.encode()} | {self.beside(suffix): one for suffix, one in contents.items()}
        stale = [path for path in self.earlier_files() if path not in written and path.is_file()]
        with ExitStack() as drafts:
            for path, content in written.items():
                drafts.enter_context(replacing(path)).write_bytes(content)
        for path in stale:
            if not any(map(path.samefile, inputs)):
                path.unlink()

    def relative(self, path: Path) -> str:
        """As the recipe names a file or a folder. The dot keeps it from being read as a hub id or a built-in text."""
        found = os.path.relpath(path.absolute().parent.resolve() / path.absolute().name, self.path.parent.resolve())
        return found if found.split(os.sep)[0] in (".", "..") else f"./{found}"  # noqa: PTH206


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
    if any("method" in table for table in schemes.values()):
        sizes = {"tokens": lengths.searched, "context": lengths.context}
        lines += toml_table("calibration", {"text": texts["calibration"], **sizes})
    return lines


def recipe_text(suffixes: Sequence[str], remarks: Sequence[str], lines: Sequence[str], max_kl: float | None) -> str:
    gate = [] if max_kl is None else toml_table("[gates]", {"metric": "kl", "max": max_kl})
    return "\n".join(
        [" ".join([_MARK, *suffixes]), *(f"# {visible(remark)}".rstrip() for remark in remarks), "", *lines, *gate, ""]
    )
