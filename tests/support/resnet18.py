"""timm's ResNet-18 in transformers' class, so that neither timm nor torchvision is needed, and the sample images."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from huggingface_hub import snapshot_download
from PIL import Image

from qbench.artifacts import timm_resnets


def resnet18():
    folder = Path(snapshot_download("timm/resnet18.a1_in1k", allow_patterns=["config.json", "model.safetensors"]))
    return timm_resnets.load(folder, timm_resnets.timm_config(folder)).eval()


def export_resnet18(path):
    names = {
        "input_names": ["pixel_values"],
        "output_names": ["logits"],
        "dynamic_axes": {"pixel_values": {0: "batch"}},
    }
    torch.onnx.export(resnet18(), (torch.zeros(1, 3, 224, 224),), path, dynamo=False, opset_version=17, **names)
    return path


def sample_images(data_folder):
    """The middle 224 x 224 of each, normalized, and the labels."""
    rows = pd.read_parquet(data_folder / "EliSchwartz/imagenet-sample-images/data/test.parquet")
    crops = []
    for picture in (Image.open(io.BytesIO(one["bytes"])).convert("RGB") for one in rows["image"]):
        left, top = ((side - 224) // 2 for side in picture.size)
        crops.append(np.asarray(picture.crop((left, top, left + 224, top + 224))))
    pixels = (np.stack(crops) / np.float32(255) - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2)), rows["label"].to_numpy()
