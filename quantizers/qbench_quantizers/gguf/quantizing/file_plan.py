"""Decides and checks everything about a quantization before a byte is written: names, types and metadata."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from qbench_quantizers.common.errors import QbenchError, did_you_mean
from qbench_quantizers.formats import get_format, needs_importance
from qbench_quantizers.formats.ggml import with_effort
from qbench_quantizers.gguf.container import file_types
from qbench_quantizers.gguf.container.file_types import COPY, is_supported
from qbench_quantizers.gguf.container.header import GgufFile, StoredTensor
from qbench_quantizers.gguf.container.importance import Entry, Imatrix, read_imatrix
from qbench_quantizers.gguf.container.tensors import FLOAT_TYPES, TensorInfo, ggml_name
from qbench_quantizers.gguf.container.values import Value
from qbench_quantizers.gguf.quantizing.request import Request, stored_value
from qbench_quantizers.planning import mixes
from qbench_quantizers.planning.mixes import EMBEDDINGS, HEAD, Choice, ModelFacts, Overrides

# Without an importance these come out as noise, so llama-quantize refuses them in a model's layers.
POOR_WITHOUT_IMPORTANCE = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs")

_SPLIT_KEYS = {"split.no": "uint16", "split.count": "uint16", "split.tensors.count": "int32"}
_RECORDED_BYTES = 127  # llama-quantize keeps no more of the imatrix's path and data set
_LAYER = re.compile(r"(?<=blk\.)[0-9]+(?=\.)")
# Hybrid models give these as a list with one item for each layer.
_PER_LAYER_KEYS = (
    "feed_forward_length",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.sliding_window_pattern",
)


@dataclass(frozen=True, slots=True)
class Step:
    """What happens to one tensor: its source, its type in the output, and why."""

    source: StoredTensor
    target: TensorInfo
    choice: Choice
    importance: Entry | None = None

    @property
    def converts(self) -> bool:
        return self.source.type != self.target.type

    @property
    def falls_back(self) -> bool:
        return self.choice.requested != self.choice.format


@dataclass(frozen=True)
class FilePlan:
    model: GgufFile
    request: Request
    steps: Sequence[Step]  # in the output's order
    metadata: dict[str, Value]
    notices: Sequence[str]
    obstacles: Sequence[str]  # why it cannot be carried out. A dry run still has sizes to show.


def plan_file(model: GgufFile, request: Request) -> FilePlan:
    if not model.tensors and request.mix != COPY:
        raise QbenchError(f"{model.path}: the file holds no tensors, so there is nothing to quantize. Name a model.")
    if "imatrix.chunk_count" in model.metadata and any(name.endswith(".in_sum2") for name in model.tensors):
        raise QbenchError(f"{model.path}: this is an imatrix, not a model. Give it after --imatrix.")
    notices: list[str] = []
    imatrix = _selected_imatrix(model, request, notices)
    facts = model_facts(model, request, has_importance=imatrix is not None or request.expects_imatrix)

    names = names_after_pruning(model.tensors.keys(), request.prune_layers)
    if request.prune_layers and not layers_in(names):
        raise QbenchError(f"--prune-layers: no layer of {model.path} would be left. Prune fewer.")
    sources = sorted(
        (model.tensors[name] for name in names),
        key=lambda tensor: (tensor.shard, tensor.offset) if request.keep_split else mixes.tensor_order(tensor.name),
    )
    shapes = {names[source.name]: source.shape for source in sources}
    if request.mix == COPY:
        choices = dict.fromkeys(shapes, Choice(None, None, "copied"))
    else:
        overrides = replace(request.overrides, in_given_order=request.keep_split)
        choices = mixes.choose_types(request.mix, shapes, facts, overrides)
    steps = [
        Step(source, TensorInfo(name, source.shape, choice.format or source.type), choice)
        for source, (name, choice) in zip(sources, choices.items(), strict=True)
    ]
    if imatrix:
        steps = _with_importance(steps, imatrix, request, notices)
    if any(old != new for old, new in names.items()):
        notices.append(
            "--prune-layers drops the layers that it names. llama-quantize b9222 drops the last ones, whichever are "
            "named, so its file differs from this one."
        )
    notices += _ineffective_options(model, request, steps)
    notices += _losses(steps, request, imatrix)
    metadata = output_metadata(model, request, facts, imatrix, shapes)
    return FilePlan(model, request, steps, metadata, notices, list(_obstacles(model, steps, request)))


def _selected_imatrix(model: GgufFile, request: Request, notices: list[str]) -> Imatrix | None:
    """The entries that --include-weights and --exclude-weights leave. None at all is the same as no imatrix."""
    included, excluded = request.include_weights, request.exclude_weights
    if included and excluded:
        raise QbenchError("--include-weights and --exclude-weights do not go together. Keep one of them.")
    option = "--include-weights" if included else "--exclude-weights"
    if not request.imatrix:
        notices += ["--imatrix is given an empty name, so no imatrix is used."] * (request.imatrix == "")
        notices += [f"{option} has no effect without --imatrix."] * bool(included or excluded)
        return None
    imatrix = read_imatrix(request.imatrix)
    if model.tensors.keys().isdisjoint(imatrix.entries):
        raise QbenchError(
            f'{imatrix.path}: none of its entries, such as "{next(iter(imatrix.entries))}", names a tensor of '
            f"{model.path}. Use an imatrix that was made for this model."
        )
    parts = included or excluded
    unmatched = [part for part in parts if not any(part in name for name in imatrix.entries)]
    notices += [f'{option}: no entry of the imatrix has "{part}" in its name.' for part in unmatched]
    entries = {
        name: entry for name, entry in imatrix.entries.items() if any(part in name for part in parts) == bool(included)
    }
    if not entries:
        notices.append(f"{option} leaves no entry, so the imatrix is not used.")
    return replace(imatrix, entries=entries) if entries else None


def _with_importance(steps: Sequence[Step], imatrix: Imatrix, request: Request, notices: list[str]) -> list[Step]:
    updated, misfits, idle = [], [], []
    for step in steps:
        source = step.source
        entry = imatrix.entries.get(source.name) if step.converts else None
        if entry and entry.size != source.matrices * source.cols:
            words = f"{source.name} has {entry.size:,} values, and needs {source.matrices * source.cols:,}"
            if source.name in EMBEDDINGS:  # some imatrices have an entry by token, not by column
                notices.append(f"The imatrix entry {words}, so it is not used.")
            else:
                misfits.append(words)
        elif entry and _uses_importance(step, request):
            step = replace(step, importance=entry)
            if count := entry.unreached():
                idle.append(f"{source.name} ({count} of {source.matrices})")
        updated.append(step)
    if misfits:
        raise QbenchError(
            f"{imatrix.path}: its entries do not fit the model. Use an imatrix that was made for it.{_lines(misfits)}"
        )
    if idle:
        notices.append(f"Calibration never reached some experts, which get a uniform importance: {_some(idle)}.")
    return updated


def _uses_importance(step: Step, request: Request) -> bool:
    type = step.target.type
    return step.converts and type not in FLOAT_TYPES and get_format(with_effort(type, request.effort)).uses_importance


def _lacks_importance(step: Step, request: Request) -> bool:
    if step.importance or not _uses_importance(step, request):
        return False
    type = step.target.type
    if step.target.name in (HEAD, *EMBEDDINGS):
        return needs_importance(get_format(type))
    return type in POOR_WITHOUT_IMPORTANCE or (type, request.mix) == ("q2_k", "q2_k_s")


def _obstacles(model: GgufFile, steps: Sequence[Step], request: Request) -> Iterator[str]:
    converted = [step.source for step in steps if step.converts]
    if unsupported := [source for source in converted if not is_supported(source.type)]:
        yield (
            f"{model.path}: tensors of type {_types(unsupported)} can be copied but not converted: "
            f"{_some(source.name for source in unsupported)}. Start from an F32, F16 or BF16 file."
        )
    elif not request.allow_requantize and (packed := [one for one in converted if one.type not in FLOAT_TYPES]):
        yield (
            f"{model.path}: the file is already quantized ({_types(packed)}), and a second rounding adds to the error. "
            "Start from an F32, F16 or BF16 file, or add --allow-requantize."
        )
    if lacking := [step for step in steps if _lacks_importance(step, request)]:
        problem = (
            f"{request.imatrix}: these tensors need an importance, and the imatrix gives them none."
            if request.imatrix
            else f"{request.mix.upper()}: these tensors need an importance matrix."
        )
        remedies = dict.fromkeys(_remedy(step, request) for step in lacking)
        listed = _lines(f"{step.source.name} ({ggml_name(step.target.type)})" for step in lacking)
        yield " ".join([problem, *remedies]) + listed


def _remedy(lacking: Step, request: Request) -> str:
    if lacking.target.name in EMBEDDINGS:
        return "Calibration does not measure an embedding, so give it another type with --token-embedding-type."
    if lacking.target.name == HEAD:
        return "Calibrate the head with --process-output, or give it another type with --output-tensor-type."
    if not request.imatrix:
        return "Make one with `qbench gguf imatrix`, and give it with --imatrix."
    retyped = ", or give them another type with --tensor-type" * mixes.takes_patterns(request.mix, request.overrides)
    is_filtered = bool(request.include_weights or request.exclude_weights)
    filtered = ", or change --include-weights or --exclude-weights" * is_filtered
    return f"Use one that covers the layers{retyped}{filtered}."


def _losses(steps: Sequence[Step], request: Request, imatrix: Imatrix | None) -> Iterator[str]:
    if fallen := [step.target for step in steps if step.falls_back]:
        share = sum(tensor.numel for tensor in fallen) / max(sum(step.target.numel for step in steps), 1)
        widths = _some(map(str, sorted({tensor.cols for tensor in fallen})))
        yield (
            f"{len(fallen)} of {len(steps)} tensors, with {share:.1%} of the weights, fall back to {_types(fallen)}: "
            f"rows of {widths} weights are not whole blocks of the type chosen for them."
        )
    # llama-imatrix leaves the head and the embeddings out unless it is asked.
    inner = [step for step in steps if _uses_importance(step, request) and step.target.name not in (HEAD, *EMBEDDINGS)]
    plain = [step.source.name for step in inner if not step.importance and not _lacks_importance(step, request)]
    if imatrix and plain and not (request.include_weights or request.exclude_weights):
        yield f"The imatrix has no entry for these tensors, which are quantized without one:{_lines(plain)}"


def _ineffective_options(model: GgufFile, request: Request, steps: Sequence[Step]) -> Iterator[str]:
    """Yield a notice for each option that has no effect. llama-quantize accepts these, so they are no errors."""
    overrides = request.overrides
    if absent := request.prune_layers - layers_in(model.tensors):
        yield f"--prune-layers: the model has no layer {_some(map(str, sorted(absent)))}."
    for key, value in request.metadata:
        if type(value) is int and value < 0:
            yield f"--override-kv: {key} is stored as {-value}, because integers are written without their sign."
    if request.imatrix and not any(_uses_importance(step, request) for step in steps):
        yield "--imatrix has no effect: no tensor is converted to a type that uses an importance."
    if request.mix == COPY:
        if overrides.patterns or overrides.head or overrides.embedding:
            yield "COPY changes no tensor, so the options that choose types have no effect."
        return
    choices = {step.target.name: step.choice for step in steps}
    if mixes.takes_patterns(request.mix, overrides):
        yield from _ineffective_patterns(overrides, choices)
    elif overrides.patterns:
        yield f"--tensor-type has no effect with {'--pure' if overrides.pure else request.mix.upper()}."
    reasons = {choice.reason for choice in choices.values()}
    for option, given in (("--leave-output-tensor", overrides.leave_head), ("--output-tensor-type", overrides.head)):
        if given and option not in reasons and HEAD not in choices:
            yield f"{option} has no effect: the head is the token embedding, whose type --token-embedding-type sets."
    if overrides.head and overrides.leave_head and HEAD in choices:
        yield "--output-tensor-type has no effect with --leave-output-tensor."


def _ineffective_patterns(overrides: Overrides, choices: Mapping[str, Choice]) -> Iterator[str]:
    unclaimed = {choice.reason for choice in choices.values()}
    for pattern, _ in overrides.patterns:
        option = f"--tensor-type {pattern.pattern}"
        if option in unclaimed:
            unclaimed.remove(option)  # the same pattern again would set nothing
        elif name := next(filter(pattern.search, choices), None):
            reason = choices[name].reason
            cause = f"is already set by {reason}" if reason.startswith("--") else "is never quantized"
            yield f'--tensor-type: "{pattern.pattern}" has no effect: what it matches, such as {name}, {cause}.'
        else:
            parts = {part for name in choices for part in name.split(".")} | set(choices)
            yield f'--tensor-type: "{pattern.pattern}" matches no tensor.{did_you_mean(pattern.pattern, parts, 2)}'


def _types(tensors: Iterable[TensorInfo]) -> str:
    return ", ".join(sorted({ggml_name(tensor.type) for tensor in tensors}))


def _some(items: Iterable[str], limit: int = 5) -> str:
    listed = list(items)
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")


def _lines(items: Iterable[str]) -> str:
    return "".join(f"\n  {item}" for item in items)


def model_facts(model: GgufFile, request: Request, *, has_importance: bool) -> ModelFacts:
    """Read what the mixes depend on. The first --override-kv of a key wins over the file, if its type is right."""
    given = dict(reversed(request.metadata))

    def lacks(key: str, type: str) -> QbenchError:
        return QbenchError(
            f"{model.path}: {key} is missing or damaged, so this is not a model that llama.cpp can load. "
            f"Convert it again, or add --override-kv {key}={type}:VALUE."
        )

    stored = model.metadata.raw.get("general.architecture")
    architecture = given.get("general.architecture")
    if not isinstance(architecture, str):
        if stored is None or stored.type != "string":
            raise lacks("general.architecture", "str")
        architecture = str(stored.decode())

    def count(name: str, default: int | None = None) -> int:
        key = f"{architecture}.{name}"
        value = model.metadata.raw.get(key)
        if type(given.get(key)) is int:
            return abs(int(given[key]))
        if value is None and default is not None:
            return default
        if value is None or "int" not in value.item_type or not value.count:
            raise lacks(key, "int")
        return int(value.decode(limit=1)[0] if value.type == "array" else value.decode())

    if architecture == "clip":
        raise QbenchError(
            f"{model.path}: this is a multimodal projector, for which there are no mixes. Use it as it is."
        )
    heads = count("attention.head_count", 0)
    kv_heads, experts = count("attention.head_count_kv", heads), count("expert_count", 0)
    return ModelFacts(architecture, count("block_count"), heads, kv_heads, experts, has_importance)


def layers_in(names: Iterable[str]) -> set[int]:
    return {int(found[0]) for name in names if (found := _LAYER.search(name))}


def names_after_pruning(names: Collection[str], pruned: Collection[int]) -> dict[str, str]:
    """Each remaining tensor's new name. From the first pruned layer on, the numbers close up."""
    if not pruned:
        return {name: name for name in names}
    numbers: dict[int, int] = {}
    last = -1
    for layer in sorted(layers_in(names).difference(pruned)):
        numbers[layer] = last = layer if layer < min(pruned) else last + 1
    return {
        name: _LAYER.sub(lambda found: str(numbers[int(found[0])]), name, count=1)
        for name in names
        if layers_in([name]).isdisjoint(pruned)
    }


