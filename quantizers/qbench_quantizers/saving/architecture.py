"""Records how transformers builds a model, builds it again with no weights, and finds where the two differ."""

import copy
import json
import re
import shutil
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qbench_quantizers.checkpoint.files import CONFIG, GENERATION_CONFIG
from qbench_quantizers.common.errors import QbenchError, first_line
from qbench_quantizers.compat import model_building
from qbench_quantizers.compat.model_building import implementations, is_own_code, meta_model, set_implementations
from qbench_quantizers.modules import float_class
from qbench_quantizers.saving.contents import dotted, own_modules, slots
from qbench_quantizers.saving.manifest import MANIFEST, Architecture, checksum, read_json

_DOTTED_NAME = re.compile(r"\w+\.\w+")
# transformers takes other names for kernels to fetch from the hub and run.
_BUILT_IN_IMPLEMENTATION = re.compile(r"\w+")

# They say how the model was loaded or is trained, and nothing of what it computes.
_BOOKKEEPING = ("training", "gradient_checkpointing", "name_or_path", "loss_type")


class UntrustedCodeError(QbenchError):
    """The saved model has code of its own, which the user has not agreed to run."""


def write_architecture(model: Any, folder: Path) -> Architecture:
    """Write the config files and any code of the model's own, and return the manifest's record of them."""
    import transformers

    kind = float_class(model)
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [kind.__name__], model.dtype
    config.name_or_path = ""
    (folder / CONFIG).write_text(config_json(config, use_diff=False), encoding="utf-8")
    generation = getattr(model, "generation_config", None)
    if generation is not None:
        (folder / GENERATION_CONFIG).write_text(generation_json(generation), encoding="utf-8")
    has_own_code = is_own_code(kind)
    is_built_in = not has_own_code and getattr(transformers, kind.__name__, None) is kind
    return Architecture(
        model_class=_copy_code(kind, folder) if has_own_code else kind.__name__ if is_built_in else None,
        config_class=_copy_code(type(config), folder) if is_own_code(type(config)) else None,
        config=read_json(folder / CONFIG),
        generation_config=None if generation is None else read_json(folder / GENERATION_CONFIG),
        attention=implementations(model.config, "attention"),
        experts=implementations(model.config, "experts"),
        use_kernels=bool(getattr(model, "use_kernels", False)),
    )


def config_json(config: Any, name: str = "config", **options: Any) -> str:
    try:
        return str(config.to_json_string(**options))
    except (TypeError, ValueError) as error:
        raise QbenchError(f"model.{name}: JSON cannot hold one of its settings ({error}). Remove that one.") from None


def generation_json(generation: Any) -> str:
    """Return the JSON that `save_pretrained` writes, without its refusal of settings that real checkpoints have."""
    return config_json(generation, "generation_config", keys_to_pop=["compile_config"])


def rebuilt(model: Any) -> Any:
    """Build the model again from its config, on the meta device."""
    return meta_model(float_class(model), copy.deepcopy(model.config), model.dtype)


def build_skeleton(folder: Path, saved: Architecture, dtype: torch.dtype | None, trust_remote_code: bool) -> Any:
    import transformers

    # The manifest's copy of the config is the one used, so an edit of the file would silently have no effect.
    if (folder / CONFIG).is_file() and checksum(read_json(folder / CONFIG)) != checksum(saved.config):
        raise QbenchError(
            f"{folder / CONFIG}: it was edited after it was saved. Remove the file to load the model as it was saved, "
            "or pass a skeleton of your own as model=."
        )
    if saved.edited is not None:
        raise QbenchError(f"{folder}: {needs_skeleton(saved.edited)}")
    if saved.model_class is None:
        raise QbenchError(
            f"{folder}: the saved {saved.config['architectures'][0]} is not one of transformers' own classes. "
            "Build one, on the meta device if you like, and pass it as model=."
        )
    kind = _find_class(folder, saved.model_class, transformers.PreTrainedModel, trust_remote_code)
    config_kind = kind.config_class
    if saved.config_class is not None:
        config_kind = _find_class(folder, saved.config_class, transformers.PreTrainedConfig, trust_remote_code)
    table = saved.config if trust_remote_code else model_building.without_code(saved.config)
    try:
        with tempfile.TemporaryDirectory() as scratch:  # Only its own reader knows how it wrote an infinity.
            Path(scratch, CONFIG).write_text(json.dumps(table), encoding="utf-8")
            config = config_kind.from_json_file(Path(scratch, CONFIG))
        config.name_or_path = str(folder.absolute())  # where a later save or export finds the tokenizer
        return _built(kind, config, dtype or config.dtype, saved, trust_remote_code)
    except Exception as error:  # a config that this version of transformers misreads can fail in any way
        raise QbenchError(
            f"{folder}: transformers {transformers.__version__} cannot build this {kind.__name__}: "
            f"{first_line(error)}. It was saved with transformers {saved.config.get('transformers_version')}."
        ) from error


def needs_skeleton(edit: str) -> str:
    return (
        f"its config does not build this model, as {edit}. To load it, build one with the same changes, on the meta "
        "device if you like, and pass it as model=."
    )


