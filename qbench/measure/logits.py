"""Forward passes that run the output head only where its logits are needed."""

from contextlib import ExitStack
from typing import Any

import torch

_FLOAT32_TOLERANCE = 3e-4  # nats


def logits_at(model: Any, ids: torch.Tensor, wanted: torch.Tensor, **inputs: Any) -> torch.Tensor:
    """`ids` and the boolean `wanted` are [batch, positions]. Returns [wanted positions, vocabulary], row by row."""
    narrowed = False

    def narrow(_: torch.nn.Module, args: tuple[torch.Tensor, ...]) -> torch.Tensor | None:
        nonlocal narrowed
        narrowed = len(args) == 1 and args[0].shape[:-1] == wanted.shape
        return args[0][wanted][None] if narrowed else None

    with ExitStack() as hooks:
        # The head is up to a third of a small model's work, and most positions need none of it.
        if (head := model.get_output_embeddings()) is not None:
            hooks.enter_context(head.register_forward_pre_hook(narrow))
        logits: torch.Tensor = model(input_ids=ids, **{"use_cache": False, **inputs}).logits
    return logits[0] if narrowed else logits[wanted]


def next_logits(model: Any, ids: list[int]) -> torch.Tensor:
    """[vocabulary]: what follows one sequence that is run alone, with no mask, padding or cache."""
    row = torch.tensor([ids], device=model.device)
    return logits_at(model, row, torch.arange(len(ids), device=model.device)[None] == len(ids) - 1)[0]


def differ_only_by_rounding(expected: torch.Tensor, actual: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether two [vocabulary] logits, computed in `dtype`, give the same distribution."""
    possible = expected != -torch.inf
    expected, actual = expected[possible].float(), actual[possible].float()
    error = (expected.log_softmax(0) - actual.log_softmax(0)).square().mean().sqrt()
    rounding = 2 * torch.finfo(dtype).eps * float(expected.square().mean().sqrt())
    return bool(error <= max(_FLOAT32_TOLERANCE, rounding))


def uniform_length(config: Any) -> float:
    """The length up to which, by its config, a model attends to every token and rotates every position one way."""
    text = config.get_text_config()
    limits = [getattr(text, name, None) for name in ("sliding_window", "attention_chunk_size", "window_size")]
    rope = getattr(text, "rope_parameters", None) or {}
    for settings in (rope, *(part for part in rope.values() if isinstance(part, dict))):
        if settings.get("rope_type") == "longrope":
            limits.append(settings.get("original_max_position_embeddings"))
        elif settings.get("rope_type") == "dynamic":
            limits.append(getattr(text, "max_position_embeddings", None))
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=float("inf"))
