"""The check of a GGUF file's tokenizer, stop tokens and chat template, which no figure of its weights would show."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

from qbench.backends.torch.loading import checkpoints
from qbench.protocols.inputs import MetadataReport
from qbench.runtimes.llama_tokenizer import tokenize
from qbench_kernels.errors import QbenchError
from qbench_quantizers.checkpoint.sources import source_folders
from qbench_quantizers.checkpoint.tokenizer import as_defined
from qbench_quantizers.gguf.container.header import open_model
from qbench_quantizers.gguf.tokenizer.metadata_check import METADATA_REMEDY, check_metadata
from qbench_quantizers.gguf.tokenizer.rules import generation_stops


def compare_with_checkpoint(
    file: Path, folder: Path, trust_remote_code: bool, any_pre_tokenizer: bool = False
) -> MetadataReport:
    try:
        tokenizer = checkpoints.load_tokenizer(folder, trust_remote_code, "the file")
    except QbenchError:  # a suite that measures only size and speed needs none
        tokenizer = None
    config = checkpoints.load_config(folder, trust_remote_code)
    return _compare(file, tokenizer, config, generation_stops(folder), any_pre_tokenizer)


def compare_with_model(file: Path, model: Any, tokenizer: Any) -> MetadataReport:
    name = getattr(tokenizer, "name_or_path", "")
    folders = [Path(name), *(source_folders(model) if name == model.config.name_or_path else ())] if name else []
    return _compare(file, as_defined(tokenizer, folders), model.config, model.generation_config.eos_token_id)


def _compare(
    file: Path, tokenizer: Any, config: Any, generation: object, any_pre_tokenizer: bool = False
) -> MetadataReport:
    if not hasattr(tokenizer, "get_vocab"):
        return MetadataReport(None, ["the model has no tokenizer that loads, so the file's metadata is not checked"])
    stored, text = open_model(file, any_type=True), copy.copy(config.get_text_config())
    text.eos_token_id = getattr(config, "eos_token_id", None) or getattr(text, "eos_token_id", None)
    if embedding := stored.tensors.get("token_embd.weight"):  # a converter may drop rows that no text is cut into
        text.vocab_size = min(text.vocab_size, embedding.rows)
    llama = partial(tokenize, file)
    faults, notices = check_metadata(stored.metadata, tokenizer, text, generation, llama, any_pre_tokenizer)
    failure = f"the GGUF file's metadata disagrees with the model: {'; '.join(faults)}. {METADATA_REMEDY}"
    return MetadataReport(failure if faults else None, notices)
