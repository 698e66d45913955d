"""Exports a quantized model, and tells beforehand whether a scheme can be."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from qbench_quantizers.errors import QbenchError
from qbench_quantizers.export.contents import Outline, outline_of, read_contents
from qbench_quantizers.export.folders import GGUF, check_destination, parse_target
from qbench_quantizers.export.sources import tokenizer_folder
from qbench_quantizers.scheme import Scheme

if TYPE_CHECKING:
    from qbench_quantizers.export.compressed_folder import CompressedFolder
    from qbench_quantizers.export.gguf_file import GgufFile

_NO_TOKENIZER = "the model's checkpoint gives no tokenizer, so the export has none and takes only token ids"


@dataclass(frozen=True)
class Exported:
    nbytes: int  # of all that was written
    dtype: str | None  # that a loader is asked to run it in
    notices: tuple[str, ...]


def check_export(skeleton: Any, scheme: Scheme, to: str, tokenizer: object = None) -> None:
    """Raises what `export_model` would under this scheme, as far as the float model on the meta device can tell."""
    outline = outline_of(skeleton, scheme)
    with tokenizer_folder(tokenizer, skeleton.config) as folder:
        _writer(parse_target(to), outline, folder)


def export_model(
    model: nn.Module,
    path: str | os.PathLike[str],
    to: str,
    *,
    tokenizer: object = None,
    overwrite: bool | None = False,
    name: str | None = None,
) -> Exported:
    """`name` labels a GGUF file. By default it is the last part of the model's path."""
    try:
        target = parse_target(to)
    except QbenchError as error:
        raise QbenchError(f"to: {error}") from None
    if not isinstance(path, str | os.PathLike) or not str(path).strip() or "\0" in str(path):
        raise QbenchError(f"expected the path to write, not {path!r}. Name a file or a folder.")
    out = Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser raises on an unknown user
    contents = read_contents(model)
    contents = replace(contents, name=name or contents.name)
    with tokenizer_folder(tokenizer, contents.skeleton.config) as folder:
        inputs = [one for one in (contents.source, folder) if one]
        check_destination(out, target, inputs, bool(overwrite), "overwrite=True")
        try:
            writer = _writer(target, contents, folder)
        except QbenchError as error:
            raise QbenchError(str(error).replace("--no-tokenizer", "tokenizer=False")) from None
        nbytes = writer.write(contents, out)
    notices = [*contents.notices, *writer.notices, *[_NO_TOKENIZER] * (folder is None and tokenizer is None)]
    dtype = getattr(writer, "dtype", None)
    return Exported(nbytes, dtype and str(dtype).removeprefix("torch."), tuple(notices))


def _writer(target: str, outline: Outline, tokenizer: Path | None) -> "GgufFile | CompressedFolder":
    if target == GGUF:
        from qbench_quantizers.export.gguf_file import GgufFile  # the gguf package is slow to import

        return GgufFile(outline, tokenizer)
    from qbench_quantizers.export.compressed_folder import CompressedFolder

    return CompressedFolder(outline, tokenizer)
