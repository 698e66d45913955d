"""A plan: the format of each parameter of one model under one scheme, or the reason it stays float."""

from collections import Counter
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, NamedTuple

from qbench_quantizers.planning.roles import Role

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class PlanEntry:
    """One unique parameter. Tied parameters share an entry."""

    name: str
    aliases: tuple[str, ...]  # its other names
    shape: tuple[int, ...]  # as the float model stores it, so [in, out] for GPT-2's Conv1D
    numel: int
    role: str
    layer: int | None
    format: str | None  # None: it stays float
    requested: str | None  # differs from `format` after a shape fallback
    dtype: str  # the float parameter's
    nbytes: int
    reason: str
    activations: str | None = None  # how the inputs that it multiplies are quantized

    @property
    def fell_back(self) -> bool:
        return self.format != self.requested

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / self.numel if self.numel else 0.0


class PlannedQuantizer(NamedTuple):
    """An activation quantizer that belongs to a module, and not to one of its weights."""

    module: str
    kind: str  # kv_cache, matmuls, input or output
    format: str


@dataclass(frozen=True, repr=False)
class Plan:
    """The format of each of a model's parameters. Its totals count every unique parameter, packed or not."""

    entries: tuple[PlanEntry, ...]
    notices: tuple[str, ...] = ()  # what a reader of the figures should know
    quantizers: tuple[PlannedQuantizer, ...] = ()

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries)

    @property
    def numel(self) -> int:
        return sum(entry.numel for entry in self.entries)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / self.numel

    @property
    def coverage(self) -> float:
        """The share of parameters that are packed, from 0 to 1."""
        return sum(entry.numel for entry in self.entries if entry.format) / self.numel

    @property
    def fallbacks(self) -> tuple[PlanEntry, ...]:
        """The entries whose width does not fit the requested format."""
        return tuple(entry for entry in self.entries if entry.fell_back)

    @property
    def fallback_share(self) -> float:
        return sum(entry.numel for entry in self.fallbacks) / self.numel

    @property
    def head_format(self) -> str | None:
        """The output head's format. None when it stays float, or the model has no head."""
        return next((entry.format for entry in self.entries if entry.role == Role.HEAD), None)

    @property
    def head_dtype(self) -> str:
        """The dtype of the output head's floats. In a model with no head, of its largest parameter's."""
        return max(self.entries, key=lambda entry: (entry.role == Role.HEAD, entry.numel)).dtype

    def to_pandas(self) -> "pd.DataFrame":
        import pandas as pd

        columns = [*(column.name for column in fields(PlanEntry)), "bits_per_weight"]
        rows = [{**asdict(entry), "bits_per_weight": entry.bits_per_weight} for entry in self.entries]
        return pd.DataFrame(rows, columns=columns).astype({"layer": "Int64"})

    def summary(self) -> str:
        """The totals, the fallbacks, the activation quantizers and the notices, a line for each."""
        packed = sum(entry.format is not None for entry in self.entries)
        lines = [
            f"{packed} of {len(self.entries)} tensors packed ({self.coverage:.1%} of {self.numel:,} parameters): "
            f"{self.nbytes:,} bytes, {self.bits_per_weight:.2f} bits per weight"
        ]
        if self.fallbacks:
            moves = Counter(f"{entry.requested} -> {entry.format or entry.dtype}" for entry in self.fallbacks)
            lines.append(
                f"{len(self.fallbacks)} fell back because of their width ({self.fallback_share:.1%} of parameters): "
                + ", ".join(f"{count} x {move}" for move, count in moves.most_common())
            )
        flows = Counter(("activations", entry.activations, "weight") for entry in self.entries if entry.activations)
        flows.update((one.kind, one.format, "module") for one in self.quantizers)
        lines += [
            f"{kind} in {format} at {count} {noun}{'s' * (count > 1)}" for (kind, format, noun), count in flows.items()
        ]
        return "\n".join([*lines, *self.notices])

    def __str__(self) -> str:
        rows = [("parameter", "shape", "format", "bytes", "bpw", "reason")]
        for entry in self.entries:
            shape, stored = " x ".join(map(str, entry.shape)) or "scalar", entry.format or entry.dtype
            reason = entry.reason + (f"; tied to {', '.join(entry.aliases)}" if entry.aliases else "")
            reason += f"; activations in {entry.activations}" if entry.activations else ""
            rows.append((entry.name, shape, stored, f"{entry.nbytes:,}", f"{entry.bits_per_weight:.2f}", reason))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(f"{cell:{align}{width}}" for cell, align, width in zip(row, "<<<>><", widths, strict=True))
            for row in rows
        ]
        return "\n".join([*(line.rstrip() for line in lines), "", self.summary()])

    def __repr__(self) -> str:
        return f"<Plan: {self.summary().splitlines()[0]}>"
