"""Works out a checkpoint's quantization_config from an outline, and refuses what a loader would get wrong."""

import inspect
import re
from typing import Any

from torch import nn

from qbench_kernels.elements import E4M3
from qbench_quantizers.activations.formats import UPSTREAM, ActivationFormat, activation_format
from qbench_quantizers.checkpoint.quantized.compressed_config import INTEGERS, NVFP4, PLAIN
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.compat.model_building import is_rebuilt_by, rescales_weights
from qbench_quantizers.export.compressed import formats, vllm
from qbench_quantizers.export.compressed.formats import CheckpointNames, Layer
from qbench_quantizers.export.contents import Outline, refusal
from qbench_quantizers.formats import get_format
from qbench_quantizers.formats.base import COMPRESSED_TENSORS as TARGET
from qbench_quantizers.grids import Grid
from qbench_quantizers.plan import PlanEntry
from qbench_quantizers.planning.roles import Role

_KEEP = 'Give it a rule with weights = "keep"'
_KEEP_EXPERTS = 'or give the experts a rule with weights = "keep"'
# transformers takes the first pattern with "experts" in it to be the experts' scheme.
_EXPERTS = r"re:.*\.experts(\.\d+\.\w+)?$"


class CompressedConfig:
    """The quantization_config of an export. With `for_vllm`, it refuses what vLLM would read differently."""

    def __init__(self, outline: Outline, for_vllm: bool) -> None:
        self._outline, self._skeleton, self._for_vllm = outline, outline.skeleton, for_vllm
        self.names = CheckpointNames(outline.skeleton)
        self._check_architecture()
        self.layers: dict[str, Layer] = {}
        # transformers loads no packed embedding, and vLLM no other kind, so these are stored as their values.
        self.decoded = [one.name for one in outline.entries if for_vllm and one.format and self._is_table(one.name)]
        for entry in (one for one in outline.entries if one.name not in self.decoded):
            try:
                if layer := self._layer(entry):
                    self.layers[entry.name] = layer
            except QbenchError as error:
                raise refusal(entry, TARGET, str(error)) from None
        self._stacks = [layer for layer in self.layers.values() if layer.pieces]
        if other := next((one for one in self._stacks if one.group != self._stacks[0].group), None):
            raise QbenchError(
                f"{other.parameter}: transformers reads all experts in one format, and these differ from "
                f"{self._stacks[0].parameter}. Give them the same weights and activations."
            )
        self.kv_cache = self._kv_cache()
        self._cache_flag = vllm.CACHE_FLAGS.get(self.kv_cache.name) if for_vllm and self.kv_cache else None
        if self._cache_flag and self.layers:
            self.kv_cache = None
        self._check_floats()
        if for_vllm:
            vllm.check_layers(outline.entries, self.layers)
            if self.kv_cache and not (self.kv_cache.element == E4M3 and self.kv_cache.static):
                raise vllm.vllm_refusal("kv_cache", f'keeps no cache in {self.kv_cache.name}. Use "fp8:static"')
            if self.decoded and not (self.layers or self.kv_cache):
                raise vllm.vllm_refusal(self.decoded[0], "takes embeddings as floats. Quantize some other layer")

    def to_dict(self) -> dict[str, Any]:
        layers = self.layers.values()
        groups: list[dict[str, Any]] = []
        for layer in layers:
            if layer.group not in groups:
                groups.append(layer.group)
        members = [[layer for layer in layers if layer.group == group] for group in groups]
        storages = {group["format"] for group in groups} - {"dense"} or {"dense"}
        return {
            "quant_method": TARGET,
            "quantization_status": "compressed",
            "format": storages.pop() if len(storages) == 1 else "mixed-precision",
            "config_groups": {
                f"group_{index}": {"targets": self._targets(members[index], len(groups) == 1), **group}
                for index, group in enumerate(groups)
            },
            "ignore": self._ignored(),
            "kv_cache_scheme": self.kv_cache and formats.activation_arguments(self.kv_cache, self._head_size()),
        }

    def notices(self) -> list[str]:
        """Where a loader will compute something other than the model that was exported."""
        found = []
        rounded = {layer.inputs for layer in self.layers.values()} | {self.kv_cache}
        for format in sorted(filter(None, rounded), key=str):
            if format.family == "int8" and format.symmetric:
                how = "down to -128, not -127" if format.static else "in steps of the peak over 127.5, not 127"
                found.append(f"transformers rounds {format} activations {how}")
            elif format.rule and (format.family, format.rule) not in (("mxfp4", "even"), ("mxfp6", "even")):
                found.append(f"a loader scales {format.family} activations by its own rule, not by {format.rule}")
        if self._stacks and self._stacks[0].inputs:
            found.append("transformers leaves the inputs of experts float, although config.json has their format")
        if self._cache_flag:
            found.append(
                f"a cache with a scale for each token is no part of a checkpoint: give vLLM {self._cache_flag}"
            )
        if self.decoded:
            found.append(
                f"{self.decoded[0]} is stored as the floats that its codes stand for, as vLLM and transformers read no "
                "packed embedding alike; --to transformers keeps it in 8 bits"
            )
        return found + (vllm.notices(self.layers.values()) if self._for_vllm else [])

    def _layer(self, entry: PlanEntry) -> Layer | None:
        name = entry.name
        owner, _, leaf = name.rpartition(".")
        module = self._skeleton.get_submodule(owner)
        if entry.activations == UPSTREAM:
            raise QbenchError("its layers each round their own input. Name a format for activations.")
        rounds = entry.activations and not isinstance(module, nn.Embedding)
        inputs = activation_format(entry.activations) if rounds else None
        if entry.format is None and inputs is None:
            return None
        is_stack = entry.role == Role.EXPERTS and len(entry.shape) == 3
        if not is_stack and not (leaf == "weight" and isinstance(module, nn.Linear | nn.Embedding)):
            remedy = "Export GPT-2 to gguf" if type(module).__name__ == "Conv1D" else _KEEP
            raise QbenchError(
                f"it quantizes Linear and Embedding layers, and this is a {type(module).__name__}. {remedy}."
            )
        pieces = self.names.pieces(name) if is_stack else []
        if pieces is None or not all(re.match(_EXPERTS.removeprefix("re:"), piece.module) for piece in pieces):
            raise QbenchError(f"transformers loads this architecture's experts only as floats. {_KEEP}.")
        if not is_stack and name not in self.names.whole:
            raise QbenchError(
                f"transformers rearranges this weight while loading, which codes would not survive. {_KEEP}."
            )
        cols = entry.shape[-1]
        grid = formats.exportable_grid(get_format(entry.format), cols) if entry.format else None
        storage = formats.storage_of(grid, inputs) if grid else "dense"
        if grid and not is_stack and "pack" in storage and self.names.needs_plain_weight(name):
            if grid.bits < 8:
                raise QbenchError(
                    f"transformers fails to load this {type(module).__name__} unless it has a byte for each weight. "
                    'Give it an 8-bit format, or "keep".'
                )
            storage = PLAIN
        group = {
            "format": storage,
            "weights": grid and formats.weight_arguments(grid),
            "input_activations": inputs and formats.activation_arguments(inputs, cols),
        }
        if is_stack:
            _check_experts(grid, storage, inputs)
        return Layer(name, grid, storage, inputs, group, pieces)

    def _check_architecture(self) -> None:
        for name, module in self._skeleton.named_modules():
            if rescales_weights(module):
                raise QbenchError(
                    f"{name}: a {type(module).__name__} rescales its weights as it runs, which codes would not "
                    "survive. Use qbench.save for this architecture."
                )
            if is_rebuilt_by(TARGET, module):
                raise QbenchError(
                    f"{name}: transformers rebuilds a {type(module).__name__} in another layout when it loads "
                    f"{TARGET}, and qbench does not write that one. Use qbench.save for this architecture."
                )

    def _check_floats(self) -> None:
        """Check the float tensors that transformers joins or splits, which it does here only to quantized ones."""
        own = {entry.name for entry in self._outline.entries}
        for name, parameter in self._skeleton.named_parameters():
            if name in self.names.whole or name in self.layers:
                continue
            if name not in own:
                raise QbenchError(
                    f"{name}: transformers would drop this tensor from a {TARGET} checkpoint, as it must rearrange it. "
                    "Pass --partial to export the model without the rest of its checkpoint."
                )
            # They are stored under transformers' names, of which vLLM knows the usual ones for stacks of experts.
            pieces = self.names.pieces(name) if parameter.ndim == 3 else None
            stack = name.rpartition(".")[0]
            is_known = pieces and all(re.fullmatch(rf"{re.escape(stack)}\.\d+\.\w+_proj", one.module) for one in pieces)
            if self._for_vllm and not is_known:
                raise vllm.vllm_refusal(
                    name, "does not know the only name under which transformers loads this as floats. Give it a format"
                )

    def _kv_cache(self) -> ActivationFormat | None:
        given = self._outline.caches
        if not given:
            return None
        attentions = {name for name, module in self._skeleton.named_modules() if _has_cache(module)}
        format = activation_format(next(iter(given.values())))
        with at("kv_cache", f"{TARGET} cannot express {format.name}"):
            if odd := sorted(given.keys() - attentions):
                raise QbenchError(f"it does not find the cache of {odd[0]}. Remove kv_cache.")
            if not hasattr(self._skeleton.config.get_text_config(), "num_key_value_heads"):
                raise QbenchError("it loads one only where the config has num_key_value_heads. Remove kv_cache.")
            if given.keys() != attentions or len(set(given.values())) > 1:
                raise QbenchError("it has one format for the cache of every layer. Set kv_cache without rules.")
            formats.activation_arguments(format, self._head_size())
        return format

    def _head_size(self) -> int:
        config = self._skeleton.config.get_text_config()
        return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)

    def _targets(self, layers: list[Layer], alone: bool) -> list[str]:
        whole = [layer.parameter for layer in layers if not layer.pieces]
        tables = [name for name in whole if self._is_table(name)]
        if alone and whole != tables:
            # vLLM's head is no Linear.
            heads = [one.name for one in self._outline.entries if one.role == Role.HEAD and one.name in whole]
            return ["Linear", *self._both_names([*tables, *heads])]
        return [*self._both_names(whole), *[_EXPERTS] * (len(whole) < len(layers))]

    def _ignored(self) -> list[str]:
        """List the layers that stay float. Routers count, since vLLM holds them in Linear layers."""
        parameters = self._skeleton.named_parameters(remove_duplicate=False)
        floats = {name: one.ndim for name, one in parameters if name not in self.layers and not self._is_table(name)}
        matrices = [name for name, ndim in floats.items() if ndim == 2 and name.endswith(".weight")]
        stacks = [self.names.pieces(name) or [] for name, ndim in floats.items() if ndim == 3 and "experts" in name]
        parents = [pieces[0].module.rsplit(".", 2)[0] for pieces in stacks if pieces]
        rest = self._outline.rest.tensors if self._outline.rest else {}
        matrices += [name for name, one in rest.items() if len(one.shape) == 2 and name.endswith(".weight")]
        parents += [name.rpartition(".")[0] for name, one in rest.items() if len(one.shape) == 3 and "experts" in name]
        return [*self._both_names(matrices), *(rf"re:{re.escape(parent)}\..*" for parent in dict.fromkeys(parents))]

    def _both_names(self, weights: list[str]) -> list[str]:
        """Name each layer as transformers' module, which transformers matches, and as stored, which vLLM matches."""
        names = (one for name in weights for one in (name, self.names.whole.get(name, name)))
        return list(dict.fromkeys(name.removesuffix(".weight") for name in names))

    def _is_table(self, parameter: str) -> bool:
        return isinstance(self._skeleton.get_submodule(parameter.rpartition(".")[0]), nn.Embedding)


