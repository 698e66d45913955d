"""`qbench init`."""

import os
import shlex
from pathlib import Path

from qbench.artifacts.models import model_ref
from qbench.cli.lines import print_lines
from qbench.store.files import as_argument, relative_to
from qbench.suite.writing import toml_value
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.atomic import write_text
from qbench_quantizers.common.files import user_path


def write_starter(file: str, model: str) -> None:
    path, ref = user_path(file), model_ref(model, Path())
    if path.suffix.lower() != ".toml":
        raise QbenchError(f'"{file}" is not the name of a suite. End it in .toml, and name a model with --model.')
    if os.path.lexists(path):
        raise QbenchError(f"{path} exists, and is left as it is. Name another file.")
    entry = model if ref.folder is None else relative_to(path.parent, ref.folder)
    template = Path(__file__).with_suffix(".toml").read_text(encoding="utf-8")
    write_text(path, template.replace("@MODEL@", toml_value(entry)))
    print_lines([f"Wrote {path}. Run it with: qbench run {shlex.quote(as_argument(path))}"])
