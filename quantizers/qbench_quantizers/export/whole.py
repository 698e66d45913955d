"""Puts a model that is a part of its checkpoint, as the text model of a vision-language one is, back into the whole."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from qbench_quantizers.checkpoint.files import CONFIG, read_table
from qbench_quantizers.checkpoint.tensors import check_left_out
from qbench_quantizers.common.errors import QbenchError, first_line
from qbench_quantizers.compat.model_building import meta_model
from qbench_quantizers.export.contents import Contents, Outline
from qbench_quantizers.saving.rest import Rest

_Outline = TypeVar("_Outline", bound=Outline)


def made_whole(outline: _Outline, rest: Rest) -> _Outline:
    """The outline in the checkpoint's architecture and under that one's names, with the rest of its tensors.

    A model that has a head of its own keeps its class.
    """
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
    """Of the class that saved the checkpoint, if that is another of transformers' own, around the model's config."""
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
    """From the model's names to the whole's. None unless the whole has a place for each of the model's tensors."""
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
