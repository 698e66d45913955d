"""A recipe as llama-quantize's arguments."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qbench.artifacts.models import ModelRef
from qbench.search.recipe import IMATRIX_FILE, TYPES, Destination
from qbench.search.space import Space
from qbench.store.files import as_argument
from qbench_quantizers.gguf.container.tensors import ggml_name
from qbench_quantizers.planning.mixes import EMBEDDINGS, HEAD

_OWN_OPTIONS = {EMBEDDINGS[0]: "--token-embedding-type", HEAD: "--output-tensor-type"}


class Conversion:
    def __init__(self, space: Space, formats: Mapping[str, str], scheme: dict[str, Any], to: Destination) -> None:
        self._types = {str(one.file_name): ggml_name(formats[one.name]).lower() for one in space.tensors}
        self._scheme, self._to = scheme, to

    def type_file(self) -> str:
        own = (f"^{re.escape(name)}$={type}\n" for name, type in self._types.items() if name not in _OWN_OPTIONS)
        return "".join(own)

    def arguments(self, folder: Path = Path()) -> list[str]:
        """The options, for files that lie in `folder`."""
        words = [
            word for name, flag in _OWN_OPTIONS.items() if name in self._types for word in (flag, self._types[name])
        ]
        if "method" in self._scheme:
            words += ["--imatrix", as_argument(folder / self._to.beside(IMATRIX_FILE).name)]
        words += ["--tensor-type-file", as_argument(folder / self._to.beside(TYPES).name)]
        return ["--effort", self._scheme["effort"], *words] if "effort" in self._scheme else words

    @property
    def program(self) -> str:
        return "qbench gguf quantize" if "effort" in self._scheme else "llama-quantize"

    @property
    def mix(self) -> str:
        return str(self._scheme["mix"]).upper()

    def commands(self, model: ModelRef, source_type: str) -> list[str]:
        """From the folder that the search was run in."""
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
