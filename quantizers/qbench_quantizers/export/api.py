"""Exports a quantized model, and tells beforehand whether a scheme can be.

The whole checkpoint is exported even if only a part was loaded, such as a vision-language model's text model.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn

from qbench_quantizers.checkpoint.companions import tokenizer_folder
from qbench_quantizers.checkpoint.files import CONFIG, read_table
from qbench_quantizers.checkpoint.models import check_left_out
from qbench_quantizers.checkpoint.sources import source_folders
from qbench_quantizers.common.devices import dtype_name
from qbench_quantizers.common.errors import QbenchError, at, first_line
from qbench_quantizers.common.files import user_path
from qbench_quantizers.compat.model_building import meta_model
from qbench_quantizers.export.contents import Contents, Outline, outline_of, read_contents
from qbench_quantizers.export.destinations import check_destination, parse_target
from qbench_quantizers.formats.base import COMPRESSED_TENSORS, GGUF
from qbench_quantizers.planning.scheme import Scheme
from qbench_quantizers.saving.origin import origin_of
from qbench_quantizers.saving.rest import Rest, find_rest, lost_rest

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

_Outline = TypeVar("_Outline", bound=Outline)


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

    for_vllm = target == COMPRESSED_TENSORS and vllm.may_serve(outline.skeleton.config)
    return CompressedWriter(outline, tokenizer, for_vllm=for_vllm)


def with_rest(outline: _Outline, target: str, source: Path | None) -> _Outline:
    """Return the outline in the architecture of its `source` checkpoint, with the tensors that it did not load.

    A model that has a head of its own keeps its class.
    """
    if (rest := find_rest(outline.skeleton, source)) is None:
        return outline
    if target == GGUF:
        raise rest.refusal("a GGUF file")
    own, saved = outline.skeleton, read_table(rest.folder / CONFIG)
    whole = _whole_skeleton(own, rest, saved)
    renamed = None if whole is None else _renaming(own, whole)
    if renamed is None:
        if saved.get("model_type") != own.config.model_type:
            raise rest.refusal(f"a {type(own).__name__}")
        try:
            check_left_out(own, rest.tensors)
        except QbenchError:  # they are of the network itself, and a loader may fail on them
            raise rest.refusal("its config") from None
        return replace(outline, rest=rest)
    changes: dict[str, Any] = {
        "entries": tuple(replace(entry, name=renamed(entry.name)) for entry in outline.entries),
        "caches": {renamed(module): format for module, format in outline.caches.items()},
    }
    if isinstance(outline, Contents):
        changes |= {
            "packed": {renamed(name): weight for name, weight in outline.packed.items()},
            "floats": {renamed(name): values for name, values in outline.floats.items()},
            "ranges": {(renamed(module), side): one for (module, side), one in outline.ranges.items()},
        }
    return replace(outline, skeleton=whole, rest=rest, **changes)


def _whole_skeleton(own: Any, rest: Rest, saved: dict[str, Any]) -> Any:
    """Build the class that saved the checkpoint around the model's config, if it is another built-in class."""
    import transformers

    kind: Any = getattr(transformers, (saved.get("architectures") or ["-"])[0], None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)) or isinstance(own, kind):
        return None
    config = own.config
    if not isinstance(config, kind.config_class):  # type: ignore[attr-defined]
        config = kind.config_class.from_pretrained(rest.folder)  # type: ignore[attr-defined]
        key = next((key for key in config.sub_configs if type(getattr(config, key, None)) is type(own.config)), None)
        if key is None:
            return None
        setattr(config, key, own.config)
    try:
        return meta_model(kind, config, own.dtype)
    except ImportError as error:  # a tower may need a library of its own
        raise QbenchError(f"{kind.__name__} cannot be built: {first_line(error)}.") from None


def _renaming(own: Any, whole: Any) -> Callable[[str], str] | None:
    """Return a function from the model's names to the whole model's, or None if some tensor has no place there."""
    places = (
        (f"{prefix}." * bool(prefix), f"{path}." * bool(path))
        for prefix, part in own.named_modules()
        if part in (own, own.base_model)
        for path, module in whole.named_modules()
        if type(module) is type(part)
    )
    if (place := next(places, None)) is None:
        return None
    ours, theirs = place

    def renamed(name: str) -> str:
        return theirs + name.removeprefix(ours) if name.startswith(ours) else name

    shapes = {name: one.shape for name, one in whole.state_dict().items()}
    return renamed if all(shapes.get(renamed(name)) == one.shape for name, one in own.state_dict().items()) else None
