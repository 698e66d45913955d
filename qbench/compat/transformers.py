"""What transformers' models say about their caches only in private attributes."""

from typing import Any


def compiles_whole(model: Any) -> bool:
    return bool(model._can_compile_fullgraph)


def has_plain_cache(model: Any) -> bool:
    """Whether it keeps no state besides keys and values, and takes the default cache."""
    is_stateful = getattr(model, "_is_stateful", False)  # only older releases set it
    return not is_stateful and bool(model._supports_default_dynamic_cache())


def attention_implementation(config: Any) -> str | None:
    """Such as "sdpa" or "eager"."""
    return None if config._attn_implementation is None else str(config._attn_implementation)
