"""Chooses the one runtime in which all of a comparison's GGUF files are scored, so that they are alike."""

import re
from typing import TYPE_CHECKING, NamedTuple

from qbench.artifacts.gguf_listing import ListedFile
from qbench.artifacts.models import ModelRef, fetcher
from qbench.backends.registry import get_backend
from qbench.data.sources import data_roots
from qbench.execute.identity import code_fingerprint
from qbench.protocols.inputs import DataAccess
from qbench.standalone.models import load_options, start_worker
from qbench.store.cache import Cache, digest
from qbench.store.results import LLAMA_CPP, TORCH
from qbench.workers.calls import LazyModule
from qbench_quantizers.checkpoint.files import CONFIG, read_table
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.gguf.container.file_types import is_supported
from qbench_quantizers.gguf.container.tensors import ggml_name
from qbench_quantizers.gguf.conversion.families import family_of

if TYPE_CHECKING:
    from qbench.backends.torch import preflight
else:
    preflight = LazyModule("qbench.backends.torch.preflight")

# A matrix of these types usually has a scale in a tensor of its own.
_SCALED_TYPES = re.compile(r"(?<![a-z0-9])(nvfp4|f8_e4m3)(?![a-z0-9])")


class Choice(NamedTuple):
    runtime: str
    why: str  # a clause that follows its name


def choose_runtime(
    asked: str | None, model: ModelRef, files: list[ListedFile], kv_cache: str | None, trust_remote_code: bool
) -> Choice:
    """torch, which decodes a file exactly, unless something needs llama.cpp."""
    if asked is not None:
        with at("--runtime"):
            get_backend(asked := asked.strip().lower()).build()
            if model.backend not in (TORCH, asked):
                raise QbenchError(f'"{model.name}" runs only in {model.backend}. Drop this, or name its checkpoint.')
        if kv_cache and files and asked == TORCH:
            raise QbenchError(f"--kv-cache: a GGUF file takes one only in {LLAMA_CPP}. Drop this, or --runtime.")
        return Choice(asked, "as asked")
    if model.backend != TORCH:
        return Choice(model.backend, "which runs the reference")
    if kv_cache:
        return Choice(LLAMA_CPP, "for its KV cache")
    if files and not _torch_takes_files(model, trust_remote_code):
        return Choice(LLAMA_CPP, "because torch cannot load GGUF files into this model")
    if lack := files and _what_torch_lacks(model, files, trust_remote_code):
        try:
            get_backend(LLAMA_CPP).build()
        except QbenchError as error:
            return Choice(TORCH, f"though {lack}. {str(error).rstrip('.')}")
        return Choice(LLAMA_CPP, f"because {lack}")
    return Choice(TORCH, f"which decodes them exactly. --runtime {LLAMA_CPP} adds that runtime's own rounding")


def _what_torch_lacks(model: ModelRef, files: list[ListedFile], trust_remote_code: bool) -> str | None:
    if found := next(((type, file) for file in files for type in sorted(file.types) if not is_supported(type)), None):
        return f"torch cannot read the {ggml_name(found[0])} of {found[1].stem}"
    family = family_of(read_table(fetcher(model, trust_remote_code)(False) / CONFIG).get("model_type"))
    for file in () if family.scales_matrices else files:
        # Before a download, only a file's name tells of its types.
        if scaled := _SCALED_TYPES.search(file.stem.lower() if file.repository else " ".join(sorted(file.types))):
            return f"torch cannot apply the scales of {scaled[0].upper()} in this model, as {file.stem} may need"
    return (
        "torch cannot load files that lack the last tokens, as many of this model do"
        if family.may_lose_tokens
        else None
    )


def _torch_takes_files(model: ModelRef, trust_remote_code: bool) -> bool:
    """Asking a worker takes seconds, so its answer is kept."""
    cache = Cache()
    options = load_options(model, DataAccess(data_roots(None, None), cache.datasets, {}), trust_remote_code, False)

    def ask() -> bool:
        with start_worker(model) as worker:
            return worker.call(preflight.why_no_gguf, options) is None

    config = cache.file_digest(options.folder / CONFIG)
    return bool(cache.remember(digest("takes GGUF files", config, trust_remote_code, code_fingerprint(cache)), ask))
