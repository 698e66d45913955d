"""Where an export may go, and writing a folder that appears whole or not at all. It imports no torch."""

import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from qbench_quantizers.checkpoint.companions import model_files, tokenizer_files
from qbench_quantizers.checkpoint.files import CONFIG, read_table, weight_names
from qbench_quantizers.common.errors import QbenchError, did_you_mean
from qbench_quantizers.gguf.files import check_output, uninterrupted, writing

GGUF, COMPRESSED, ONNX = "gguf", "compressed-tensors", "onnx"
# A compressed-tensors folder that need not load in vLLM.
TRANSFORMERS = "transformers"


def parse_target(value: object, *more: str) -> str:
    text, targets = (
        value.strip().lower().replace("_", "-") if isinstance(value, str) else "",
        (COMPRESSED, TRANSFORMERS, GGUF, *more),
    )
    if text not in targets:
        listed = " or ".join(f'"{target}"' for target in targets)
        raise QbenchError(f'unknown target "{value}".{did_you_mean(text, targets)} Use {listed}.')
    return text


def check_destination(path: Path, target: str, inputs: Sequence[Path], overwrite: bool) -> bool:
    """Whether an earlier export would be replaced. `inputs` are the files and folders that the new one is made from."""
    with writing(path):
        if same := next((one for one in inputs if one.exists() and path.exists() and path.samefile(one)), None):
            raise QbenchError(f"{path}: the output would overwrite the input {same}. Choose another name.")
        if target == GGUF:
            folders = (one for one in inputs if one.is_dir())
            check_output(path, [file for one in folders for file in one.iterdir() if file.suffix != ".gguf"])
            taken = _check_gguf(path)
        else:
            taken = _check_folder(path)
    if taken and not overwrite:
        raise QbenchError(f"{path}: it already exists. Choose another name, or pass --overwrite to replace it.")
    return taken


def _check_gguf(path: Path) -> bool:
    """Whether there is a file. One of another kind, which may be a checkpoint's, is never replaced."""
    if not path.exists():
        return False
    with path.open("rb") as file:
        if file.read(4) not in (b"GGUF", b""):
            raise QbenchError(
                f"{path}: this is not a GGUF file, so an export does not replace it. Choose another name."
            )
    return True


def _check_folder(path: Path) -> bool:
    """Whether it holds an earlier export. One that holds anything else is never replaced."""
    if not path.exists():
        if not (parent := Path(os.path.realpath(path)).parent).is_dir():
            raise QbenchError(f"{path}: the folder {parent} does not exist. Make it, or choose another.")
        return False
    if not path.is_dir():
        raise QbenchError(f"{path}: this is a file, and {COMPRESSED} is a folder. Choose another name.")
    if path.samefile(Path()) or os.path.ismount(os.path.realpath(path)):
        raise QbenchError(f"{path}: the working folder or a mount point cannot be replaced. Name a folder inside it.")
    if not (files := sorted(one for one in path.rglob("*") if not one.is_dir() or one.is_symlink())):
        return False
    own: set[Path] = set()
    with suppress(QbenchError):
        if COMPRESSED in str(read_table(path / CONFIG).get("quantization_config")):
            named = (CONFIG, "generation_config.json", *weight_names(path))
            own = {*(path / name for name in named), *tokenizer_files(path), *model_files(path)}
    if foreign := next((file for file in files if file not in own), None):
        raise QbenchError(
            f"{path}: the folder holds files that are not an earlier export's, such as {foreign.relative_to(path)}. "
            "Name a new or an empty folder."
        )
    return True


@contextmanager
def drafting_folder(path: Path) -> Iterator[Path]:
    """An empty folder that takes the place of `path` when the block ends, and only if it raised nothing."""
    target = Path(os.path.realpath(path))  # an output that is a link stays one
    scratch = target.with_name(f".{os.urandom(16).hex()}.partial")
    draft, earlier = scratch / "new", scratch / "earlier"
    with writing(path):
        try:
            draft.mkdir(parents=True)
            yield draft
            # safetensors makes its files private, whatever the umask.
            mode = stat.S_IMODE(draft.stat().st_mode) & 0o666
            for file in (one for one in draft.rglob("*") if one.is_file()):
                file.chmod(mode)
                with file.open("rb") as written:
                    os.fsync(written.fileno())
            with uninterrupted():
                if target.exists():
                    _check_folder(path)  # the work may have taken hours
                    shutil.copymode(target, draft)
                    target.rename(earlier)
                try:
                    draft.rename(target)
                except OSError:
                    if earlier.exists():
                        earlier.rename(target)
                    raise
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
