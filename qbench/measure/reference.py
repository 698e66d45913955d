"""The baseline's logits, stored losslessly and over the whole vocabulary.

The input of the output head is some 65 times smaller than the logits, so it is stored in their place wherever
replaying the head gives the very same logits. That is checked for every window, and the logits are stored otherwise.
"""

from collections.abc import Iterator
from typing import IO, Any

import torch
from safetensors.torch import load, save

Frame = dict[str, torch.Tensor]


def write_frame(file: IO[bytes], frame: Frame) -> None:
    data = save({name: tensor.detach().cpu().contiguous() for name, tensor in frame.items()})
    file.write(len(data).to_bytes(8, "little"))
    file.write(data)


def read_frames(file: IO[bytes]) -> Iterator[Frame]:
    file.seek(0)
    while size := int.from_bytes(file.read(8), "little"):
        yield load(file.read(size))


def float_head(model: Any) -> Frame | None:
    head = model.get_output_embeddings()
    if not isinstance(head, torch.nn.Linear):
        return None
    return {name: parameter.detach() for name, parameter in head.named_parameters(recurse=False)}


def window_logits(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """[1, positions] -> [1, positions, vocabulary]"""
    logits: torch.Tensor = model(input_ids=ids, use_cache=False).logits
    return logits


def record(model: Any, ids: torch.Tensor) -> tuple[Frame, torch.Tensor]:
    """Runs the float model on one window. Returns what to store, and the logits."""
    head, inputs = float_head(model), []
    if head is None:
        logits = window_logits(model, ids)
        return {"logits": logits}, logits
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: inputs.extend(args)):
        logits = window_logits(model, ids)
    if len(inputs) == 1:
        frame = {"hidden": inputs[0].contiguous()}
        try:
            if torch.equal(replay(model, head, frame, ids), logits):
                return frame, logits
        except RuntimeError:  # the model reshapes its logits by the length of its input
            pass
    return {"logits": logits}, logits


def replay(model: Any, head: Frame | None, frame: Frame, ids: torch.Tensor) -> torch.Tensor:
    """The baseline's logits from a stored frame. `model` is any copy of it, packed or not."""
    if "logits" in frame:
        return frame["logits"].to(ids.device)
    assert head is not None
    raw = torch.nn.functional.linear(frame["hidden"].to(ids.device), head["weight"], head.get("bias"))
    # Gemma 2, Cohere and Granite transform the head's output. Running one token with that output swapped for the
    # baseline's makes the model apply its own transform.
    with model.get_output_embeddings().register_forward_hook(lambda *_: raw):
        return window_logits(model, ids[:, :1])
