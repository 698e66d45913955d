"""A workload for models that turn an image into a vector, such as DINOv2."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from qbench.workloads import Feed, Processor

Vectors = NDArray[np.float32]


class ImageEmbeddings:
    model_class, output = "AutoModel", "last_hidden_state"
    unit, column, scores = "images", "image", ("cosine",)

    def inputs(self, item: Any, processor: Processor) -> Feed:
        return {"pixel_values": processor.pixels(item)[None]}

    def made_up(self, processor: Processor, tokens: int, rng: np.random.Generator) -> Feed:
        return self.inputs(Image.fromarray(rng.integers(0, 256, (256, 256, 3), np.uint8)), processor)

    def vectors(self, output: Vectors, feed: Feed) -> Vectors:
        """The class token's state."""
        return output[:, 0]

    def score(self, vectors: Vectors, baseline: Vectors, labels: object) -> dict[str, Any]:
        own, floats = (one / np.linalg.norm(one, axis=1, keepdims=True) for one in (vectors, baseline))
        return {"cosine": (own * floats).sum(1)}
