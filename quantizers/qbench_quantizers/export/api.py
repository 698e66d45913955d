"""Exports a quantized model, and tells beforehand whether a scheme can be."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from qbench_quantizers.checkpoint.companions import tokenizer_folder
from qbench_quantizers.checkpoint.sources import source_folders
from qbench_quantizers.common.devices import dtype_name
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.common.files import user_path
from qbench_quantizers.export.contents import Outline, outline_of, read_contents
from qbench_quantizers.export.destinations import check_destination, parse_target
from qbench_quantizers.export.whole import with_rest
from qbench_quantizers.formats.base import COMPRESSED_TENSORS, GGUF
from qbench_quantizers.planning.scheme import Scheme
from qbench_quantizers.saving.origin import origin_of
from qbench_quantizers.saving.rest import lost_rest

if TYPE_CHECKING:
    from qbench_quantizers.export.compressed.folder import CompressedWriter
    from qbench_quantizers.export.gguf_file import GgufWriter

_NO_TOKENIZER = "the model's checkpoint gives no tokenizer, so the export has none and takes only token ids"
# Messages name the command's flags. These are the arguments of `qbench.save` that stand for them.
_ARGUMENTS = {
    "--no-tokenizer": "tokenizer=False",
    "--overwrite": "overwrite=True",
    "--partial": "partial=True",
    "--to transformers": 'to="transformers"',
}


@dataclass(frozen=True)
class Exported:
    nbytes: int  # of all that was written
    dtype: str | None  # that a loader is asked to run it in
    notices: tuple[str, ...]


def check_export(
    skeleton: Any, scheme: Scheme, to: str, tokenizer: object = None, *, partial: bool = False, replaces: bool = False
) -> None:
    """Raise what `export_model` would under this scheme, as far as a float model on the meta device shows.

    `replaces` says that there is an earlier export at the destination.
    """
    outline, target, sources = outline_of(skeleton, scheme), parse_target(to), source_folders(skeleton)
    if not partial:
        outline = with_rest(outline, target, next(iter(sources), None))
    with tokenizer_folder(tokenizer, skeleton.config.name_or_path, sources) as folder:
        _tokenizer_notices(tokenizer, folder, replaces)
        _writer(target, outline, folder)


def export_model(
    model: nn.Module,
    path: str | os.PathLike[str],
    to: str,
    *,
    tokenizer: object = None,
    overwrite: bool | None = False,
    partial: bool = False,
    name: str | None = None,
) -> Exported:
    """Write a quantized model for the runtime `to`. `name` labels a GGUF file, in place of the model's own name.

    `partial` leaves out the checkpoint's tensors that the model does not hold.
    """
    with at("to"):
        target = parse_target(to)
    if not isinstance(path, str | os.PathLike) or not str(path).strip():
        raise QbenchError(f"expected the path to write, not {path!r}. Name a file or a folder.")
    out = user_path(path)
    contents, sources, origin = read_contents(model), source_folders(model), origin_of(model)
    if not (partial or sources) and (lost := lost_rest(model)):
        raise QbenchError(f"{lost}. Put it back, or pass --partial to export the model without them.")
    contents = replace(contents, name=name or contents.name, source=next(iter(sources), None))
    file = (origin.scheme or {}).get("file") if origin else None
    with tokenizer_folder(tokenizer, contents.skeleton.config.name_or_path, sources) as folder:
        inputs = [Path(one) for one in (*sources, folder, file) if one]
        notices = _tokenizer_notices(tokenizer, folder, check_destination(out, target, inputs, bool(overwrite)))
        if not partial:
            contents = with_rest(contents, target, contents.source)
        writer = _writer(target, contents, folder)
        nbytes = writer.write(contents, out)
    dtype = getattr(writer, "dtype", None)
    return Exported(nbytes, dtype and dtype_name(dtype), (*contents.notices, *writer.notices, *notices))


def as_arguments(message: str) -> str:
    """Reword a message for a caller of `qbench.save`, with its arguments in place of the command's flags."""
    for flag, argument in _ARGUMENTS.items():
        message = message.replace(flag, argument)
    return message


def _tokenizer_notices(tokenizer: object, found: Path | None, replaces: bool) -> list[str]:
    if found is not None or tokenizer is not None:
        return []
    if replaces:
        raise QbenchError(f"{_NO_TOKENIZER}. It replaces an earlier one only if you pass --no-tokenizer.")
    return [_NO_TOKENIZER]


def _writer(target: str, outline: Outline, tokenizer: Path | None) -> "GgufWriter | CompressedWriter":
    if target == GGUF:
        from qbench_quantizers.export.gguf_file import GgufWriter  # the gguf package is slow to import

        return GgufWriter(outline, tokenizer)
    from qbench_quantizers.export.compressed import vllm
    from qbench_quantizers.export.compressed.folder import CompressedWriter

    return CompressedWriter(
        outline, tokenizer, for_vllm=target == COMPRESSED_TENSORS and vllm.may_serve(outline.skeleton.config)
    )
