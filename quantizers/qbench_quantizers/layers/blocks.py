"""Splits a model that is larger than memory into blocks, of which one at a time has its matrices loaded.

The model is still transformers' own, and runs its own forward. A hook loads a block as it is entered, and unloads the
last. An unloaded matrix keeps its shape, dtype and device, and reads as NaN, so a use that no hook saw cannot pass for
a result. Vectors, such as norms and biases, are small and always loaded.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.common.heap import return_freed_pages
from qbench_quantizers.compat.torch_private import map_tensors
from qbench_quantizers.layers.mapped import Read, Scratch
from qbench_quantizers.packed_weight import PackedWeight

Matrix = nn.Parameter | PackedWeight
Reads = Mapping[str, Read]  # by plane. A parameter has one, named ""

# Called with a block's arguments before it is loaded. `passes.together` sets it, to let other inputs catch up.
PAUSE: ContextVar[Callable[[nn.Module, Any], None] | None] = ContextVar("pause", default=None)

_BLOCKS, _HOME = "_qbench_blocks", "home"
_LARGE = 1 << 24  # parameters. A smaller layer outside the stack stays loaded


def find_stacks(module: nn.Module, layers: set[nn.Module]) -> Iterator[list[nn.Module]]:
    """The outermost containers in which two or more children have some of `layers` inside them."""
    children = list(module.children())
    if isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict):
        holders = [child for child in children if child not in layers and not layers.isdisjoint(child.modules())]
        if len(holders) > 1:
            yield children[children.index(holders[0]) : children.index(holders[-1]) + 1]
            return
    for child in children:
        yield from find_stacks(child, layers)


def find_blocks(model: Any) -> tuple[list[nn.Module], list[nn.Module]]:
    """The blocks of the model's stacks; and the large layers outside them, which are loaded like blocks."""
    sizes = {one: sum(map(_numel, _own_matrices(one))) for one in model.modules()}
    stacked = [block for stack in find_stacks(model, {one for one in sizes if sizes[one]}) for block in stack]
    inside = {module for block in stacked for module in block.modules()}
    ends = [model.get_output_embeddings()]
    with suppress(NotImplementedError):  # a checkpoint's own code need not say
        ends.append(model.get_input_embeddings())
    leaves = (one for one in sizes if all(isinstance(child, PackedWeight) for child in one.children()))
    return stacked, [one for one in leaves if one not in inside and (one in ends or sizes[one] >= _LARGE)]


def matrices(module: nn.Module) -> list[Matrix]:
    """The float parameters of two or more axes, and the packed weights, in a module and those inside it."""
    return list(dict.fromkeys(one for inner in module.modules() for one in _own_matrices(inner)))


def _own_matrices(module: nn.Module) -> Iterator[Matrix]:
    yield from (one for one in module.parameters(recurse=False) if one.ndim > 1 and one.is_floating_point())
    yield from (one for one in module.children() if isinstance(one, PackedWeight))


def _numel(matrix: Matrix) -> int:
    return matrix.shape.numel()


class Home:
    """Where a matrix is read from. One that was packed or changed while it was loaded goes to the scratch file."""

    def __init__(self, blocks: "Blocks", matrix: Matrix, block: nn.Module, reads: Reads | None) -> None:
        self.blocks, self.matrix, self.block, self.reads = blocks, matrix, block, reads
        self._given = Tensor()  # what a parameter was last given, whose address shows whether it has changed since
        vars(matrix)[_HOME] = self

    def fetch(self) -> None:
        self.blocks.fetch(self)

    @property
    def is_changed(self) -> bool:
        matrix = self.matrix
        return self.reads is None or (isinstance(matrix, Tensor) and matrix.data_ptr() != self._given.data_ptr())

    def load(self, *, copy: bool = False) -> None:
        """On a CPU, packed bytes are used in their mapped file, unless `copy` is set."""
        assert self.reads is not None
        matrix, device = self.matrix, self.blocks.device
        if isinstance(matrix, PackedWeight):
            matrix.replace_planes({name: read().to(device, copy=copy) for name, read in self.reads.items()})
        else:
            values = self.reads[""]().to(device)
            matrix.data = self._given = values.to(matrix.dtype, copy=True, memory_format=torch.contiguous_format)

    def save(self) -> None:
        tensors = self.matrix.planes() if isinstance(self.matrix, PackedWeight) else {"": self.matrix}
        self.reads = {name: self.blocks.scratch.put(one) for name, one in tensors.items()}

    def unload(self) -> None:
        matrix, device = self.matrix, self.blocks.device
        if isinstance(matrix, PackedWeight):
            matrix.replace_planes({name: _absent(one, device) for name, one in matrix.planes().items()})
        else:
            matrix.data = self._given = _absent(matrix, device)


