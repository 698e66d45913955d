"""Tiny checkpoints, and the GGUF files made from them."""

import subprocess

import torch

from llama_cpp_reference import llama_program
from qbench_quantizers.gguf.conversion.convert import convert
from suite_files import language_model, save_checkpoint

# Wide enough for blocks of 256.
WIDE = {"hidden_size": 256, "intermediate_size": 256}


def uneven_model(architecture="llama", seed=0, **overrides):
    """Norms are random too: transformers starts them at one, which would hide two that changed places."""
    if architecture == "gpt2" and "hidden_size" in overrides:
        overrides |= {"n_embd": overrides.pop("hidden_size"), "n_inner": overrides.pop("intermediate_size")}
    model = language_model(architecture, seed, **overrides).requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.2 * torch.randn(parameter.shape, generator=generator)
    return model


def converted(folder, model, type="f32", bos="unused"):
    """Saves the model in folder/model, and returns the path of its file."""
    convert(save_checkpoint(folder / "model", model, bos), folder / f"{type}.gguf", type)
    return folder / f"{type}.gguf"


def run_llama(program, *arguments):
    done = subprocess.run([llama_program(program), *map(str, arguments)], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-1500:]


def llama_quantized(source, mix, *options):
    out = source.with_name(f"{mix}.gguf")
    run_llama("llama-quantize", *options, source, out, mix, 1)
    return out
