"""Runs a float model on calibration inputs, and collects statistics of what enters each layer."""

import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from qbench_quantizers.common.errors import QbenchError, first_line
from qbench_quantizers.compat.onednn import quick_matmuls
from qbench_quantizers.formats import Floats
from qbench_quantizers.layers.blocks import blocks_of
from qbench_quantizers.layers.parameters import ParameterRef
from qbench_quantizers.layers.passes import together
from qbench_quantizers.packed import PackedTensor

# By a weight's name, its parameter or the linear layers that multiply by it.
Layers = Mapping[str, ParameterRef | Sequence[nn.Module]]
# (a weight's name, its input as [tokens, in] without padding, the matrix of a stack that takes it or None)
SeeRows = Callable[[str, Tensor, int | None], None]

NOTHING_REACHED = "calibration: no token reached a layer that is to be packed. Pass inputs that are not empty."

_REMEDY = "Pass an iterable of model inputs: each a tensor, a tuple of arguments, or a dict of keyword arguments."
_SEQUENCES = ("input_ids", "attention_mask", "position_ids", "token_type_ids", "labels")
_BAND = 384  # rows of a Hessian that are summed in one product
_DECODER_SEQUENCES = ("decoder_input_ids", "decoder_attention_mask")


class Batch(NamedTuple):
    number: int  # of the user's item that it came from
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    mask: Tensor | None  # [batch, tokens], false at padding; None when there is none


def read_batches(model: nn.Module, inputs: Iterable[Any]) -> list[Batch]:
    """The inputs as calls of the model. They stay on their own device until they are run."""
    _check_iterable(inputs)
    return list(each_batch(model, inputs if isinstance(inputs, Sequence) else kept_inputs(inputs)))


def ids_of(batch: Batch) -> Tensor | None:
    """The token ids [sequences, tokens] that a batch starts with, if it does."""
    ids = batch.kwargs.get("input_ids", next(iter(batch.args), None))
    return ids if torch.is_tensor(ids) and ids.ndim == 2 and not ids.is_floating_point() else None


def first_tokens(batches: Sequence[Batch], tokens: int) -> list[Batch]:
    """The first batches that together have so many tokens. One without token ids counts as one."""
    before = accumulate((1 if (ids := ids_of(batch)) is None else ids.numel() for batch in batches), initial=0)
    return [batch for batch, count in zip(batches, before, strict=False) if count < tokens]


def kept_inputs(inputs: Iterable[Any]) -> list[Any]:
    """Copies the inputs into a list, since a generator or a loader may fill one buffer again for each item."""

    def copied(value: Any) -> Any:
        if torch.is_tensor(value):
            return value.detach().clone()
        if type(value) in (tuple, list):
            return type(value)(map(copied, value))
        return value.copy() if isinstance(value, np.ndarray) else value

    return [
        {key: copied(value) for key, value in item.items()} if isinstance(item, Mapping) else copied(item)
        for item in inputs
    ]


def each_batch(model: nn.Module, inputs: Iterable[Any]) -> Iterator[Batch]:
    _check_iterable(inputs)
    accepted, number = inspect.signature(model.forward).parameters, -1
    for number, given in enumerate(inputs):
        with _blaming(number):
            args, kwargs = _arguments(model, given)
            named = dict(zip(accepted, args, strict=False)) | kwargs
            rows = _unpadded_rows(model, named) if len(named) == len(args) + len(kwargs) else None
        if rows is None:
            yield Batch(number, args, kwargs, _padding_mask(named.get("attention_mask")))
        else:
            yield from (Batch(number, (), row, None) for row in rows)
    if number < 0:
        raise QbenchError(f"calibration: it is empty, or an iterator that was already used. {_REMEDY}")


@contextmanager
def calibrating(model: nn.Module) -> Iterator[None]:
    """A context with eval mode and no gradients. Each module gets its own mode back."""
    with ExitStack() as stack, torch.no_grad(), quick_matmuls():
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        # Autocast would go on using its casts of the parameters that folding changes.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        torch.clear_autocast_cache()
        yield