def output_metadata(
    model: GgufFile, request: Request, facts: ModelFacts, imatrix: Imatrix | None, names: Iterable[str]
) -> dict[str, Value]:
    """Return the source's metadata with the keys that llama-quantize sets, which it moves to the end."""
    metadata = {key: value for key, value in model.metadata.raw.items() if key not in _SPLIT_KEYS}
    changes = [
        ("general.quantization_version", Value.of(file_types.QUANTIZATION_VERSION)),
        ("general.file_type", _file_type(model, request)),
        *((key, stored_value(value)) for key, value in request.metadata),
        *(_imatrix_keys(imatrix, str(request.imatrix)).items() if imatrix else ()),
    ]
    if request.prune_layers:
        changes.append((f"{facts.architecture}.block_count", Value.of(max(layers_in(names), default=-1) + 1)))
        for key in (f"{facts.architecture}.{name}" for name in _PER_LAYER_KEYS):
            if (value := metadata.get(key)) and value.type == "array" and value.count == facts.layers:
                kept = [item for layer, item in enumerate(value.decode()) if layer not in request.prune_layers]
                metadata[key] = Value.of(kept, value.item_type)
    for key, value in changes:
        metadata.pop(key, None)
        metadata[key] = value
    alignment = metadata.get("general.alignment")
    if alignment and (alignment.type != "uint32" or alignment.decode().bit_count() != 1):
        raise QbenchError("--override-kv: general.alignment must be a power of two. Give one, as in int:32.")
    return metadata


