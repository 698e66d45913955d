"""A backend that runs each scheme with bfloat16 activations, where qbench's own uses float32 on a CPU."""

from collections.abc import Iterator, Sequence
from typing import Any

import qbench
from qbench.backends import Artifact, Backend, LoadedModel, LoadOptions


class Bfloat16Backend(Backend):
    def load(self, artifact: Artifact, options: LoadOptions) -> LoadedModel:
        return Bfloat16Model(artifact, options)


class Bfloat16Model(LoadedModel):
    def __init__(self, artifact: Artifact, options: LoadOptions) -> None:
        super().__init__(options)
        self.module = qbench.load(artifact.path, dtype="bfloat16", device_map="cpu")

    def logits(self, ids: Sequence[int], first: int) -> Iterator[Any]:
        import torch  # here, since the parent process imports this file too

        with torch.inference_mode():
            logits = self.module(input_ids=torch.tensor([ids])).logits
        yield logits[0, first:].float()
