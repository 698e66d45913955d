"""Finds parts of a model with the `match` language."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor, nn

from qbench_quantizers.activations.places import adopt_orphans
from qbench_quantizers.common.devices import dtype_name
from qbench_quantizers.common.errors import QbenchError, did_you_mean
from qbench_quantizers.layers.inventory import class_names
from qbench_quantizers.layers.parameters import check_model
from qbench_quantizers.modules import float_class, packed_weights
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.planning.matching import Location, Pattern, explain_no_match, parse_match

_MOST_SHOWN = 12
_OURS = "qbench_quantizers."


class Found(NamedTuple):
    name: str
    value: Any  # a module or a parameter


class Selection:
    """Modules and parameters of one model, in its order. Each stands for everything under it.

    It holds their names, so it stays valid when they are quantized or replaced.
    """

    def __init__(self, model: nn.Module, names: Iterable[str]) -> None:
        self.model = model
        self._names = dict.fromkeys(names)

    @property
    def names(self) -> list[str]:
        return list(self._names)

    @property
    def modules(self) -> list[nn.Module]:
        """The distinct modules that were found."""
        return list(dict.fromkeys(value for _, value in self if isinstance(value, nn.Module)))

    @property
    def parameter_names(self) -> list[str]:
        """The names of the parameters in the selection or under it. A packed one has its float name."""
        return [node.name for node in _nodes(self.model) if not node.is_module and self.covers(node.name)]

    @property
    def parameters(self) -> list[Tensor]:
        """One for each of `parameter_names`."""
        return [_get(self.model, name) for name in self.parameter_names]

    @property
    def packed_weights(self) -> dict[str, PackedWeight]:
        places = {name: _holder(self.model, name) for name in self.parameter_names}
        found = {name: packed_weights(module).get(attribute) for name, (module, attribute) in places.items()}
        return {name: weight for name, weight in found.items() if weight is not None}

    def covers(self, name: str) -> bool:
        """Whether the module or parameter of that dotted name was found, or lies under one that was."""
        return any(above in self._names for above in _lineage(name))

    def replace(self, make: Callable[[Any], Any]) -> "Selection":
        """Puts `make(old)` in the place of each, inner ones first. If that fails, the old ones are all put back."""
        if isinstance(make, nn.Module) or not callable(make):
            raise QbenchError(
                f"replace: got a {type(make).__name__}. Pass a function that takes the old module and returns the "
                "new one, such as `lambda old: nn.Identity()`."
            )
        if not self:
            raise QbenchError("replace: the selection is empty, so nothing would change. Check its pattern.")
        olds = dict(self)
        for name in olds:
            self._check_replaceable(name)
        # What has two names, such as a layer that is used twice, stays one object.
        made: dict[int, Any] = {}
        with ExitStack() as undo:
            for name in sorted(olds, key=lambda name: -name.count(".")):
                old = olds[name]
                if id(old) not in made:
                    made[id(old)] = _checked_replacement(name, old, make(old))
                holder, attribute = _holder(self.model, name)
                setattr(holder, attribute, made[id(old)])
                undo.callback(setattr, holder, attribute, old)
            adopt_orphans(self.model)
            undo.pop_all()
        for old in olds.values():
            # A new module starts in training mode, where its dropout would spoil an evaluation.
            if isinstance(old, nn.Module) and not old.training and made[id(old)] is not old:
                made[id(old)].eval()
        return self

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Found]:
        return (Found(name, _get(self.model, name)) for name in self._names)

    def __contains__(self, item: object) -> bool:
        return item in self._names if isinstance(item, str) else any(value is item for _, value in self)

    def __getitem__(self, key: int | str | slice) -> Any:
        """The module or parameter at a position, or of a name. A slice gives a selection."""
        if isinstance(key, slice):
            return Selection(self.model, self.names[key])
        return _get(self.model, self._name_at(key))

    def __setitem__(self, key: int | str, new: Any) -> None:
        Selection(self.model, [self._name_at(key)]).replace(lambda _: new)

    def __or__(self, other: "Target") -> "Selection":
        names = self._names | _resolve(self.model, other, "selection")._names
        return Selection(self.model, (node.name for node in _nodes(self.model) if node.name in names))

    def __and__(self, other: "Target") -> "Selection":
        that = _resolve(self.model, other, "selection")
        names = (self | that).names
        return Selection(self.model, (name for name in names if self.covers(name) and that.covers(name)))

    def __sub__(self, other: "Target") -> "Selection":
        that = _resolve(self.model, other, "selection")
        return _largest_parts(self.model, _nodes(self.model), self._names, self.covers, that.covers)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Selection) and self.model is other.model and self.names == other.names

    def __hash__(self) -> int:
        return hash((self.model, *self._names))

    def __repr__(self) -> str:
        lines = [f"  {name or '(the model)'}: {self._describe(name)}" for name in self.names[:_MOST_SHOWN]]
        if len(self) > _MOST_SHOWN:
            lines.append(f"  and {len(self) - _MOST_SHOWN} more")
        return "\n".join([f"Selection of {len(self)} in {type(self.model).__name__}", *lines])

    def _describe(self, name: str) -> str:
        try:
            value = _get(self.model, name)
        except QbenchError:
            return "no longer in the model"
        if isinstance(value, nn.Module):
            return type(value).__name__ if "\n" in (text := repr(value)) else text
        holder, attribute = _holder(self.model, name)
        packed = packed_weights(holder).get(attribute)
        stored = dtype_name(value.dtype) if packed is None else packed.extra_repr()
        return f"{' x '.join(map(str, value.shape)) or 'scalar'}, {stored}"

    def _name_at(self, key: int | str) -> str:
        if not isinstance(key, str):
            return self.names[key]
        if key not in self._names:
            raise QbenchError(f'"{key}" is not in the selection.{did_you_mean(key, self.names)} `.names` lists it.')
        return key

    def _check_replaceable(self, name: str) -> None:
        if not name:
            raise QbenchError("replace: the selection holds the model itself, which has no parent. Select its parts.")
        holder, attribute = _holder(self.model, name)
        if attribute in packed_weights(holder):
            raise QbenchError(f"{name}: a packed weight cannot be replaced. Replace its module instead.")


Target = str | Sequence[str] | Selection | nn.Module


def find(model: nn.Module, pattern: str | Sequence[str]) -> Selection:
    """The modules and parameters that a pattern matches, or that every pattern of a list does. It may be empty.

    A module that has a part excluded by `!` gives way to its other parts.
    """
    check_model(model, "Pass the model first.")
    return _find(model, parse_match(pattern, "pattern"))


def select(model: nn.Module, target: Target, place: str = "layers") -> Selection:
    """Resolves an argument that says which layers to act on, and raises if it finds none. Errors start with `place`."""
    if found := _resolve(model, target, place):
        return found
    if isinstance(target, Selection | nn.Module):
        raise QbenchError(f"{place}: the selection is empty. Check its pattern.")
    candidates = [[node.location] for node in _nodes(model)]
    raise QbenchError(f"{place}: {explain_no_match(parse_match(target, place), candidates)}")


class _Node(NamedTuple):
    location: Location
    is_module: bool

    @property
    def name(self) -> str:
        return self.location.name

    def is_matched_by(self, pattern: Pattern) -> bool:
        """Whether the pattern matches the node's own name or class, and not only a module above it."""
        if pattern.on_class:
            return self.is_module and pattern.points_at([self.location])
        return bool(self.name and pattern.regex.fullmatch(self.name))


