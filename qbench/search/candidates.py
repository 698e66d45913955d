"""Finds the tensors of a language model that a search may choose formats for, from its skeleton alone."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from qbench.search.space import FIXED_MIXES, Candidate, Reference, Settings, Space
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.errors import at
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.export.compressed.config import CompressedConfig
from qbench_quantizers.export.contents import Outline, outline_of
from qbench_quantizers.formats import get_format, needs_importance
from qbench_quantizers.formats.base import COMPRESSED_TENSORS
from qbench_quantizers.formats.ggml import HIGH, SPECIAL_TYPES, with_effort
from qbench_quantizers.gguf.conversion import architectures
from qbench_quantizers.gguf.conversion.convert import check_convertible
from qbench_quantizers.gguf.quantizing.file_plan import POOR_WITHOUT_IMPORTANCE
from qbench_quantizers.layers.inventory import describe_model
from qbench_quantizers.layers.parameters import parameter_ref
from qbench_quantizers.layers.stored_dtypes import note_dtypes
from qbench_quantizers.methods.joined import joined_sets
from qbench_quantizers.plan import Plan, PlanEntry
from qbench_quantizers.planning import methods
from qbench_quantizers.planning.mixes import MIXES, fit_to_width
from qbench_quantizers.planning.planner import make_plan
from qbench_quantizers.planning.roles import Role
from qbench_quantizers.planning.scheme import KEEP, Scheme, parse_scheme

_EXPERT = re.compile(r"(.*\.experts)\.")
_NUMBERS = re.compile(r"\d+")
_STOCK_INTEGERS = ("int4:symmetric=true,group=128", "int4", "int4:symmetric=true", "int8")  # for vLLM
# Every back end of llama.cpp looks rows up in these.
_POSITION_TYPES = ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "f16")


def find_space(skeleton: Any, folder: Path, settings: Settings) -> Space:
    if file_names := _file_names(skeleton, folder, settings):
        note_dtypes(skeleton, architectures.tower_dtypes(skeleton))  # a GGUF file's floats are float32
    widest = _widest(settings, bool(file_names))
    plan = plan_model(skeleton, widest)
    # llama-quantize never packs positions, so they stay float in a recipe that it is to carry out.
    positions = Role.POSITION_EMBEDDING if file_names and settings.is_slow else None
    entries = [one for one in plan.entries if one.format or one.role == positions]
    tensors = [_candidate(skeleton, one, settings, file_names.get(one.name, [])) for one in entries]
    if settings.target == COMPRESSED_TENSORS:
        with at(f"--to {COMPRESSED_TENSORS}"):
            tensors = _for_vllm(outline_of(skeleton, widest), entries, tensors)
    if all(tensor.sizes.keys() == {KEEP} for tensor in tensors):
        raise QbenchError("--formats: none of them can hold a weight of this model. Add others.")
    notices = _tokenizer_notices(folder) if file_names else []
    if any(tensor.has_importance and tensor.role == Role.HEAD for tensor in tensors):
        notices.append("The recipe's head is calibrated, and as in llama.cpp the fixed mixes' heads are not")
    others = plan.nbytes - sum(one.nbytes for one in entries)
    references = dict(_references(skeleton, settings, tensors))
    return Space(tensors, others, plan.numel, bool(file_names), references, notices)


def is_expert(entry: PlanEntry) -> bool:
    return entry.role == Role.EXPERTS or bool(_EXPERT.match(entry.name))


def searched_entries(skeleton: Any, settings: Settings, tensors: Sequence[Candidate]) -> dict[str, PlanEntry]:
    """Returns each tensor's entry. A method may have untied a head."""
    plan = plan_model(skeleton, _widest(settings, any(one.file_names for one in tensors)))
    entries = {one.name: one for one in plan.entries}
    return {one.name: entries[one.name] for one in tensors}


def _widest(settings: Settings, is_gguf: bool) -> Scheme:
    """A scheme that packs every tensor that is searched. Of the method it has the steps that change a size."""
    steps = methods.steps_of(settings.method)
    scheme = parse_scheme("q8_0" if is_gguf else {"weights": "int8", "head": "int8"})
    return replace(scheme, method=steps.name) if steps.basis or steps.rotation or steps.scaler else scheme


def _tokenizer_notices(folder: Path) -> list[str]:
    try:
        check_convertible(folder, tokenizer=True)
    except QbenchError as error:
        return [f"`qbench gguf convert` will refuse this model's tokenizer: {error}"]
    return []


def _file_names(skeleton: Any, folder: Path, settings: Settings) -> dict[str, list[str]]:
    """Returns each parameter's names in a GGUF file, or nothing if the result cannot be one."""
    if not settings.fits_gguf:
        return {}
    try:
        check_convertible(folder, tokenizer=False)
        if settings.is_slow:
            outline_of(skeleton, _widest(settings, True))
    except QbenchError as error:
        if settings.needs_gguf:
            option = "--to" if settings.target else "--formats"
            raise QbenchError(f"{option} gguf: {error} Without {option}, any language model is searched.") from None
        return {}
    return {name: [one.tensor for one in own] for name, own in architectures.by_parameter(skeleton).items()}


