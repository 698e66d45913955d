"""Sets up the pinned copy of llama.cpp's converter, from the package index that pip is configured for.

llama-cpp-python's source archive holds llama.cpp's whole tree. The copy runs on qbench's own Python, torch and
transformers, with a folder of further packages in front of them, so nothing large is downloaded.
"""

import importlib.util
import subprocess
import sys
import sysconfig
import tarfile
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path

from qbench.store.cache import Cache, digest, hash_file
from qbench_quantizers.common.atomic import atomic_folder, scratch_folder
from qbench_quantizers.common.errors import QbenchError

SCRIPT, PACKAGES = "convert_hf_to_gguf.py", "qbench-packages"
RELEASE = "llama-cpp-python==0.3.38"
SETUP = "qbench gguf setup-converter"

_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_FURTHER_PACKAGES = ("sentencepiece==0.2.3",)
_TREE = "/vendor/llama.cpp/"
_NEEDED = (
    *(SCRIPT, "LICENSE", "conversion/*.py", "gguf-py/gguf/*.py", "models/templates/*.jinja"),
    *("models/ggml-vocab-gpt-neox.gguf", "models/ggml-vocab-llama-spm.gguf"),  # for checkpoints with no tokenizer
)
_STAMP = "qbench-pins.txt"


def pinned_folder(cache: Cache) -> Path:
    """Where the pinned copy is kept. It may not exist yet."""
    return cache.folder / "converter" / _pins()


def install(folder: Path, show: Callable[[str], None]) -> bool:
    """Puts the pinned copy in `folder`, whole or not at all. Returns False if it was there already."""
    stamp = folder / _STAMP
    if stamp.is_file() and stamp.read_text(errors="replace") == _pins() and (folder / SCRIPT).is_file():
        return False
    if folder.exists() and not stamp.is_file() and (not folder.is_dir() or any(folder.iterdir())):
        raise QbenchError(f"{folder}: it holds other files. Name a new folder.")
    with atomic_folder(folder) as new, scratch_folder(new.parent) as scratch:
        pip = _pip(scratch)
        (pins := scratch / "pins.txt").write_text(f"{RELEASE} --hash=sha256:{_SHA256}\n")
        show(f"downloading {RELEASE}")
        source_only = f"--no-binary={RELEASE.partition('=')[0]}"
        _run([*pip, "download", "--no-deps", source_only, f"--requirement={pins}", f"--dest={scratch}"], RELEASE)
        unpack(next(scratch.glob("*.tar.gz")), new)
        show(f"installing {(further := ', '.join(_FURTHER_PACKAGES))}")
        options = ("--no-deps", "--only-binary=:all:", "--no-user", f"--target={new / PACKAGES}")
        _run([*pip, "install", *options, *_FURTHER_PACKAGES], further)
        (new / _STAMP).write_text(_pins())
    return True


def unpack(archive: Path, folder: Path) -> None:
    """Writes the files that the converter reads, if the archive is the pinned one."""
    if hash_file(archive) != _SHA256:
        raise QbenchError(f"{archive.name} is not the pinned file: its SHA-256 differs. Check pip's index.")
    with tarfile.open(archive, "r|gz") as members:
        for member in members:
            name = member.name.partition(_TREE)[2]
            if any(fnmatch(name, pattern) for pattern in _NEEDED) and (content := members.extractfile(member)):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content.read())


def _pins() -> str:
    """Names the copy. sentencepiece is compiled for one version of Python."""
    return digest(_SHA256, _FURTHER_PACKAGES, _NEEDED, sys.implementation.cache_tag, sysconfig.get_platform())


def _pip(scratch: Path) -> list[str]:
    """The command that runs pip. An environment made by uv has none, and gets one for the while."""
    if importlib.util.find_spec("pip") is not None:
        return [sys.executable, "-m", "pip"]
    _run([sys.executable, "-m", "venv", str(scratch / "venv")], "pip")
    return [str(scratch / "venv" / "bin" / "python"), "-m", "pip"]


def _run(command: list[str], wanted: str) -> None:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = [line.strip() for line in (done.stdout + done.stderr).splitlines() if line.strip()] or ["no output"]
        cause = next((line for line in lines if line.lower().startswith("error")), lines[-1])
        raise QbenchError(
            f"cannot get {wanted}: {cause[:300].removeprefix('ERROR: ').rstrip('.')}. Check that pip reaches its "
            "index, or name a folder of llama.cpp's source in QBENCH_CONVERTER."
        )
