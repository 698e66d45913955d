"""Tiny checkpoints that llama.cpp's converter takes, and the converter itself.

It knows a byte-level tokenizer only by a hash of the real one's ids, so these have SentencePiece tokenizers.
For Qwen's it insists on byte-level BPE. A model with `GPT_NEOX_ROWS` tokens gets GPT-NeoX's, which comes with it.
$QBENCH_TEST_CONVERTER names the folder that `qbench gguf setup-converter --to` wrote.
"""

import functools
import json
import os
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges
from transformers.utils import sentencepiece_model_pb2_new as sentencepiece

from qbench.data.python_docs import evaluation_text
from qbench.runtimes.converter.installing import pinned_folder
from qbench.runtimes.converter.running import Converter
from qbench.store.cache import Cache
from qbench_quantizers.gguf.container.header import open_file

VOCABULARY, GPT_NEOX_ROWS = 512, 50432

_SPECIAL = ["<unk>", "<s>", "</s>", "<|endoftext|>"]  # llama.cpp looks the last up in Phi-3
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_BASE = {
    **{"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "initializer_range": 0.1},
    **{"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "max_position_embeddings": 128},
    **{"num_attention_heads": 4, "num_key_value_heads": 2},
}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 16}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1, "logits_scaling": 2.0}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}

CONFIGS = {
    "gemma2": _GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3_text": _GEMMA | {"num_hidden_layers": 6},  # the sixth is the first that sees the whole text
    "phi3": {"original_max_position_embeddings": 128},
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _EXPERTS,
    "mixtral": _EXPERTS,
    "qwen3_moe": {
        **{"head_dim": 32, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
        "norm_topk_prob": True,
    },
    # Only llama.cpp's converter writes this one. Its fourth layer is the first with ordinary attention.
    "qwen3_5_text": {
        **{"num_hidden_layers": 4, "head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 16},
        **{
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "vocab_size": GPT_NEOX_ROWS,
            "tie_word_embeddings": True,
        },
        **{"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1},
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
    },
}


def family_model(kind, seed=0, **overrides):
    """A model whose vectors are random too, which shows two that changed places. "gemma3" has a vision tower."""
    text = _BASE | CONFIGS.get("gemma3_text" if kind == "gemma3" else kind, {}) | overrides
    vision = _VISION | {"image_size": 16, "patch_size": 8}
    keys = {"text_config": text, "vision_config": vision, "mm_tokens_per_image": 4} if kind == "gemma3" else text
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **json.loads(json.dumps(keys))))
        for name, parameter in model.requires_grad_(False).named_parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
            elif name.endswith(("gate.weight", "router.weight")):  # or all experts tie
                parameter.normal_(0, 0.3)
    return model.eval()


@functools.cache
def _pieces():
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY - len(_SPECIAL + _BYTES), show_progress=False)
    trained.train_from_iterator(evaluation_text()[:20_000].split(), trainer)
    return [*_SPECIAL, *_BYTES, *json.loads(trained.to_str())["model"]["vocab"]]


def save_sentencepiece(folder, *, space_first=True, **options):
    """Saves one tokenizer as both tokenizer.json and tokenizer.model. Gemma's puts no space before a text."""
    ids = {text: id for id, text in enumerate(_pieces())}
    merges = generate_merges(ids, {text: -id for text, id in ids.items()})
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁")] * space_first + [normalizers.Replace(" ", "▁")]
    )
    undo = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(undo + [decoders.Strip(" ", 1)] * space_first)
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    named = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named, **options).save_pretrained(folder)

    proto = sentencepiece.ModelProto()
    proto.trainer_spec.model_type, proto.trainer_spec.byte_fallback = proto.trainer_spec.BPE, True
    for text, id in ids.items():
        kind = "UNKNOWN" if id == 0 else "CONTROL" if text in _SPECIAL else "BYTE" if text in _BYTES else "NORMAL"
        proto.pieces.add(piece=text, score=-id, type=kind)
    Path(folder, "tokenizer.model").write_bytes(proto.SerializeToString())


def save_gpt_neox(folder, **options):
    """Saves a real byte-level tokenizer of 50,277 tokens."""
    keys = open_file(converter_folder() / "models" / "ggml-vocab-gpt-neox.gguf").metadata
    tokens, merges = keys["tokenizer.ggml.tokens"][:50277], keys["tokenizer.ggml.merges"]
    ids = {text: id for id, text in enumerate(tokens[:50254])}
    tokenizer = Tokenizer(models.BPE(ids, [tuple(pair.split(" ")) for pair in merges]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[:2])
    tokenizer.add_tokens([" " * count for count in range(24, 1, -1)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=tokens[0], **options).save_pretrained(folder)


def family_checkpoint(folder, model, **tokenizer_options) -> Path:
    """Saves a model, or the `family_model` of a model_type, with its tokenizer."""
    model = family_model(model) if isinstance(model, str) else model
    model.save_pretrained(folder)
    if model.config.get_text_config().vocab_size == GPT_NEOX_ROWS:
        save_gpt_neox(folder, **tokenizer_options)
    else:
        save_sentencepiece(folder, space_first="gemma" not in model.config.model_type, **tokenizer_options)
    return Path(folder)


def converter_folder() -> Path:
    """Without it the calling test skips, or fails in CI."""
    if not (folder := os.environ.get("QBENCH_TEST_CONVERTER")) or not Path(folder).is_dir():
        reason = (
            "needs llama.cpp's converter: run `qbench gguf setup-converter --to DIR`, and set QBENCH_TEST_CONVERTER"
        )
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return Path(folder)


def set_up_converter():
    """Makes it the pinned copy in this test's cache."""
    (pinned := pinned_folder(Cache())).parent.mkdir(parents=True)
    pinned.symlink_to(converter_folder())


def by_converter(checkpoint, out, type="f32") -> Path:
    """The converter's file for a checkpoint. It takes some seconds to start."""
    Converter(converter_folder()).convert(Path(checkpoint), Path(out), type, "model", False)
    return Path(out)
