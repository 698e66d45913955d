"""Checkpoints and GGUF files that auto-round writes, in a process of its own: importing it patches transformers.

QBENCH_AUTO_ROUND names a folder made by
`pip install --no-deps --target FOLDER --requirement tests/support/auto_round.txt`.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def _run(scratch, *arguments):
    import pytest

    folder = os.environ.get("QBENCH_AUTO_ROUND")
    if not folder or not Path(folder, "auto_round").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("QBENCH_AUTO_ROUND does not name auto-round")
    done = subprocess.run(
        [sys.executable, __file__, *map(str, arguments)],
        cwd=scratch,
        env=os.environ | {"PYTHONPATH": str(Path(folder).absolute()), "TORCHDYNAMO_DISABLE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-4000:]


def peer_tuned(checkpoint, windows, settings, scratch):
    """The file or folder that auto-round writes after it has tuned on `windows`, which is [count, tokens]."""
    save_file({"ids": windows.contiguous()}, Path(scratch, "windows.safetensors"))
    _run(scratch, "tune", checkpoint, json.dumps(settings))
    return (
        next(Path(scratch, "tuned").rglob("*.gguf"), None) or next(Path(scratch, "tuned").rglob("config.json")).parent
    )


def peer_checkpoints(checkpoint, variants, scratch):
    """For each variant, which is auto-round's settings and its `format`: the folder, and its layers' weights."""
    _run(scratch, "round", checkpoint, json.dumps(variants))
    return {
        name: (next(Path(scratch, name).rglob("config.json")).parent, load_file(Path(scratch, f"{name}.safetensors")))
        for name in variants
    }


def _weight(layer):
    """What the library's own layer multiplies by."""
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm

    if isinstance(layer, WQLinear_GEMM):
        return dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), layer.w_bit, layer.group_size).T
    layer.scales, layer.bias = layer.scales.float(), None
    if hasattr(layer, "g_idx"):  # its groups are in order, and with a g_idx its forward handles only square layers
        del layer.g_idx
    return layer(torch.eye(layer.infeatures)).T


def _tune(checkpoint, settings):
    from auto_round import AutoRound

    settings, windows = json.loads(settings), load_file("windows.safetensors")["ids"]
    format, data = settings.pop("format"), {"nsamples": len(windows), "seqlen": windows.shape[1]}
    tuner = AutoRound(checkpoint, dataset=list(windows.split(1)), device_map="cpu", **data, **settings)
    tuner.quantize_and_save("tuned", format=format)


def _round(checkpoint, variants):
    from auto_round import AutoRound
    from transformers import AutoModelForCausalLM, ByT5Tokenizer

    for name, settings in json.loads(variants).items():
        format, model = settings.pop("format"), AutoModelForCausalLM.from_pretrained(checkpoint)
        quick = {"iters": 0, "disable_opt_rtn": True, "low_cpu_mem_usage": False, "device_map": "cpu"}
        model, _ = AutoRound(model, ByT5Tokenizer(), **quick, **settings).quantize_and_save(name, format=format)
        layers = {f"{path}.weight": layer for path, layer in model.named_modules() if hasattr(layer, "qweight")}
        save_file({path: _weight(layer).contiguous() for path, layer in layers.items()}, f"{name}.safetensors")


if __name__ == "__main__":
    {"round": _round, "tune": _tune}[sys.argv[1]](*sys.argv[2:])
