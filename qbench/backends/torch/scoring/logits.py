"""Forward passes that run the output head only where its logits are needed."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from qbench.compat.transformers import attention_implementation, has_plain_cache
from qbench.system.errors import ran_out
from qbench.system.memory import release_free_memory
from qbench_quantizers.activations.matmuls import MatmulQuantizer
from qbench_quantizers.layers.passes import for_this_pass, without_blocks

_SLICE_ELEMENTS = 1 << 26  # logits
# Where attention holds a number for each pair of tokens, a longer sequence than the first runs in passes of the second.
_LONGEST_PASS, _PASS_TOKENS = 4096, 256
_FLOAT32_TOLERANCE = 3e-4  # nats


class Slice(NamedTuple):
    """Some consecutive wanted positions."""

    hidden: torch.Tensor | None  # [1, positions, width]: the head's input, where it could be seen
    logits: torch.Tensor  # [1, positions, vocabulary]


def logits_at(model: Any, ids: torch.Tensor, wanted: torch.Tensor, **inputs: Any) -> torch.Tensor:
    """The [wanted positions, vocabulary] logits, row by row. `ids` and the mask `wanted` are [batch, positions]."""
    hidden, logits = _narrowed_forward(model, ids, wanted, None, inputs)
    return logits[wanted] if hidden is None else logits[0]


def slice_length(config: Any) -> int:
    return max(1, _SLICE_ELEMENTS // int(config.get_text_config().vocab_size))


def logit_slices(model: Any, ids: torch.Tensor, wanted: torch.Tensor) -> Iterator[Slice]:
    """As `logits_at`, in slices of a bounded size. Their lengths depend on the vocabulary alone."""
    step = slice_length(model.config)
    try:
        hidden, logits = _in_passes(model, ids, wanted, step) or _narrowed_forward(model, ids, wanted, step, {})
        parts = [] if hidden is None else list(hidden.split(step, dim=1))
        whole = len(parts) > 1 and not torch.equal(_from_hidden(model, parts[0], ids), logits)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # the model combines its logits with something as long as its input
        parts, whole = [], True
    if whole:
        parts, logits = [], model(input_ids=ids, use_cache=False).logits
    if not parts:
        yield from (Slice(None, part) for part in logits[wanted][None].split(step, dim=1))
        return
    yield Slice(parts[0], logits)
    del logits
    for part in parts[1:]:
        yield Slice(part, _from_hidden(model, part, ids))


def _narrowed_forward(
    model: Any, ids: torch.Tensor, wanted: torch.Tensor, limit: int | None, inputs: dict[str, Any]
) -> tuple[torch.Tensor | None, torch.Tensor]:
    """The head's input at the wanted positions, and the logits of the first `limit`; or None, and all logits."""
    hidden = None

    def narrow(_: torch.nn.Module, args: tuple[torch.Tensor, ...]) -> torch.Tensor | None:
        nonlocal hidden
        whole = len(args) == 1 and args[0].shape[:-1] == wanted.shape
        hidden = args[0][wanted.to(args[0].device)][None] if whole else None
        return None if hidden is None else hidden[:, :limit]

    with ExitStack() as hooks:
        # The head is up to a third of a small model's work, and most positions need none of it.
        if (head := model.get_output_embeddings()) is not None:
            hooks.enter_context(head.register_forward_pre_hook(for_this_pass(narrow)))
        logits = model(input_ids=ids, **{"use_cache": False, **inputs}).logits
    return hidden, logits


def _in_passes(
    model: Any, ids: torch.Tensor, wanted: torch.Tensor, limit: int
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """As `_narrowed_forward`, a few tokens at a time over a KV cache. None where that is needless or cannot be done."""
    if len(ids) > 1 or ids.shape[1] <= _LONGEST_PASS or not _holds_pairs(model, ids.shape[1]):
        return None
    from transformers import DynamicCache  # which a backend other than torch need not wait for

    from qbench.backends.torch.decode.static_cache import holds_only_keys_and_values

    name = next(
        (one for one in ("cache", "past_key_values") if one in inspect.signature(model.forward).parameters), None
    )
    is_plain = model.__module__.startswith("transformers.models.") and has_plain_cache(model)
    if name is None or not is_plain or not holds_only_keys_and_values(model.config):
        return None
    if ids.shape[1] > uniform_rope_length(model.config):  # the first passes would be rotated as a short input is
        return None
    inputs, found = {"use_cache": True, name: DynamicCache(config=model.config)}, []
    try:
        for part in ids.split(_PASS_TOKENS, dim=1):
            hidden, logits = _narrowed_forward(model, part, torch.ones_like(part, dtype=torch.bool), 1, inputs)
            if hidden is None:
                return None
            found.append(hidden)
        if inputs[name].get_seq_length() != ids.shape[1]:
            return None
        if not torch.equal(_from_hidden(model, found[-1][:, :1], ids), logits):
            return None
    except Exception as error:  # a model that wants another cache can fail in any way
        if ran_out(error):
            raise
        return None
    hidden = torch.cat(found, dim=1)[wanted.to(found[0].device)][None]
    del inputs, found
    release_free_memory()  # each pass freed blocks of another size, which the logits could not reuse
    return hidden, _from_hidden(model, hidden[:, :limit], ids)


def _holds_pairs(model: Any, length: int) -> bool:
    """Whether one pass would make a [length, length] mask, or such scores. At 32k tokens each takes 4 GB."""
    config = model.config.get_text_config()
    return bool(
        attention_implementation(config) == "eager"
        or getattr(config, "alibi", False)
        or length > uniform_length(config)
        or (model.device.type != "cpu" and model.dtype == torch.float32)  # a GPU's fused kernels may refuse it
        or any(isinstance(module, MatmulQuantizer) for module in model.modules())
    )


def _from_hidden(model: Any, hidden: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Runs one token with the head's input swapped, so that the model applies whatever it does after its head."""
    with model.get_output_embeddings().register_forward_pre_hook(lambda *_: hidden):
        return head_logits(model, ids)


def head_logits(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """The logits of a pass over one token, for a caller whose hook on the head replaces all that comes before it."""
    logits: torch.Tensor = without_blocks(model, lambda: model(input_ids=ids[:1, :1], use_cache=False).logits)
    return logits


def next_logits(model: Any, ids: list[int]) -> torch.Tensor:
    """The [vocabulary] logits after one sequence that is run alone, with no mask, padding or cache."""
    row = torch.tensor([ids], device=model.device)
    return logits_at(model, row, torch.arange(len(ids), device=row.device)[None] == len(ids) - 1)[0]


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
    return min(_least(limits), uniform_rope_length(config))


def uniform_rope_length(config: Any) -> float:
    """The length up to which a position's rotation does not depend on the length of the input."""
    text, limits = config.get_text_config(), []
    rope = getattr(text, "rope_parameters", None) or {}
    for settings in (rope, *(part for part in rope.values() if isinstance(part, dict))):
        if settings.get("rope_type") == "longrope":
            limits.append(settings.get("original_max_position_embeddings"))
        elif settings.get("rope_type") == "dynamic":
            limits.append(getattr(text, "max_position_embeddings", None))
    return _least(limits)


def _least(limits: list[Any]) -> float:
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=float("inf"))
