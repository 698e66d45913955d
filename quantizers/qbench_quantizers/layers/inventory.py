"""Describes a torch model for the planner: its unique parameters, their roles, and the facts that mixes ask for."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from qbench_quantizers.common.devices import dtype_name
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.compat.torch_private import Convolution
from qbench_quantizers.forms import Kind
from qbench_quantizers.kinds import Use, use_of
from qbench_quantizers.layers.discovery import matmul_parameters
from qbench_quantizers.layers.stored_dtypes import stored_dtype
from qbench_quantizers.modules import float_class
from qbench_quantizers.planning.matching import Location
from qbench_quantizers.planning.mixes import ModelFacts
from qbench_quantizers.planning.roles import ParameterInfo, Role, matmul_role, split_at_layer

_FLOAT_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_HEAD_NAMES = re.compile(r"(.*\.)?(lm_head|embed_out)")
_LIKELY_HEAD_NAMES = ("head", "output", "unembed", "decoder")
_TOKEN_NAMES = re.compile(r"wte|emb|embed(_in|dings?)?|embed_tokens(_per_layer)?|(tok|token|word)s?_emb\w*")
_POSITION_NAMES = re.compile(r"wpe|\w*position\w*|(\w+_)?pos(_\w+)?|relative_attention_bias")
_ROUTER_NAMES = re.compile(r"(\w+_)?router|shared_expert_gate")
_ROUTER_CLASSES = re.compile(r"\w*(Router|TopKGating|TopKGate|MoEGate)")
_TOWER_NAMES = re.compile(r"(.*\.)?(\w*(vision|visual|image|audio|multi_?modal)\w*|connector|mm_projector|mlp1)\..*")
_TOWER_ROLES = (Role.MATMUL, Role.CONVOLUTION, Role.EXPERTS)

# Only the architectures that a mix treats specially need their GGUF name.
_GGUF_ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "nemotron-nas": "deci",
    "RefinedWeb": "falcon",
    "RefinedWebModel": "falcon",
}
# Their GGUF files count KV heads layer by layer, with 0 for a recurrent layer.
_KV_HEADS_BY_LAYER = ("jamba", "bamba", "granitemoehybrid", "lfm2", "lfm2_moe", "nemotron_h")

_BARE_MATMULS = re.compile(r"(in|q|k|v)_proj_weight|weight_(ih|hh|hr)(_l\d+(_reverse)?)?")
# A packed weight is a child of its module, and these treat each child as an item.
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


@dataclass(frozen=True)
class _Holder:
    """A module that holds a parameter, and the way to it."""

    path: str
    chain: tuple[nn.Module, ...]  # from the root down to the module
    attribute: str

    @property
    def module(self) -> nn.Module:
        return self.chain[-1]

    @property
    def name(self) -> str:
        return f"{self.path}.{self.attribute}".removeprefix(".")

    @property
    def tensor(self) -> torch.Tensor:
        return self.module.get_parameter(self.attribute)

    @cached_property
    def is_functional(self) -> bool:
        is_bare_matrix = self.use.kind == Kind.BARE and self.tensor.dim() == 2
        return is_bare_matrix and self.attribute in matmul_parameters(self.module)

    @cached_property
    def use(self) -> Use:
        return use_of(self.module, self.attribute, tuple(self.tensor.shape))

    @property
    def is_layer_weight(self) -> bool:
        return self.use.kind == Kind.LAYER

    @property
    def is_lookup(self) -> bool:
        return self.attribute == "weight" and isinstance(self.module, nn.Embedding)


def describe_model(model: nn.Module) -> tuple[list[ParameterInfo], ModelFacts]:
    """Reads no weight's values, so the model may be on the meta device. Keeps no reference to it."""
    groups = _group_tied(model)
    config = _text_config(model)
    depth = _config_number(config, "num_hidden_layers")
    stack = _main_stack(groups, depth)
    head = _ask(model, "get_output_embeddings") or _guess_head(model)
    embedding = _ask(model, "get_input_embeddings")

    has_tokens = any(_vocabulary_role(holders, head, embedding) for holders in groups)
    # An encoder-decoder model, such as Whisper or TrOCR, has no text_config: it is measured through its encoder.
    configs = (getattr(module, "config", None) for module in model.modules())
    has_towers = head is not None and any(getattr(one, "text_config", None) for one in configs)

    parameters = []
    for holders in groups:
        first = holders[0]
        split = split_at_layer(first.name)
        layer, within_layer = split[1:] if split and split[0] == stack else (None, "")
        role = _vocabulary_role(holders, head, embedding) or _role(first, within_layer)
        if role == Role.CONVOLUTION and has_tokens and _is_depthwise_1d(first.module):
            role = Role.SHORT_CONVOLUTION
        if has_towers and role in _TOWER_ROLES and layer is None and _TOWER_NAMES.fullmatch(first.name):
            role = Role.TOWER
        dtype = stored_dtype(first.module, first.attribute)
        parameters.append(
            ParameterInfo(
                locations=tuple(Location(one.name, tuple(map(class_names, one.chain))) for one in holders),
                shape=tuple(first.tensor.shape),
                dtype=dtype_name(dtype),
                itemsize=dtype.itemsize,
                role=role,
                layer=layer,
                functional=first.is_functional,
                kind=first.use.kind,
                form=first.use.form,
                obstacle=_obstacle(holders, role),
            )
        )
    return parameters, _facts(config, parameters)


