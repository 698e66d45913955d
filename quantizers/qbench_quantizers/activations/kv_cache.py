"""Quantizes an attention layer's keys and values on their way into the cache.

Whatever cache the layer is given gets rows of bytes in the place of floats, [batch, heads, tokens, bytes]. A cache only
joins, slices and reorders rows, so each kind goes on working. With no cache, the keys and values are rounded alike.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.activations import rounding
from qbench_quantizers.activations.quantizer import BaseQuantizer, Quantizer, complain
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.layers.discovery import mentions

_ARGUMENTS = ("cache", "past_key_values", "past_key_value", "layer_past")


def cache_argument(module: nn.Module) -> str | None:
    """The name of the argument that brings the module's transformers KV cache. None if it fills no cache."""
    if getattr(module, "is_kv_shared_layer", False) or _layer_index(module) is None:
        return None
    accepted = inspect.signature(module.forward).parameters
    name = next((name for name in _ARGUMENTS if name in accepted), None)
    if name is None or not mentions(module, "update"):
        return None
    # A block that hands the cache on to its attention may update something else, such as a dict.
    return None if any(cache_argument(inner) for inner in module.modules() if inner is not module) else name


def _layer_index(module: nn.Module) -> int | None:
    return getattr(module, "layer_idx", getattr(module, "layer_id", None))


class CacheQuantizer(BaseQuantizer):
    def __init__(self, format: str, place: str, *, lenient: bool = False) -> None:
        super().__init__(format, place, lenient=lenient)
        self.keys, self.values = (Quantizer(format, place, lenient=lenient, token_axis=2) for _ in range(2))

    def hook_into(self, module: nn.Module) -> None:
        self._argument = str(cache_argument(module))
        self._position = list(inspect.signature(module.forward).parameters).index(self._argument)
        module.register_forward_pre_hook(self._before, with_kwargs=True)
        module.register_forward_hook(self._after, with_kwargs=True)

    def update(self, cache: Any, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if cache is None:
            return self.keys(keys), self.values(values)
        pairs = ((self.keys, keys), (self.values, values))
        packs = [quantizer.admits(x) for quantizer, x in pairs]
        self._check_holds(cache, packs[0], (*args, kwargs.get("layer_idx"))[0])
        rows = [_encoded(quantizer, x) if pack else x for (quantizer, x), pack in zip(pairs, packs, strict=True)]
        stored = cache.update(*rows, *args, **kwargs)
        all_keys, all_values = (
            self._decoded(quantizer, whole, new, x) if pack else whole
            for (quantizer, x), pack, new, whole in zip(pairs, packs, rows, stored, strict=True)
        )
        return all_keys, all_values

    def _before(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._position < len(args):
            cache = self._wrapped(args[self._position], module)
            return (*args[: self._position], cache, *args[self._position + 1 :]), kwargs
        # transformers takes an older name for the argument too.
        name = next((name for name in _ARGUMENTS if name in kwargs), self._argument)
        return args, {**kwargs, name: self._wrapped(kwargs.get(name), module)}

    def _wrapped(self, cache: Any, module: Any) -> Any:
        if self.enabled:
            return _Packing(self, cache)
        self._check_holds(cache, False, _layer_index(module))
        return cache

    def _after(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if any(isinstance(one, _Packing) and not one.used for one in (*args, *kwargs.values())):
            cause = "the layer did not pass its keys and values through the cache"
            complain(self.place, cause, "Call the model with use_cache=True", lenient=self.lenient)

    def _check_holds(self, cache: Any, packed: bool, index: Any) -> None:
        layers = getattr(cache, "layers", ())
        held = getattr(layers[index], "keys", None) if isinstance(index, int) and index < len(layers) else None
        if isinstance(held, Tensor) and held.numel() and (held.dtype == torch.uint8) != packed:
            found, wanted = ("floats", "packed bytes") if packed else ("packed bytes", "floats")
            raise QbenchError(
                f"{self.place}: this cache holds {found}, and the layer now stores {wanted}. Use a new one."
            )

    def _decoded(self, quantizer: Quantizer, whole: Tensor, new: Tensor, x: Tensor) -> Tensor:
        if whole.dtype != torch.uint8 or whole.shape[-1] != new.shape[-1]:
            raise QbenchError(
                f"{self.place}: this cache does not keep bytes as it gets them. Use an empty DynamicCache."
            )
        assert self.format is not None
        scales = quantizer.static_scales(x)
        with torch.no_grad():
            decoded = rounding.from_bytes(whole, x.shape[-1], x.dtype, self.format, _showing_nan(scales, x))
        # Bytes carry no gradient, so the new positions are rounded once more in a way that does.
        count = x.shape[-2]
        trains = torch.is_grad_enabled() and (x.requires_grad or quantizer.log_gain is not None)
        if trains and torch.equal(whole[..., -count:, :], new):
            return torch.cat([decoded[..., :-count, :], rounding.rounded(x, self.format, scales)], -2)
        return decoded


def _showing_nan(static: rounding.Scales | None, x: Tensor) -> rounding.Scales | None:
    """Sets a static scale to NaN for each head that got a NaN, since the stored bytes cannot hold one."""
    if static is None:
        return None
    faulty = x.isnan().flatten(-2).any(-1)[..., None, None]
    return static._replace(scale=torch.where(faulty, torch.nan, static.scale))


def _encoded(quantizer: Quantizer, x: Tensor) -> Tensor:
    assert quantizer.format is not None
    return rounding.to_bytes(x, quantizer.format, quantizer.static_scales(x))


class _Packing:
    """A proxy for the cache, or for None, that packs keys and values during one call of one layer."""

    def __init__(self, quantizer: CacheQuantizer, cache: Any) -> None:
        self.quantizer, self.cache, self.used = quantizer, cache, False

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.used = True
        return self.quantizer.update(self.cache, key_states, value_states, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if self.cache is not None:
            return getattr(self.cache, name)
        from transformers import DynamicCache

        return getattr(DynamicCache(), name)
