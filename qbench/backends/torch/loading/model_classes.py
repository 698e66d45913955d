"""Which of transformers' classes runs a checkpoint on text."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from qbench_kernels.errors import QbenchError
from qbench_quantizers.saving.origin import origin_of

# Of the change at the later position. Experts that are batched otherwise round otherwise, so it is not quite zero.
_MOST_LEAK = 0.05
_BIDIRECTIONAL = {"use_bidirectional_attention": (True, "all"), "is_causal": (False,)}
_OTHER_HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")


def auto_class(config: Any) -> Any:
    """The class that loads the checkpoint. A vision-language model with no class for text alone is loaded whole."""
    return AutoModelForImageTextToText if _takes_images(config) else AutoModelForCausalLM


def check_causal_config(config: Any) -> None:
    text = config.get_text_config()
    for key, values in _BIDIRECTIONAL.items():
        if (value := getattr(text, key, None)) in values:
            raise _not_causal(f'config.json sets {key} to {value}, so "{config.model_type}"')
    saved_by, own = (config.architectures or [""])[0], getattr(config, "auto_map", None) or {}
    # Its own code may attend in both directions, as LLM2Vec's does, and transformers' class would run in its place.
    is_own_encoder = "For" not in saved_by and str(own.get("AutoModel")).endswith(f".{saved_by}")
    if saved_by.endswith(_OTHER_HEADS) or (is_own_encoder and "AutoModelForCausalLM" not in own):
        raise QbenchError(
            f"the checkpoint is of a {saved_by}, which is not a causal language model. In a suite, give it a "
            "`workload`."
        )


def check_causal(model: Any) -> None:
    """Refuses a model in which a token changes the output before it: it would see what it is to predict.

    Not every config says so. PaliGemma's and XLNet's do not, nor need one with its own code.
    """
    check_causal_config(model.config)
    origin = origin_of(model)
    if origin and (origin.plan.quantizers or any(entry.activations for entry in origin.plan.entries)):
        return  # rounded activations magnify the least difference in arithmetic, and the float model is checked
    middle = model.config.get_text_config().vocab_size // 2
    ids = torch.tensor([[middle, middle + 1], [middle, middle - 1]], device=model.device)
    with torch.no_grad():
        one, other = (model(input_ids=row[None], use_cache=False).logits[0].float() for row in ids)
    earlier, later = (one - other).nan_to_num().norm(dim=-1)
    if earlier > _MOST_LEAK * later:
        raise _not_causal(f'"{model.config.model_type}"')


def _not_causal(model: str) -> QbenchError:
    return QbenchError(
        f"{model} lets a token see the text after it, and so is not a causal language model. In a suite, give an "
        "encoder a `workload`. Quantize any other from Python."
    )


def _takes_images(config: Any) -> bool:
    if "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ()):
        return False
    kind = config.model_type
    return kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