def run_batch(model: nn.Module, batch: Batch, *, whole_head: bool = True) -> Any:
    """Runs the model on a batch. Without `whole_head`, a language model gives only its last position's logits."""
    device, accepted = next(model.parameters()).device, inspect.signature(model.forward).parameters

    def placed(value: Any) -> Any:
        """A copy, as a model may write to its input and a batch is run many times."""
        return value.to(device, copy=True) if torch.is_tensor(value) else value

    spared: dict[str, Any] = {}
    if hasattr(model, "main_input_name"):
        # Nothing reads a language model's cache or its logits here, and they are most of its memory.
        given = {*list(accepted)[: len(batch.args)], *batch.kwargs}
        if "use_cache" not in given and ("use_cache" in accepted or _passes_use_cache(model, accepted)):
            spared["use_cache"] = False
        if not whole_head and "logits_to_keep" in accepted and given.isdisjoint(("labels", "logits_to_keep")):
            spared["logits_to_keep"] = 1
    with _blaming(batch.number):
        return model(*map(placed, batch.args), **spared, **{key: placed(one) for key, one in batch.kwargs.items()})


def watches_head(model: Any, layers: Layers) -> bool:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    return any(head in (one if isinstance(one, Sequence) else one.layers) for one in layers.values())


@contextmanager
def watching(layers: Layers, batch: Batch, see: SeeRows) -> Iterator[None]:
    """A context for one run of `batch`, through the model or a part of it."""
    mask = batch.mask

    def rows_of(name: str, x: Tensor, matrix: int | None = None) -> None:
        if len(rows := real_rows(batch, x, matrix)):
            see(name, rows, matrix)

    with ExitStack() as stack:
        routed: set[nn.Module] = set()
        for name, place in layers.items():
            if isinstance(place, Sequence):
                for layer in place:
                    stack.enter_context(changing_input(layer, partial(rows_of, name)))
                continue
            stack.enter_context(place.watching(partial(rows_of, name)))
            if mask is not None and len(place.shape) == 3:
                routed.update(place.layers)
        for experts in routed:
            assert mask is not None
            stack.enter_context(_skipping_padding(experts, mask.flatten()))
        yield


def real_rows(batch: Batch, x: Tensor, matrix: int | None) -> Tensor:
    """A layer's input or output as [tokens, width], without padding. None ever reaches the `matrix` of a stack."""
    rows = x.detach().reshape(-1, x.shape[-1])
    if batch.mask is not None and matrix is None and (kept := _kept_rows(batch.mask, x)) is not None:
        return rows[kept]
    return rows


def watch_rows(model: nn.Module, layers: Layers, inputs: Iterable[Any], see: SeeRows) -> None:
    """Runs the model once over the inputs."""
    whole_head = watches_head(model, layers)
    with calibrating(model):
        run_watched(
            model, layers, each_batch(model, inputs), see, lambda _, one: run_batch(model, one, whole_head=whole_head)
        )


def run_watched(
    model: nn.Module, layers: Layers, batches: Iterable[Batch], see: SeeRows, run: Callable[[int, Batch], object]
) -> None:
    """Calls `run` with each batch and its index. Batches with no padding pass a split model's blocks together."""
    if blocks_of(model) and (batches := list(batches)) and all(batch.mask is None for batch in batches):
        with watching(layers, batches[0], see):
            deque(together(model, (partial(run, *one) for one in enumerate(batches))), maxlen=0)
        return
    for index, batch in enumerate(batches):
        with watching(layers, batch, see):
            run(index, batch)


