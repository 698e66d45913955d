"""Resolves a scheme against a model's parameters, from their names, shapes and roles alone."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.formats import get_format
from qbench_quantizers.formats.ggml import with_effort
from qbench_quantizers.forms import Kind
from qbench_quantizers.plan import Plan, PlanEntry
from qbench_quantizers.planning import methods
from qbench_quantizers.planning.matching import quote
from qbench_quantizers.planning.mixes import MIXES, ModelFacts, choose_types, fit_to_width, is_quantizable
from qbench_quantizers.planning.roles import ParameterInfo, Role, gguf_name
from qbench_quantizers.planning.rotations import unties
from qbench_quantizers.planning.scheme import KEEP, Rule, Scheme

_Request = tuple[str, str]  # a format or KEEP, and the reason

_HEAD_ROLES = (Role.HEAD, Role.EMBEDDING)
_NOT_WEIGHTS = (Role.NORM, Role.BIAS, Role.ROUTER, Role.POSITION_EMBEDDING)
# These could be packed, but stay float unless a rule is aimed at them alone.
_FLOAT_BY_DEFAULT = {
    Role.POSITION_EMBEDDING: "position embedding",
    Role.ROUTER: "router",
    Role.LOOKUP: "an embedding, but not of tokens",
    Role.SHORT_CONVOLUTION: "short convolution",
    Role.BIAS: "bias",
}
_NO_INPUTS = (Role.EMBEDDING, Role.POSITION_EMBEDDING, Role.LOOKUP, Role.NORM, Role.BIAS)
# In floats, these take a format only from a rule that points at them.
_SPARED = (Role.HEAD, Role.ROUTER, Role.TOWER)
_HOOKED_KINDS = (Kind.LAYER, Kind.CONVOLUTION)
_LAYERS = frozenset({"Linear", "_ConvNd"})


def make_plan(parameters: Sequence[ParameterInfo], model: ModelFacts, scheme: Scheme | None) -> Plan:
    """Chooses each parameter's format under a scheme. With no scheme, it gives the float baseline's plan."""
    if not any(parameter.numel for parameter in parameters):
        raise QbenchError("the model has no parameters, so there is nothing to plan. Pass a model with weights.")
    if scheme is None:
        return Plan(tuple(_entry(parameter, KEEP, "baseline") for parameter in parameters))

    if unties(methods.steps_of(scheme.method).basis):
        parameters = [part for parameter in parameters for part in _untied(parameter)]
    by_rule, notices = _apply_rules(scheme.rules, parameters)
    model = replace(model, has_importance=methods.gives_importance(scheme.method))
    by_mix = _apply_mix(scheme.mix, parameters, model) if scheme.mix else {}
    entries = tuple(
        _entry(parameter, *(by_rule.get(parameter.name) or _default_request(parameter, scheme, by_mix)))
        for parameter in parameters
    )
    if scheme.packs_weights and not any(entry.format for entry in entries):
        largest = sorted(entries, key=lambda entry: -entry.numel)[:3]
        raise QbenchError(
            f'the scheme "{scheme.name}" packs nothing in this model. Its largest parameters stay float: '
            + ", ".join(f'"{entry.name}" ({entry.reason})' for entry in largest)
            + ". Give a format to the weight of at least one layer, or name a parameter in a rule."
        )
    entries = _at_effort(entries, scheme.effort) if scheme.effort else entries
    methods.check_plan(entries, scheme.method, scheme.mix)
    names_a_head = scheme.head not in (None, KEEP) and not scheme.is_plain
    if names_a_head and not any(parameter.role in _HEAD_ROLES for parameter in parameters):
        notices.append("head has no effect: the model has no output head or token embedding that qbench recognises")
    if scheme.packs_weights:
        notices += _unsupported_notice(parameters, entries)
    return _with_activations(Plan(entries, tuple(notices)), parameters, scheme)


def _untied(parameter: ParameterInfo) -> list[ParameterInfo]:
    """A tied head as an embedding and a head. Any other parameter stays one."""
    tables = tuple(place for place in parameter.locations if "Embedding" in place.classes[-1])
    heads = tuple(place for place in parameter.locations if place not in tables)
    if parameter.role != Role.HEAD or not (tables and heads):
        return [parameter]
    return [replace(parameter, locations=tables, role=Role.EMBEDDING), replace(parameter, locations=heads)]


def _at_effort(entries: tuple[PlanEntry, ...], effort: str) -> tuple[PlanEntry, ...]:
    def raised(name: str | None) -> str | None:
        return name and with_effort(name, effort)

    found = tuple(replace(one, format=raised(one.format), requested=raised(one.requested)) for one in entries)
    if not any(f"effort={effort}" in (one.format or "") for one in found):
        formats = " and ".join(sorted({one.format for one in entries if one.format})) or "floats"
        raise QbenchError(
            f'effort: "{effort}" is for the k-quants, Q4_0 to Q8_0 and IQ4, and this model is packed as {formats}. '
            "Remove effort."
        )
    return found


def _default_request(parameter: ParameterInfo, scheme: Scheme, by_mix: dict[str, _Request]) -> _Request:
    if parameter.obstacle:
        return KEEP, parameter.obstacle
    if parameter.role in _FLOAT_BY_DEFAULT:
        return KEEP, _FLOAT_BY_DEFAULT[parameter.role]
    if parameter.role == Role.TOWER:  # no figure on text would show what packing it does
        return KEEP, "a tower beside the language model"
    # A scheme that quantizes the inputs of functional matmuls stands for their weights too.
    if parameter.kind == Kind.BARE and not (parameter.functional and scheme.activations):
        return KEEP, _bare_reason(parameter)
    if parameter.role in _HEAD_ROLES and scheme.head:
        return scheme.head, "head kept" if scheme.head == KEEP else "head"
    if scheme.weights:
        wanted, reason = scheme.weights, "weights kept" if scheme.weights == KEEP else "weights"
    else:
        wanted, reason = by_mix[parameter.name]
    if _is_too_small(parameter, wanted):
        return KEEP, f"a convolution that {wanted} would not make smaller"
    return wanted, reason


def _bare_reason(parameter: ParameterInfo) -> str:
    if len(parameter.shape) < 2:
        return "not a matrix"
    return f"a bare parameter of {parameter.locations[0].classes[-1][0]}, which no rule names"


def _is_too_small(parameter: ParameterInfo, wanted: str | None) -> bool:
    """Whether a convolution has so few weights that its scales would cost what its codes save."""
    if parameter.kind != Kind.CONVOLUTION or wanted is None or wanted == KEEP:
        return False
    return _entry(parameter, wanted, "").nbytes >= parameter.numel * parameter.itemsize


def _entry(parameter: ParameterInfo, wanted: str, reason: str) -> PlanEntry:
    entry = PlanEntry(
        name=parameter.name,
        aliases=tuple(location.name for location in parameter.locations[1:]),
        shape=parameter.shape,
        numel=parameter.numel,
        role=parameter.role.value,
        layer=parameter.layer,
        format=None,
        requested=None,
        dtype=parameter.dtype,
        nbytes=parameter.numel * parameter.itemsize,
        reason=reason,
    )
    if wanted == KEEP:
        return entry
    *stack, rows, cols = parameter.out_by_in
    fitted = fit_to_width(wanted, cols)
    if fitted != wanted:
        reason += f"; fallback from {wanted}: width {cols} is not a multiple of {get_format(wanted).block}"
    nbytes = math.prod(stack) * get_format(fitted).nbytes(rows, cols) if fitted else entry.nbytes
    return replace(entry, format=fitted, requested=wanted, nbytes=nbytes, reason=reason)


def _apply_mix(mix: str, parameters: Sequence[ParameterInfo], model: ModelFacts) -> dict[str, _Request]:
    names = {parameter.name: gguf_name(parameter) for parameter in parameters}
    # GGUF stores a tied head as the token embedding, and has no output tensor.
    for parameter in parameters:
        if parameter.role == Role.HEAD and any("Embedding" in place.classes[-1] for place in parameter.locations):
            names[parameter.name] = "token_embd.weight"
    shapes = {name: parameter.out_by_in for parameter in parameters if (name := names[parameter.name])}
    choices = choose_types(mix, shapes, model)

    requests = {}
    for parameter in parameters:
        name = names[parameter.name]
        if name:
            wanted, reason = choices[name].requested or KEEP, choices[name].reason
        elif parameter.kind == Kind.EXPERTS:
            wanted, reason = MIXES[mix].stacked or MIXES[mix].base, "experts whose role is not recognised"
        elif is_quantizable("weight" if parameter.functional else parameter.name, parameter.out_by_in):
            wanted, reason = MIXES[mix].base, "base type, as the role is not recognised"
        else:
            wanted, reason = KEEP, "llama-quantize leaves it float"
        requests[parameter.name] = wanted, f"{mix}: {reason}"
    return requests


def _apply_rules(rules: Sequence[Rule], parameters: Sequence[ParameterInfo]) -> tuple[dict[str, _Request], list[str]]:
    requests: dict[str, _Request] = {}
    notices = []
    for index, rule in enumerate(rules):
        if rule.weights is None:
            continue
        place = f"rules[{index}]"
        matched = rule.matched(parameters, place)
        covered = _covered(rule, matched)
        if not covered and rule.weights != KEEP:
            first = matched[0]
            raise QbenchError(
                f"{place}.match: {quote(rule.match)} matches no weight that can be packed, only the likes of "
                f'"{first.name}" ({first.obstacle or "which a rule must name itself"}). '
                "Change the pattern or remove the rule."
            )
        notices += [f"{place}.match: {words}" for words in _idle_parts(rule, parameters, covered)]
        unclaimed = [parameter for parameter in covered if parameter.name not in requests]
        if covered and not unclaimed:
            notices.append(f"{place} has no effect: earlier rules take every weight that it matches")
        reason = f"{place}: {' and '.join(pattern.text for pattern in rule.match)}"
        requests.update({parameter.name: (rule.weights, reason) for parameter in unclaimed})
    return requests, notices


def _idle_parts(rule: Rule, parameters: Sequence[ParameterInfo], covered: Sequence[ParameterInfo]) -> Iterator[str]:
    """Exclusions and alternatives that do nothing. They may be typos, or meant for another model of the suite."""
    for pattern in rule.match:
        parts = pattern.alternatives()
        packs_alone = not pattern.negated and rule.weights != KEEP and len(rule.match) == 1
        for part in parts if pattern.negated or len(parts) > 1 else ():
            found = [one for one in parameters if part.holds(one.locations)]
            if not found:
                yield f'"{part.text}", in "{pattern.text}", matches nothing'
            elif packs_alone and not any(part.holds(one.locations) for one in covered):
                yield f'"{part.text}", in "{pattern.text}", packs nothing: {found[0].name} stays float'


def _covered(rule: Rule, matched: Sequence[ParameterInfo]) -> list[ParameterInfo]:
    """The parameters, among a rule's matches, that take its format."""

    def is_named(parameter: ParameterInfo) -> bool:
        return any(pattern.names(parameter.locations) for pattern in rule.match)

    def reaches(parameter: ParameterInfo) -> bool:
        if len(parameter.shape) < 2 or parameter.role == Role.BIAS:
            return is_named(parameter)
        if any(pattern.points_at(parameter.locations) for pattern in rule.match):
            return True
        # A module further up stands for its matmul weights only.
        matmuls = [place for place in parameter.locations if "Embedding" not in place.classes[-1]]
        return bool(matmuls) and all(pattern.holds(matmuls) for pattern in rule.match)

    def is_meant(parameter: ParameterInfo) -> bool:
        if parameter.role in _FLOAT_BY_DEFAULT or _is_too_small(parameter, rule.weights):
            return False
        return parameter.kind != Kind.BARE or parameter.role == Role.MATMUL or is_named(parameter)

    packable = [parameter for parameter in matched if not parameter.obstacle and reaches(parameter)]
    return list(filter(is_meant, packable)) or packable


