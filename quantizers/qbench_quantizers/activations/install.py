"""Gives a model the activation quantizers that a scheme asks for."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from qbench_quantizers.activations import places
from qbench_quantizers.activations.attaching import module_names
from qbench_quantizers.activations.estimating import estimating
from qbench_quantizers.activations.formats import UPSTREAM, activation_format, is_static
from qbench_quantizers.activations.kv_cache import cache_argument
from qbench_quantizers.activations.places import ACTIVATIONS, INPUT, KV_CACHE, MATMULS, OUTPUT, QuantizerLocation
from qbench_quantizers.activations.quantizer import BaseQuantizer
from qbench_quantizers.activations.rounding import group_count
from qbench_quantizers.activations.selection import Selection, select
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.compat.torch_private import TransposedConvolution
from qbench_quantizers.forms import Kind
from qbench_quantizers.kinds import registry_projections
from qbench_quantizers.layers.blocks import blocks_of
from qbench_quantizers.layers.discovery import has_matmuls, is_bypassed, is_users, matmul_parameters
from qbench_quantizers.layers.parameters import parameter_ref
from qbench_quantizers.methods.calibration import calibrating, each_batch, run_batch, run_watched
from qbench_quantizers.plan import Plan, PlanEntry, PlannedQuantizer
from qbench_quantizers.planning.roles import Role
from qbench_quantizers.planning.scheme import KEEP, Rule, Scheme
from qbench_quantizers.ranges import MINMAX

_FUSED = (nn.RNNBase, nn.RNNCellBase, TransposedConvolution)


def check_activations(model: nn.Module, plan: Plan, scheme: Scheme, calibration: Iterable[Any] | None) -> Plan:
    """Runs before the model changes, on the meta device too. Raises whatever can be known by then."""
    if not scheme.activation_formats:
        return plan
    quantizers = (*_caches(model, scheme), *_matmuls(model, scheme), *_edges(model, scheme))
    covered = {one.module for one in quantizers if one.kind == MATMULS}
    _check_kept_inputs(model, plan, scheme, covered)
    decoded = [entry for entry in plan.entries if entry.activations and _is_out_of_reach(model, entry, covered)]
    entries = tuple(
        replace(entry, activations=None) if entry in decoded else _with_range(model, entry) for entry in plan.entries
    )
    notice = "{} weights, such as {}, are in no matmul that qbench can reach, so their inputs stay float"
    notices = [notice.format(len(decoded), decoded[0].name)] if decoded else []
    notices += [] if scheme.strict else ["strict = false: a quantizer that cannot act lets floats through"]
    plan = Plan(entries, (*plan.notices, *notices), quantizers)

    if not quantizers and not any(entry.activations for entry in entries):
        key = next(iter(scheme.activation_formats))
        raise QbenchError(f"{key}: it reaches no layer of this model. Remove it, or the rules that keep every layer.")
    taken: set[tuple[nn.Module, str]] = set()
    for place in _places(model, plan, scheme):
        if place.kind != ACTIVATIONS:
            there, spot = places.existing(model, place), (model.get_submodule(place.name), place.kind)
            if there is not None or spot in taken:
                raise QbenchError(f"{place}: it already has a quantizer. Remove one, or start from the float model.")
            taken.add(spot)
    # A method runs the inputs before it packs anything. A model that is loading cannot run, and a split one is slow.
    tried = scheme.needs_calibration or blocks_of(model) or any(one.is_meta for one in model.parameters())
    if calibration is not None and scheme.has_static_ranges and not tried:
        _run(model, calibration, whole_head=False)
    return plan


def install_activations(model: nn.Module, plan: Plan, scheme: Scheme, calibration: Iterable[Any] | None) -> Plan:
    """Runs once the weights are in place, on the plan of `check_activations`. `calibration` sets the static ranges."""
    wanted = list(_places(model, plan, scheme))
    for place in wanted:
        places.put(model, place)
    if calibration is None or not any(is_static(place.format) for place in wanted):
        return plan
    heads = [entry for entry in plan.entries if entry.role == Role.HEAD and entry.activations]
    with estimating(model, scheme.ranges or MINMAX) as notices:
        _run(model, calibration, whole_head=bool(heads) or any(one.kind in (INPUT, OUTPUT) for one in plan.quantizers))
    return replace(plan, notices=(*plan.notices, *notices))


def _run(model: nn.Module, calibration: Iterable[Any], *, whole_head: bool) -> None:
    with calibrating(model):
        batches = each_batch(model, calibration)
        run_watched(model, {}, batches, lambda *_: None, lambda _, one: run_batch(model, one, whole_head=whole_head))


def _places(model: nn.Module, plan: Plan, scheme: Scheme) -> Iterator[QuantizerLocation]:
    lenient = not scheme.strict
    for entry in (one for one in plan.entries if one.activations):
        format = str(entry.activations)
        if entry.format and not (format == UPSTREAM and _multiplies_copies(model, entry)):
            yield QuantizerLocation(entry.name, ACTIVATIONS, format, lenient)
            continue
        paths = [name.rpartition(".")[0] for name in (entry.name, *entry.aliases)]
        for layer, path in {model.get_submodule(path): path for path in reversed(paths)}.items():
            if not isinstance(layer, nn.Embedding):
                yield QuantizerLocation(path, INPUT, format, lenient)
    yield from (QuantizerLocation(*one, lenient) for one in plan.quantizers)


def _multiplies_copies(model: nn.Module, entry: PlanEntry) -> bool:
    """Whether the weight multiplies copies of its module's input, as convolutions and experts do."""
    ref = parameter_ref(model, entry)
    return ref.kind == Kind.CONVOLUTION or entry.name.rpartition(".")[2] in registry_projections(ref.layers[0])[:1]


