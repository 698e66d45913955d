"""The KL that a change to one weight would cause, for every weight at once, from one backward pass for each window.

To second order, a change d in a position's logits costs a KL of d'Fd / 2, where F = diag(p) - pp'. The pass starts
from a random vector v of covariance F at each position, so a weight's gradient G and its error E give (G . E)² / 2,
whose mean over v is that KL. Alone it would be one noisy sample for each window. Rows of a weight are rounded
independently, so their cross terms are dropped, and each row becomes a sample of its own.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qbench.workers.calls import Progress
from qbench_kernels.errors import QbenchError
from qbench_quantizers.layers.blocks import find_blocks, loaded, matrices
from qbench_quantizers.layers.parameters import ParameterRef
from qbench_quantizers.methods.curvature import fisher_sample

SeeGradient = Callable[[str, Tensor], None]  # a weight's name, and its gradient for one window, as [..., out, in]


def backpropagate(
    model: Any,
    sites: Mapping[str, ParameterRef],
    windows: Sequence[Sequence[int]],
    see: SeeGradient,
    progress: Progress,
    scored: Sequence[Sequence[int]],
    *,
    recomputes: bool = False,
) -> None:
    """Shows each window's gradients to `see`. Half of their squared products with an error is the KL, summed.

    Only what each window's `scored` positions predict counts. With `recomputes`, which a split model needs, only one
    block's activations are held at a time.
    """
    generator = torch.Generator(model.device).manual_seed(0)
    with tracking(model, sites, see), _recomputing(model) if recomputes else nullcontext(), torch.enable_grad():
        for number, (ids, positions) in enumerate(zip(windows, scored, strict=True), start=1):
            logits = model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits
            direction = fisher_sample(logits.detach(), generator)
            if not direction.sum().isfinite():
                raise QbenchError(f"the float model's logits in window {number} are not finite. Check its weights.")
            direction[:, sorted(set(range(len(ids))) - set(positions))] = 0
            logits.backward(direction.to(logits.dtype))
            del logits, direction
            progress(number / len(windows))


def by_rows(gradient: Tensor, error: Tensor) -> float:
    """The sum of each row's squared product."""
    return float(torch.linalg.vecdot(gradient.float(), error.float()).cpu().double().square().sum())


@contextmanager
def _recomputing(model: nn.Module) -> Iterator[None]:
    """A context in which each block is run again for the backward pass. In a split model it is loaded again too."""

    def run(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for matrix in matrices(block):
            loaded(cast(nn.Parameter, matrix))
        return forward(*args, **kwargs)

    with ExitStack() as stack:
        for block in find_blocks(model)[0]:
            own = (
                {"forward": vars(block)["forward"]} if "forward" in vars(block) else {}
            )  # as accelerate's hooks set it
            stack.callback(vars(block).update, own)
            vars(block)["forward"] = partial(checkpoint, partial(run, block, block.forward), use_reentrant=False)
            stack.callback(vars(block).pop, "forward")
        yield


@contextmanager
def tracking(model: nn.Module, sites: Mapping[str, ParameterRef], see: SeeGradient) -> Iterator[None]:
    """Passes each weight's gradient to `see` and then drops it, so that memory never holds a second model."""

    def take(name: str, parameter: Tensor) -> None:
        assert parameter.grad is not None
        see(name, sites[name].form.arrange(parameter.grad))
        parameter.grad = None

    with ExitStack() as stack:
        for name in sites:
            parameter = model.get_parameter(name).requires_grad_()
            stack.callback(parameter.requires_grad_, False)
            stack.enter_context(parameter.register_post_accumulate_grad_hook(partial(take, name)))
        yield
