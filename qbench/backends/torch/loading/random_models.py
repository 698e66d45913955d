"""Models that are built from a config alone. Their speed and memory are a trained model's, and nothing else is."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING

from qbench.backends.torch.loading import checkpoints, dtypes
from qbench_quantizers.checkpoint.files import CONFIG, read_table
from qbench_quantizers.common.devices import dtype_name
from qbench_quantizers.common.errors import QbenchError, did_you_mean
from qbench_quantizers.compat.model_building import initialize_all_but
from qbench_quantizers.layers.mapped import Read
from qbench_quantizers.layers.stored_dtypes import note_dtypes, note_usual_dtype, round_to_labels

_SEED, _USUAL_SPREAD = 0, 0.02
# transformers reads these from any config, though no config class declares them.
_OLDER_KEYS = ("rope_theta", "rope_scaling", "partial_rotary_factor", "torch_dtype", "head_dim")


def build_model(folder: Path, dtype: str | None, device: torch.device, trust_remote_code: bool) -> Any:
    """A model with its architecture's own random weights. By default it counts as stored in its config's dtype."""
    config = checkpoints.load_config(folder, trust_remote_code)
    declared = dtypes.declared_dtype(folder)
    chosen = dtypes.choose_dtype(dtype, declared, device)
    kind = checkpoints.auto_class(config)
    torch.manual_seed(_SEED)
    with device:
        model = kind.from_config(config, dtype=chosen, trust_remote_code=trust_remote_code)
    if dtypes.keeps_stored_dtypes(dtype, device):
        note_dtypes(model, dict.fromkeys(dict(model.named_parameters()), declared))
        round_to_labels(model)
        note_usual_dtype(model, declared)
    return model.to(device).eval().requires_grad_(False)


def build_later(
    folder: Path, dtype: str | None, device: torch.device, trust_remote_code: bool
) -> tuple[Any, dict[str, Read]]:
    """The same model with its matrices on the meta device, and for each a function that draws it from its own seed."""
    declared = dtypes.declared_dtype(folder)
    chosen, keeps = dtypes.choose_dtype(dtype, declared, device), dtypes.keeps_stored_dtypes(dtype, device)
    model = checkpoints.load_skeleton(folder, dtype_name(chosen), trust_remote_code)
    later = {name: one for name, one in model.named_parameters() if one.ndim > 1 and one.is_floating_point()}
    torch.manual_seed(_SEED)
    initialize_all_but(model, later.values())
    if keeps:
        note_dtypes(model, dict.fromkeys(dict(model.named_parameters()), declared))
        round_to_labels(model)
        note_usual_dtype(model, declared)
    spread = getattr(model.config.get_text_config(), "initializer_range", None) or _USUAL_SPREAD

    def draw(seed: int, like: torch.Tensor) -> torch.Tensor:
        values = torch.empty(like.shape, dtype=declared if keeps else like.dtype)
        return values.normal_(0, spread, generator=torch.Generator().manual_seed(seed))

    return model, {name: partial(draw, seed, one) for seed, (name, one) in enumerate(later.items())}


def check_inline_config(folder: Path, dtype: str | None) -> None:
    """Refuses an unknown key, which transformers would ignore, and a config from which no model can be built."""
    table = read_table(folder / CONFIG)
    _check_keys(table, _config_class(table["model_type"], "config"), "config")
    try:
        checkpoints.load_skeleton(folder, dtype, False)
    except Exception as error:  # a size that makes no sense can fail in any way
        cause = " ".join(str(error).split()).replace("config.json cannot be read: ", "").rstrip(".")
        raise QbenchError(f"config: no model can be built from it: {cause}. Correct the value.") from None


def _config_class(model_type: str, place: str) -> Any:
    if model_type not in CONFIG_MAPPING:
        hint = did_you_mean(str(model_type), CONFIG_MAPPING.keys())
        raise QbenchError(f'{place}.model_type: transformers has no "{model_type}".{hint} Copy it from a config.json.')
    return CONFIG_MAPPING[model_type]


def _check_keys(table: dict[str, Any], kind: Any, place: str) -> None:
    try:
        defaults = kind()
    except (TypeError, ValueError):
        raise QbenchError(f"{place}: it has no defaults. Put a whole config.json in a folder, and name that.") from None
    known = {*defaults.to_dict(), *kind.attribute_map, *_OLDER_KEYS}
    for key, value in table.items():
        if key not in known:
            raise QbenchError(
                f"{place}.{key}: {kind.__name__} has no such key.{did_you_mean(key, known)} Correct or remove it."
            )
        if isinstance(value, dict) and key in kind.sub_configs:
            inner, named = f"{place}.{key}", value.get("model_type")
            if named or getattr(defaults, key) is not None:
                _check_keys(value, _config_class(named, inner) if named else type(getattr(defaults, key)), inner)
