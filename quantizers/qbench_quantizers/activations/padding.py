"""Follows a model's attention masks, so that padding can be left out of what is observed."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.experts import routed_tokens
from qbench_quantizers.methods.calibration import real_tokens

_ENCODERS = (nn.TransformerEncoder, nn.TransformerEncoderLayer)
_MASKED = -1000.0  # An additive mask hides a key with -10000 or less.


class Padding:
    def __init__(self) -> None:
        # For each running module, the masks that may describe a tensor in it: [batch, tokens], false at padding.
        self._stack: list[list[Tensor]] = []

    @contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        """A context that tracks the mask of each running module. An encoder and a decoder each have their own."""
        with ExitStack() as stack:
            for module in model.modules():
                if module is model or hasattr(module, "main_input_name") or isinstance(module, _ENCODERS):
                    stack.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True, prepend=True))
                    stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            yield

    def real_rows(self, x: Tensor, token_axis: int) -> Tensor:
        """x as [rows, channels], without the rows that are known to be padding."""
        for mask in self._stack[-1] if self._stack else ():
            if (kept := _kept(mask.to(x.device), x.shape[:-1], token_axis)) is not None:
                return x[kept.expand(x.shape[:-1])]
        return x.reshape(-1, x.shape[-1])

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        named = dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
        masks = []
        given = next((named[key] for key in ("input_ids", "inputs_embeds") if named.get(key) is not None), None)
        mask = real_tokens(named.get("attention_mask"))
        if mask is None and given is not None and given.ndim > 1 and hasattr(module, "main_input_name"):
            cache = next((one for one in named.values() if hasattr(one, "get_seq_length")), None)
            mask = _seeing_themselves(named.get("attention_mask"), given.shape[:2], cache)
        if mask is not None:
            # With a cache, the mask also covers the tokens that came before these.
            masks = [mask, mask[:, -given.shape[1] :]] if given is not None and given.ndim > 1 else [mask]
        elif torch.is_tensor(ignored := named.get("src_key_padding_mask")) and ignored.ndim == 2:
            # Shapes cannot tell the batch from the tokens when there are as many of each.
            tokens_first = isinstance(module, nn.TransformerEncoderLayer) and not module.self_attn.batch_first
            masks = [ignored.T == 0 if tokens_first else ignored == 0]
        elif self._stack and named.get("encoder_hidden_states") is None:
            masks = self._stack[-1]
        others = (real_tokens(named.get(key)) for key in ("encoder_attention_mask", "decoder_attention_mask"))
        self._stack.append([*masks, *(mask for mask in others if mask is not None)])

    def _leave(self, *_: Any) -> None:
        del self._stack[-1:]


def _seeing_themselves(mask: Any, shape: torch.Size, cache: Any) -> Tensor | None:
    """The real tokens, from the diagonal of a [batch, heads, queries, keys] mask such as a static cache has."""
    if isinstance(mask, dict):  # one for each kind of layer
        mask = next((one for one in mask.values() if torch.is_tensor(one) and one.ndim == 4), None)
    batch, tokens = shape
    if not (torch.is_tensor(mask) and mask.ndim == 4 and len(mask) == batch):
        return None
    if mask.shape[2] not in (1, tokens) or (spare := mask.shape[3] - tokens) < 0:
        return None
    # A static cache has keys beyond the last token, and a sliding one has dropped the first.
    first = spare if cache is None else min(int(cache.get_seq_length()), spare)
    own: Tensor = mask[:, 0].expand(-1, tokens, -1).diagonal(first, 1, 2)
    return own > _MASKED if own.is_floating_point() else own != 0


def _kept(mask: Tensor, shape: torch.Size, token_axis: int) -> Tensor | None:
    """The mask in a shape that broadcasts to `shape`, if that has its batch and its tokens."""
    batch, tokens = mask.shape
    if len(shape) == 1:
        if (routed := routed_tokens()) is not None:
            return mask.flatten()[routed[0]] if routed[1] == mask.numel() else None
        return mask.flatten() if shape[0] == mask.numel() else None
    if len(shape) == 2 and shape != mask.shape:
        if shape == (tokens, batch):
            return mask.T
        # Heads that are folded into the batch.
        return mask.repeat_interleave(shape[0] // batch, 0) if shape[1] == tokens and not shape[0] % batch else None
    for axis in (token_axis, *range(1, len(shape))):
        if axis < len(shape) and (shape[0], shape[axis]) == (batch, tokens):
            return mask.reshape([size if index in (0, axis) else 1 for index, size in enumerate(shape)])
    return None
