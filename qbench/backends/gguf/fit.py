"""Whether a GGUF file holds the same model as the reference, so that the two can be compared."""

import math
import re
from collections.abc import Iterable
from typing import Any

from qbench.backends.torch.loading import checkpoints
from qbench.protocols.inputs import LoadOptions, MetadataReport
from qbench.runtimes.llama_tokenizer import FileTokenizer
from qbench_kernels.errors import QbenchError
from qbench_quantizers.checkpoint.special_tokens import added_tokens
from qbench_quantizers.gguf.container.file_types import is_supported
from qbench_quantizers.gguf.container.header import GgufFile
from qbench_quantizers.gguf.container.tensors import ggml_name
from qbench_quantizers.gguf.conversion import architectures
from qbench_quantizers.gguf.conversion.hyperparameters import hyperparameters
from qbench_quantizers.gguf.tokenizer.metadata_check import METADATA_REMEDY, PROBES, parting, quoted
from qbench_quantizers.gguf.tokenizer.rules import OTHER_PRE_TOKENIZER, names_pre_tokenizer
from qbench_quantizers.plan import Plan
from qbench_quantizers.planning.roles import Role, split_at_layer

_TOKENS, _EMBEDDING = "tokenizer.ggml.tokens", "token_embd.weight"
_PRE = "tokenizer.ggml.pre"
_CUTTING = (_PRE, *(f"tokenizer.ggml.{key}" for key in ("model", "merges", "scores", "add_space_prefix")))
_MERGED = (".attn_qkv.weight", ".ffn_gate_up_exps.weight")  # as options of llama.cpp's converter write them
_REMEDY = "Name the model that the file was made from."
_SPACE_OR_BYTE = re.compile(r"\s*|<0x[0-9A-F]{2}>")
_SAME_LAYERS = 0.05  # of their parameters. A converter may drop a few, or store some twice


def architecture(file: GgufFile) -> str:
    if not isinstance(name := file.metadata.get("general.architecture"), str):
        raise QbenchError(f"{file.path.name} names no architecture, so it is not a model. Name a model's file.")
    return name


def setting(file: GgufFile, key: str) -> int | None:
    """One of the architecture's counts, such as "context_length"."""
    value = file.metadata.get(f"{architecture(file)}.{key}")
    return value if type(value) is int and value > 0 else None


def vocabulary_size(file: GgufFile) -> int:
    if _TOKENS in file.metadata:
        return file.metadata.raw[_TOKENS].count
    if _EMBEDDING not in file.tensors:
        raise QbenchError(f"{file.path.name} has no vocabulary, so it is no language model. Name a model's file.")
    return file.tensors[_EMBEDDING].rows


def layer_count(file: GgufFile) -> int:
    """Without the layers that only draft further tokens, which an uploader may leave out."""
    return (setting(file, "block_count") or 0) - (setting(file, "nextn_predict_layers") or 0)


def check_against_file(file: GgufFile, reference: GgufFile) -> list[str]:
    """Refuses another architecture, vocabulary or shape. Returns a notice if other settings differ.

    The tensors' names may differ: a converter may merge matrices, or store a tied head apart.
    """
    _require_same("architecture", quoted(architecture(file)), quoted(architecture(reference)))
    _require_same("number of tokens", vocabulary_size(file), vocabulary_size(reference))
    _require_same("number of layers", layer_count(file), layer_count(reference))
    for name in filter(reference.tensors.__contains__, file.tensors):
        own, theirs = ([size for size in one.tensors[name].shape if size != 1] for one in (file, reference))
        _require_same(f"shape of {name}", own, theirs)
    if _TOKENS in file.metadata and _TOKENS in reference.metadata and _differing(file, reference, [_TOKENS]):
        pairs = enumerate(zip(file.metadata[_TOKENS], reference.metadata[_TOKENS], strict=True))
        for id, (token, expected) in pairs:
            _require_same_token(id, token, expected)
    keys = (key for key in reference.metadata if key.startswith(f"{architecture(file)}.") and key in file.metadata)
    changed = [key for key in _differing(file, reference, keys) if not key.endswith(("block_count", "predict_layers"))]
    changes = ", ".join(f"{key} is {file.metadata[key]}, not {reference.metadata[key]}"[:120] for key in changed[:3])
    return [f"The file's settings differ from the reference's, so its figures show that too: {changes}."] * bool(
        changes
    )


def why_unmatched(file: GgufFile, options: LoadOptions) -> str | None:
    """Why qbench cannot put the file's tensors in the place of the checkpoint's. None if it can, should they fit."""
    model = checkpoints.load_skeleton(options.folder, "float32", options.trust_remote_code)
    try:
        mappings = architectures.by_parameter(model)
        hyperparameters(model.config)
    except QbenchError:
        return f'qbench cannot match a GGUF file\'s tensors with those of this "{model.config.model_type}" checkpoint'
    if other := next((one for one in file.tensors.values() if not is_supported(one.type)), None):
        return f"qbench's kernels cannot decode {ggml_name(other.type)}, the type of {other.name}"
    own = {one.tensor for parts in mappings.values() for one in parts}
    if merged := next((name for name in file.tensors if name.endswith(_MERGED) and name not in own), None):
        return f"{merged} merges matrices that the checkpoint has apart"
    for parts in mappings.values():
        if len({file.tensors[one.tensor].type for one in parts if one.tensor in file.tensors}) > 1:
            return f"{parts[0].tensor} and {parts[1].tensor} differ in type, and the checkpoint has them as one"
    is_cut = _EMBEDDING in file.tensors and file.tensors[_EMBEDDING].rows < model.config.get_text_config().vocab_size
    return "the file has fewer tokens than the checkpoint" if is_cut else None


