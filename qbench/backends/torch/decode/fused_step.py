"""A decode step in eight or nine launches for each block, on the model's own weights and a loop's own cache."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from qbench.backends.torch.decode import static_cache
from qbench.backends.torch.kernel_log import rounds_activations
from qbench_kernels.gpu.fused_step import Attention, HeadNorms, add_and_normalize, advance, serves_head_dim, swiglu
from qbench_kernels.gpu.products.few_tokens import RepeatedProducts
from qbench_quantizers.inference.merging import MergedLinear, runs_plainly

# Of what one block adds. Other rounding stays below these, and another formula far above.
_TOLERANCE, _HALF_TOLERANCE, _ROUNDED_TOLERANCE = 1e-3, 0.04, 0.12
_BODY = {"embed_tokens", "layers", "norm", "rotary_emb"}
_BLOCK = {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}
_ATTENTION, _HEAD_NORMS = {"q_proj", "k_proj", "v_proj", "o_proj"}, {"q_norm", "k_norm"}
_NETWORK = {"gate_proj", "up_proj", "down_proj", "act_fn"}


class _Block:
    def __init__(self, block: Any, attend: Attention) -> None:
        heads, network = block.self_attn, block.mlp
        self._block, self._attend = block, attend
        self._qkv = MergedLinear([heads.q_proj, heads.k_proj, heads.v_proj])
        self._gate_up = MergedLinear([network.gate_proj, network.up_proj])

    def __call__(self, hidden: Tensor, update: Tensor | None) -> Tensor:
        """Adds `update` and then the attention's output to `hidden` in place, and returns what is still to be added."""
        block = self._block
        update = block.self_attn.o_proj(self._attend(*self._qkv(_norm(block.input_layernorm, hidden, update))))
        x = swiglu(*self._gate_up(_norm(block.post_attention_layernorm, hidden, update)))
        last: Tensor = block.mlp.down_proj(x)
        return last


def _norm(norm: Any, hidden: Tensor, update: Tensor | None) -> Tensor:
    return add_and_normalize(hidden, update, norm.weight, norm.variance_epsilon)


def _head_norms(heads: Any) -> HeadNorms:
    if not hasattr(heads, "q_norm"):
        return HeadNorms()
    return HeadNorms(heads.q_norm.weight, heads.k_norm.weight, heads.q_norm.variance_epsilon)


class FusedStep:
    """Called with tokens [batch, 1], it extends `cache` at `position` and returns the logits [batch, vocabulary].

    It leaves the next tokens in their place, and the position advanced.
    """

    def __init__(self, model: Any, cache: Any, position: Tensor) -> None:
        check_structure(model)
        self._model, self._body, self._position = model, model.base_model, position
        self._products = RepeatedProducts()
        self._stores = [(layer.stores[0], layer.stores[1]) for layer in cache.layers]
        length, dim = self._stores[0][0].shape[2:]
        cos, sin = self._body.rotary_emb(self._body.norm.weight, torch.arange(length, device=position.device)[None])
        if not serves_head_dim(dim) or {one.shape[-1] for one in (cos, *sum(self._stores, ()))} != {dim}:
            raise CannotFuseError("its heads are not all rotated whole, at one width that is a power of two from 16")
        rotation, self._blocks = (cos[0].contiguous(), sin[0].contiguous()), []
        for block, stores, window in zip(
            self._body.layers, self._stores, static_cache.windows(model.config), strict=True
        ):
            heads = block.self_attn
            attend = Attention(stores, position, rotation, _head_norms(heads), heads.scaling, window)
            self._blocks.append(_Block(block, attend))

    def __call__(self, tokens: Tensor) -> Tensor:
        hidden, update = self._embedded(tokens), None
        with self._products.running():
            for block in self._blocks:
                update = block(hidden, update)
            logits = self._logits(hidden, update)
        advance(tokens, self._position, logits)
        return logits

    def _embedded(self, tokens: Tensor) -> Tensor:
        hidden: Tensor = self._body.embed_tokens(tokens)[:, 0]
        return hidden

    def _logits(self, hidden: Tensor, update: Tensor | None) -> Tensor:
        logits: Tensor = self._model.lm_head(_norm(self._body.norm, hidden, update))
        return logits

    def check(self, tokens: Tensor, plain: Callable[[], Tensor]) -> None:
        """Raises unless each part gives what it does in `plain`, the model's own pass over `tokens` at this position.

        Every block starts from the model's own hidden state, so that rounding does not build up and hide a difference.
        """
        states: list[Tensor] = []
        with ExitStack() as hooks:
            for module in (*self._body.layers, self._body.norm):
                hooks.enter_context(module.register_forward_pre_hook(lambda _, args: states.append(args[0][:, 0])))
            logits = plain()
        self._compare("embedding", self._embedded(tokens), states[0])
        for block, stores, before, after in zip(self._blocks, self._stores, states, states[1:], strict=False):
            entries, hidden = self._entries(stores), before.clone()
            update = block(hidden, None)
            self._compare("cache", self._entries(stores), entries)
            self._compare("block", hidden + update, after, before)
        self._compare("head", self._logits(states[-1].contiguous(), None), logits)

    def _entries(self, stores: Sequence[Tensor]) -> Tensor:
        return torch.stack([store.index_select(2, self._position.view(1)) for store in stores])

    def _compare(self, part: str, found: Tensor, expected: Tensor, before: Tensor | None = None) -> None:
        share = _TOLERANCE if expected.itemsize >= 4 else _HALF_TOLERANCE
        share = _ROUNDED_TOLERANCE if rounds_activations(self._model) else share
        wide = expected.float()
        added = wide if before is None else wide - before.float()
        if not (found.float() - wide).norm() <= share * added.norm() + torch.finfo(expected.dtype).eps * wide.norm():
            raise CannotFuseError(f"its {part} computes something else")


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
