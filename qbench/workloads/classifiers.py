"""The built-in workloads: classifying images and texts, and embedding texts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from qbench.workloads import Feed, Processor
from qbench_kernels.errors import QbenchError

_Floats = NDArray[np.float32]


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
