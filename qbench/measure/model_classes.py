"""Which of transformers' classes runs a checkpoint on text."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from qbench_kernels.errors import QbenchError

# Of the change at the later position. Experts that are batched otherwise round otherwise, so it is not quite zero.
_MOST_LEAK = 0.05


def auto_class(config: Any) -> Any:
    """A vision-language model that has no class for text alone is loaded whole."""
    return AutoModelForImageTextToText if _takes_images(config) else AutoModelForCausalLM


def check_causal(model: Any) -> None:
    """Some vision-language models, such as PaliGemma, let each token of a prompt see those after it."""
    if not _takes_images(model.config):
        return
    middle, kind = model.config.get_text_config().vocab_size // 2, model.config.model_type
    ids = torch.tensor([[middle, middle + 1], [middle, middle - 1]], device=model.device)
    with torch.no_grad():
        one, other = (model(input_ids=row[None], use_cache=False).logits[0].float() for row in ids)
    earlier, later = (one - other).nan_to_num().norm(dim=-1)
    if earlier > _MOST_LEAK * later:
        raise QbenchError(
            f'"{kind}" lets a token see the text after it, and suites measure only causal language models. '
            "Quantize it from Python."
        )


def _takes_images(config: Any) -> bool:
    if "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ()):
        return False
    kind = config.model_type
    return kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
