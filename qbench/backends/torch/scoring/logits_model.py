"""Any backend's logits, behind as much of a transformers model's interface as scoring and generating need."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from qbench.protocols.models import checked_logits


class LogitsModel(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    """Any backend's logits as a transformers model, so that `generate` and its settings work as they do in torch."""

    def __init__(self, model: Any) -> None:
        """`model` is a `LoadedModel` that has `Logits`."""
        super().__init__(type(config := model.config()).from_dict(config.to_dict(), attn_implementation="eager"))
        if (model.options.folder / "generation_config.json").is_file():
            self.generation_config = GenerationConfig.from_pretrained(model.options.folder)
        self._placed = torch.nn.Parameter(torch.empty(0))  # transformers reads the device off a parameter
        self._model = model

    def tail_logits(self, ids: Sequence[int], count: int) -> Iterator[torch.Tensor]:
        """The logits at the last `count` positions, in [positions, vocabulary] slices."""
        return (torch.as_tensor(part).cpu() for part in checked_logits(self._model.logits, ids, len(ids) - count))

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **_: Any) -> Any:
        """The last position's logits alone."""
        return CausalLMOutput(logits=torch.stack([next(self.tail_logits(row, 1)) for row in input_ids.tolist()]))

    def generate(self, **settings: Any) -> Any:
        # With no cache of its own to fill, transformers hands over the whole sequence each time.
        return super().generate(**settings | {"use_cache": False})