def _unsupported_notice(parameters: Sequence[ParameterInfo], entries: Sequence[PlanEntry]) -> list[str]:
    """A notice of the matrices that the scheme would be expected to cover, and does not."""
    left = [
        entry
        for one, entry in zip(parameters, entries, strict=True)
        if len(one.shape) > 1 and one.role not in _NOT_WEIGHTS and entry.reason in (one.obstacle, _bare_reason(one))
    ]
    share = sum(one.numel for one in left) / sum(one.numel for one in parameters)
    if share < 0.01:
        return []
    largest = max(left, key=lambda one: one.numel)
    return [f"{share:.1%} of parameters are not covered and stay float, such as {largest.name} ({largest.reason})"]


def _with_activations(plan: Plan, parameters: Sequence[ParameterInfo], scheme: Scheme) -> Plan:
    """The plan, with the format of the inputs that each weight multiplies."""
    pairs = list(zip(parameters, plan.entries, strict=True))
    chosen: dict[str, str] = {}
    notices = []
    aimed: dict[str, str] = {}  # as `chosen`, with the parameters that cannot take a format
    for index, rule in enumerate(scheme.rules):
        if rule.activations is not None:
            matched = rule.matched(parameters, place := f"rules[{index}]")
            names = _covered_inputs(rule, place, matched, {entry.name: entry for entry in plan.entries})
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


def _covered_inputs(
    rule: Rule, place: str, matched: Sequence[ParameterInfo], entries: Mapping[str, PlanEntry]
) -> set[str]:
    """The names of the weights, among a rule's matches, whose inputs take its format."""
    able = [(one, entries[one.name]) for one in matched if _has_inputs(one, entries[one.name])]
    if not able and rule.activations != KEEP:
        raise QbenchError(
            f"{place}.activations: {quote(rule.match)} matches no layer that multiplies its input, only the likes of "
            f'"{matched[0].name}". Give its weights a format too, or use the key input or matmuls.'
        )
    meant = [entry for one, entry in able if entry.format or one.role not in _SPARED]
    return {entry.name for entry in meant or [entry for _, entry in able]}