def _candidate(skeleton: Any, entry: PlanEntry, settings: Settings, file_names: list[str]) -> Candidate:
    *stack, rows, cols = parameter_ref(skeleton, entry).shape
    method, steps, mix = settings.method, methods.steps_of(settings.method), "q8_0" if file_names else None
    has_importance = methods.takes_importance(replace(entry, format="q4_0"), method, mix)
    beside = 0  # the scales of its input
    if entry.format:
        beside = entry.nbytes - math.prod(stack) * get_format(entry.format).nbytes(rows, cols)
        if steps.scaler and methods.transforms(entry) and getattr(steps.scaler, "fold", "auto") != "only":
            beside += 4 * math.prod(stack) * cols * (not file_names and not settings.target)  # unless they fold
    sizes, steered = {}, []
    for name in filter(None, (fit_to_width(one, cols) for one in settings.formats if one != KEEP)):
        format, packed = get_format(name), replace(entry, format=with_effort(name, settings.effort))
        is_weighed = has_importance or (steps.rounds_with_data and methods.rounds(packed, method))
        wants_weights = needs_importance(format) or (name in POOR_WITHOUT_IMPORTANCE and mix)
        if (is_weighed or not wants_weights) and name not in sizes and (entry.format or name in _POSITION_TYPES):
            sizes[name] = math.prod(stack) * format.nbytes(rows, cols) + beside
            steered += [name] * methods.method_applies(packed, method, mix)
    if not sizes and file_names and entry.format:
        sizes["f16"] = 2 * entry.numel
    elif not sizes or KEEP in settings.formats or not entry.format:
        sizes[KEEP] = _float_bytes(entry)
    return Candidate(entry.name, entry.role, entry.numel, has_importance, file_names, sizes, steered)


def _float_bytes(entry: PlanEntry) -> int:
    return int(entry.numel * getattr(torch, entry.dtype).itemsize)


def _for_vllm(outline: Outline, entries: Sequence[PlanEntry], tensors: Sequence[Candidate]) -> list[Candidate]:
    """Leaves each tensor the formats that the export takes for it, and groups those that vLLM reads in one format."""
    groups = {one.name: members[0].name for members in joined_sets(entries) for one in members}
    # transformers reads all stacks of experts in one format, and vLLM all the experts of a layer.
    groups |= {one.name: found[1] for one in entries if (found := _EXPERT.match(one.name))}
    groups |= {one.name: Role.EXPERTS.value for one in entries if one.role == Role.EXPERTS}
    members, offered = defaultdict(list), {one.name: one.sizes for one in tensors}
    for entry in entries:
        members[groups.get(entry.name, entry.name)].append(entry)
    # Groups that differ only in their layer's number are refused alike, so one of each kind is tried.
    kinds = {group: frozenset((_NUMBERS.sub("", one.name), one.shape) for one in own) for group, own in members.items()}
    usual = {one.name: "int8" for one in entries if one.role == Role.EXPERTS}  # some cannot stay float
    refusals: list[QbenchError] = []

    def is_taken(own: Sequence[PlanEntry], format: str) -> bool:
        formats = usual | {one.name: None if format == KEEP else format for one in own}
        planned = (replace(one, format=formats.get(one.name), requested=None) for one in outline.entries)
        try:
            CompressedConfig(replace(outline, entries=tuple(planned)), for_vllm=True)
        except QbenchError as error:
            refusals.append(error)
            return False
        return True

    taken: dict[object, list[str]] = {}
    for group, own in members.items():
        # An embedding is stored as floats whatever its format, and a tied head that is packed is stored beside it.
        is_table = own[0].role == Role.EMBEDDING or (own[0].role == Role.HEAD and own[0].aliases)
        if kinds[group] not in taken:
            shared = [name for name in offered[own[0].name] if all(name in offered[one.name] for one in own)]
            taken[kinds[group]] = [] if is_table else [name for name in shared if is_taken(own, name)]
    if refusals and not any(set(names) - {KEEP} for names in taken.values()):
        raise refusals[0]

    def narrowed(entry: PlanEntry, tensor: Candidate) -> Candidate:
        sizes = {name: tensor.sizes[name] for name in taken[kinds[groups.get(entry.name, entry.name)]]}
        steered = [name for name in tensor.steered if name in sizes]
        return tensor._replace(
            sizes=sizes or {KEEP: _float_bytes(entry)}, steered=steered, group=groups.get(entry.name, "")
        )

    return list(map(narrowed, entries, tensors))


def _references(skeleton: Any, settings: Settings, tensors: Sequence[Candidate]) -> Iterator[tuple[str, Reference]]:
    """Yields the stock schemes, each with the search's method and effort wherever it accepts them."""
    listed = [name for name in settings.listed if name != KEEP]
    tables: dict[str, dict[str, Any]]
    if settings.target == COMPRESSED_TENSORS:
        names = listed or [get_format(name).name for name in _STOCK_INTEGERS]
        tables = {f"all {name}": {"weights": name} for name in names}
    else:
        tables = {mix: {"mix": mix} for mix in (*FIXED_MIXES, *MIXES) if mix not in SPECIAL_TYPES}
        tables |= {f"all {name}": {"weights": name, "head": name} for name in listed}
    method, effort = ({key: value} if (value := getattr(settings, key)) else {} for key in ("method", "effort"))
    described = describe_model(skeleton)
    for name, table in tables.items():
        for keys in (table | method | effort, table | effort, table | method, table):
            with suppress(QbenchError):
                scheme, is_shown = parse_scheme(keys), name in FIXED_MIXES or name not in MIXES
                steps = methods.steps_of(scheme.method)
                plan = plan_model(skeleton, scheme) if steps.basis or steps.rotation else make_plan(*described, scheme)
                yield name, Reference(keys, plan.nbytes, _formats(plan, tensors), is_shown)
                break


def _formats(plan: Plan, tensors: Sequence[Candidate]) -> dict[str, str]:
    """The plan's format for each tensor, without its effort. Nothing, if it has other tensors."""
    plain = {with_effort(name, HIGH): name for tensor in tensors for name in tensor.sizes}
    formats = {one.name: plain.get(str(one.format), one.format or KEEP) for one in plan.entries}
    return {one.name: formats[one.name] for one in tensors} if all(one.name in formats for one in tensors) else {}