def _absent(like: Tensor, device: torch.device) -> Tensor:
    """A tensor of the same shape that takes one element's memory."""
    fill = torch.nan if like.is_floating_point() else 0
    return torch.full((), fill, dtype=like.dtype, device=device).expand(like.shape)


class Blocks:
    """A split model's blocks, and the matrices that are loaded."""

    def __init__(self, model: Any, reads: Mapping[Matrix, Reads], device: torch.device, scratch: Scratch) -> None:
        """Splits a model on the CPU, and moves it to `device`. `reads` has every matrix, whose values are ignored."""
        self.device, self.scratch = device, scratch
        self.stacked, self.others = find_blocks(model)
        self.keeps_packed = False  # whether a weight stays loaded once it is packed, since all of them will fit
        self.spare_bytes = 0  # that inputs may take while they wait for a block
        self.seconds = 0.0  # spent in loading and unloading
        self._model, self._hooks, self._holding = model, ExitStack(), False
        self._loaded: dict[Home, None] = {}
        self._running: list[nn.Module] = []
        self._homes: dict[Home, None] = {}
        owners = {one: block for block in reversed((*self.stacked, *self.others)) for one in matrices(block)}
        with self._moving():
            for matrix, own in reads.items():
                self._homes[home := Home(self, matrix, owners.get(matrix, model), own)] = None
                home.unload()
            map_tensors(model, lambda tensor: tensor.to(device))
            for home in [one for one in self._homes if one.matrix not in owners]:
                self._settle(home)
        for block in (*self.stacked, *self.others):
            self._hooks.enter_context(block.register_forward_pre_hook(self._enter, with_kwargs=True, prepend=True))
            self._hooks.enter_context(block.register_forward_hook(self._leave, always_call=True))
        vars(model)[_BLOCKS] = self

    def fetch(self, home: Home) -> None:
        """Loads one matrix, in the place of any other block."""
        self._load([home], home.block)

    def is_loaded(self, home: Home) -> bool:
        return home in self._loaded

    def replace(self, old: Home, weight: PackedWeight) -> None:
        """Takes a packed weight in the place of a parameter. Tied layers each hand over the same one."""
        if old not in self._homes:
            return
        del self._homes[old]
        self._loaded.pop(old, None)
        assert isinstance(old.matrix, Tensor)
        weight.placeholder.data = old.matrix.new_empty(0)  # it may have been packed from a narrower dtype
        self._homes[home := Home(self, weight, old.block, None)] = None
        self._loaded[home] = None
        with self._moving():
            old.unload()
            self._unload_all_but(old.block)

    def add(self, matrix: Matrix, block: nn.Module, reads: Reads) -> None:
        """Has a matrix read from `reads` from now on, and unloads it."""
        home = home_of(matrix) or Home(self, matrix, block, reads)
        self._homes[home], home.reads = None, reads
        self._loaded.pop(home, None)
        with self._moving():
            home.unload()
            return_freed_pages()

    def unload(self) -> None:
        """Unloads whichever block is loaded."""
        with self._moving():
            self._unload_all_but(nn.Module())

    def join(self) -> None:
        """Loads every matrix for good, which leaves an ordinary model."""
        with self._moving():
            for home in list(self._homes):
                self._settle(home)
        self._hooks.close()
        del vars(self._model)[_BLOCKS]

    def leave_in_files(self) -> None:
        """Ends the split with every matrix mapped from its file, as it is stored. The model can then only be read."""
        with self._moving():
            for home in list(self._homes):
                if home in self._loaded and home.is_changed:
                    home.save()
                assert home.reads is not None
                if isinstance(home.matrix, PackedWeight):
                    home.matrix.replace_planes({name: read() for name, read in home.reads.items()})
                else:
                    home.matrix.data = home.reads[""]()
                del self._homes[home], vars(home.matrix)[_HOME]
            self._loaded.clear()
        self._hooks.close()
        del vars(self._model)[_BLOCKS]

    @contextmanager
    def holding(self) -> Iterator[None]:
        """A context in which no layer outside the stack is unloaded, and no pass pauses."""
        self._holding, token = True, PAUSE.set(None)
        try:
            yield
        finally:
            self._holding = False
            PAUSE.reset(token)

    def _enter(self, block: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._running and (pause := PAUSE.get()) is not None:
            pause(block, (args, kwargs))
        self._load(_homes_in(block), block)
        self._running.append(block)

    def _leave(self, block: nn.Module, *_: object) -> None:
        if self._running[-1:] == [block]:
            self._running.pop()

    def _load(self, homes: list[Home], block: nn.Module) -> None:
        if absent := [one for one in homes if one not in self._loaded]:
            with self._moving():
                self._unload_all_but(block)
                for home in absent:
                    home.load()
                    self._loaded[home] = None

    def _unload_all_but(self, block: nn.Module) -> None:
        needed = (block, *self._running, *(self.others if self._holding else ()))
        if unneeded := self._loaded.keys() - {home for one in needed for home in _homes_in(one)}:
            for home in [one for one in self._loaded if one in unneeded]:
                if home.is_changed and self.keeps_packed and isinstance(home.matrix, PackedWeight):
                    self._settle(home)
                    continue
                if home.is_changed:
                    home.save()
                home.unload()
                del self._loaded[home]
            return_freed_pages()

    def _settle(self, home: Home) -> None:
        if home not in self._loaded or not home.is_changed:
            home.load(copy=True)
        self._loaded.pop(home, None)
        del self._homes[home], vars(home.matrix)[_HOME]

    @contextmanager
    def _moving(self) -> Iterator[None]:
        start = time.perf_counter()
        with torch.inference_mode(False), torch.no_grad():  # a weight outlasts the pass that loaded it
            yield
        self.seconds += time.perf_counter() - start


def _homes_in(module: nn.Module) -> list[Home]:
    return [home for one in matrices(module) if (home := home_of(one))]


def blocks_of(model: nn.Module) -> Blocks | None:
    """None unless the model is split."""
    blocks: Blocks | None = vars(model).get(_BLOCKS)
    return blocks


def home_of(matrix: Tensor | PackedWeight | None) -> Home | None:
    """None for a matrix that is always loaded."""
    home: Home | None = None if matrix is None else vars(matrix).get(_HOME)
    return home


def is_loaded(matrix: Tensor | PackedWeight) -> bool:
    return (home := home_of(matrix)) is None or home.blocks.is_loaded(home)


def loaded(parameter: nn.Parameter) -> nn.Parameter:
    """The parameter, with its values. They last until another block is loaded, and in a `detach()` for good."""
    if home := home_of(parameter):
        home.fetch()
    return parameter


def stored_values(parameter: nn.Parameter) -> Tensor:
    """A parameter's values, only to be read. Those that are not loaded stay in their file's dtype, if that is exact."""
    if (home := home_of(parameter)) is None or is_loaded(parameter):
        return parameter.detach()
    assert home.reads is not None
    values = home.reads[""]().to(parameter.device)
    return values if torch.promote_types(values.dtype, parameter.dtype) == parameter.dtype else values.to(parameter)


def host_tensors(matrix: Tensor | PackedWeight) -> dict[str, Tensor]:
    """A packed weight's planes, or a tensor under "". Those of a split model are not loaded onto its device."""
    if (home := home_of(matrix)) is None or is_loaded(matrix):
        return matrix.planes() if isinstance(matrix, PackedWeight) else {"": matrix}
    assert home.reads is not None
    found = {name: read() for name, read in home.reads.items()}
    return found if isinstance(matrix, PackedWeight) else {"": found[""].to(matrix.dtype)}


def reader(parameter: nn.Parameter) -> Read:
    """A function that gives the present values of a split model's parameter, on the CPU, at any later time."""
    home = home_of(parameter)
    assert home is not None
    if is_loaded(parameter) and home.is_changed:
        home.save()
    assert home.reads is not None
    return home.reads[""]


def read_again(weight: PackedWeight, plane: Read) -> None:
    """Says how the one plane of a split model's weight can be read again, which spares the scratch file a copy."""
    if home := home_of(weight):
        home.blocks.add(weight, home.block, {"data": plane})


def untie(module: nn.Module, name: str) -> None:
    """Gives a module a parameter of its own, with the values of the one that it shares."""
    shared = module.get_parameter(name)
    setattr(module, name, own := nn.Parameter(shared.detach(), shared.requires_grad))
    if home := home_of(shared):
        home.blocks.add(own, module, {"": reader(shared)})
