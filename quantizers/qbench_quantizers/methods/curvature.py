"""How much an error in each layer's output costs the model, from one backward pass of the float model over each input.

To second order, a change d in a position's logits costs a KL of d'Fd / 2, where F = diag(p) - pp'. The pass starts from
a random vector of covariance F, so the gradients g at a layer's output have the curvature of the KL as their
covariance. An output that is not logits is held to its squared error.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qbench_quantizers.common.errors import QbenchError, first_line
from qbench_quantizers.experts import routed_tokens
from qbench_quantizers.layers.parameters import ParameterRef
from qbench_quantizers.methods.calibration import Batch, Inputs, real_rows, run_batch
from qbench_quantizers.methods.gptq import median_diagonal
from qbench_quantizers.methods.stages import tensors_in
from qbench_quantizers.planning.methods import is_lookup
from qbench_quantizers.planning.roles import Role

# All the weights' curvatures are held at once. They are cut to blocks on the diagonal, narrow enough to fit this.
CURVATURE_BYTES = 1 << 30
_WIDEST_BAND = 1024
# Against chance ties between outputs: for each row of a block, so many tokens of white noise.
_NOISE_TOKENS = 4


def fisher_sample(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Returns a random vector of covariance F. Random signs have far lighter tails than sampling a token would."""
    p = logits.float().softmax(-1)
    sample = p.sqrt().mul_(_signs(p, generator))
    sample.addcmul_(p, sample.sum(-1, keepdim=True), value=-1)
    return sample


def _signs(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randint(2, like.shape, generator=generator, dtype=torch.int8, device=like.device).mul_(2).sub_(1)


class _Use(NamedTuple):
    """One product with a weight."""

    name: str
    batch: int
    matrix: int | None
    number: int  # how many came before it in that batch


class Curvature:
    """The curvature at each weight's output, and the size of each token's gradient there."""

    def __init__(self, model: nn.Module, refs: Mapping[str, ParameterRef]) -> None:
        self._model, self._refs = model, refs
        rows = sum(ref.shape[-2] for ref in refs.values() if ref.entry.role != Role.HEAD and not is_lookup(ref.entry))
        self._widest = max(1, min(_WIDEST_BAND, CURVATURE_BYTES // max(4 * rows, 1)))
        self._bands: dict[str, list[Tensor]] = {}
        self._sizes: dict[_Use, Tensor] = {}  # |g|² for each row of the input. In a stack, for each token of the batch
        self._totals: dict[str, float] = defaultdict(float)
        self._tokens: Counter[str] = Counter()
        self.lookups: dict[str, Inputs] = {}  # the gradients at the rows that each table gives
        self._generators: dict[torch.device, torch.Generator] = {}

    def run(self, index: int, batch: Batch) -> None:
        """Runs the model on a batch, forwards and backwards."""
        counts: dict[tuple[str, int | None], int] = defaultdict(int)
        reached = set()

        def tap(name: str, output: Tensor, matrix: int | None, is_table: bool) -> Tensor:
            reached.add(name)
            if is_table:
                see = partial(self._see_lookup, name, batch)
            else:
                see = partial(self._see, _Use(name, index, matrix, counts[name, matrix]), batch, routed_tokens())
                counts[name, matrix] += 1
            tapped = output + anchor.to(output.device)
            if tapped.requires_grad:
                tapped.register_hook(see)
            return tapped

        with ExitStack() as stack, torch.inference_mode(False), torch.enable_grad():
            # Asking for this one's gradient reaches every layer's output, and spares the work for the weights' own.
            anchor = torch.zeros((), dtype=torch.float32, requires_grad=True)
            for name, ref in self._refs.items():
                stack.enter_context(ref.changing_outputs(partial(tap, name)))
            output, direction = self._direction(run_batch(self._model, batch))
            try:
                if reached:
                    torch.autograd.grad(output, anchor, direction)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise _no_gradient(first_line(error)) from error

    def _direction(self, outputs: Any) -> tuple[Tensor, Tensor]:
        logits = getattr(outputs, "logits", None)
        found = [one for one in tensors_in(outputs if logits is None else logits) if one.is_floating_point()]
        if not found:
            raise _no_gradient("it returns no float tensor")
        output = found[0]
        if output.device not in self._generators:
            self._generators[output.device] = torch.Generator(output.device).manual_seed(0)
        sample = fisher_sample if logits is not None and output.shape[-1] > 1 else _signs
        return output, sample(output.detach(), self._generators[output.device]).to(output.dtype)

    def _see(self, use: _Use, batch: Batch, routed: tuple[Tensor, int] | None, gradient: Tensor) -> None:
        rows = real_rows(batch, gradient, use.matrix).float()
        sizes = torch.linalg.vector_norm(rows, dim=1).square_()
        if not (total := sizes.sum()).isfinite():
            raise _no_gradient(f"the gradient at {use.name} is NaN or overflows")
        self._totals[use.name] += float(total)
        self._tokens[use.name] += len(rows)
        if use.matrix is None:
            self._sizes[use] = sizes
        elif routed is not None:
            self._sizes[use] = sizes.new_full((routed[1],), torch.nan).index_copy_(0, routed[0], sizes)
        if self._refs[use.name].entry.role == Role.HEAD:  # a vocabulary's curvature is nearly diagonal
            return
        # The root of each token's size is divided out, or a few tokens would make all of it.
        parts = (rows * torch.where(sizes > 0, sizes**-0.25, 0)[:, None]).chunk(-(-rows.shape[1] // self._widest), 1)
        with torch.autocast(rows.device.type, enabled=False):
            products = [part.T @ part for part in parts]
        if (totals := self._bands.setdefault(use.name, products)) is not products:
            for block, product in zip(totals, products, strict=True):
                block.add_(product)

    def _see_lookup(self, name: str, batch: Batch, gradient: Tensor) -> None:
        # Gemma's table scales what it gives.
        rows = real_rows(batch, gradient, None).float() * float(getattr(self._refs[name].layers[0], "embed_scale", 1))
        self.lookups.setdefault(name, Inputs(rows, keeps_hessian=True)).add(rows)

    def take(self, name: str) -> list[Tensor] | None:
        """The blocks on the diagonal of a weight's curvature. The experts of a stack share theirs."""
        blocks = self._bands.pop(name, None)
        for block in blocks or ():
            block.diagonal().add_(median_diagonal(block) * _NOISE_TOKENS * len(block) / max(self._tokens[name], 1))
        return blocks

    def mean_size(self, name: str) -> float:
        return self._totals[name] / max(self._tokens[name], 1)

    def token_weights(self, names: tuple[str, ...], batch: int, matrix: int | None, number: int) -> Tensor | None:
        """How much each row of an input counts for the weights that share it, at about 1 on average.

        For an expert this is asked while it runs. A token that the float model did not send to it counts 1.
        """
        found = []
        for name in names:
            sizes, mean = self._sizes.get(_Use(name, batch, matrix, number)), self.mean_size(name)
            if sizes is not None and mean > 0:
                # Sizes are noisy, so the usual ones are evened out. The few that are huge, as a first token's, stay so.
                found.append((sizes / mean) ** 0.4 + sizes / mean / 8)
        if not found:
            return None
        weights = torch.stack(found).mean(0)
        routed = routed_tokens()
        return weights if matrix is None or routed is None else weights[routed[0]].nan_to_num(1.0)


def _no_gradient(cause: str) -> QbenchError:
    return QbenchError(f'method: it needs the model\'s gradients, but {cause}. Use "qronos" or "rotate", which do not.')
