"""How far a quantized file is from its original: in its weights, and in what it returns."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qbench_quantizers.onnx.graph.files import Model, type_name
from qbench_quantizers.onnx.quantizing.decoding import Decoder
from qbench_quantizers.onnx.quantizing.weights import FLOATS, Weight, find_weights
from qbench_quantizers.onnx.running.sessions import Feed

_CHUNK = 1 << 16


@dataclass
class Difference:
    """Sums over pairs of arrays."""

    count: int = 0
    noise: float = 0.0
    signal: float = 0.0
    largest: float = 0.0

    def add(self, expected: NDArray[Any], found: NDArray[Any]) -> None:
        expected, found = expected.reshape(-1), found.reshape(-1)
        for start in range(0, expected.size, _CHUNK):
            exact = expected[start : start + _CHUNK].astype(np.float64)
            with np.errstate(invalid="ignore"):
                errors = np.abs(found[start : start + _CHUNK].astype(np.float64) - exact)
            self.noise += float(np.einsum("i,i", errors, errors))
            self.signal += float(np.einsum("i,i", exact, exact))
            self.largest = float(np.maximum(self.largest, errors.max()))
        self.count += expected.size

    def figures(self) -> dict[str, float | None]:
        """The MSE, the largest error and the SQNR. Each is None if it is not finite, as the SQNR of equal arrays."""
        is_ratio = 0 < self.noise < math.inf and 0 < self.signal < math.inf
        return {
            "mse": _finite(self.noise / self.count) if self.count else None,
            "max_abs_error": _finite(self.largest) if self.count else None,
            "sqnr_db": 10 * math.log10(self.signal / self.noise) if is_ratio else None,
        }


def differences(
    original: Model, quantized: Model, factors: Mapping[str, NDArray[np.float64]] | None = None
) -> Iterator[tuple[Weight, int | None, Difference]]:
    """Each float tensor of the original, with the type that the other stores it in. Both models are normalized.

    The `factors` that were folded into a weight's output channels are taken out again.
    """
    decoder = Decoder(quantized)
    for weight in find_weights(original.proto.graph):
        if weight.tensor.data_type in FLOATS:
            difference, found = Difference(), decoder.weight(weight.label, weight.shape)
            if found:
                exact, stored = original.array(weight.tensor), found[0]
                if (scales := (factors or {}).get(weight.label)) is not None:
                    # A channel that was multiplied by 0 gives the same results whatever its weights.
                    stored = np.divide(stored.T, scales, out=exact.T.astype(np.float64), where=scales != 0).T
                difference.add(exact, stored)
            yield weight, found[1] if found else None, difference


def squared_errors(
    original: Model, quantized: Model, factors: Mapping[str, NDArray[np.float64]]
) -> dict[str, dict[str, float]]:
    """The sums that a plan's row holds, for each tensor that is stored in another type."""
    return {
        weight.label: {"squared_error": difference.noise, "squared_weight": difference.signal}
        for weight, stored_as, difference in differences(original, quantized, factors)
        if stored_as not in (None, weight.tensor.data_type)
    }


def weight_errors(original: Model, quantized: Model) -> tuple[dict[str, dict[str, Any]], dict[str, float | None]]:
    """The error of each float tensor of the original, and the total over those stored in another type."""
    rows, total = {}, Difference()
    for weight, stored_as, difference in differences(original, quantized):
        if stored_as not in (None, weight.tensor.data_type):
            sums = total.count + difference.count, total.noise + difference.noise, total.signal + difference.signal
            total = Difference(*sums, float(np.maximum(total.largest, difference.largest)))
        rows[weight.label] = {"stored_as": stored_as and type_name(stored_as), **difference.figures()}
    return rows, total.figures()


@dataclass
class Agreement:
    """How well one output agrees with the original's. The lists have an entry for each feed."""

    difference: Difference = field(default_factory=Difference)
    cosines: list[float] = field(default_factory=list)
    matches: list[tuple[int, int]] = field(default_factory=list)  # of the highest scores, or of integers; of how many
    reason: str | None = None  # why it cannot be compared
    broken: bool = False  # it is not finite where the original's is

    def add(self, expected: Any, found: Any, feed: Feed) -> None:
        if not isinstance(expected, np.ndarray) or not isinstance(found, np.ndarray):
            self.reason = "it is not a tensor"
        elif expected.shape != found.shape:
            self.reason = f"its shape is {list(found.shape)}, and the original's {list(expected.shape)}"
        elif expected.dtype.kind != "f":
            self.matches += [(int((expected == found).sum()), expected.size)] * bool(expected.size)
        else:
            mask = feed.get("attention_mask")
            if mask is not None and mask.ndim == 2 and expected.ndim > 2 and expected.shape[:2] == mask.shape:
                expected, found = expected[mask != 0][None], found[mask != 0][None]
            self._add_floats(expected, found)

    def _add_floats(self, expected: NDArray[Any], found: NDArray[Any]) -> None:
        masked = np.isinf(expected) & (expected == found)
        if not (np.isfinite(expected) | masked).all():
            self.reason = "the original's holds NaN or Inf"
        elif not (np.isfinite(found) | masked).all():
            self.reason, self.broken = "it holds NaN or Inf, and the original's does not", True
        elif expected.size:
            if expected.ndim == 2 and expected.shape[1] > 1:
                self.matches.append((int((expected.argmax(1) == found.argmax(1)).sum()), len(expected)))
            expected, found = (np.where(masked, 0, one).astype(np.float64) for one in (expected, found))
            self.difference.add(expected, found)
            self.cosines.append(float(cosines(*(_vectors(one) for one in (expected, found))).mean()))

    def figures(self) -> dict[str, Any]:
        if self.reason or not (self.cosines or self.matches):
            return {"reason": self.reason or "it is empty"}
        found: dict[str, Any] = {}
        if self.cosines:
            noise, signal = self.difference.noise, self.difference.signal
            relative = math.sqrt(noise / signal) if signal else None if noise else 0.0
            found = {**self.difference.figures(), "relative_error": relative, "cosine": float(np.mean(self.cosines))}
        if self.matches:
            hits, count = map(sum, zip(*self.matches, strict=True))
            found["top1_agreement" if self.cosines else "equal"] = hits / count
        return found


def agreements(runs: Iterable[tuple[Feed, Mapping[str, Any], Mapping[str, Any]]]) -> dict[str, Agreement]:
    """The agreement of each output. A run is a feed, the original's outputs and the other model's."""
    found: dict[str, Agreement] = {}
    for feed, expected, outputs in runs:
        for name in expected:
            found.setdefault(name, Agreement()).add(expected[name], outputs[name], feed)
    return found


def cosines(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.float64]:
    """The cosine of each pair of rows. Two rows of zeros agree."""
    norms = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    unknown = (first == second).all(1).astype(np.float64)
    return np.asarray(np.divide((first * second).sum(1), norms, out=unknown, where=norms > 0).clip(-1, 1))


def _vectors(values: NDArray[Any]) -> NDArray[Any]:
    """A vector for each token of a sequence, and else for each sample."""
    if values.ndim < 2:
        return values.reshape(1, -1)
    return values.reshape(-1, values.shape[-1]) if values.ndim == 3 else values.reshape(len(values), -1)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
