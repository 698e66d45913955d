"""The built-in workloads: classifying images and texts, and embedding texts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from qbench.workloads import Feed, Processor
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.options import require_choice

_Floats = NDArray[np.float32]
_HELD_AT_A_TIME = 1 << 22  # distances

# scipy's name for the distance that orders texts as each similarity of sentence-transformers does.
SIMILARITIES = {"cosine": None, "dot": None, "dot_product": None, "euclidean": "sqeuclidean", "manhattan": "cityblock"}


class Classification:
    output = "logits"
    scores: tuple[str, ...] = ("acc",)

    def __init__(self, multi_label: bool = False) -> None:
        """`multi_label` is for a model that has no config to say so."""
        self.multi_label = multi_label

    def vectors(self, output: _Floats, feed: Feed) -> _Floats:
        if output.ndim < 2 or output[0].size < (1 if self.multi_label else 2) or output[0].size not in output.shape[1:]:
            raise QbenchError(
                f"the model's output has the shape {list(output.shape)}, and a classifier's is [batch, classes], with "
                "at least two. Check `workload`, and add `:multi_label` to it if one output is a yes or a no."
            )
        return output.reshape(len(output), -1)

    def score(self, vectors: _Floats, baseline: _Floats, labels: NDArray[np.int64] | None) -> dict[str, Any]:
        if labels is None:
            return {}
        if labels.ndim == 2:  # right only if every class is
            return {"acc": ((vectors > 0) == labels).all(1)}
        # A tie goes to the first class, as with argmax. Otherwise a model that has collapsed would always be right.
        best = np.argsort(-vectors, axis=1, kind="stable")[:, :5] == labels[:, None]
        found = {"acc": best[:, 0], "acc_top5": best.any(1)}
        return {name: found[name] for name in self.scores}


class ImageClassification(Classification):
    model_class, unit, column = "AutoModelForImageClassification", "images", "image"
    scores = ("acc", "acc_top5")

    def inputs(self, item: Any, processor: Processor) -> Feed:
        if not hasattr(item, "getbands"):
            raise QbenchError(f"an item is a {type(item).__name__}, and no image. Name another `column`.")
        return {"pixel_values": processor.pixels(item)[None]}

    def made_up(self, processor: Processor, tokens: int, rng: np.random.Generator) -> Feed:
        from PIL import Image

        return self.inputs(Image.fromarray(rng.integers(0, 256, (256, 256, 3), np.uint8)), processor)


class Texts:
    unit, column = "texts", "text"

    def inputs(self, item: Any, processor: Processor) -> Feed:
        if not isinstance(item, str):
            raise QbenchError(f"an item is a {type(item).__name__}, and no text. Name another `column`.")
        return processor.tokens(item)

    def made_up(self, processor: Processor, tokens: int, rng: np.random.Generator) -> Feed:
        return processor.random_tokens(tokens, rng)


class TextClassification(Texts, Classification):
    model_class = "AutoModelForSequenceClassification"


class Embeddings(Texts):
    model_class, output = "AutoModel", "last_hidden_state"
    scores = ("cosine", "neighbours")

    def __init__(self, pooling: str = "auto", neighbours: int = 10) -> None:
        """`auto` is a sentence-transformers checkpoint's own pooling, and else the mean."""
        require_choice("embeddings", "pooling", pooling, ("auto", "mean", "cls", "last"))
        if neighbours < 1:
            raise QbenchError(f"embeddings: neighbours is {neighbours}. Give 1 or more.")
        self.pooling, self._neighbours = None if pooling == "auto" else pooling, neighbours
        self.similarity = "cosine"  # by which neighbours are found

    def vectors(self, output: _Floats, feed: Feed) -> _Floats:
        """Pools each text's token states, unless the model has returned one vector for each text."""
        if output.ndim == 2:
            return output
        mask = feed.get("attention_mask", np.ones(output.shape[:2])) != 0
        if output.ndim != 3 or output.shape[:2] != mask.shape:
            raise QbenchError(
                f"the model's output has the shape {list(output.shape)}, and an encoder's is [batch, tokens, width] "
                "or [batch, width]. Check `workload`."
            )
        tokens = [states[real] for states, real in zip(output, mask, strict=True)]
        if self.pooling in (None, "mean"):
            return np.stack([one.mean(0) for one in tokens])
        return np.stack([one[0 if self.pooling == "cls" else -1] for one in tokens])

    def score(self, vectors: _Floats, baseline: _Floats, labels: NDArray[np.int64] | None) -> dict[str, Any]:
        own, floats = _directions(vectors), _directions(baseline)
        found = {"cosine": np.where((vectors == baseline).all(1), 1.0, (own * floats).sum(1).clip(-1, 1))}
        # With fewer, every other text would be a neighbour under any model.
        if len(own) > 2 * self._neighbours:
            both = (own, floats) if self.similarity == "cosine" else (vectors.astype(float), baseline.astype(float))
            ours, theirs = (_nearest(one, self._neighbours, SIMILARITIES[self.similarity]) for one in both)
            found["neighbours"] = (ours[:, :, None] == theirs[:, None]).any(2).mean(1)
        return found


def _directions(vectors: _Floats) -> NDArray[np.float64]:
    wide = vectors.astype(np.float64)
    return np.asarray(wide / np.linalg.norm(wide, axis=1, keepdims=True).clip(min=1e-300))


def _nearest(vectors: NDArray[np.float64], count: int, metric: str | None) -> NDArray[np.intp]:
    """The indices of each vector's `count` nearest others: by scipy's `metric`, or else by the dot product."""
    from scipy.spatial.distance import cdist

    found, step = [], max(1, _HELD_AT_A_TIME // len(vectors))
    for start in range(0, len(vectors), step):
        part = vectors[start : start + step]
        distances = cdist(part, vectors, metric) if metric else -(part @ vectors.T)
        distances[np.arange(len(part)), np.arange(start, start + len(part))] = np.inf
        found.append(np.argsort(distances, axis=1, kind="stable")[:, :count])
    return np.concatenate(found)