def shard_metadata(whole: Mapping[str, Value], index: int, count: int, tensors: int) -> dict[str, Value]:
    """Return one shard's metadata. The first has all the keys, and the others only their number."""
    if count == 1:
        return dict(whole)
    place = dict(zip(_SPLIT_KEYS, map(Value.of, (index, count, tensors), _SPLIT_KEYS.values()), strict=True))
    return {key: value for key, value in whole.items() if index == 0 and key not in place} | place


def _file_type(model: GgufFile, request: Request) -> Value:
    if request.mix != COPY:
        return Value.of(file_types.FILE_TYPES[request.mix])
    stated = model.metadata.raw.get("general.file_type")
    if stated and stated.type == "uint32":
        return stated
    in_order = (model.tensors[name] for name in sorted(model.tensors, key=mixes.tensor_order))
    return Value.of(file_types.guess_file_type(in_order))


def _imatrix_keys(imatrix: Imatrix, typed_path: str) -> dict[str, Value]:
    def cut(text: str) -> bytes:
        return text.encode(errors="surrogateescape").partition(b"\0")[0][:_RECORDED_BYTES]

    values = {
        "file": cut(typed_path),
        "dataset": None if imatrix.dataset is None else cut(imatrix.dataset),
        "entries_count": len(imatrix.entries),
        "chunks_count": imatrix.chunks or None,
    }
    return {f"quantize.imatrix.{key}": Value.of(value) for key, value in values.items() if value is not None}
