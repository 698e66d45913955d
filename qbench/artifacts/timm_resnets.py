"""timm's plain ResNets in transformers' class, since timm needs torchvision, which not every build of torch has."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import ResNetConfig, ResNetForImageClassification

from qbench_kernels.errors import QbenchError
from qbench_quantizers.checkpoint.tensors import float_tensors

_DEPTHS = {
    "resnet18": (2, 2, 2, 2),
    "resnet34": (3, 4, 6, 3),
    "resnet50": (3, 4, 6, 3),
    "resnet101": (3, 4, 23, 3),
    "resnet152": (3, 8, 36, 3),
}
_RENAMES: dict[str, Any] = {
    r"^conv1\.": "resnet.embedder.embedder.convolution.",
    r"^bn1\.": "resnet.embedder.embedder.normalization.",
    r"^layer(\d)\.": lambda found: f"resnet.encoder.stages.{int(found[1]) - 1}.layers.",
    r"\.conv(\d)\.": lambda found: f".layer.{int(found[1]) - 1}.convolution.",
    r"\.bn(\d)\.": lambda found: f".layer.{int(found[1]) - 1}.normalization.",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
    r"^fc\.": "classifier.1.",
}


def timm_config(folder: Path) -> dict[str, Any] | None:
    """None unless timm wrote the folder."""
    with suppress(OSError, ValueError, TypeError):
        config = dict(json.loads((folder / "config.json").read_bytes()))
        return config if "pretrained_cfg" in config and "model_type" not in config else None
    return None


def build(config: dict[str, Any]) -> Any:
    name = config.get("architecture")
    if name not in _DEPTHS or config.get("model_args"):
        raise QbenchError(
            f"it is timm's {name}, and of timm's models only the plain {', '.join(_DEPTHS)} load by name. "
            'Build it in a function of your own, and write path = "module:function".'
        )
    is_basic = name in ("resnet18", "resnet34")
    kind, widths = ("basic", [64, 128, 256, 512]) if is_basic else ("bottleneck", [256, 512, 1024, 2048])
    sizes = {"depths": list(_DEPTHS[name]), "hidden_sizes": widths, "num_labels": config.get("num_classes", 1000)}
    return ResNetForImageClassification(ResNetConfig(layer_type=kind, **sizes))


def load(folder: Path, config: dict[str, Any]) -> Any:
    model, weights = build(config), dict[str, torch.Tensor]()
    float_tensors(folder)  # refuses quantized codes
    try:
        for name, tensor in load_file(folder / "model.safetensors").items():
            for old, new in _RENAMES.items():
                name = re.sub(old, new, name)
            weights[name] = tensor
        model.load_state_dict(weights)
    except Exception as error:  # safetensors has its own
        raise QbenchError(f"the weights cannot be loaded: {' '.join(str(error).split())[:200]}") from None
    return model