def check_against_checkpoint(file: GgufFile, config: Any, plan: Plan, tokenizer: Any) -> list[str]:
    """The same for a checkpoint whose tensors qbench cannot match with the file's by name.

    A file may leave out the last rows of the vocabulary, if no text is cut into them. Gemma 3's do.
    """
    text, size = config.get_text_config(), vocabulary_size(file)
    is_cut = size < text.vocab_size and (tokenizer is None or tokenizer.vocab_size <= size)
    _require_same("number of tokens", size, size if is_cut else text.vocab_size)
    if getattr(tokenizer, "is_fast", False) and _TOKENS in file.metadata:  # others spell tokens in ways of their own
        _check_tokens(file.metadata[_TOKENS], tokenizer)
    if (width := setting(file, "embedding_length")) and hasattr(text, "hidden_size"):
        _require_same("width", width, text.hidden_size)
    places = ((split_at_layer(name), one.numel) for name, one in file.tensors.items() if name.startswith("blk."))
    own = sum(numel for place, numel in places if place and place[1] < layer_count(file))
    theirs = sum(entry.numel for entry in plan.entries if entry.layer is not None and entry.role != Role.TOWER)
    if layer_count(file) != getattr(text, "num_hidden_layers", layer_count(file)):
        _require_same("number of layers", layer_count(file), text.num_hidden_layers)
    if theirs and not math.isclose(own, theirs, rel_tol=_SAME_LAYERS):
        _require_same("number of parameters in layers", f"{own:,}", f"{theirs:,}")
    return [
        f"The file leaves out the last {text.vocab_size - size:,} of the model's {text.vocab_size:,} tokens, which no "
        "text is cut into. KL compares the two over the others."
    ] * is_cut


def _check_tokens(tokens: list[str], tokenizer: Any) -> None:
    """Converters respell added tokens, spaces and bytes, which the check of the metadata looks into."""
    added = tokenizer.added_tokens_decoder
    for token, id in sorted(tokenizer.get_vocab().items(), key=lambda pair: pair[1]):
        if id < len(tokens) and id not in added and not _SPACE_OR_BYTE.fullmatch(tokens[id]):
            _require_same_token(id, tokens[id], token)


def _require_same_token(id: int, own: str, theirs: str) -> None:
    if own != theirs:
        raise QbenchError(
            f"the file's vocabulary is not the reference's: token {id} is {quoted(str(own))}, and the reference's is "
            f"{quoted(str(theirs))}. {_REMEDY}"
        )


def compare_tokenizers(file: GgufFile, reference: GgufFile, any_pre_tokenizer: bool) -> MetadataReport:
    """Whether llama.cpp would cut text, chat and stop with the file as it does with the reference."""
    keys = {key for one in (file, reference) for key in one.metadata if key.startswith("tokenizer.")}
    if _TOKENS not in reference.metadata or not _differing(file, reference, keys):
        return MetadataReport(None, [])
    faults, notices = [] if _TOKENS in file.metadata else ["it has no tokenizer"], list[str]()
    if not faults:
        own, theirs = FileTokenizer(file.path), FileTokenizer(reference.path)

        def names(ids: Iterable[int]) -> str:
            return "|".join(theirs.convert_ids_to_tokens(ids)) or "nothing"

        cuts = ([names(one.encode(probe, False)) for one in (own, theirs)] for probe in PROBES)
        if cut := next((pair for pair in cuts if pair[0] != pair[1]), None):
            words = "it cuts text as {}, and the reference as {}".format(*parting(*cut))
            is_allowed = any_pre_tokenizer and names_pre_tokenizer(file.metadata.get(_PRE))
            if is_allowed and _differing(file, reference, _CUTTING) == [_PRE]:
                notices.append(f"{OTHER_PRE_TOKENIZER}: {words}.")
            else:
                faults.append(words)
        if missing := [id for id in theirs.stop_ids if id not in own.stop_ids]:
            faults.append(f"it runs past {quoted(names(missing))}, where the reference stops")
        if (before := added_tokens(own).before) != (expected := added_tokens(theirs).before):
            words = f"the file puts {names(before)} before a text, and the reference puts {names(expected)}"
            (faults if expected else notices).append(words)
        if theirs.chat_template and not own.chat_template:
            faults.append("it has no chat template, and the reference has one")
        elif own.chat_template != theirs.chat_template:
            notices.append("the file's chat template differs from the reference's, which is the one that was used")
    failure = f"the GGUF file's metadata disagrees with the reference's: {'; '.join(faults)}. {METADATA_REMEDY}"
    return MetadataReport(failure if faults else None, notices)


def _differing(file: GgufFile, reference: GgufFile, keys: Iterable[str]) -> list[str]:
    def stored(one: GgufFile, key: str) -> bytes | None:
        return bytes(one.metadata.raw[key].raw) if key in one.metadata else None

    return [key for key in keys if stored(file, key) != stored(reference, key)]


def _require_same(what: str, own: object, theirs: object) -> None:
    if own != theirs:
        raise QbenchError(f"the file's {what} is {own}, and the reference's is {theirs}. {_REMEDY}")
