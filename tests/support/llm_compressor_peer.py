"""llm-compressor's GPTQ, in a process of its own: it pins other versions of packages that the tests import.

QBENCH_LLM_COMPRESSOR names a folder made by
`pip install --no-deps --target FOLDER --requirement tests/support/llm_compressor.txt`.
"""

import os
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def peer_gptq(checkpoint, windows, scratch):
    """The weights that `int4` with GPTQ's default settings stands for, by name. `windows` is [count, tokens]."""
    import pytest

    folder = os.environ.get("QBENCH_LLM_COMPRESSOR")
    if not folder or not Path(folder, "llmcompressor").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("QBENCH_LLM_COMPRESSOR does not name llm-compressor")
    given, found = Path(scratch, "windows.safetensors"), Path(scratch, "weights.safetensors")
    save_file({"ids": windows.contiguous()}, given)
    done = subprocess.run(
        [sys.executable, __file__, str(checkpoint), given, found],
        cwd=scratch,
        env=os.environ | {"PYTHONPATH": str(Path(folder).absolute()), "TORCHDYNAMO_DISABLE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return load_file(found)


def _main(checkpoint, given, found):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from transformers import AutoModelForCausalLM, ByT5Tokenizer

    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    weights = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 32}
    recipe = GPTQModifier(
        config_groups={"all": {"targets": ["Linear"], "weights": weights}},
        ignore=["lm_head"],
        dampening_frac=0.01,
        actorder="static",
    )
    rows = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in load_file(given)["ids"]]
    # It asks for a tokenizer even when it is given ids. This one needs no files.
    oneshot(model=model, processor=ByT5Tokenizer(), dataset=torch.utils.data.DataLoader(rows), recipe=recipe)
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "weight_scale")}
    save_file({f"{name}.weight": layer.weight.detach().contiguous() for name, layer in layers.items()}, found)


if __name__ == "__main__":
    _main(*sys.argv[1:])