def _check_experts(grid: Grid | None, storage: str, inputs: ActivationFormat | None) -> None:
    """Refuse experts that transformers cannot decode from their codes and `weight_scale` alone, as it must."""
    if grid is None:
        raise QbenchError("experts that stay float take float inputs. Give them a format, or no activations.")
    if not grid.symmetric:
        instead = f"int{grid.bits}:symmetric=true"
        raise QbenchError(f'transformers reads no zero points for experts. Use "{instead}", {_KEEP_EXPERTS}.')
    if storage == INTEGERS:
        raise QbenchError('transformers reads no W8A8 integer experts. Use "fp8-w8a8", or give them no activations.')
    if storage == NVFP4 or (grid.tile.rows or 1) > 1 or (grid.element == E4M3 and grid.tile.cols):
        raise QbenchError(
            f'transformers misreads these scales in experts. Use "fp8", "mxfp4" or symmetric integers, {_KEEP_EXPERTS}.'
        )
    if inputs is not None and inputs.static:
        raise QbenchError(f'transformers reads no static scales for experts. Use activations = "{inputs.family}".')


def _has_cache(module: nn.Module) -> bool:
    """Whether compressed-tensors would quantize this module's keys and values."""
    projections = ("k_proj", "v_proj", "qkv_proj", "kv_b_proj")
    is_attention = "attention" in type(module).__name__.lower() and any(hasattr(module, one) for one in projections)
    arguments = inspect.signature(module.forward).parameters if is_attention else ()
    return any(name in arguments for name in ("cache", "past_key_values", "past_key_value"))
