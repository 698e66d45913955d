"""Seeded float32 weights and importances that reach the encoders' ties, degenerate blocks and underflows."""

from collections.abc import Callable

import numpy as np


def _bf16_valued(values: np.ndarray) -> np.ndarray:
    return (values.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)


def _runs(values: np.ndarray, shape: tuple[int, int], length: int) -> np.ndarray:
    """The first values, each repeated `length` times."""
    return np.repeat(values.ravel()[: -(-values.size // length)], length)[: values.size].reshape(shape)


WEIGHTS: dict[str, Callable[[np.random.Generator, tuple[int, int]], np.ndarray]] = {
    "normal": lambda rng, shape: 0.02 * rng.normal(size=shape),
    "heavy-tailed": lambda rng, shape: 0.02 * rng.standard_t(1.5, shape).clip(-1e5, 1e5),
    "bf16-valued": lambda rng, shape: _bf16_valued(0.1 * rng.normal(size=shape)),
    "few-valued": lambda rng, shape: rng.integers(-16, 17, shape) / 4,
    "positive": lambda rng, shape: rng.uniform(0.5, 1, shape),
    "negative": lambda rng, shape: rng.uniform(-1, -0.5, shape),
    "constant": lambda rng, shape: _runs(rng.normal(size=shape), shape, 32),
    "nearly-constant": lambda rng, shape: (
        _runs(rng.normal(size=shape), shape, 32) * (1 + 3e-7 * rng.normal(size=shape))
    ),
    "signed-zeros": lambda rng, shape: 0.0 * rng.normal(size=shape),
    "sparse": lambda rng, shape: rng.normal(size=shape) * (rng.random(shape) < 0.05),
    "uneven-blocks": lambda rng, shape: rng.normal(size=shape) * 10 ** _runs(rng.uniform(-5, 1, shape), shape, 16),
    "tiny-rows": lambda rng, shape: rng.normal(size=shape) * 10 ** rng.uniform(-45, -4, (shape[0], 1)),
    "tiny-blocks": lambda rng, shape: rng.normal(size=shape) * 10 ** _runs(rng.uniform(-45, 0, shape), shape, 32),
}

IMPORTANCES: dict[str, Callable[[np.random.Generator, int], np.ndarray | None]] = {
    "none": lambda rng, cols: None,
    "spread": lambda rng, cols: rng.lognormal(0, 2, cols),
    "some-zeros": lambda rng, cols: rng.random(cols) * (rng.random(cols) < 0.7) * (np.arange(cols) // 32 % 5 != 1),
    "mostly-zeros": lambda rng, cols: rng.random(cols) * (rng.random(cols) < 0.06),
    "all-zeros": lambda rng, cols: np.zeros(cols),
}


def sample_weight(kind: str, rows: int, cols: int, seed: int = 0) -> np.ndarray:
    return WEIGHTS[kind](np.random.default_rng(seed), (rows, cols)).astype(np.float32)


def every_weight(rows_each: int, cols: int, seed: int = 0) -> np.ndarray:
    """Some rows of each kind, in the order of WEIGHTS."""
    return np.concatenate([sample_weight(kind, rows_each, cols, seed) for kind in WEIGHTS])


def sample_importance(kind: str, cols: int, seed: int = 0) -> np.ndarray | None:
    values = IMPORTANCES[kind](np.random.default_rng([seed, 1]), cols)
    return None if values is None else values.astype(np.float32)