def version_note(saved: Architecture) -> str | None:
    import transformers

    if (then := saved.config.get("transformers_version")) == transformers.__version__:
        return None
    return f"transformers {transformers.__version__} builds it otherwise than {then}, which saved it. Install that."


def generation_config(folder: Path, saved: Architecture) -> Any:
    """Return the generation config, from the folder's file if there is one, since the user may edit that."""
    from transformers import GenerationConfig

    path = folder / GENERATION_CONFIG
    table = read_json(path) if path.is_file() else saved.generation_config
    try:
        return None if table is None else GenerationConfig.from_dict(copy.deepcopy(table))
    except (TypeError, ValueError, AttributeError) as error:
        if table == saved.generation_config:
            # The saved model had these settings. That transformers refuses them must not lock its weights away.
            config = GenerationConfig()
            vars(config).update(copy.deepcopy(table))
            return config
        raise QbenchError(f"{path}: {str(error).strip().rstrip('.')}. Correct or remove the file.") from None


def _built(kind: Any, config: Any, dtype: torch.dtype, saved: Architecture, trust_remote_code: bool) -> Any:
    """Build the model with the saved attention and experts implementations, since each rounds differently."""
    chosen = copy.deepcopy(config)
    wanted = {*saved.attention.values(), *saved.experts.values()}
    if trust_remote_code or all(_BUILT_IN_IMPLEMENTATION.fullmatch(name) for name in wanted):
        set_implementations(chosen, "attention", saved.attention)
        set_implementations(chosen, "experts", saved.experts)
        with suppress(ImportError, ValueError):
            return meta_model(kind, chosen, dtype)
    model = meta_model(kind, config, dtype)
    warnings.warn(
        f"the model was saved with {' and '.join(sorted(wanted))}, which cannot be used here. "
        "transformers' defaults run in their place, so outputs may differ in their last bits",
        stacklevel=2,
    )
    return model


def _find_class(folder: Path, name: str, base: type, trust_remote_code: bool) -> Any:
    import transformers
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    if _DOTTED_NAME.fullmatch(name):
        if not trust_remote_code:
            raise UntrustedCodeError(
                f"{folder}: the model comes with its own code. Pass trust_remote_code=True if you trust it."
            )
        try:
            found = get_class_from_dynamic_module(name, str(folder))
        except (OSError, ImportError, AttributeError) as error:
            raise QbenchError(f"{folder}: its code for {name} cannot be loaded: {error}") from error
    else:
        found = getattr(transformers, name, None)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise QbenchError(
            f'{folder / MANIFEST}: transformers {transformers.__version__} has no model "{name}". '
            "Upgrade it, or pass a skeleton as model=."
        )
    return found


def _copy_code(kind: type, folder: Path) -> str:
    from transformers.dynamic_module_utils import get_relative_import_files

    source = Path(str(sys.modules[kind.__module__].__file__))
    for path in (source, *map(Path, get_relative_import_files(source))):
        shutil.copyfile(path, folder / path.name)
    return f"{source.stem}.{kind.__name__}"


def is_setting(value: object) -> bool:
    return value is None or type(value) in (bool, int, float, str)


def edited_structure(model: nn.Module, built: nn.Module) -> str | None:
    """Describe the first module that was added, removed or replaced, if any."""
    ours, theirs = ({path: float_class(module).__name__ for path, module in own_modules(one)} for one in (model, built))
    for path in ours | theirs:
        if ours.get(path) != theirs.get(path):
            return f"{path} is {ours.get(path, 'missing')} where the config gives {theirs.get(path, 'nothing')}"
    return None


def edited_settings(model: nn.Module, built: nn.Module) -> dict[str, tuple[Any, Any]]:
    """Map each plain attribute that differs, such as a norm's epsilon, to the model's value and the config's."""
    theirs, found = dict(own_modules(built)), {}
    for path, module in own_modules(model):
        for name, usual in vars(theirs[path]).items() if path in theirs else ():
            value = vars(module).get(name, usual)
            is_public = not name.startswith("_") and name not in _BOOKKEEPING
            if is_public and is_setting(value) and is_setting(usual) and value != usual:
                found[dotted(path, name)] = value, usual
    return found


def edited_table(model: nn.Module) -> str | None:
    """Name the first non-persistent buffer, such as rotary frequencies, that the config computes differently."""
    built = rebuilt(model)
    with suppress(RuntimeError):  # A model's own initializer may need its weights, which are on the meta device.
        model_building.compute_buffers(built, ())
    theirs = {name: table for name, slot, table in slots(built) if slot == "non-persistent buffer"}
    for name, _, ours in slots(model):
        # One of another shape is a cache that has grown. The tolerance is for a cast of the model to half precision.
        if (table := theirs.get(name)) is None or table.is_meta or ours.is_meta or table.shape != ours.shape:
            continue
        if table.is_floating_point() and not torch.allclose(ours.cpu().float(), table.float(), 2**-7, 2**-24):
            return name
    return None
