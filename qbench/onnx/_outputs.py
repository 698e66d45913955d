"""Where `qbench onnx quantize` writes, and which model each of its files was made from."""

import filecmp
from contextlib import suppress
from pathlib import Path

from qbench.store.cache import Cache, digest
from qbench.store.files import as_argument
from qbench_kernels.errors import QbenchError


def output_path(model: Path, named: Path | None) -> Path:
    if named is None:
        return Path("model_quantized.onnx")
    return named / f"{model.stem}_quantized.onnx" if named.is_dir() else named


def check_own_output(out: Path, model: Path, draft: Path) -> None:
    """A name that the user did not choose may hold only an earlier result for this model, or this very result."""
    if not out.exists() or Cache().get(_key(out)) == _origin(out, model):
        return
    written = [file.name for file in draft.parent.iterdir()]
    if filecmp.cmpfiles(draft.parent, out.resolve().parent, written, shallow=False)[0] != written:
        raise QbenchError(
            f"{out} is there already, and is not known to come from {model}. Name another file with -o, "
            f"or replace it with -o {as_argument(out)}."
        )


def remember_output(out: Path, model: Path) -> None:
    """In the cache, so that the file's bytes do not depend on where its model was."""
    with suppress(QbenchError):
        Cache().put(_key(out), _origin(out, model))


def _key(out: Path) -> str:
    return digest("onnx output", str(out.resolve()))


def _origin(out: Path, model: Path) -> list[object]:
    return [str(model.resolve()), (stat := out.stat()).st_size, stat.st_mtime_ns]
