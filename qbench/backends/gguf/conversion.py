"""Makes the GGUF files that an outside runtime runs, in a worker. Each returns what the cache keeps beside its file."""

import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

from qbench.backends.torch import importance
from qbench.backends.torch.loading import checkpoints as loading
from qbench.backends.torch.loading import dtypes
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.atomic import atomic_file
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.gguf.container.importance import write_imatrix
from qbench_quantizers.gguf.conversion import architectures
from qbench_quantizers.gguf.conversion.convert import check_convertible, convert
from qbench_quantizers.gguf.quantizing.quantize import quantize_file
from qbench_quantizers.planning.methods.choice import method_applies
from qbench_quantizers.planning.scheme import Scheme

_NO_TOKENIZER = "The tokenizer has no GGUF form, so the file and its size leave it out."


def lossless_type(folder: Path) -> str:
    dtype = dtypes.checkpoint_dtype(folder)
    return {torch.float16: "f16", torch.bfloat16: "bf16"}.get(dtype, "f32")


def convert_checkpoint(folder: Path, out: Path, type: str) -> dict[str, Any]:
    """With its tokenizer where that has a GGUF form, since the file's size is reported. The runtime needs none."""
    with atomic_file(out) as scratch:
        write = partial(convert, folder, scratch, type, partial=True, name="model")
        try:
            check_convertible(folder)
        except QbenchError:  # any other cause than the tokenizer comes again
            return {"notices": [*write(tokenizer=False).notices, _NO_TOKENIZER]}
        return {"notices": list(write().notices)}


def quantize_mix(folder: Path, source: Path, out: Path, scheme: Scheme, calibrated: Path | None) -> dict[str, Any]:
    assert scheme.mix is not None
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        imatrix = None if calibrated is None else _as_imatrix(folder, scheme, calibrated, Path(scratch, "imatrix.gguf"))
        start = time.perf_counter()
        quantize_file(source, out, scheme.mix, imatrix=imatrix, threads=torch.get_num_threads(), effort=scheme.effort)
        return {"seconds": time.perf_counter() - start}


def _as_imatrix(folder: Path, scheme: Scheme, calibrated: Path, path: Path) -> Path:
    """For the weights that the method steers in torch, so that the blocks are the same in both."""
    model, squares = loading.load_skeleton(folder, None, False), importance.read(calibrated)
    tensors = {mapping.parameter: mapping.tensor for mapping in architectures.tensor_mappings(model)}
    steered = (
        entry.name for entry in plan_model(model, scheme).entries if method_applies(entry, scheme.method, scheme.mix)
    )
    write_imatrix(path, {tensors[name]: squares[name] for name in steered}, datasets=[], chunk_count=0, chunk_size=0)
    return path
