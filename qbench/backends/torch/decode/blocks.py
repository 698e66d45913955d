"""Recognizes a decoder made of pre-norm blocks with rotary attention and a SwiGLU network, by its modules alone."""

from typing import Any

import torch
from torch import nn

from qbench_quantizers.inference.merging import runs_plainly

_BODY = {"embed_tokens", "layers", "norm", "rotary_emb"}
_BLOCK = {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}
_ATTENTION, _HEAD_NORMS = {"q_proj", "k_proj", "v_proj", "o_proj"}, {"q_norm", "k_norm"}
_NETWORK = {"gate_proj", "up_proj", "down_proj", "act_fn"}


class CannotFuseError(Exception):
    """The fused step cannot serve a model. The message says why, as a clause."""


def check_structure(model: Any) -> None:
    """Raises unless the decoder is made of pre-norm blocks with rotary attention and a SwiGLU network.

    Modules of this shape may still compute something else, which only a comparison of their results shows.
    """
    _require(model, "the model", {model.base_model_prefix, "lm_head"})
    body = model.base_model
    _require(body, "its decoder", _BODY)
    _require_norm(body.norm, model)
    for block in body.layers:
        _require(block, "a block", _BLOCK)
        _require(block.mlp, "a block's feed-forward network", _NETWORK)
        _require(block.mlp.act_fn, "its activation function", set())
        samples = torch.linspace(-4, 4, 9)
        if not torch.allclose(block.mlp.act_fn(samples.clone()), nn.functional.silu(samples)):
            raise CannotFuseError("its activation function is not SiLU")
        attention = block.self_attn
        head_norms = _HEAD_NORMS if hasattr(attention, "q_norm") else set()
        _require(attention, "its attention", _ATTENTION | head_norms)
        for norm in (block.input_layernorm, block.post_attention_layernorm):
            _require_norm(norm, model)
        for name in head_norms:
            _require_norm(getattr(attention, name), model, attention.head_dim)


def _require(module: nn.Module, what: str, children: set[str], parameters: tuple[str, ...] = ()) -> None:
    own = {name for name, _ in (*module.named_children(), *module.named_parameters(recurse=False))}
    if extra := own - children - set(parameters):
        raise CannotFuseError(f"{what} also has {', '.join(sorted(extra))}")
    if missing := children.union(parameters) - own:
        raise CannotFuseError(f"{what} has no {', '.join(sorted(missing))}")
    if not runs_plainly(module):
        raise CannotFuseError(f"{what} has a hook or a quantizer")


def _require_norm(norm: Any, model: Any, width: int | None = None) -> None:
    _require(norm, "a norm", set(), ("weight",))
    wanted = (width or model.config.hidden_size,), model.dtype
    if not hasattr(norm, "variance_epsilon") or (norm.weight.shape, norm.weight.dtype) != wanted:
        raise CannotFuseError("a norm is no plain RMSNorm over the hidden state or over one head")