def _with_range(model: nn.Module, entry: PlanEntry) -> PlanEntry:
    """Adds a packed weight's static range to its bytes: two float32 ends for each group."""
    if not (entry.format and is_static(entry.activations)):
        return entry
    groups = group_count(parameter_ref(model, entry).form.packed_shape[-1], activation_format(entry.activations))
    return replace(entry, nbytes=entry.nbytes + 8 * groups)


def _is_out_of_reach(model: nn.Module, entry: PlanEntry, covered: set[str]) -> bool:
    """Whether no quantizer would see the input: an LSTM, say, reads its weights inside one call of torch."""
    ref = parameter_ref(model, entry)
    if not entry.format:
        path = entry.name.rpartition(".")[0]
        is_reached = ref.kind == Kind.LAYER and path.rpartition(".")[0] in covered
        return is_bypassed(model, path) and not is_reached
    reached = any(isinstance(one, nn.MultiheadAttention) or has_matmuls(one) for one in ref.layers)
    return ref.kind == Kind.BARE and (not reached or isinstance(ref.layers[0], _FUSED))


def _check_kept_inputs(model: nn.Module, plan: Plan, scheme: Scheme, covered: set[str]) -> None:
    """Refuses a rule that keeps one parameter's input float, where a matmul quantizer rounds them all."""
    floats = {entry.name for entry in plan.entries if not entry.format}
    for place, rule, selection in _rules(model, scheme, ACTIVATIONS) if covered else ():
        for name in selection.names if rule.activations == KEEP else ():
            path, _, attribute = name.rpartition(".")
            if name in floats and path in covered and attribute in matmul_parameters(model.get_submodule(path)):
                raise QbenchError(
                    f"{place}.activations: {name} is a float operand of a functional matmul, whose input follows its "
                    'module. Give that module matmuls = "keep" instead.'
                )


def _own_modules(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if not isinstance(module, BaseQuantizer)}


def _rules(model: nn.Module, scheme: Scheme, key: str) -> Iterator[tuple[str, Rule, Selection]]:
    for index, rule in enumerate(scheme.rules):
        if getattr(rule, key) is not None:
            place = f"rules[{index}]"
            yield place, rule, select(model, [pattern.text for pattern in rule.match], f"{place}.match")


