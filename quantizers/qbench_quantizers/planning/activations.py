"""Says in a plan which weights multiply quantized inputs. It imports no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.forms import Kind
from qbench_quantizers.plan import Plan, PlanEntry
from qbench_quantizers.planning.matching import quote
from qbench_quantizers.planning.roles import ParameterInfo, Role
from qbench_quantizers.planning.scheme import KEEP, Rule, Scheme

_NO_INPUTS = (Role.EMBEDDING, Role.POSITION_EMBEDDING, Role.LOOKUP, Role.NORM, Role.BIAS)
# In floats, these take a format only from a rule that points at them.
_SPARED = (Role.HEAD, Role.ROUTER, Role.TOWER)
_HOOKED_KINDS = (Kind.LAYER, Kind.CONVOLUTION)
_LAYERS = frozenset({"Linear", "_ConvNd"})


def plan_activations(plan: Plan, parameters: Sequence[ParameterInfo], scheme: Scheme) -> Plan:
    pairs = list(zip(parameters, plan.entries, strict=True))
    chosen: dict[str, str] = {}
    notices = []
    aimed: dict[str, str] = {}  # as `chosen`, with the parameters that cannot take a format
    for index, rule in enumerate(scheme.rules):
        if rule.activations is not None:
            matched = rule.matched(parameters, place := f"rules[{index}]")
            names = _covered(rule, place, matched, {entry.name: entry for entry in plan.entries})
            if names and not names - chosen.keys():
                notices.append(f"{place}.activations has no effect: earlier rules take every layer it matches")
            chosen = dict.fromkeys(names, rule.activations) | chosen
            aimed = dict.fromkeys((one.name for one in matched), rule.activations) | aimed
    if scheme.activations:
        for parameter, entry in pairs:
            is_meant = entry.format if scheme.packs_weights else parameter.role not in _SPARED
            if is_meant and _has_inputs(parameter, entry):
                chosen.setdefault(entry.name, scheme.activations)
    default = scheme.activations if scheme.activations and not scheme.packs_weights else KEEP
    missed = [one for one, entry in pairs if _needs_packing(one, entry) and aimed.get(one.name, default) != KEEP]
    if missed:
        kind = "experts" if missed[0].role == Role.EXPERTS else "bare parameters"
        notices.append(f"{kind} take quantized inputs only when they are packed, so {missed[0].name} gets floats")
    formats = {name: format for name, format in chosen.items() if format != KEEP}
    entries = tuple(replace(entry, activations=formats.get(entry.name)) for entry in plan.entries)
    return Plan(entries, (*plan.notices, *notices))


def _has_inputs(parameter: ParameterInfo, entry: PlanEntry) -> bool:
    """Whether the parameter may multiply inputs. For a packed bare one, only its module's code can tell."""
    if parameter.role in _NO_INPUTS or len(parameter.shape) < 2:
        return False
    if entry.format is None:
        return parameter.kind in _HOOKED_KINDS and parameter.role != Role.SHORT_CONVOLUTION
    return parameter.has_inputs or parameter.kind == Kind.BARE


def _needs_packing(parameter: ParameterInfo, entry: PlanEntry) -> bool:
    """Whether it is a float matmul weight outside any layer, which leaves no input to put a hook on."""
    if entry.format or parameter.functional or parameter.kind in _HOOKED_KINDS or len(parameter.shape) < 2:
        return False
    # Pruning and parametrizations keep a layer's weight under another name.
    in_layer = any(_LAYERS.intersection(classes) for classes in parameter.locations[0].classes)
    return in_layer or parameter.role in (Role.EXPERTS, Role.MATMUL)


def _covered(rule: Rule, place: str, matched: Sequence[ParameterInfo], entries: Mapping[str, PlanEntry]) -> set[str]:
    """The names of the weights, among a rule's matches, whose inputs take its format."""
    able = [(one, entries[one.name]) for one in matched if _has_inputs(one, entries[one.name])]
    if not able and rule.activations != KEEP:
        raise QbenchError(
            f"{place}.activations: {quote(rule.match)} matches no layer that multiplies its input, only the likes of "
            f'"{matched[0].name}". Give its weights a format too, or use the key input or matmuls.'
        )
    meant = [entry for one, entry in able if entry.format or one.role not in _SPARED]
    return {entry.name for entry in meant or [entry for _, entry in able]}
