"""Key and value caches that are allocated once, for a known number of positions."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, StaticLayer


class _FillingLayer(DynamicLayer):  # type: ignore[misc]
    """Hands attention only the filled part, so an eager step needs no mask and copies only its own position."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length
        self.filled = 0
        self.stores: list[Tensor] = []  # keys and values, each [batch, heads, length, width]

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.stores:
            self.lazy_initialization(keys, values)
            # Zeros, because a compiled step reads every position, and a masked NaN still spreads.
            self.stores = [new.new_zeros(*new.shape[:2], self._length, new.shape[3]) for new in (keys, values)]
        all_keys, all_values = self.stores
        start, count = self.filled, keys.shape[2]
        self.filled += count
        all_keys.narrow(2, start, count).copy_(keys)
        all_values.narrow(2, start, count).copy_(values)
        self.keys, self.values = all_keys.narrow(2, 0, self.filled), all_values.narrow(2, 0, self.filled)
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self.filled


class _FixedLayer(StaticLayer):  # type: ignore[misc]
    """The same stores for a compiled step, in which no shape may change and the position is a tensor."""

    def __init__(self, stores: list[Tensor], position: Tensor) -> None:
        super().__init__(max_cache_len=stores[0].shape[2])
        self.keys, self.values = stores
        self.cumulative_length = position  # shared by the layers, and advanced by the step
        self.is_initialized = True

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        position = self.cumulative_length.view(1)
        return self.keys.index_copy_(2, position, keys), self.values.index_copy_(2, position, values)


def holds_only_keys_and_values(config: Any) -> bool:
    layers = DynamicCache(config=config).layers
    return bool(layers) and all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)


def windows(config: Any) -> list[int | None]:
    """Each layer's sliding window, or None where it sees every position."""
    return [layer.sliding_window if layer.is_sliding else None for layer in DynamicCache(config=config).layers]


def filling_cache(config: Any, length: int, *, whole: bool = False) -> Any:
    """A cache of `length` positions. Unless `whole`, a layer with a shorter sliding window keeps its smaller one."""
    cache = DynamicCache(config=config)
    cache.layers = [
        layer if not whole and layer.is_sliding and layer.sliding_window < length else _FillingLayer(length)
        for layer in cache.layers
    ]
    return cache


def rewind(cache: Any) -> None:
    """Empties a whole filling cache, and keeps its memory."""
    for layer in cache.layers:
        layer.filled = 0


def fixed_cache(filled: Any, position: torch.Tensor) -> Any:
    """A cache of fixed shape on a whole filling cache's memory. Sliding windows are left to the model's mask."""
    return Cache(layers=[_FixedLayer(layer.stores, position) for layer in filled.layers])
