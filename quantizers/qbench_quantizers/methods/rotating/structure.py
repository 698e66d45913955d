"""Guesses which of a model's weights meet in which space, from their roles and one pass of the model."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.forms import Kind
from qbench_quantizers.layers.inventory import describe_model
from qbench_quantizers.layers.parameters import ParameterRef, parameter_ref
from qbench_quantizers.layers.stored_dtypes import stored_dtype
from qbench_quantizers.methods.calibration import Batch, run_batch, watching
from qbench_quantizers.planning.planner import make_plan
from qbench_quantizers.planning.roles import ParameterInfo, Role, gguf_name

_TABLES = (Role.EMBEDDING, Role.POSITION_EMBEDDING, Role.LOOKUP)
_WRITERS = (Role.ATTN_OUTPUT, Role.FFN_DOWN, Role.SSM_OUT)
_RECENT_NORMS = 4  # whose outputs a layer's input is compared with


@dataclass(frozen=True, eq=False)
class Matrix:
    """A weight [out, in], a stack of experts [experts, out, in], or a table [rows, width]."""

    ref: ParameterRef
    role: str  # experts have that of their projection
    is_table: bool
    parameter: nn.Parameter
    bias: nn.Parameter | None

    @property
    def name(self) -> str:
        return self.ref.entry.name

    @property
    def shape(self) -> torch.Size:
        return self.ref.shape

    def values(self) -> Tensor:
        return self.ref.weight().float()


@dataclass(eq=False)
class Norm:
    """A module that multiplies each channel of its normalized input by a gain, and the weights that read it."""

    name: str
    module: nn.Module
    weight: nn.Parameter
    bias: nn.Parameter | None
    offset: float  # the gain less the weight, which is 1 in Gemma
    centres: bool  # whether it subtracts the mean
    readers: list[Matrix] = field(default_factory=list)

    @property
    def gain(self) -> Tensor:
        return self.weight.detach().float() + self.offset

    def storable(self, gain: Tensor) -> Tensor:
        """The nearest gain that the checkpoint's dtype holds. One that it would make zero or infinite becomes 1."""
        stored = (gain - self.offset).to(stored_dtype(self.module, "weight")).float() + self.offset
        return torch.where(stored.isfinite() & (stored != 0), stored, 1)


@dataclass(frozen=True, eq=False)
class Heads:
    """The values of an attention layer. Several of the output's heads may read each head of values."""

    values: Matrix
    rows: Tensor  # [heads of values, head size]: where they are in that matrix
    output: Matrix

    @property
    def name(self) -> str:
        return self.output.name


@dataclass(frozen=True, eq=False)
class Hidden:
    """The hidden channels of an MLP, or of each expert."""

    makers: Sequence[tuple[Matrix, Tensor]]  # each with its row for each channel. The gate comes first
    output: Matrix
    scales: bool  # whether a factor passes from the last maker's rows to the output

    @property
    def name(self) -> str:
        return self.output.name


@dataclass(frozen=True, eq=False)
class Stream:
    """The residual stream."""

    width: int
    norms: Sequence[Norm]
    readers: Sequence[Matrix]  # with the tables, whose columns change as a reader's do
    writers: Sequence[Matrix]

    @property
    def centres(self) -> bool:
        """Whether a norm may subtract its mean. One that has no weights is not known."""
        return not self.norms or any(norm.centres for norm in self.norms)

    @property
    def tied_norm(self) -> Norm | None:
        """The norm before a head that is also the embedding."""
        return next((norm for norm in self.norms if any(one.is_table for one in norm.readers)), None)


@dataclass(frozen=True)
class Guesses:
    """For each place in the model, the ways in which it may be built. The first that is right is the one to use."""

    norms: Sequence[Sequence[Norm]]
    heads: Sequence[Sequence[Heads]]
    hidden: Sequence[Sequence[Hidden]]
    stream: Stream | None


@dataclass(frozen=True)
class Structure:
    """The places where a model can be changed."""

    norms: Sequence[Norm]  # those that can take any gain
    heads: Sequence[Heads]
    hidden: Sequence[Hidden]
    stream: Stream | None  # if it can be rotated
    notices: Sequence[str]

    @property
    def turned(self) -> list[Norm]:
        """The norms of a stream that can be rotated."""
        return [one for one in self.norms if self.stream is not None and one in self.stream.norms]


def guess_structure(model: nn.Module, batch: Batch) -> Guesses:
    parameters, facts = describe_model(model)
    pairs = zip(parameters, make_plan(parameters, facts, None).entries, strict=True)
    matrices = [_matrix(parameter_ref(model, entry), info) for info, entry in pairs if _is_matrix(info)]
    norms = [norm for name, module in model.named_modules() if (norm := _as_norm(name, module))]
    ran = _trace(model, batch, matrices, norms)
    # No check sees a weight that did not run, such as a vision tower's, and it may use any value near it.
    idle = {one.ref.entry.layer for one in matrices if not one.is_table and one not in ran}

    def is_seen(*near: Matrix) -> bool:
        return not any(one.ref.entry.layer in idle for one in near)

    outputs = [(one, _before(ran, one)) for one in ran if one.role in _WRITERS and is_seen(one)]
    free = [one for one in norms if one.readers and is_seen(*one.readers)]
    return Guesses(
        norms=[[norm] for norm in free if not any(one.is_table for one in norm.readers)],
        heads=[ways for one, makers in outputs if (ways := list(_heads(model, one, makers)))],
        hidden=[found for one, makers in outputs if (found := list(_hidden(one, makers)))],
        stream=None if idle else _stream(matrices, norms),
    )


def _is_matrix(info: ParameterInfo) -> bool:
    return len(info.shape) > 1 and info.role != Role.BIAS and info.form.holds_matrices and not info.obstacle