def changing_input(layer: nn.Module, change: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Hooks `change` onto a layer's first argument. If it returns None, the argument stays."""

    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (new := change((*args, *kwargs.values())[0])) is None:
            return None
        return ((new, *args[1:]), kwargs) if args else (args, kwargs | {next(iter(kwargs)): new})

    return layer.register_forward_pre_hook(hook, with_kwargs=True)


def real_tokens(mask: Any) -> Tensor | None:
    """A [batch, tokens] mask of zeros and ones, as booleans. None for an additive mask or any other value."""
    is_plain = torch.is_tensor(mask) and mask.ndim == 2 and mask.numel() and ((mask == 0) | (mask == 1)).all()
    return mask != 0 if is_plain else None


def overflow_error(name: str) -> QbenchError:
    return QbenchError(
        f"calibration: the input of {name} is NaN or overflows. Check the inputs, or run the model in float32."
    )


def _check_iterable(inputs: object) -> None:
    if isinstance(inputs, str | bytes | Mapping) or not (isinstance(inputs, Iterable) or hasattr(inputs, "__len__")):
        raise QbenchError(f"calibration: got a {type(inputs).__name__}. {_REMEDY}")


def _passes_use_cache(model: Any, accepted: Mapping[str, inspect.Parameter]) -> bool:
    """Whether the model hands `use_cache` on among **kwargs, as a vision-language model does."""
    takes_any = any(one.kind is one.VAR_KEYWORD for one in accepted.values())
    return takes_any and hasattr(getattr(getattr(model, "config", None), "text_config", None), "use_cache")


def _kept_rows(mask: Tensor, x: Tensor) -> Tensor | None:
    """The mask of x's rows that are not padding. Some models flatten the batch, and some put the tokens first."""
    if x.shape[:-1] in (mask.shape, (mask.numel(),)):
        return mask.flatten().to(x.device)
    return mask.T.flatten().to(x.device) if x.shape[:-1] == mask.T.shape else None


@contextmanager
def _skipping_padding(experts: nn.Module, kept: Tensor) -> Iterator[None]:
    """A context in which padding skips the experts and gets zeros. After routing it could not be told apart."""

    def has_tokens(value: Any) -> bool:
        return torch.is_tensor(value) and value.ndim == 2 and len(value) == len(kept)

    cut = False

    def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal cut
        if cut := all(has_tokens(one) for one in (*args, *kwargs.values()) if torch.is_tensor(one)):
            short = [one[kept.to(one.device)] if has_tokens(one) else one for one in (*args, *kwargs.values())]
            return tuple(short[: len(args)]), dict(zip(kwargs, short[len(args) :], strict=True))
        return None

    def after(_: nn.Module, args: Any, output: Tensor) -> Tensor | None:
        return (
            output.new_zeros(len(kept), *output.shape[1:]).index_put((kept.to(output.device),), output) if cut else None
        )

    with (
        experts.register_forward_pre_hook(before, with_kwargs=True, prepend=True),
        experts.register_forward_hook(after),
    ):
        yield


@contextmanager
def _blaming(number: int) -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, QbenchError):
        raise
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError, AssertionError) as error:
        raise QbenchError(f"calibration[{number}]: the model fails on it: {first_line(error)}. {_REMEDY}") from error


def _padding_mask(mask: Any) -> Tensor | None:
    """`real_tokens`, but None also where nothing is padding."""
    return None if (real := real_tokens(mask)) is None or real.all() else real


def _unpadded_rows(model: Any, named: dict[str, Any]) -> list[dict[str, Any]] | None:
    """A padded batch for a transformers model, as one call for each sequence. Then no layer can see padding.

    None if there is no padding, or some argument is not known to be one value for each token.
    """
    if not hasattr(model, "main_input_name"):
        return None
    has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    owners = dict.fromkeys((*_SEQUENCES, "inputs_embeds"), "attention_mask")
    owners |= dict.fromkeys((*_DECODER_SEQUENCES, *["labels"] * has_decoder), "decoder_attention_mask")
    masks = {key: mask for key in set(owners.values()) if (mask := _padding_mask(named.get(key))) is not None}
    tensors = {key: value for key, value in named.items() if torch.is_tensor(value)}
    only_labels = has_decoder and "labels" in tensors and tensors.keys().isdisjoint(_DECODER_SEQUENCES)
    if only_labels and (labelled := _padding_mask(tensors["labels"] != -100)) is not None:
        masks["decoder_attention_mask"] = labelled
    if not masks:
        return None
    count = len(next(iter(masks.values())))
    for key, value in tensors.items():
        mask = masks.get(owners.get(key, ""))
        if key not in owners or len(value) != count or (mask is not None and value.shape[:2] != mask.shape):
            return None

    def row(index: int) -> dict[str, Any]:
        kept = {key: masks[owners[key]][index] if owners[key] in masks else slice(None) for key in tensors}
        return named | {key: value[index][kept[key]][None] for key, value in tensors.items()}

    return [row(index) for index in range(count) if all(mask[index].any() for mask in masks.values())]


