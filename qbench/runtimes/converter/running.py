"""Finds llama.cpp's converter, says when it is needed, and runs it. This module imports no torch."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from qbench.runtimes.converter.installing import PACKAGES, SCRIPT, SETUP, pinned_folder
from qbench.store.cache import Cache
from qbench_quantizers.checkpoint.files import CONFIG, read_table, weight_files
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.common.files import user_path
from qbench_quantizers.gguf.container.header import GgufFile, open_model
from qbench_quantizers.gguf.container.tensors import ggml_name
from qbench_quantizers.gguf.conversion.families import FAMILIES

VARIABLE = "QBENCH_CONVERTER"
BY_CONVERTER = (
    "llama.cpp's converter wrote the file. It keeps only the language model, and qbench does not check its work"
)

_LAUNCHER = Path(__file__).parents[2] / "compat" / "converter_launcher.py"
_NAMING_CODE = (CONFIG, "tokenizer_config.json")  # the files in which an `auto_map` names a checkpoint's own code
_PROGRESS = re.compile(r"Writing:\s+(\d+)%")
_REMEDIES = {
    "No module named": "Install that for the converter's Python, or use the pinned copy.",
    "pre-tokenizer was not recognized": f"A newer llama.cpp may know it: name its folder in {VARIABLE}.",
    "No space left": "Free some disk space.",
}
# The bits of a float's exponent, which are all set in NaN and Inf.
_EXPONENTS = {"f16": ("<u2", 0x7C00), "bf16": ("<u2", 0x7F80), "f32": ("<u4", 0x7F800000)}
_CHUNK_WEIGHTS = 1 << 22


@dataclass(frozen=True)
class Converter:
    """A folder that holds convert_hf_to_gguf.py: llama.cpp's source, or the pinned copy."""

    folder: Path

    def fingerprint(self, cache: Cache) -> str:
        return cache.files_digest(self.folder, [*self._model_code(), *self.folder.glob("gguf-py/gguf/*.py")])

    def check(self, checkpoint: Path) -> None:
        """Refuses a model class that the converter's code never names. The weights need not be there yet."""
        if (names := _class_names(checkpoint)) and not self._code_naming(names):
            raise QbenchError(
                f'neither qbench nor llama.cpp\'s converter knows "{names[0]}". If a newer llama.cpp does, name its '
                f"folder in {VARIABLE}."
            )

    def convert(
        self,
        checkpoint: Path,
        out: Path,
        type: str,
        name: str,
        trust_remote_code: bool,
        progress: Callable[[float], None] | None = None,
    ) -> GgufFile:
        """Writes `out`, which the caller removes after an error. Call it in a worker, whose end is the converter's."""
        self.check(checkpoint)
        weight_files(checkpoint)  # With none, the converter writes a file of no tensors.
        with tempfile.TemporaryDirectory() as scratch:
            # The converter reads a folder's name for the model's size and version, and braces in an output's as fields.
            source, target = Path(scratch, "model"), Path(scratch, "out.gguf")
            has_code = _link_files(checkpoint, source, trust_remote_code)
            target.symlink_to(out.absolute())
            arguments = [str(source), f"--outfile={target}", f"--outtype={type}", f"--model-name={name}"]
            # A layer that drafts further tokens is no part of the model that qbench scores, and most fine-tunes have
            # lost it, of which the converter makes a file that does not load. Other classes refuse the option.
            may_draft = "supports_mtp_export" in self._code_naming(_class_names(checkpoint))
            code, log = self._run(arguments + ["--no-mtp"] * may_draft, scratch, progress)
            if may_draft and code and "mtp" in _cause(code, log):
                code, log = self._run(arguments, scratch, progress)
        if code or not out.is_file():
            cause = _cause(code, log).replace(f"{source}{os.sep}", "").replace(str(source), "the checkpoint")
            remedy = next((remedy for sign, remedy in _REMEDIES.items() if sign in cause), "")
            if has_code and not trust_remote_code:
                remedy += " It ran without the checkpoint's own code: pass --trust-remote-code if you trust that."
            raise QbenchError(f"llama.cpp's converter failed: {cause.rstrip('.')}. {remedy.strip()}".strip())
        _check_finite(file := open_model(out, any_type=True))
        return file

    def _model_code(self) -> list[Path]:
        return [self.folder / SCRIPT, *self.folder.glob("conversion/*.py")]

    def _texts(self) -> list[str]:
        return [path.read_text("utf-8", "replace") for path in self._model_code()]

    def _code_naming(self, classes: Sequence[str]) -> str:
        return "".join(text for text in self._texts() if any(f'"{name}"' in text for name in classes))

    def _run(
        self, arguments: Sequence[str], scratch: str, progress: Callable[[float], None] | None
    ) -> tuple[int, list[str]]:
        """Returns the exit code, and the last lines that the converter printed."""
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUTF8": "1", "PYTHON_COLORS": "0"}
        for variable in ("NO_LOCAL_GGUF", "PYTHONSAFEPATH"):  # either would hide the converter's own modules
            environment.pop(variable, None)
        if (python := self.folder / ".venv" / "bin" / "python").exists():
            environment.pop("PYTHONPATH", None)
        else:
            python, paths = Path(sys.executable), (self.folder / PACKAGES, os.environ.get("PYTHONPATH"))
            environment["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
        launcher = [_LAUNCHER] * any("AutoConfig" in text for text in self._texts())
        log = deque[str](maxlen=200)
        with subprocess.Popen(
            [python, *launcher, self.folder / SCRIPT, *arguments],
            cwd=scratch,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as process:
            for line in process.stdout or ():
                if (found := _PROGRESS.match(line)) and progress:
                    progress(int(found[1]) / 100)
                log += [line.rstrip()] * bool(line.strip())
        return process.returncode, list(log)


def find_converter(cache: Cache, named: str | None = None) -> Converter | None:
    """The folder that is named, or else the one in QBENCH_CONVERTER, or else the pinned copy if it is set up."""
    if not (given := named or os.environ.get(VARIABLE)):
        return Converter(pinned_folder(cache)) if (pinned_folder(cache) / SCRIPT).is_file() else None
    folder = user_path(given).absolute()
    folder = folder.parent if folder.name == SCRIPT else folder
    if not (folder / SCRIPT).is_file():
        place = "--converter" if named else VARIABLE
        raise QbenchError(f"{place}: {given} holds no {SCRIPT}. Name the folder of llama.cpp's source.")
    return Converter(folder)


def is_own(checkpoint: Path) -> bool:
    """Whether it is left to qbench, which has the architecture or can say what is wrong with the config."""
    kind = read_table(checkpoint / CONFIG).get("model_type")
    return not isinstance(kind, str) or kind in FAMILIES


def converter_fingerprint(checkpoint: Path, cache: Cache) -> str | None:
    """For cache keys: the content of the converter that would write this checkpoint, if any would."""
    with suppress(QbenchError):  # converting reports it
        return None if (converter := converter_for(checkpoint, cache)) is None else converter.fingerprint(cache)
    return None


def converter_for(checkpoint: Path, cache: Cache, named: str | None = None) -> Converter | None:
    """The converter that must write this checkpoint, or None where qbench does. One that is `named` always does."""
    if not named and is_own(checkpoint):
        return None
    if (converter := find_converter(cache, named)) is None:
        kind = read_table(checkpoint / CONFIG)["model_type"]
        raise QbenchError(
            f'the architecture "{kind}" needs llama.cpp\'s converter. Run `{SETUP}` once, which downloads it, or name '
            f"a folder of llama.cpp's source in {VARIABLE}."
        )
    converter.check(checkpoint)
    return converter


def _class_names(checkpoint: Path) -> list[str]:
    """The classes that saved the checkpoint, and any language model within it."""
    config = read_table(checkpoint / CONFIG)
    parts = [part for part in (config, *config.values()) if isinstance(part, dict)]
    return [str(name) for part in parts if isinstance(listed := part.get("architectures"), list) for name in listed]


def _link_files(checkpoint: Path, folder: Path, trust_remote_code: bool) -> bool:
    """Fills `folder` with links to the checkpoint's files. Returns whether the checkpoint names code of its own.

    For several models the converter runs that code unasked. So unless it is trusted, it and its names are left out.
    """
    folder.mkdir()
    has_code = False
    for path in checkpoint.absolute().iterdir():
        table = read_table(path) if path.name in _NAMING_CODE else {}
        has_code |= "auto_map" in table
        if "auto_map" in table and not trust_remote_code:
            del table["auto_map"]
            (folder / path.name).write_text(json.dumps(table), encoding="utf-8")
        elif trust_remote_code or path.suffix != ".py":
            (folder / path.name).symlink_to(path)
    return has_code


def _cause(code: int, log: Sequence[str]) -> str:
    """The exception that ended the converter, or else its last error or line."""
    if code < 0:
        return f"it was ended by {signal.Signals(-code).name}" + ", so memory may have run out" * (
            -code == signal.SIGKILL
        )
    start = max((at for at, line in enumerate(log) if "Traceback (most recent call last)" in line), default=None)
    if start is None:
        errors = [line.split(":", 2)[-1] for line in log if line.startswith("ERROR:")]
        return (errors or list(log) or [f"it ended with {code}, and wrote nothing"])[-1][:400]
    end = next((at for at in range(start + 1, len(log)) if not log[at].startswith(" ")), len(log) - 1)
    # A bare assertion says nothing, and the line that made it does.
    statement = next((line.strip() for line in reversed(log[start:end]) if line.strip(" ^~")), "")
    return (" ".join(log[end : end + 2]) if ":" in log[end] else f"{log[end]} at `{statement}`")[:400]


def _check_finite(file: GgufFile) -> None:
    """The converter narrows a weight to infinity without a word."""
    for tensor in file.tensors.values():
        if len(tensor.shape) < 2 or tensor.type not in _EXPONENTS:
            continue
        (bits, exponent), step = _EXPONENTS[tensor.type], max(1, _CHUNK_WEIGHTS // tensor.cols)
        for start in range(0, tensor.rows, step):
            if (tensor.read(start, start + step).view(bits) & exponent).max() == exponent:
                remedy = "Repair the weights" + ", or pass --outtype bf16 or f32" * (tensor.type == "f16")
                raise QbenchError(f"{tensor.name} holds NaN or Inf as {ggml_name(tensor.type)}. {remedy}.")
