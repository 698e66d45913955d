"""What a search writes: the recipe, which is a suite, and its form as llama-quantize's arguments."""

import re
import shlex
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qbench.artifacts.models import ModelRef
from qbench.data.conversations import as_file
from qbench.report.text import visible
from qbench.search.space import Lengths, Space, Texts
from qbench.store.files import as_argument, check_writable, discard_previous, relative_to, set_aside
from qbench.store.suite_schema import BUILTIN_TEXT
from qbench.suite.writing import toml_key, toml_table, toml_value
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.atomic import write_files
from qbench_quantizers.common.files import same_file, user_path
from qbench_quantizers.gguf.container.tensors import ggml_name
from qbench_quantizers.planning.mixes import EMBEDDINGS, HEAD

SEARCHED = "searched"
_MARK = "# Written by qbench search:"
_OWN = ".toml"
PAGE, DATA, HELD_OUT, REPLIES = ".html", ".json", ".held-out", ".searched.jsonl"
SCRIPT, TYPES, IMATRIX_FILE = ".sh", ".tensor-types.txt", ".imatrix.gguf"
_SUFFIXES = (PAGE, DATA, f"{HELD_OUT}.txt", f"{HELD_OUT}.jsonl", REPLIES, SCRIPT, TYPES, IMATRIX_FILE)
_OWN_OPTIONS = {EMBEDDINGS[0]: "--token-embedding-type", HEAD: "--output-tensor-type"}


@dataclass(frozen=True)
class Destination:
    """Where the recipe goes. An earlier search's files are replaced, and any others only with `overwrite`."""

    path: Path
    inputs: Sequence[Path] = ()
    overwrite: bool = False

    def is_input(self, path: Path) -> bool:
        return same_file(path, self.inputs) is not None

    def beside(self, suffix: str) -> Path:
        return self.path.with_suffix(suffix)

    def earlier_files(self) -> list[Path]:
        """Returns the files that an earlier search wrote here, and that nobody has changed since."""
        if not self.path.is_file():
            return []
        first, _, rest = self.path.read_bytes().partition(b"\n")
        listed = first.decode(errors="replace").split() if first.startswith(_MARK.encode()) else []
        beside = {suffix: self.beside(suffix) for suffix in _SUFFIXES if self.beside(suffix).is_file()}
        found = [self.path] * (_stamp(_OWN, rest) in listed)
        return found + [path for suffix, path in beside.items() if _stamp(suffix, path.read_bytes()) in listed]

    def check(self, suffixes: Sequence[str]) -> None:
        """Refuses to go on unless the recipe, and the files with these suffixes, may be written."""
        earlier = self.earlier_files()
        for path in (self.path, *map(self.beside, suffixes)):
            check_writable(path)
            if self.is_input(path):
                raise QbenchError(f"{path} is one of the inputs, and would be replaced. Give -o another name.")
            if path.exists() and path.stat().st_size and not (self.overwrite or path in earlier):
                raise QbenchError(
                    f"{path} exists, and is not as a search wrote it. Give -o another name, or add --overwrite."
                )

    def write(self, suite: str, contents: Mapping[str, bytes]) -> None:
        """Writes the recipe and the files beside it, all or none, and removes those left from an earlier search."""
        stamps = [_stamp(*pair) for pair in ((_OWN, suite.encode()), *contents.items())]
        written = {self.path: f"{_MARK} {' '.join(stamps)}\n{suite}".encode()}
        written |= {self.beside(suffix): content for suffix, content in contents.items()}
        stale = [path for path in self.earlier_files() if path not in written]
        write_files(written)
        for path in stale:
            if not self.is_input(path):
                path.unlink()
        discard_previous([self.path, *map(self.beside, _SUFFIXES)])

    def text_paths(self, texts: Texts) -> dict[str, str]:
        """Returns the `text` of each of the recipe's sections."""
        held_out = self.beside(HELD_OUT + as_file(texts.held_out)[0]) if texts.is_split else texts.held_out_file
        files = {"fidelity": held_out, "calibration": self.beside(REPLIES) if texts.has_replies else texts.file}
        return {name: relative_to(self.path.parent, file) if file else BUILTIN_TEXT for name, file in files.items()}


def claim_destination(out: str, inputs: Sequence[str], overwrite: bool) -> Destination:
    """Sets an earlier search's files aside, so that they cannot pass for those of one that fails or is killed."""
    to = Destination(user_path(out), list(map(user_path, inputs)), overwrite)
    if to.path.suffix.lower() != ".toml":
        raise QbenchError(f'--out: "{out}" is not the name of a suite. End it in .toml.')
    if to.path in (earlier := to.earlier_files()) or overwrite:
        set_aside(path for path in dict.fromkeys([to.path, *earlier]) if not to.is_input(path))
    return to


