"""Where an export may go, and writing a folder that appears whole or not at all. It imports no torch."""

import json
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

from qbench_quantizers.errors import QbenchError, did_you_mean
from qbench_quantizers.gguf.files import check_output, uninterrupted, writing

GGUF, COMPRESSED, ONNX = "gguf", "compressed-tensors", "onnx"

# A checkpoint's files that serve to prepare its inputs.
COMPANIONS = (
    *("tokenizer*.json", "tokenizer.model*", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "*piece*.model", "*.tiktoken", "*.spm", "*.codes"),
    *("chat_template.j*", "additional_chat_templates", "*processor_config.json"),
)
_OWN = ("config.json", "generation_config.json", "model*.safetensors", "model.safetensors.index.json", *COMPANIONS)


def parse_target(value: object, *more: str) -> str:
    text, targets = value.strip().lower().replace("_", "-") if isinstance(value, str) else "", (COMPRESSED, GGUF, *more)
    if text not in targets:
        listed = " or ".join(f'"{target}"' for target in targets)
        raise QbenchError(f'unknown target "{value}".{did_you_mean(text, targets)} Use {listed}.')
    return text


def check_destination(path: Path, target: str, inputs: Sequence[Path], overwrite: bool, switch: str) -> None:
    """`inputs` are the files and folders that the export is made from. `switch` is how the user sets `overwrite`."""
    with writing(path):
        if same := next((one for one in inputs if one.exists() and path.exists() and path.samefile(one)), None):
            raise QbenchError(f"{path}: the output would overwrite the input {same}. Choose another name.")
        if target == GGUF:
            folders = (one for one in inputs if one.is_dir())
            check_output(path, [file for one in folders for file in one.iterdir() if file.suffix != ".gguf"])
            taken = path.exists()
        else:
            taken = _check_folder(path)
    if taken and not overwrite:
        raise QbenchError(f"{path}: it already exists. Choose another name, or pass {switch} to replace it.")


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
    names = sorted(entry.name for entry in path.iterdir())
    if not names:
        return False
    config = {}
    with suppress(OSError, ValueError, TypeError):
        config = dict(json.loads((path / "config.json").read_bytes()))
    own = (*_OWN, "*.py") if "auto_map" in config else _OWN
    foreign = [name for name in names if not any(fnmatch(name, pattern) for pattern in own)]
    if foreign or COMPRESSED not in str(config.get("quantization_config")):
        raise QbenchError(
            f"{path}: the folder holds files that are not an earlier export's, such as {(foreign or names)[0]}. "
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
