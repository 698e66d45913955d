"""Loads a checkpoint's tokenizer as its tokenizer.json defines it."""

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from qbench_quantizers.checkpoint.files import check_fetched, reading
from qbench_quantizers.checkpoint.models import refusal
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.compat.model_building import is_own_code

_PROBE = "It's  12345,\n\n    6 x\N{SUPERSCRIPT TWO}!\nHelloWorld"


def read_tokenizer(folder: Path, trust_remote_code: bool, remedy: str) -> tuple[Any, list[str]]:
    """The tokenizer, and a notice if transformers alone would split text differently.

    transformers rebuilds a tokenizer from its class, and so drops steps that the model was trained with, such as
    SmolLM's splitting of digits. `remedy` tells the user what to do about a tokenizer that is missing or unreadable.
    """
    from transformers import AutoTokenizer

    own = _definition(folder)
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # the tokenizers library raises a bare Exception
        for vocabulary in folder.glob("*.model"):
            check_fetched(vocabulary)
        raise refusal(error, f"its tokenizer cannot be loaded. {remedy}. The cause") from None
    # With no files to read, transformers makes up a tokenizer that holds only special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise QbenchError(f"it has no tokenizer. {remedy}.")
    if own is None or is_own_code(type(tokenizer)) or not hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer, []

    backend, probes = tokenizer.backend_tokenizer, [_PROBE, " " + _PROBE]
    before = tokenizer(probes, verbose=False)["input_ids"]
    for step in ("normalizer", "pre_tokenizer", "model", "decoder"):
        setattr(backend, step, getattr(own, step))
    # A translator's or a transcriber's special tokens name a language, which its class chooses.
    if own.post_processor is not None and not any(hasattr(tokenizer, key) for key in ("src_lang", "language")):
        backend.post_processor = own.post_processor
    notice = f"tokenizer.json is followed, and transformers' {type(tokenizer).__name__} splits some text differently"
    return tokenizer, [] if tokenizer(probes, verbose=False)["input_ids"] == before else [notice]


def as_defined(tokenizer: Any, folders: Iterable[Path]) -> Any:
    """Return a copy of a loaded tokenizer that splits words as the first tokenizer.json in these folders does."""
    own = next(filter(None, map(_definition, folders)), None) if hasattr(tokenizer, "backend_tokenizer") else None
    if own is None:
        return tokenizer
    backend = (tokenizer := copy.deepcopy(tokenizer)).backend_tokenizer
    backend.normalizer, backend.pre_tokenizer = own.normalizer, own.pre_tokenizer
    return tokenizer


def _definition(folder: Path) -> Any:
    from tokenizers import Tokenizer

    if not (path := folder / "tokenizer.json").is_file():
        return None
    with reading(path):
        return Tokenizer.from_file(str(path))
