"""Exports the whole checkpoint when only a part of it was loaded, such as a vision-language model's text model."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from qbench_quantizers.checkpoint.files import CONFIG, read_table
from qbench_quantizers.checkpoint.tensors import check_left_out
from qbench_quantizers.common.errors import QbenchError, first_line
from qbench_quantizers.compat.model_building import meta_model
from qbench_quantizers.export.contents import Contents, Outline
from qbench_quantizers.formats.base import GGUF
from qbench_quantizers.saving.rest import Rest, find_rest

_Outline = TypeVar("_Outline", bound=Outline)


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
