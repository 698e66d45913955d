"""The baseline's logits, stored losslessly and over the whole vocabulary.

The input of the output head is some 65 times smaller than the logits, so it is stored in their place wherever
replaying the head gives the very same logits. That is checked for every frame, and the logits are stored otherwise.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from io import BufferedIOBase
from pathlib import Path
from typing import IO, Any, cast

import torch

from qbench.backends.torch.scoring.logits import Slice, head_logits, logit_slices
from qbench.protocols.inputs import LoadOptions
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.devices import dtype_name
from qbench_quantizers.inference.narrowing import as_packed, narrow_weight
from qbench_quantizers.layers.blocks import loaded
from qbench_quantizers.layers.mapped import ALIGNMENT, MappedFile
from qbench_quantizers.layers.passes import together
from qbench_quantizers.modules import float_class
from qbench_quantizers.packed import linear

Frame = dict[str, torch.Tensor]


def write_frame(file: IO[bytes], frame: Frame) -> None:
    """Writes a line of JSON, then the tensors' own memory: a head is too large to copy."""
    header = {name: [dtype_name(part.dtype), list(part.shape)] for name, part in frame.items()}
    line = json.dumps(header).encode()
    file.write(line + b" " * (-(len(line) + 1) % ALIGNMENT) + b"\n")  # so that a head can be used where it lies
    for part in frame.values():
        file.write(_memory(part.detach().cpu().contiguous()))


def read_frames(file: IO[bytes]) -> Iterator[Frame]:
    file.seek(0)
    while header := file.readline():
        layouts = json.loads(header).items()
        frame = {name: torch.empty(shape, dtype=getattr(torch, dtype)) for name, (dtype, shape) in layouts}
        for part in frame.values():
            if cast(BufferedIOBase, file).readinto(_memory(part)) != part.nbytes:
                raise QbenchError("the baseline's stored logits were cut short during the run. Run again.")
        yield frame


def _memory(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def float_head(model: Any) -> Frame | None:
    """The parameters of a head that is not quantized. A weight that is held in 16 bits stays so."""
    head = model.get_output_embeddings()
    if head is None or not issubclass(float_class(head), torch.nn.Linear):
        return None
    frame = {name: loaded(parameter).detach() for name, parameter in head.named_parameters(recurse=False)}
    return frame if (weight := narrow_weight(head)) is None else frame | {"weight": weight}


def read_head(path: Path, device: torch.device) -> Frame | None:
    """A head that `write_frame` stored. On a CPU it stays in its file."""
    with path.open("rb") as file:
        layouts, offset = json.loads(file.readline()), file.tell()
    head, mapped = {}, MappedFile(path)
    for name, (dtype, shape) in layouts.items():
        head[name] = mapped.tensor(offset, getattr(torch, dtype), shape).to(device, copy=offset % ALIGNMENT > 0)
        offset += head[name].nbytes
    return head or None


def window_logits(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """[1, positions] -> [1, positions, vocabulary]"""
    logits: torch.Tensor = model(input_ids=ids, use_cache=False).logits
    return logits


def window_slices(model: Any, ids: torch.Tensor, first: int) -> Iterator[Slice]:
    """The logits from position `first` on."""
    return logit_slices(model, ids, torch.arange(ids.shape[1], device=ids.device)[None] >= first)


def sequence_logits(model: Any, ids: Sequence[int], first: int) -> Iterator[torch.Tensor]:
    """One sequence's logits from position `first` on, as [positions, vocabulary] slices."""
    for part in window_slices(model, torch.tensor([ids], device=model.device), first):
        yield part.logits[0]
        del part  # or its logits would outlive the next slice's


def all_slices(
    model: Any, windows: Iterable[Sequence[int]], starts: Iterable[int]
) -> Iterator[tuple[torch.Tensor, Slice]]:
    """The slices of every window, each with its ids. In a split model, many windows pass each block together."""

    def begin(window: Sequence[int], first: int) -> tuple[torch.Tensor, list[Slice], Iterator[Slice]]:
        slices = window_slices(model, ids := torch.tensor([window], device=model.device), first)
        return ids, [next(slices)], slices

    for ids, begun, rest in together(model, (partial(begin, *one) for one in zip(windows, starts, strict=True))):
        yield ids, begun.pop()
        for part in rest:
            yield ids, part
            del part


def recorded_slices(
    model: Any, windows: Iterable[Sequence[int]], starts: Iterable[int]
) -> Iterator[tuple[Frame, torch.Tensor]]:
    """For each slice of the float model's logits: what to store, and the logits."""
    for ids, part in all_slices(model, windows, starts):
        yield record(model, part, ids), part.logits[0]
        del part


def replayed(file: IO[bytes], model: Any, head_path: Path | None, options: LoadOptions, token: int) -> Iterator[Any]:
    """The baseline's slices of logits. With no `model`, its hidden states go through the checkpoint's head."""
    head = dtype = None
    for frame in read_frames(file):
        if "hidden" in frame and model is None:
            from qbench.backends.torch.loading.splitting import load_for_head  # it imports transformers

            model = load_for_head(options)
            dtype = model.dtype  # the baseline may have run on a GPU, in a narrower one
        if "hidden" in frame:
            head = head or (float_head(model) if head_path is None else read_head(head_path, model.device))
            frame["hidden"] = frame["hidden"].to(dtype or frame["hidden"].dtype)
        yield replay(model, head, frame, torch.tensor([[token]], device=model.device if model else None))[0]
        del frame


def record(model: Any, part: Slice, ids: torch.Tensor) -> Frame:
    """The frame to store for one slice of the float model's window."""
    head = float_head(model)
    if head is not None and part.hidden is not None:
        frame = {"hidden": part.hidden.contiguous()}
        with suppress(RuntimeError):  # the model reshapes its logits by the length of its input
            if torch.equal(replay(model, head, frame, ids), part.logits):
                return frame
    return {"logits": part.logits}


def replay(model: Any, head: Frame | None, frame: Frame, ids: torch.Tensor) -> torch.Tensor:
    """The baseline's logits from a stored frame. `model` is any copy of it, packed or not."""
    if "logits" in frame:
        return frame["logits"].to(ids.device)
    assert head is not None
    weight, hidden = head["weight"], frame["hidden"].to(head["weight"].device)
    if weight.dtype == hidden.dtype:
        raw = torch.nn.functional.linear(hidden, weight, head.get("bias"))
    else:
        raw = linear(hidden, as_packed(weight), head.get("bias"))
    # Gemma 2, Cohere and Granite transform the head's output. Running one token with that output swapped for the
    # baseline's makes the model apply its own transform.
    with model.get_output_embeddings().register_forward_hook(lambda *_: raw.to(ids.device)):
        return head_logits(model, ids)