def is_encoder(model: nn.Module) -> bool:
    """Whether it is a transformers model that turns text into vectors or classes, and so has no use for an output head.

    A decoder with no head at all is not: it may be the body of a language model, whose head is tied to its table.
    """
    inner: Any = next((one for one in model.modules() if hasattr(one, "can_generate")), None)
    if inner is None or inner.config.is_encoder_decoder or getattr(inner.config, "is_decoder", False):
        return False
    if inner.can_generate() or _ask(model, "get_output_embeddings") is not None:
        return False
    from transformers.models.auto import modeling_auto as auto

    kind = inner.config.model_type
    is_decoder = kind in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and kind not in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    has_text = inner.config.get_text_config() is inner.config
    is_body = inner.base_model is inner and (is_decoder or not has_text or kind.endswith("_text"))
    return not is_body


def _group_tied(model: nn.Module) -> list[list[_Holder]]:
    modules = dict(model.named_modules(remove_duplicate=False))
    groups: dict[Hashable, list[_Holder]] = defaultdict(list)
    for path, module in modules.items():
        parts = path.split(".") if path else []
        chain = tuple(modules[".".join(parts[:end])] for end in range(len(parts) + 1))
        for attribute, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
            holder = _Holder(path, chain, attribute)
            if nn.parameter.is_lazy(tensor):
                raise QbenchError(f"{holder.name}: this lazy parameter has no shape yet. Run the model once first.")
            groups[_identity(tensor)].append(holder)
    return list(groups.values())


def _identity(tensor: torch.Tensor) -> Hashable:
    """A key that tied parameters share, even two Parameter objects that only share their memory."""
    if type(tensor) is nn.Parameter and tensor.layout == torch.strided and not tensor.is_meta and tensor.numel():
        return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    return id(tensor)


def class_names(module: nn.Module) -> tuple[str, ...]:
    """The class names that `class:` can match, the module's own first. A packed layer keeps its float class's."""
    bases = (*type(module).__mro__[:-1], *float_class(module).__mro__[:-1])
    return tuple(dict.fromkeys(base.__name__ for base in bases))


def _main_stack(groups: list[list[_Holder]], depth: int | None) -> str | None:
    """The name of the list of decoder layers, as against a vision tower's or an encoder's."""
    sizes: Counter[str] = Counter()
    indices = defaultdict(set)
    for first, *_ in groups:
        if split := split_at_layer(first.name):
            sizes[split[0]] += first.tensor.numel()
            indices[split[0]].add(split[1])

    def rank(stack: str) -> tuple[bool, bool, int]:
        return not re.search("vis(ion|ual)|audio", stack), len(indices[stack]) == depth, sizes[stack]

    return max(sizes, key=rank, default=None)


def _ask(model: nn.Module, method: str) -> object:
    """The answer of the outermost module that has one, since a transformers model may sit inside a user's wrapper."""
    for module in model.modules():
        try:
            answer = getattr(module, method)()
        except (AttributeError, NotImplementedError):
            continue
        if answer is not None:
            return answer
    return None


def _guess_head(model: nn.Module) -> nn.Module | None:
    """Finds a head outside transformers: a top-level Linear with a head's name and a vocabulary's outputs."""
    vocabularies = {module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)}
    for name, child in model.named_children():
        if name in _LIKELY_HEAD_NAMES and isinstance(child, nn.Linear) and child.out_features in vocabularies:
            return child
    return None


def _vocabulary_role(holders: list[_Holder], head: object, embedding: object) -> Role | None:
    lookups = [holder for holder in holders if holder.is_lookup]
    matmuls = [holder for holder in holders if holder.is_layer_weight and not holder.is_lookup]
    if (lookups and matmuls) or any(one.module is head or _HEAD_NAMES.fullmatch(one.path) for one in matmuls):
        return Role.HEAD
    for lookup in lookups:
        own_name = lookup.path.rpartition(".")[2]
        if lookup.module is embedding or (_TOKEN_NAMES.fullmatch(own_name) and not _is_position(lookup)):
            return Role.EMBEDDING
    return None


