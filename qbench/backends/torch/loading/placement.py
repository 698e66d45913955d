"""Where a model's tensors are, and the memory of the GPUs that hold them."""

import json
from itertools import chain
from typing import Any

import torch


def device_map_on(device: torch.device, given: str | None) -> Any:
    """A model's `device_map`, from JSON. On the CPU, none: a strategy such as "auto" would take any GPU it finds."""
    device_map = json.loads(given or "null")
    return None if device.type == "cpu" and isinstance(device_map, str) else device_map


def devices_of(model: Any) -> list[torch.device]:
    return list(dict.fromkeys(tensor.device for tensor in chain(model.parameters(), model.buffers())))


def gpus_of(model: Any) -> list[torch.device]:
    return [device for device in devices_of(model) if device.type == "cuda"]


def is_spread(model: Any) -> bool:
    return len(devices_of(model)) > 1


def notices(model: Any, device: torch.device) -> list[str]:
    """Notices of how the placement bears on speed and memory. `device` is the run's."""
    lines = []
    if device.type != "cpu" and any(one.type == "cpu" for one in devices_of(model)):
        lines.append("device_map runs some of the model on the CPU. Its speed includes that part, and its memory not.")
    if (count := len(gpus_of(model))) > 1:
        lines.append(f"The model is spread over {count} GPUs, and its memory is the sum of their peaks.")
    return lines