def _stamp(suffix: str, content: bytes) -> str:
    return f"{suffix}:{zlib.crc32(content):08x}"


def scheme_lines(schemes: Mapping[str, dict[str, Any]]) -> list[str]:
    """Returns a suite's list of schemes, and then their tables."""
    lines = [f"schemes = {toml_value(list(schemes))}"]
    for name, table in schemes.items():
        lines += toml_table(f"scheme.{toml_key(name)}", table | {"rules": None})
        lines += ["rules = [", *(f"  {toml_value(one)}," for one in table["rules"]), "]"] if "rules" in table else []
    return lines


def suite_lines(
    model: ModelRef,
    to: Destination | None,
    schemes: Mapping[str, dict[str, Any]],
    texts: Mapping[str, str],
    lengths: Lengths,
) -> list[str]:
    """Returns a suite that measures the schemes. Without a destination, the model's path is absolute."""
    path = model.path
    if model.folder is not None:
        path = relative_to(to.path.parent, model.folder) if to else str(model.folder.absolute())
    name = None if Path(path).name == model.name else model.name
    entry = {"path": path, "name": name, "revision": model.revision} if name or model.revision else path
    lines = [f"models = {toml_value([entry])}", *scheme_lines(schemes)]
    scored = {"text": texts["fidelity"], "tokens": lengths.held_out, "context": lengths.context}
    lines += toml_table("fidelity", scored | ({} if to else {"noise_floor": False}))  # a search never reads it
    sizes = {"tokens": lengths.searched, "context": lengths.context}
    calibration = toml_table("calibration", {"text": texts["calibration"], **sizes})
    if any("method" in table for table in schemes.values()):
        return lines + calibration
    commented = (f"# {line}" for line in calibration[1:])
    return [*lines, "", "# For a method such as gptq, which goes beside the rules:", *commented]


def recipe_text(remarks: Sequence[str], lines: Sequence[str], gate: dict[str, Any] | None) -> str:
    gates = [] if gate is None else toml_table("[gates]", gate)
    return "\n".join([*(f"# {visible(remark)}".rstrip() for remark in remarks), "", *lines, *gates, ""])


class Conversion:
    """A recipe as llama-quantize's arguments."""

    def __init__(self, space: Space, formats: Mapping[str, str], scheme: dict[str, Any], to: Destination) -> None:
        self._types = {name: ggml_name(formats[one.name]).lower() for one in space.tensors for name in one.file_names}
        self._scheme, self._to, self.mix = scheme, to, str(scheme["mix"]).upper()
        self.program = "qbench gguf quantize" if "effort" in scheme else "llama-quantize"

    def type_file(self) -> str:
        own = (f"^{re.escape(name)}$={type}\n" for name, type in self._types.items() if name not in _OWN_OPTIONS)
        return "".join(own)

    def arguments(self, folder: Path = Path()) -> list[str]:
        """Returns the options, for files that lie in `folder`."""
        own = ((flag, self._types[name]) for name, flag in _OWN_OPTIONS.items() if name in self._types)
        words = [word for pair in own for word in pair]
        if "method" in self._scheme:
            words += ["--imatrix", as_argument(folder / self._to.beside(IMATRIX_FILE).name)]
        words += ["--tensor-type-file", as_argument(folder / self._to.beside(TYPES).name)]
        return ["--effort", self._scheme["effort"], *words] if "effort" in self._scheme else words

    def commands(self, model: ModelRef, source_type: str) -> list[str]:
        """Returns the commands that make the GGUF file, from the folder that the search was run in."""
        source, revision = f"model-{source_type}.gguf", ["--revision", model.revision] if model.revision else []
        path = as_argument(model.folder) if model.folder else model.path
        convert = ["qbench", "gguf", "convert", path, *revision, "--outtype", source_type, "-o", source]
        quantize = [*self.arguments(self._to.path.parent), source, "model-searched.gguf", self.mix]
        return [shlex.join(convert), f"{self.program} {shlex.join(quantize)}"]

    def script(self, source_type: str) -> str:
        words = self.arguments()
        files = {index + 1 for index, word in enumerate(words) if word in ("--imatrix", "--tensor-type-file")}
        quoted = [('"$here"/' if index in files else "") + shlex.quote(word) for index, word in enumerate(words)]
        return (
            "#!/bin/sh\n"
            f"# Quantizes IN to the recipe beside it. From {source_type.upper()}, it gives the measured bytes.\n"
            "# QUANTIZE names another program with llama-quantize's arguments.\n"
            '[ $# -eq 2 ] || { echo "usage: sh $0 IN.gguf OUT.gguf" >&2; exit 4; }\n'
            'here=$(dirname -- "$0")\n'
            f'exec ${{QUANTIZE:-{self.program}}} {" ".join(quoted)} "$1" "$2" {self.mix}\n'
        )
