"""The paths that `qbench ship` writes to: the model, and beside it the recipe, its texts, the card and the results."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from qbench.store.files import check_writable
from qbench_quantizers.common.atomic import atomic_output, write_files
from qbench_quantizers.common.errors import QbenchError, at, did_you_mean
from qbench_quantizers.common.files import check_not_input, same_file, user_path
from qbench_quantizers.export.destinations import check_destination, export_folder
from qbench_quantizers.formats.base import COMPRESSED_TENSORS, GGUF, ONNX

RECIPE, CARD, RESULTS = ".recipe.toml", ".card.md", ".results"
SUITE = "suite.toml"
MARK = "Written by `qbench ship`"
_TARGETS = (GGUF, COMPRESSED_TENSORS, ONNX)
_BY_SUFFIX = {".gguf": GGUF, ".onnx": ONNX}


@dataclass(frozen=True)
class Outputs:
    path: Path  # of the model
    target: str
    overwrite: bool = False
    inputs: Sequence[Path] = ()  # that must not be replaced
    partial: bool = False  # whether parts of the checkpoint that are not measured may be left out

    @property
    def is_folder(self) -> bool:
        return self.target == COMPRESSED_TENSORS

    def beside(self, suffix: str) -> Path:
        is_own_suffix = not self.is_folder and self.path.suffix.lower() in _BY_SUFFIX
        return self.path.with_name((self.path.stem if is_own_suffix else self.path.name) + suffix)

    def check_beside(self, suffixes: Sequence[str]) -> None:
        """Refuses to replace an input, or without `overwrite` a file that is not from an earlier `qbench ship`."""
        recipe, results = self.beside(RECIPE), self.beside(RESULTS)
        for path in (*map(self.beside, (RECIPE, CARD, *suffixes)), results / SUITE):
            check_writable(user_path(path))
            check_not_input(path, self.inputs)
            # A text cannot be marked, and so is known by the recipe that names it.
            is_ours = _is_marked(path) or (_is_marked(recipe) and path.name.encode() in recipe.read_bytes())
            if path.exists() and not (is_ours or self.overwrite):
                raise QbenchError(
                    f"{path} exists, and `qbench ship` did not write it. Give -o another name, or add --overwrite."
                )

    def publish(self, draft: Path, files: Mapping[Path, str]) -> None:
        """Puts the model in its place, and these files beside it. None is renamed before all of them are on disk."""
        contents = {path: text.encode() for path, text in files.items()}
        if same_file(draft, [self.path]):
            write_files(contents)
            return
        with export_folder(self.path) if self.is_folder else atomic_output(self.path) as new:
            link_or_copy(draft, new)
            write_files(contents)


def link_or_copy(source: Path, to: Path) -> None:
    """Gives a file, or each file in a folder, a second name. On another disk that takes a copy."""
    for file in files_of(source):
        (new := to / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        try:
            new.hardlink_to(file.resolve())
        except OSError:
            shutil.copyfile(file, new)


def _is_marked(path: Path) -> bool:
    return os.path.isfile(path) and MARK.encode() in path.read_bytes()  # noqa: PTH113 - Path.is_file can raise


def find_outputs(
    out: str | os.PathLike[str], to: str | None, overwrite: bool, partial: bool, inputs: Sequence[Path]
) -> Outputs:
    """Returns the outputs for -o and --to. Without --to, the name's ending gives the target."""
    with at("--out"):
        if not str(out).strip() or user_path(out).name in ("", ".."):
            raise QbenchError(f'"{out}" names no new file or folder. Give a name, such as model.gguf.')
    path = user_path(out)
    implied, target = _BY_SUFFIX.get(path.suffix.lower()), to and str(to).strip().lower().replace("_", "-")
    if target is not None and target not in _TARGETS:
        raise QbenchError(
            f'--to: unknown target "{to}".{did_you_mean(target, _TARGETS)} Use one of {", ".join(_TARGETS)}.'
        )
    if implied and target not in (None, implied):
        raise QbenchError(f"--to is {target}, and -o names a file of {implied}. Change one of them.")
    if not (target or implied):
        raise QbenchError(f'-o "{out}" does not say what to write. End it in .gguf, or add --to {COMPRESSED_TENSORS}.')
    check_not_input(path, inputs)
    if (target := str(target or implied)) != ONNX:  # whether an earlier output may be replaced shows only later
        check_destination(path, target, inputs, True)
    return Outputs(path, target, overwrite, inputs, partial)


def size_on_disk(path: Path) -> int:
    return sum(file.stat().st_size for file in files_of(path))


def files_of(path: Path) -> list[Path]:
    return sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
