"""Packed weights that learn, at little more than the cost of their matmuls.

No float copy of a weight is kept. A product decodes a panel of rows, and its backward pass uses that panel's gradient
at once, for the scales and for the codes.
"""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.methods.distilling.fields import Fields, fields_of
from qbench_quantizers.packed import PackedTensor
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.simulated_weight import TrainableWeight

_PANEL = 1 << 20  # weights, which stay in a CPU's cache. A GPU takes 64 times as many
_Rows = slice | Tensor


class Codes(Enum):
    """Whether codes may move, and where each weight starts from."""

    FIXED = auto()
    FROM_FLOATS = auto()  # for codes that are the nearest to them
    FROM_LEVELS = auto()  # for codes that a rounder chose


def quick_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the device has instructions that multiply it, and otherwise float32."""
    if device.type == "cuda":
        is_native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        known: Any = getattr(torch.cpu, "get_capabilities", dict)() if device.type == "cpu" else {}
        is_native = bool(known.get("avx512_bf16") or known.get("amx_bf16"))
    return torch.bfloat16 if is_native else torch.float32


class Matrix:
    """One matrix's levels and scales. They are held as [runs, size, rows], so that each loop runs along the rows.

    A code moves by the `drift` of its weight: the sum of its normalized gradients, in units of a level.
    """

    def __init__(self, fields: Fields, packed: PackedTensor, floats: Tensor, codes: Codes) -> None:
        """`floats` are what it stands for."""
        self.fields, (self.rows, self.cols) = fields, packed.shape
        self._from_floats = codes is Codes.FROM_FLOATS
        self.levels = self._by_runs(fields.levels(packed), torch.bfloat16)
        left = packed.decode().neg_().add_(floats)
        self.error = float((left.norm() / floats.norm()).nan_to_num(0, 0).clamp(max=1))
        self.rate = 0.0  # how far a gradient of the usual size moves a drift
        self.steps_taken = 0
        self._squares = [left.new_zeros(size) for size in packed.shape]  # sums of squared gradients
        self.refresh()
        step = self.scales[0].detach()
        self.usual_step, self.usual_gap = float(step.abs().mean()) or 1.0, 0.0
        self.drift: Tensor | None = None
        if (table := fields.table) is not None and codes is not Codes.FIXED:
            self.drift = torch.zeros_like(self.levels, dtype=torch.float16)
            sample = self.levels[0].float().flatten() + (0 if fields.zeros is None else fields.zeros[:, 0].mean())
            self.usual_gap = float(table.diff()[torch.bucketize(sample, table[1:-1])].median())
            if self._from_floats:
                # Short of the midpoint, which float16 could round it past.
                left = (self._by_runs(left, torch.float32) / step).nan_to_num_(0, 0, 0)
                self.drift.copy_(left.mul_(0.999).clamp_(-1e4, 1e4))

    def state(self) -> list[Tensor]:
        """What training changes in place, besides the gains."""
        return [] if self.drift is None else [self.levels, self.drift, *self._squares]

    def refresh(self) -> None:
        """Computes the scales from the gains, for the next pass."""
        self._of_gains = [one for one in self.fields.scales() if one is not None]
        self.scales = [one.detach().T[:, None].contiguous().requires_grad_() for one in self._of_gains]

    def pass_on(self) -> None:
        """After a backward pass, takes the scales' gradients on to the gains."""
        self.steps_taken += 1
        if self.fields.gains and (found := [one.grad[:, 0].T for one in self.scales if one.grad is not None]):
            torch.autograd.backward(self._of_gains, found)

    def pack(self) -> PackedTensor:
        return self.fields.pack(self.levels.flatten(0, 1).T.contiguous().float())

    def panels(self) -> Iterator[slice]:
        height = max(_PANEL * (1 if self.levels.is_cpu else 64) // self.cols, 64)
        count = -(-self.rows // height)
        height = -(-self.rows // count // 64) * 64
        return (slice(start, start + height) for start in range(0, self.rows, height))

    def values(self, rows: _Rows, dtype: torch.dtype) -> Tensor:
        """[cols, rows]."""
        step, *drop = (one.detach()[..., rows].to(dtype) for one in self.scales)
        values = self.levels[..., rows].to(dtype) * step
        return (values.sub_(drop[0]) if drop else values).flatten(0, 1)

    def learn(self, gradient: Tensor, rows: _Rows, to_scales: list[Tensor]) -> None:
        """Takes the gradient [cols, rows] of some rows' values. It fills those rows of the scales' gradients."""
        by_runs = gradient.view(-1, self.fields.size, gradient.shape[1])
        to_scales[0][..., rows] = (by_runs * self.levels[..., rows]).sum(1, keepdim=True).float()
        if len(to_scales) > 1:
            to_scales[1][..., rows] = -by_runs.sum(1, keepdim=True).float()
        if self.drift is None or not self.rate:
            return
        # As in Adafactor, a weight's usual gradient follows from those of its row and its column.
        squares, (of_rows, of_cols) = gradient.square(), self._squares
        of_rows[rows] += squares.sum(0).float()
        of_cols += squares.sum(1).float()
        tiny = torch.finfo(torch.float32).tiny
        by_row = (of_rows[rows] / (self.cols * (self.steps_taken + 1)) + tiny).rsqrt() * -self.rate
        by_col = (of_cols / (of_cols.mean() + tiny) + 1e-12).rsqrt().view(-1, self.fields.size, 1)
        signed = (by_row * self.scales[0].detach()[..., rows].sign()).to(gradient.dtype)
        self.drift[..., rows] += by_runs.mul_(signed).mul_(by_col.to(gradient.dtype)).clamp_(-1e3, 1e3).half()

    def move_codes(self) -> None:
        """Gives each weight that has drifted past the midpoint to a neighbouring level that level."""
        table, zeros = self.fields.table, self.fields.zeros
        if table is None or self.drift is None:
            return
        gaps = table.diff()
        for rows in self.panels():
            run, place, row = (self.drift[..., rows].abs() > float(gaps.min()) / 2).nonzero(as_tuple=True)
            at = run, place, row + rows.start
            zero = 0.0 if zeros is None else zeros[at[2], run]
            level = self.levels[at].float() + zero
            target = (level + self.drift[at]).clamp(table[0], table[-1])
            nearest = table[torch.bucketize(target, table[:-1] + gaps / 2)]
            self.levels[at] = (nearest - zero).to(self.levels.dtype)
            # A weight that waited at the midpoint would go to and fro. Only from floats does that cost nothing.
            self.drift[at] = torch.where((nearest == level) | self._from_floats, target - nearest, 0).half()

    def _by_runs(self, matrix: Tensor, dtype: torch.dtype) -> Tensor:
        return matrix.to(dtype).T.contiguous().view(-1, self.fields.size, self.rows)


class _Product(torch.autograd.Function):
    """x [tokens, cols] times a matrix. The forward pass multiplies in `dtype`, and the backward in the quickest."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Matrix, dtype: torch.dtype, *scales: Tensor) -> Tensor:
        ctx.matrix, narrow = matrix, x.to(dtype)
        ctx.save_for_backward(narrow)
        product = x.new_empty(len(x), matrix.rows)
        for rows in matrix.panels():
            product[:, rows] = narrow @ matrix.values(rows, dtype)
        return product

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        matrix, dtype = ctx.matrix, quick_dtype(upstream.device)
        x, to_x = ctx.saved_tensors[0].to(dtype), None
        to_scales = [torch.empty_like(one) for one in matrix.scales]
        for rows in matrix.panels():
            part = upstream[:, rows].to(dtype)
            if ctx.needs_input_grad[0]:
                found = (part @ matrix.values(rows, dtype).T).to(upstream.dtype)
                to_x = found if to_x is None else to_x.add_(found)
            matrix.learn(x.T @ part, rows, to_scales)
        return to_x, None, None, *to_scales


class _Lookup(torch.autograd.Function):
    """Distinct rows of a matrix, in float32."""

    @staticmethod
    def forward(ctx: Any, rows: _Rows, matrix: Matrix, *scales: Tensor) -> Tensor:
        ctx.matrix, ctx.rows = matrix, rows
        return matrix.values(rows, torch.float32).T.contiguous()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        to_scales = [torch.zeros_like(one) for one in ctx.matrix.scales]
        ctx.matrix.learn(upstream.T.clone(memory_format=torch.contiguous_format), ctx.rows, to_scales)
        return None, None, *to_scales


class StudentWeight(TrainableWeight):
    """Stands in for a packed weight while it learns. It shares that one's children and kept floats."""

    def __init__(self, source: PackedWeight, codes: Codes, *, is_head: bool) -> None:
        """A head multiplies in float32: bfloat16 would round logits by more than is left to learn."""
        super().__init__(source)
        self._dtype = torch.float32 if is_head else quick_dtype(source.placeholder.device)
        self.matrices = []
        for index in range(self.shape[0]) if len(self.shape) == 3 else [None]:
            packed, floats = source.tensor(index), self._kept(index).float()
            floats = floats if self.transform is None else self.transform.weight(floats, index)
            self.matrices.append(Matrix(fields_of(packed), packed, floats, codes))

    def values(self, matrix: int | None = None) -> Tensor:
        if matrix is None and len(self.shape) == 3:
            return torch.stack([self.values(index) for index in range(self.shape[0])])
        own = self.matrices[matrix or 0]
        values: Tensor = _Lookup.apply(slice(None), own, *own.scales)  # type: ignore[no-untyped-call]
        return values

    def rows(self, indices: Tensor) -> Tensor:
        own, (distinct, places) = self.matrices[0], indices.unique(return_inverse=True)
        return nn.functional.embedding(places, _Lookup.apply(distinct, own, *own.scales))  # type: ignore[no-untyped-call]

    def multiply(self, x: Tensor, bias: Tensor | None = None, matrix: int | None = None) -> Tensor:
        if self.enabled or x.dtype != torch.float32:
            return super().multiply(x, bias, matrix)
        # The teacher need be no more exact than the student.
        product = nn.functional.linear(x.to(self._dtype), self._kept(matrix).to(x.device, self._dtype)).float()
        return product if bias is None else product + bias

    def product(self, x: Tensor, bias: Tensor | None, matrix: int | None) -> Tensor:
        own = self.matrices[matrix or 0]
        with torch.autocast(x.device.type, enabled=False):
            product: Tensor = _Product.apply(x.reshape(-1, own.cols), own, self._dtype, *own.scales)  # type: ignore[no-untyped-call]
        product = product.view(*x.shape[:-1], own.rows)
        return product if bias is None else product + bias

    def tensor(self, matrix: int | None = None) -> PackedTensor:
        if matrix is not None:
            return self.matrices[matrix].pack()
        parts = [one.pack().planes for one in self.matrices]
        planes = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        return PackedTensor(self.format, self.shape, planes)
