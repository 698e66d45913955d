"""Where a `device_map` has put a model."""

from itertools import chain
from typing import Any

import torch


def devices_of(model: Any) -> list[torch.device]:
    """A weight that is offloaded is on the meta device between its uses."""
    return list(dict.fromkeys(tensor.device for tensor in chain(model.parameters(), model.buffers())))


def gpus_of(model: Any) -> list[torch.device]:
    return [device for device in devices_of(model) if device.type == "cuda"]


def is_spread(model: Any) -> bool:
    return len(devices_of(model)) > 1 or model.device.type == "meta"


def input_device(model: Any) -> torch.device:
    """`model.device` is its first weight's, which may be offloaded. Inputs are then moved for it."""
    return torch.device("cpu") if model.device.type == "meta" else torch.device(model.device)


def notices(model: Any) -> list[str]:
    if not is_spread(model):
        return []
    kinds = [device.type for device in devices_of(model)]
    if set(kinds) == {"cuda"}:
        return [f"The model is spread over {len(kinds)} GPUs, and its memory is the sum of their peaks."]
    return ["Part of the model is offloaded: its speed includes fetching that part, and its memory leaves it out."]