def _nodes(model: nn.Module) -> list[_Node]:
    """Each module, then its parameters, then its children. What qbench has added to the model is left out."""
    nodes = []

    def visit(name: str, module: nn.Module, above: tuple[tuple[str, ...], ...]) -> None:
        classes, prefix = (*above, class_names(module)), f"{name}." if name else ""
        nodes.append(_Node(Location(name, classes), True))
        floats = [key for key, parameter in module._parameters.items() if parameter is not None]
        nodes.extend(_Node(Location(prefix + key, classes), False) for key in (*packed_weights(module), *floats))
        for key, child in module._modules.items():
            if child is not None and (packed_weights(child) or not float_class(child).__module__.startswith(_OURS)):
                visit(prefix + key, child, classes)

    visit("", model, ())
    return nodes


def _find(model: nn.Module, patterns: Sequence[Pattern]) -> Selection:
    nodes = _nodes(model)
    wanted, unwanted = ([one for one in patterns if one.negated == negated] for negated in (False, True))

    def holding(some: Sequence[Pattern]) -> set[str]:
        # The model itself has no name for a glob to match.
        unnamed = all(one.on_class or one.negated for one in some)
        return {one.name for one in nodes if (one.name or unnamed) and all(each.holds([one.location]) for each in some)}

    inside = holding(wanted)
    allowed = holding(unwanted) | (set() if any(one.on_class for one in unwanted) else {""})
    # A parameter is listed apart from its module only when the module does not stand for it.
    matched = {node.name for node in nodes if node.is_module and any(map(node.is_matched_by, wanted))}
    return _largest_parts(model, nodes, matched, inside.__contains__, lambda name: name not in allowed)


def _largest_parts(
    model: nn.Module,
    nodes: Sequence[_Node],
    matched: Iterable[str],
    is_inside: Callable[[str], bool],
    is_excluded: Callable[[str], bool],
) -> Selection:
    """Selects the nodes that are inside and hold nothing excluded, if they are `matched` or under no other."""
    spoilt = {above for node in nodes if is_excluded(node.name) for above in _lineage(node.name)}
    whole = dict.fromkeys(node.name for node in nodes if is_inside(node.name) and node.name not in spoilt)
    listed = {"", *matched}
    return Selection(model, (name for name in whole if name in listed or name.rpartition(".")[0] not in whole))


def _resolve(model: nn.Module, target: Target, place: str) -> Selection:
    if isinstance(target, Selection):
        if target.model is not model:
            raise QbenchError(f"{place}: the selection is of another model. Call qbench.find on this one.")
        return target
    if isinstance(target, nn.Module):
        if names := [name for name, module in model.named_modules(remove_duplicate=False) if module is target]:
            return Selection(model, names)
        raise QbenchError(f"{place}: this {type(target).__name__} is not part of the model. Pass one of its modules.")
    return _find(model, parse_match(target, place))


def _lineage(name: str) -> list[str]:
    """The name, and those of the modules above it up to the model's own, which is empty."""
    return [*Location(name).names(), ""]


def _holder(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return _get(model, path), attribute


def _get(model: nn.Module, name: str) -> Any:
    value: Any = model
    for part in name.split(".") if name else ():
        child = value._modules.get(part) if isinstance(value, nn.Module) else None
        value = getattr(value, part, None) if child is None else child
        if not isinstance(value, nn.Module | Tensor):
            raise QbenchError(f"{name}: the model has changed, and no longer has this. Call qbench.find again.")
    return value


def _checked_replacement(name: str, old: object, new: object) -> nn.Module | nn.Parameter:
    if isinstance(old, nn.Module) and isinstance(new, nn.Module):
        return new
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        if isinstance(new, nn.Parameter):
            return new
        return nn.Parameter(new.detach(), old.requires_grad and new.is_floating_point())
    wanted = "a module" if isinstance(old, nn.Module) else "a tensor"
    raise QbenchError(f"{name}: its replacement is a {type(new).__name__}. Return {wanted}, or the old one to keep it.")