def _by_rule(model: nn.Module, scheme: Scheme, key: str, candidates: list[str], noun: str) -> dict[str, str]:
    chosen: dict[str, str] = {}
    for place, rule, selection in _rules(model, scheme, key):
        names = [name for name in candidates if selection.covers(name)]
        if key == MATMULS:  # Its matmuls may be called in a way that its code does not show.
            names += [name for name, one in selection if isinstance(one, nn.Module) and is_users(one)]
        if not names and (key == KV_CACHE or getattr(rule, key) != KEEP):
            raise QbenchError(f"{place}.{key}: the rule matches no {noun}. Change its pattern, or remove this key.")
        chosen = dict.fromkeys(names, getattr(rule, key)) | chosen
    return chosen


def _planned(kind: str, formats: dict[str, str]) -> list[PlannedQuantizer]:
    return [PlannedQuantizer(name, kind, format) for name, format in formats.items() if format != KEEP]


def _caches(model: nn.Module, scheme: Scheme) -> list[PlannedQuantizer]:
    key = next((key for key in scheme.activation_formats if key.endswith(KV_CACHE)), None)
    if key is None:
        return []
    modules = _own_modules(model)
    configs = [getattr(module, "config", None) for module in modules.values()]
    if any(getattr(one, flag, False) for one in configs for flag in ("is_encoder_decoder", "add_cross_attention")):
        raise QbenchError(f"{key}: a model with cross-attention keeps two caches, which is not supported. Remove it.")
    layers = [name for name, module in modules.items() if cache_argument(module)]
    if not layers:
        raise QbenchError(
            f"{key}: no layer of this model puts keys and values into a transformers cache. Remove it. For a cache "
            "of your own, quantize the outputs of the modules that make its keys and values."
        )
    formats = dict.fromkeys(layers, scheme.kv_cache or KEEP)
    return _planned(KV_CACHE, formats | _by_rule(model, scheme, KV_CACHE, layers, "attention layer with a cache"))


def _matmuls(model: nn.Module, scheme: Scheme) -> list[PlannedQuantizer]:
    modules = _own_modules(model)
    users = [name for name, module in modules.items() if is_users(module) and has_matmuls(module)]
    formats = {}
    if scheme.matmuls is None and users:
        inherited = dict.fromkeys(users, scheme.activations or KEEP)
        for _, rule, selection in reversed(list(_rules(model, scheme, ACTIVATIONS))):
            inherited |= {name: str(rule.activations) for name in users if selection.covers(name)}
        formats = {name: format for name, format in inherited.items() if format != UPSTREAM}
    candidates = users
    if any(key.endswith(MATMULS) for key in scheme.activation_formats):
        candidates = [name for name, module in modules.items() if name in users or _is_attention(module)]
    if scheme.matmuls not in (None, KEEP):
        if not candidates:
            raise QbenchError(
                "matmuls: no functional matmul was found in this model's own modules or attention layers. Remove "
                "matmuls, or name the module in a rule."
            )
        formats = dict.fromkeys(candidates, str(scheme.matmuls))
    return _planned(MATMULS, formats | _by_rule(model, scheme, MATMULS, candidates, "module with a functional matmul"))


def _is_attention(module: nn.Module) -> bool:
    """Whether it is an attention layer. transformers' other matmuls, for positions and routing, stay float."""
    return type(module).__name__.endswith("Attention") and has_matmuls(module)


def _edges(model: nn.Module, scheme: Scheme) -> list[PlannedQuantizer]:
    found = []
    for kind in (INPUT, OUTPUT):
        formats: dict[str, str] = {}
        kept = Selection(model, ())
        for place, rule, selection in _rules(model, scheme, kind):
            if getattr(rule, kind) == KEEP:
                kept |= selection
                continue
            names = [name for name in module_names(model, selection, f"{place}.match") if not kept.covers(name)]
            formats = dict.fromkeys(names, getattr(rule, kind)) | formats
        found += _planned(kind, formats)
    return found
