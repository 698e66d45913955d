"""The private members of transformers' models that packed layers need. It does not import transformers."""

from typing import Any, cast

from torch import Tensor, nn


def settle_weights(model: nn.Module) -> None:
    """Lets RWKV rescale its weights now. It would do so in place on its first forward, which packed ones refuse."""
    for module in model.modules():
        if callable(rescale := getattr(module, "_rescale_layers", None)):
            rescale()


def experts_implementation(config: Any) -> Any:
    """The name under which the experts registry holds the function that runs this config's experts."""
    return config._experts_implementation


def experts_activation(experts: Any, x: Tensor, *, gated: bool) -> Any:
    """What a module of the experts registry does between its up and down projections."""
    return experts._apply_gate(x) if gated else experts.act_fn(x)


def post_expert_norm(experts: Any, outputs: Tensor, chosen: Tensor) -> Tensor:
    """Normalizes each row of `outputs` for the expert that it came from, in the few models that do."""
    has_norm = getattr(experts, "has_post_expert_norm", False)
    return cast(Tensor, experts._apply_post_expert_norm(outputs, chosen)) if has_norm else outputs
