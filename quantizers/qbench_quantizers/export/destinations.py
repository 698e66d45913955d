"""The targets of an export, and which paths it may write to. It imports no torch."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from qbench_quantizers.checkpoint.companions import model_files, tokenizer_files
from qbench_quantizers.checkpoint.files import CONFIG, GENERATION_CONFIG, read_table, weight_names
from qbench_quantizers.common.atomic import atomic_folder
from qbench_quantizers.common.errors import QbenchError, did_you_mean
from qbench_quantizers.common.files import check_not_input, check_output, real_path, starts_with, writing
from qbench_quantizers.formats.base import COMPRESSED_TENSORS, GGUF

# A compressed-tensors folder that need not load in vLLM.
TRANSFORMERS = "transformers"


def parse_target(value: object, *more: str) -> str:
    text = value.strip().lower().replace("_", "-") if isinstance(value, str) else ""
    targets = (COMPRESSED_TENSORS, TRANSFORMERS, GGUF, *more)
    if text not in targets:
        listed = " or ".join(f'"{target}"' for target in targets)
        raise QbenchError(f'unknown target "{value}".{did_you_mean(text, targets)} Use {listed}.')
    return text


def check_destination(path: Path, target: str, inputs: Sequence[Path], overwrite: bool) -> bool:
    """Refuse an unsafe path, and return whether it holds an earlier export. `inputs` must not be overwritten."""
    with writing(path):
        check_not_input(path, inputs)
        if target == GGUF:
            folders = (one for one in inputs if one.is_dir())
            check_output(path, [file for one in folders for file in one.iterdir() if file.suffix != ".gguf"])
            # A file of another kind may be a checkpoint's.
            if (taken := path.exists()) and path.stat().st_size and not starts_with(path, b"GGUF"):
                raise QbenchError(
                    f"{path}: this is not a GGUF file, so an export does not replace it. Choose another name."
                )
        else:
            taken = _check_folder(path)
    if taken and not overwrite:
        raise QbenchError(f"{path}: it already exists. Choose another name, or pass --overwrite to replace it.")
    return taken


def _check_folder(path: Path) -> bool:
    """Return whether the folder holds an earlier export. Refuse one that holds anything else."""
    if not path.exists():
        if not (parent := real_path(path).parent).is_dir():
            raise QbenchError(f"{path}: the folder {parent} does not exist. Make it, or choose another.")
        return False
    if not path.is_dir():
        raise QbenchError(f"{path}: this is a file, and {COMPRESSED_TENSORS} is a folder. Choose another name.")
    if path.samefile(Path()) or os.path.ismount(real_path(path)):
        raise QbenchError(f"{path}: the working folder or a mount point cannot be replaced. Name a folder inside it.")
    if not (files := sorted(one for one in path.rglob("*") if not one.is_dir() or one.is_symlink())):
        return False
    own: set[Path] = set()
    with suppress(QbenchError):
        if COMPRESSED_TENSORS in str(read_table(path / CONFIG).get("quantization_config")):
            named = (CONFIG, GENERATION_CONFIG, *weight_names(path))
            own = {*(path / name for name in named), *tokenizer_files(path), *model_files(path)}
    if other := next((file for file in files if file not in own), None):
        raise QbenchError(
            f"{path}: the folder holds files that are not an earlier export's, such as {other.relative_to(path)}. "
            "Name a new or an empty folder."
        )
    return True


@contextmanager
def export_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that atomically replaces `path`, unless somebody's own files have appeared there."""
    with atomic_folder(path) as folder:
        yield folder
        _check_folder(path)  # the work may have taken hours
