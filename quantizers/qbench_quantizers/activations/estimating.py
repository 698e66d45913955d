"""`qbench.estimate_ranges`: calibrates static quantizers on whatever the model is run on inside a block."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qbench_quantizers.activations.matmuls import PROBABILITIES
from qbench_quantizers.activations.places import MATMULS, placed
from qbench_quantizers.activations.quantizer import BaseQuantizer, Quantizer
from qbench_quantizers.activations.rounding import group_count, in_groups
from qbench_quantizers.activations.selection import Target, select
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.compat.torch_private import disable_dynamo
from qbench_quantizers.experts import routed_tokens
from qbench_quantizers.layers.parameters import check_model
from qbench_quantizers.methods.calibration import real_tokens
from qbench_quantizers.modules import packed_weights
from qbench_quantizers.ranges import MINMAX, Estimator, Values, estimated_range, estimator_maker

_ENCODERS = (nn.TransformerEncoder, nn.TransformerEncoderLayer)
_MASKED = -1000.0  # An additive mask hides a key with -10000 or less.


@contextmanager
def estimate_ranges(
    model: nn.Module, estimator: str | Callable[[], Estimator] = MINMAX, *, layers: Target | None = None
) -> Iterator[None]:
    """Inside the block, static quantizers observe floats and round nothing. When it ends, they take their ranges.

    `estimator` is "minmax", "smoothed", "percentile", "mse" or "entropy", with any options after a colon, or a class
    of your own with `observe(values)` and `range(format)`. `layers` picks the quantizers under some modules only.
    If the block raises, every range stays as it was.
    """
    with estimating(model, estimator, layers) as notices:
        yield
    for notice in notices:
        warnings.warn(notice, stacklevel=3)


@contextmanager
def estimating(model: nn.Module, estimator: object, layers: Target | None = None) -> Iterator[list[str]]:
    """`estimate_ranges`, but it yields a list that holds the notices once the block has ended."""
    check_model(model, "Pass the model first.")
    with at("estimator"):
        session = _Session(estimator_maker(estimator))
    found = placed(model) if layers is None else placed(model, select(model, layers).covers)
    static = {one: place for place, one in found if one.static}
    if not static:
        raise QbenchError(
            f"estimate_ranges: {'the model has' if layers is None else 'these layers have'} no static quantizer. "
            'Quantize it first, with a format such as activations = "int8:static".'
        )
    if any(one.observer is not None for one in static):
        raise QbenchError("estimate_ranges: these ranges are already being estimated. Do not nest the blocks.")
    notices: list[str] = []
    with ExitStack() as stack:
        stack.enter_context(session.padding.following(model))
        for module in model.modules():
            if any(len(weight.shape) > 2 for weight in packed_weights(module).values()):
                stack.enter_context(module.register_forward_pre_hook(session.hold))
                stack.enter_context(module.register_forward_hook(session.release, always_call=True))
        for one in static:
            stack.callback(_show_to, one, None)
            _show_to(one, session)
        yield notices
    session.finish()
    # A forward may multiply by packed weights alone, which have their own quantizers.
    left = [one for one, place in static.items() if not one.calibrated and (one.parts() or place.kind != MATMULS)]
    if left:
        notices.append(
            f"{len(left)} of {len(static)} static quantizers saw no input and have no range, such as {left[0].place}"
        )
    if empty := [one for one in session.seen if not (one.low.any() or one.high.any())]:
        notices.append(
            f"{len(empty)} static ranges hold only zero, and will turn every input into zeros, such as {empty[0].place}"
        )


def _show_to(quantizing: BaseQuantizer, session: "_Session | None") -> None:
    for one in (quantizing, *quantizing.parts().values()):
        one.observer = session


class _Session:
    def __init__(self, make: Callable[[], Estimator]) -> None:
        self._make = make
        self.seen: dict[Quantizer, tuple[Estimator, int, torch.device]] = {}
        self._held: dict[Quantizer, list[Values]] | None = None
        self.padding = Padding()

    def hold(self, *_: object) -> None:
        """Starts buffering values, so that the experts' shares of a batch reach the estimator as one batch."""
        self._held = self._held or {}

    def release(self, *_: object) -> None:
        held, self._held = self._held or {}, None
        for quantizer, parts in held.items():
            self.seen[quantizer][0].observe(np.concatenate(parts, 1))

    @disable_dynamo
    def see(self, quantizer: Quantizer, x: Tensor) -> None:
        format, width = quantizer.format, x.shape[-1]
        assert format is not None
        rows = self.padding.real_rows(x.detach(), quantizer.token_axis)
        if quantizer.place.endswith(f"{PROBABILITIES})"):  # Masked keys have none.
            rows = rows[rows != 0][:, None]
        if not len(rows):
            return
        if not rows.isfinite().all():
            raise QbenchError(
                f"{quantizer.place}: it got NaN or Inf while its range was estimated. Check the inputs, or run the "
                "model in float32."
            )
        count = group_count(width, format)
        if quantizer not in self.seen:
            self.seen[quantizer] = self._make(), count, x.device
        estimator, groups, _ = self.seen[quantizer]
        if count != groups:
            raise QbenchError(f"{quantizer.place}: its width varies, so it can have one scale only. Use scale=tensor.")
        if count > 1 and (short := width % (size := format.tile.cols or width)):
            # Repeats fill a short last group, where zeros would shift its percentiles.
            rows = torch.cat([rows, rows[:, -short:].repeat(1, size // short)[:, : size - short]], 1)
        values = in_groups(rows, format).transpose(0, 1).reshape(count, -1)
        # A copy, since an estimator may keep it and the model may write to it.
        copied = values.to("cpu", copy=True).numpy()
        if self._held is None:
            estimator.observe(copied)
        else:
            self._held.setdefault(quantizer, []).append(copied)

    def finish(self) -> None:
        if not self.seen:
            raise QbenchError(
                "estimate_ranges: no input reached a static quantizer. Run the model inside the block, and outside "
                "disable_quantization."
            )
        ranges = {}
        for quantizer, (estimator, groups, device) in self.seen.items():
            assert quantizer.format is not None
            with at(quantizer.place):
                ends = estimated_range(estimator, quantizer.format, groups)
            ranges[quantizer] = [torch.from_numpy(end).to(device) for end in ends]
        for quantizer, (low, high) in ranges.items():
            quantizer.set_range(low, high)


class Padding:
    """Follows a model's attention masks, so that padding can be left out of what is observed."""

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
