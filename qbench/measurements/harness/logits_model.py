"""A model in an outside runtime, with as much of a transformers model's face as scoring and generating need."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from qbench.backends.torch.scoring.logits import slice_length
from qbench.backends.torch.scoring.prefixes import common_length
from qbench.runtimes import Model, Session
from qbench_kernels.errors import QbenchError

_LEAST_ROOM = 512


class HostedModel(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    """Runs one sequence at a time, and only from where it parts from the one before.

    transformers' own `generate` drives it, so a task's settings and the checkpoint's mean what they do in torch.
    """

    def __init__(self, model: Model, config: Any, folder: Path) -> None:
        config._attn_implementation = "eager"
        super().__init__(config)
        if (folder / "generation_config.json").is_file():
            self.generation_config = GenerationConfig.from_pretrained(folder)
        self._placed = torch.nn.Parameter(torch.empty(0))  # transformers reads the device off a parameter
        self._model = model
        self._session: Session | None = None
        self._room = 0
        self._held: list[int] = []

    def tail_logits(self, ids: Sequence[int], count: int) -> Iterator[torch.Tensor]:
        """The logits at the last `count` positions, as [positions, vocabulary], in the slices of `logit_slices`."""
        ids, step = list(ids), slice_length(self.config)
        if self._session is None or len(ids) > self._room:
            self.close()
            self._room = max(_LEAST_ROOM, 1 << (len(ids) - 1).bit_length())
            self._session = self._model.session(1, self._room)
        start = min(common_length(ids, self._held), len(ids) - count)
        for low in range(len(ids) - count, len(ids), step):
            high = min(low + step, len(ids))
            logits = self._session.run(np.array([ids[start:high]], np.int32), start, high - low)
            if logits.shape != (expected := (1, high - low, self.config.get_text_config().vocab_size)):
                raise QbenchError(f"the runtime gave logits of shape {logits.shape}, and the model's are {expected}.")
            self._held, start = ids[:high], high
            yield torch.from_numpy(logits[0])

    def forget(self) -> None:
        self._held = []

    def close(self) -> None:
        if self._session is not None:
            self._session.close()
        self._session, self._held = None, []

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **_: Any) -> Any:
        """The last position's logits alone."""
        return CausalLMOutput(logits=torch.stack([next(self.tail_logits(row, 1)) for row in input_ids.tolist()]))

    def generate(self, **settings: Any) -> Any:
        # With no cache of its own to fill, transformers hands over the whole sequence each time.
        return super().generate(**settings | {"use_cache": False})