def _is_position(lookup: _Holder) -> bool:
    """The table may be named for positions, or be the "embedding" inside a module that is."""
    named = any(_POSITION_NAMES.fullmatch(name) for name in lookup.path.split("."))
    return named or any("Position" in type(module).__name__ for module in lookup.chain[-2:])


def _role(holder: _Holder, within_layer: str) -> Role:
    module, dimensions = holder.module, holder.tensor.dim()
    if "bias" in holder.attribute:
        return Role.BIAS
    if holder.is_lookup:
        return Role.POSITION_EMBEDDING if _is_position(holder) else Role.LOOKUP
    if dimensions == 2 and _is_router(holder):
        return Role.ROUTER
    if holder.is_layer_weight:
        return matmul_role(within_layer)
    if holder.use.kind == Kind.EXPERTS:
        return Role.EXPERTS
    if holder.is_functional or (dimensions == 2 and _BARE_MATMULS.fullmatch(holder.attribute)):
        return Role.MATMUL
    if isinstance(module, Convolution) and holder.attribute == "weight":
        return Role.CONVOLUTION
    if "Norm" in type(module).__name__ or (dimensions < 2 and "norm" in holder.name):
        return Role.NORM
    if dimensions == 3 and "expert" in f"{holder.path} {type(module).__name__}".lower():
        return Role.EXPERTS
    return Role.POSITION_EMBEDDING if dimensions > 1 and _POSITION_NAMES.fullmatch(holder.attribute) else Role.OTHER


def _is_depthwise_1d(module: nn.Module) -> bool:
    return isinstance(module, nn.Conv1d) and module.groups == module.in_channels > 1


def _is_router(holder: _Holder) -> bool:
    names = holder.path.split(".") if holder.path else []
    for name, parent, module in zip(names, holder.chain, holder.chain[1:], strict=False):
        beside_experts = name == "gate" and any("expert" in sibling for sibling in parent._modules)
        if beside_experts or _ROUTER_NAMES.fullmatch(name) or _ROUTER_CLASSES.fullmatch(type(module).__name__):
            # A module of that name that also holds the experts is the whole block, not its router.
            return not any("expert" in child for child in module._modules)
    return False


def _obstacle(holders: list[_Holder], role: Role) -> str | None:
    tensor = holders[0].tensor
    bare = [holder for holder in holders if holder.use.kind == Kind.BARE]
    if role == Role.NORM or (role == Role.BIAS and tensor.dim() < 2):
        return role.value
    if not tensor.dim() or not tensor.numel():
        return "not a matrix"
    if 0 < len(bare) < len(holders):
        return f"not supported: shared with the bare parameter {bare[0].name}"
    if len({holder.use for holder in holders}) > 1:
        return "not supported: shared by layers that read it along different axes"
    if type(tensor) is not nn.Parameter or tensor.layout != torch.strided or tensor.dtype not in _FLOAT_DTYPES:
        return "not supported: not a plain float weight"
    if container := next((holder for holder in holders if isinstance(holder.module, _CONTAINERS)), None):
        return f"not supported: a bare parameter of the container {type(container.module).__name__}"
    if taken := next((one for one in holders if hasattr(one.module, f"{one.attribute}_packed")), None):
        return f"not supported: its module already has a {taken.attribute}_packed"
    if any(getattr(holder.module, "max_norm", None) is not None for holder in holders):
        return "not supported: max_norm rewrites the weight on each lookup"
    return None


def _text_config(model: nn.Module) -> Any:
    for module in model.modules():
        config: Any = getattr(module, "config", None)
        if hasattr(config, "get_text_config"):
            return config.get_text_config(decoder=True)
    return None


def _config_number(config: Any, *keys: str) -> int | None:
    """The first of these keys that is set. A list has a value for each layer, and mixes look at the first."""
    for key in keys:
        value = getattr(config, key, None)
        value = value[0] if isinstance(value, list | tuple) and value else value
        if isinstance(value, int):
            return value
    return None


def _facts(config: Any, parameters: list[ParameterInfo]) -> ModelFacts:
    model_type = getattr(config, "model_type", "")
    heads = _config_number(config, "num_attention_heads") or 1
    kv_heads = _config_number(config, "num_key_value_heads", "num_kv_heads") or heads
    if getattr(config, "multi_query", False) and not getattr(config, "new_decoder_architecture", False):
        kv_heads = 1
    if model_type in _KV_HEADS_BY_LAYER and not any(one.layer == 0 and one.role == Role.ATTN_V for one in parameters):
        kv_heads = 0
    return ModelFacts(
        architecture=_GGUF_ARCHITECTURES.get(model_type, model_type),
        layers=1 + max((one.layer for one in parameters if one.layer is not None), default=0),
        heads=heads,
        kv_heads=kv_heads,
        experts=_config_number(config, "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts") or 0,
    )