def _matrix(ref: ParameterRef, info: ParameterInfo) -> Matrix:
    module, attribute = ref.layers[0], info.name.rpartition(".")[2]
    role = info.role.value
    if info.kind == Kind.EXPERTS and (found := re.search(r"ffn_(up|down)", gguf_name(info) or "")):
        role = found[0]
    is_table = info.role in _TABLES or any(isinstance(one, nn.Embedding) for one in ref.layers)
    bias = module._parameters.get("bias" if attribute == "weight" else f"{attribute}_bias")
    bias = bias if bias is not None and bias.shape == ref.shape[:-1] else None
    return Matrix(ref, role, is_table, module.get_parameter(attribute), bias)


def _as_norm(name: str, module: nn.Module) -> Norm | None:
    """Finds a norm's kind from what it makes of a row of ones and minus ones, which needs no normalizing."""
    weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
    if type(weight) is not nn.Parameter or weight.ndim != 1 or len(weight) % 2 or "Norm" not in type(module).__name__:
        return None
    signs = (1 - 2 * (torch.arange(len(weight)) % 2)).to(weight)
    plain = {"weight": torch.ones_like(weight)} | ({} if bias is None else {"bias": torch.zeros_like(bias)})
    try:
        even, raised = torch.func.functional_call(module, plain, torch.stack([signs, signs + 1])[None])[0].float()
    except (RuntimeError, TypeError, ValueError, AttributeError):  # it takes other shapes or more arguments
        return None
    offset = float((even * signs).mean().round()) - 1
    return Norm(name, module, weight, bias, offset, centres=torch.allclose(even, raised, atol=0.05))


def _trace(model: nn.Module, batch: Batch, matrices: Sequence[Matrix], norms: Sequence[Norm]) -> list[Matrix]:
    """Gives each norm its readers, and returns the matrices in the order in which they ran."""
    by_name, ran = {one.name: one for one in matrices}, dict[Matrix, None]()
    recent = deque[tuple[Norm, Tensor]](maxlen=_RECENT_NORMS)

    def normed(norm: Norm, _: nn.Module, args: Any, output: Any) -> None:
        if torch.is_tensor(output):
            recent.appendleft((norm, output.reshape(-1, output.shape[-1])))

    def see(name: str, rows: Tensor, _: int | None) -> None:
        if by_name[name] in ran:
            return
        ran[by_name[name]] = None
        for norm, outputs in recent:
            if outputs.shape[-1] == rows.shape[-1] and (outputs.to(rows) == rows[0]).all(-1).any():
                norm.readers.append(by_name[name])
                return

    with ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(norm.module.register_forward_hook(partial(normed, norm)))
        watched = {one.name: one.ref for one in matrices if one.role not in _TABLES}
        hooks.enter_context(watching(watched, batch, see))
        run_batch(model, batch, whole_head=False)
    return list(ran)


def _before(ran: Sequence[Matrix], output: Matrix) -> dict[str, Matrix]:
    """By role, the matrices of its layer and of its number of axes that ran last before `output`."""
    earlier = ran[: ran.index(output)]
    layer, axes = output.ref.entry.layer, len(output.shape)
    return {one.role: one for one in earlier if one.ref.entry.layer == layer and len(one.shape) == axes}


def _heads(model: nn.Module, output: Matrix, makers: dict[str, Matrix]) -> Iterator[Heads]:
    values = makers.get(Role.ATTN_V) or makers.get(Role.ATTN_QKV)
    if output.role != Role.ATTN_OUTPUT or values is None:
        return
    attention = model.get_submodule(values.name.rsplit(".", 2)[0])
    sizes = (getattr(attention, key, None) for key in ("head_dim", "head_size", "attention_head_size"))
    size, total, width = next((one for one in sizes if isinstance(one, int)), 0), values.shape[0], output.shape[-1]
    own = total if values.role == Role.ATTN_V else (total - width) // 2
    if size <= 0 or own <= 0 or own % size or width % own:
        return
    rows = torch.arange(total, device=values.parameter.device)
    yield Heads(values, rows[-own:].view(-1, size), output)
    if values.role == Role.ATTN_QKV:  # each head of values after its own queries and keys, as in GPT-NeoX
        yield Heads(values, rows.view(own // size, -1)[:, -size:], output)


def _hidden(output: Matrix, makers: dict[str, Matrix]) -> Iterator[Hidden]:
    up, gate, width = makers.get(Role.FFN_UP), makers.get(Role.FFN_GATE), output.shape[-1]
    if output.role != Role.FFN_DOWN or up is None:
        return
    rows = torch.arange(up.shape[-2], device=up.parameter.device)
    layouts: list[list[tuple[Matrix, Tensor]]] = []
    if len(rows) == width and (gate is None or gate.shape == up.shape):
        layouts = [[(one, rows) for one in (gate, up) if one is not None]]
    elif len(rows) == 2 * width:  # the gate's rows come first, or take turns with the others
        layouts = [[(up, part) for part in parts] for parts in (rows.view(2, -1), rows.view(-1, 2).T)]
    scaled = [Hidden(layout, output, scales=True) for layout in layouts]
    yield from (*scaled, *(replace(one, scales=False) for one in scaled))


def _stream(matrices: Sequence[Matrix], norms: Sequence[Norm]) -> Stream | None:
    writers = [one for one in matrices if one.role in _WRITERS]
    if len(widths := {one.shape[-2] for one in writers}) != 1:
        return None
    [width] = widths
    readers = [one for one in matrices if one.role not in _WRITERS and one.shape[-1] == width]
    return Stream(width, [one for one in norms if len(one.weight) == width], readers, writers)