def _arguments(model: nn.Module, given: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def tensor(value: Any) -> Any:
        return torch.as_tensor(value) if isinstance(value, np.ndarray) else value

    def batched(value: Any) -> Any:
        """Makes a batch of a tokenizer's list or of a single row, since transformers takes neither."""
        if not hasattr(model, "main_input_name"):
            return tensor(value)
        value = torch.tensor(value) if _is_ids(value) else tensor(value)
        return value[None] if torch.is_tensor(value) and value.ndim == 1 else value

    if isinstance(given, str):
        raise TypeError("it is text, which must be tokenized first")
    if isinstance(given, Mapping):
        sequences = (*_SEQUENCES, *_DECODER_SEQUENCES)
        return (), {key: batched(value) if key in sequences else tensor(value) for key, value in given.items()}
    if isinstance(given, tuple | list) and not _is_ids(given):
        return tuple(map(tensor, given)), {}
    return (batched(given),), {}


def _is_ids(value: object) -> bool:
    return isinstance(value, list) and bool(value) and (isinstance(value[0], int) or _is_ids(value[0]))


class Inputs:
    """Running statistics of rows [tokens, in], all in float32. They never take more room than two [in, in] matrices."""

    def __init__(self, like: Tensor, keeps_hessian: bool) -> None:
        self.tokens = 0
        self.prior: Tensor | None = None  # it is added to the sum of x xᵀ
        self.ridge = 0.0  # and this to that sum's diagonal
        self.peaks = like.new_zeros(like.shape[-1], dtype=torch.float32)  # the largest magnitude in each column
        self._sums = torch.zeros_like(self.peaks)
        self._keeps_hessian = keeps_hessian
        # An expert may see far fewer tokens than it has columns, and then its rows are the smaller thing to keep.
        self._rows: list[Tensor] = []
        self._products: Tensor | None = None

    def add(self, rows: Tensor) -> None:
        rows = rows.detach().float()
        sizes = rows.abs()
        self.tokens += len(rows)
        self.peaks = torch.maximum(self.peaks, sizes.amax(0))
        self._sums += sizes.sum(0)
        if not self._keeps_hessian:
            return
        if self._products is None and self.tokens < rows.shape[1]:
            self._rows.append(rows.clone())  # the model may go on to overwrite its own
        else:
            self._products = self._summed([*self._rows, rows], self._products)
            self._rows = []

    @property
    def means(self) -> Tensor:
        """The mean magnitude in each column."""
        return self._sums / self.tokens

    @property
    def hessian(self) -> Tensor:
        """The mean of x xᵀ, [in, in]. It is made anew on each use."""
        assert self._keeps_hessian, "the method said that it needs no Hessian"
        lower = (self._summed(self._rows, None) if self._products is None else self._products).tril()
        total = lower.add_(lower.tril(-1).T)
        total.diagonal().add_(self.ridge)
        return (total if self.prior is None else total.add_(self.prior)).div_(self.tokens)

    def _summed(self, parts: list[Tensor], total: Tensor | None) -> Tensor:
        """Adds to the lower triangle. What lies above it has no meaning."""
        total = self.peaks.new_zeros(len(self.peaks), len(self.peaks)) if total is None else total
        columns = torch.cat([rows.T for rows in parts], 1) if parts else total[:, :0]
        with torch.autocast(total.device.type, enabled=False):
            for top in range(0, len(total), _BAND):
                total[top : top + _BAND, : top + _BAND] += columns[top : top + _BAND] @ columns[: top + _BAND].T
        return total


@dataclass
class CalibrationResult:
    """What calibration found for one weight."""

    scales: Tensor | None = None  # its columns are multiplied by these: [in], or [matrices, in]
    folded: bool = False  # whether the layer before it divides the input by them
    row_divisors: Tensor | None = None  # where it is that layer for other weights
    inputs: Mapping[int | None, Inputs] = field(default_factory=dict)  # of the unscaled weight, by matrix
    target: Tensor | None = None  # what to round in the place of the weight
    curvature: Sequence[Tensor] | None = None  # the blocks on the diagonal of the loss's curvature at its output
    ready: PackedTensor | None = None  # what an earlier run made of it
    importance: Floats | None = None
    clipping: Tensor | None = None  # [..., bands, groups, 2]: the `shares` of a `Clipped` format
    peak: float | None = None  # the largest magnitude of the weights that share its NVFP4 global scale
