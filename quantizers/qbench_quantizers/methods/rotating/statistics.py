"""What `spinquant` knows of the data: the inputs of each weight, and what an error in its outputs costs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.common import progress
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.methods.calibration import NOTHING_REACHED, Batch, Inputs, overflow_error, real_rows, watching
from qbench_quantizers.methods.curvature import Curvature
from qbench_quantizers.methods.rotating.structure import Matrix, Structure

WIDEST_BAND = 2048  # an MLP's Hessian is kept as blocks on its diagonal
_SAMPLES = 512  # rows of each input, over all batches


class Seen:
    """One input: its Hessian, in bands of columns, and a sample of its rows."""

    def __init__(self, like: Tensor, bands: int) -> None:
        self.bands = [Inputs(part, keeps_hessian=True) for part in like.chunk(bands, -1)]
        self.samples: list[Tensor] = []

    def add(self, rows: Tensor, samples: int) -> None:
        for band, part in zip(self.bands, rows.chunk(len(self.bands), -1), strict=True):
            band.add(part)
        if samples:  # not the first token, whose values are like no other's
            stride = max(1, len(rows) // samples)
            self.samples.append(rows[stride - 1 :: stride].float().clone())


class Statistics(Curvature):
    """Runs the float model forwards and backwards, and keeps what the places of a structure need."""

    def __init__(self, model: nn.Module, structure: Structure, batches: Sequence[Batch], keeps_samples: bool) -> None:
        readers = [one for norm in structure.norms for one in norm.readers]
        values = [one.values for one in structure.heads]
        writers = [one.output for one in structure.heads] + [one.output for one in structure.hidden]
        super().__init__(model, {one.name: one.ref for one in (*readers, *values, *writers)})
        self.device = next(model.parameters()).device
        self.inputs: dict[str, dict[int | None, Seen]] = defaultdict(dict)  # by weight, and then by expert
        self._costs: dict[str, Tensor] = {}
        self._blocks: dict[str, Tensor] = {}
        self._paired = {one.values.name: one.rows for one in structure.heads}  # the rows of each block
        if structure.stream is not None:
            self._paired |= {one.name: torch.arange(structure.stream.width)[None] for one in writers}

        # One reader shows a norm's output. A router sees every token once, where experts see some twice.
        watched = [min(norm.readers, key=lambda one: len(one.shape)) for norm in structure.norms]
        watched += [*writers, *(one for one in values if one not in readers)]
        hidden, samples = {one.name for one in structure.hidden}, keeps_samples * -(-_SAMPLES // len(batches))

        def see(name: str, rows: Tensor, matrix: int | None) -> None:
            matrix = matrix if name in hidden else None
            if matrix not in self.inputs[name]:
                self.inputs[name][matrix] = Seen(rows, -(-rows.shape[1] // WIDEST_BAND) if name in hidden else 1)
            self.inputs[name][matrix].add(rows.detach(), samples)

        for index, batch in enumerate(batches):
            with watching({one.name: one.ref for one in watched}, batch, see):
                self.run(index, batch)
            progress.report("rotating", (index + 1) / len(batches) / 2)
        if not self.inputs:
            raise QbenchError(NOTHING_REACHED)
        for name, parts in self.inputs.items():
            if not all(band.peaks.square().isfinite().all() for one in parts.values() for band in one.bands):
                raise overflow_error(name)

    def shared_input(self, readers: Sequence[Matrix]) -> Seen | None:
        return next((self.inputs[one.name][None] for one in readers if one.name in self.inputs), None)

    def costs(self, matrix: Matrix) -> Tensor:
        """What a unit of squared error costs in each of a weight's rows. The experts of a stack share theirs."""
        return self._costs.get(matrix.name, torch.zeros(matrix.shape[-2], dtype=torch.float32, device=self.device))

    def curvature(self, matrix: Matrix) -> Tensor | None:
        """The same for pairs of rows: [heads, size, size] for values, and [1, width, width] for the stream."""
        return self._blocks.get(matrix.name)

    def _see(self, use: Any, batch: Batch, routed: Any, gradient: Tensor) -> None:
        rows = real_rows(batch, gradient, use.matrix).to(self.device, torch.float32)
        if not (sizes := torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp(min=1e-30)).isfinite().all():
            raise overflow_error(use.name)
        # The root of each token's size is divided out, or a few tokens would decide every direction.
        roots = sizes.sqrt()
        rows = rows / roots * (sizes.norm() / roots.norm())
        self._costs[use.name] = rows.square().sum(0) + self._costs.get(use.name, 0)
        if (places := self._paired.get(use.name)) is not None:
            parts = rows[:, places.to(self.device)].unbind(1)
            self._blocks[use.name] = torch.stack([one.T @ one for one in parts]) + self._blocks.get(use.name, 0)
