"""Reads the `quantization_config` of compressed-tensors: which modules are rounded, and how."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from qbench_kernels.elements import E2M1, E2M3, E4M3
from qbench_quantizers.activations.formats import ActivationFormat, activation_format
from qbench_quantizers.checkpoint.files import CONFIG
from qbench_quantizers.checkpoint.quantized.layout import Layout, Rounding
from qbench_quantizers.checkpoint.quantized.matrices import MX_BLOCK, NVFP4_BLOCK, Encoding
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.granularity import ROW, TENSOR, Tile
from qbench_quantizers.planning.matching import Expression
from qbench_quantizers.planning.roles import split_at_layer

PACKED, PLAIN, INTEGERS, NVFP4 = "pack-quantized", "naive-quantized", "int-quantized", "nvfp4-pack-quantized"
MX_STORAGE = {E2M1: "mxfp4-pack-quantized", E2M3: "mxfp6-pack-quantized", E4M3: "mxfp8-quantized"}
# Blocks of 16 take their scales as they come, in units of a static scale for the whole tensor.
NVFP4_INPUTS = ActivationFormat("nvfp4", "nvfp4", 4, E2M1, NVFP4_BLOCK)

_STORAGES = ("dense", "mixed-precision", PACKED, PLAIN, INTEGERS, "float-quantized", NVFP4, *MX_STORAGE.values())
_ELEMENTS = {element.bits: element for element in MX_STORAGE}
_FUSED = ("weight_input", "weight_output")  # the rotations that are in the stored weights already
_ATTENTION = re.compile(r"(?i)(attention|attn)\W*$")
_TABLE = re.compile(r"(embed\w*|wte|wpe|embeddings?)$")


def config_groups(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [one for one in (settings.get("config_groups") or {}).values() if isinstance(one, Mapping)]


def is_uncompressed(settings: Mapping[str, Any]) -> bool:
    """Whether the files hold float weights beside their scales, for the library to round at each call."""
    storages = [one.get("format") or settings.get("format") for one in config_groups(settings) if one.get("weights")]
    return "dense" in storages and settings.get("quantization_status") != "compressed"


def check_targets(settings: Mapping[str, Any], modules: Iterable[str]) -> None:
    """Refuses a pattern that would hang on one of these names."""
    given = [settings.get("ignore"), *(one.get("targets") for one in config_groups(settings))]
    targets = _Targets(dict.fromkeys(target for some in given for target in some or ()))
    for name in modules:
        targets.find([name], ())


@dataclass(frozen=True)
class Group:
    """One of `config_groups`."""

    weights: Encoding | None
    inputs: ActivationFormat | None
    has_order: bool  # each weight has a g_idx

    def rounding(self, module: str) -> Rounding | None:
        if (format := self.inputs) is None or _TABLE.search(module):
            return None
        if format == NVFP4_INPUTS:
            return Rounding(format, f"{module}.input_global_scale")
        zero = None if format.symmetric else f"{module}.input_zero_point"
        return Rounding(format, f"{module}.input_scale", zero) if format.static else Rounding(format)


class Groups:
    """The config's groups, and which of them each module is in."""

    def __init__(self, layout: Layout) -> None:
        self._layout, settings = layout, layout.settings
        for storage in ((settings.get("sparsity_config") or {}).get("format"), settings.get("format")):
            if str(storage).startswith(("sparse", "marlin")):  # the library has given these up
                raise layout.refusal(f"format = {storage!r:.80}")
        rotations = (settings.get("transform_config") or {}).get("config_groups") or {}
        for place in (place for one in rotations.values() for place in one["apply"]):
            if place["location"] not in _FUSED:
                raise layout.refusal(f"a transform_config that rotates the {place['location']} as the model runs")
        layout.setting("format", _STORAGES)
        layout.setting("format", ("dense",), settings.get("sparsity_config") or {}, final=True)
        if is_uncompressed(settings):
            raise layout.unknown("weights that were saved uncompressed")
        self.cache = self._activations(cache) if (cache := settings.get("kv_cache_scheme")) else None
        if self.cache == NVFP4_INPUTS:
            raise layout.unknown("a KV cache in nvfp4")
        self._ignored = _Targets(dict.fromkeys(settings.get("ignore") or (), True))
        given = (settings.get("config_groups") or {}).values()
        self.all = [self._group(one) for one in given]
        self._targets = _Targets(
            {key: group for one, group in zip(given, self.all, strict=True) for key in one["targets"]}
        )

    def of_codes(self, module: str) -> Group:
        """The group of a module that the files hold quantized, from its name there."""
        kinds = ["Embedding" if _TABLE.search(module) else "Linear"]
        rounding = list({group: None for group in self.all if group.weights})
        group: Group | None = self._targets.find([module], kinds)
        if group is None or group.weights is None:
            # A target may be a name in transformers' model, or one of its classes.
            group = rounding[0] if len(rounding) == 1 else None
        if group is None:
            raise QbenchError(
                f"{module} is quantized, and no group in its quantization_config says how. Use the config that was "
                "saved with these weights."
            )
        return group

    def of_module(self, names: Iterable[str], module: nn.Module) -> Group | None:
        kinds = [kind.__name__ for kind in type(module).__mro__]
        group: Group | None = None if self._ignored.find(names, kinds) else self._targets.find(names, kinds)
        return group

    def _group(self, given: Mapping[str, Any]) -> Group:
        self._layout.setting("format", _STORAGES, given)
        if given.get("output_activations"):
            raise self._layout.unknown("output_activations")
        weights, inputs = given.get("weights"), given.get("input_activations")
        if inputs and not weights and (target := next(filter(_ATTENTION.search, given["targets"]), None)):
            raise self._layout.unknown(f"rounded queries, keys and values of a {target}")
        if weights and weights.get("dynamic"):
            raise self._layout.unknown("dynamic weights")
        has_order = (weights or {}).get("actorder") in (True, "group", "dynamic")
        return Group(
            self._encoding(weights) if weights else None, self._activations(inputs) if inputs else None, has_order
        )

    def _encoding(self, given: Mapping[str, Any]) -> Encoding:
        setting, size = self._layout.setting, given.get("group_size")
        is_float = setting("type", ("int", "float"), given) == "float"
        bits = setting("num_bits", (8, 4, 6) if is_float else (8, 2, 3, 4, 5, 6, 7), given)
        symmetric = setting("symmetric", (True,) if is_float else (True, False), given)
        usual = "tensor" if size is None else "channel" if size == -1 else "group"
        known = ("tensor", "channel", "token", "group", "tensor_group", "block")
        strategy = setting("strategy", tuple(dict.fromkeys((usual, *known))), given)
        sides = given.get("block_structure") if strategy == "block" else (1, size)
        if strategy in known[:3]:
            tile = TENSOR if strategy == "tensor" else ROW
        elif isinstance(sides, list | tuple) and len(sides) == 2 and all(type(n) is int and n > 0 for n in sides):
            tile = Tile(*sides)
        else:
            raise self._layout.refusal(f"the strategy {strategy} and no size for it", "Correct config.json.")
        is_mx = is_float and tile == MX_BLOCK and (bits < 8 or "uint8" in str(given.get("scale_dtype")))
        encoding = Encoding(bits, tile, _ELEMENTS[bits] if is_float else None, symmetric, is_mx)
        is_nvfp4 = (encoding.is_nvfp4, tile) == (True, NVFP4_BLOCK)
        if (strategy == "tensor_group") != is_nvfp4 or (is_float and bits < 8 and not (is_mx or is_nvfp4)):
            kind = "floats" if is_float else "integers"
            raise self._layout.unknown(f"{bits}-bit {kind} under the strategy {strategy} of {tile.spelling()}")
        return encoding

    def _activations(self, given: Mapping[str, Any]) -> ActivationFormat:
        encoding, dynamic = self._encoding(given), given.get("dynamic")
        if encoding.is_nvfp4 and dynamic == "local":
            return NVFP4_INPUTS
        is_per_token = dynamic is True and encoding.tile.rows == 1 and given.get("strategy") != "channel"
        if encoding.is_nvfp4 or not (is_per_token or (not dynamic and encoding.tile == TENSOR)):
            kind = "dynamic" if dynamic else "static"
            # The library applies a static scale for each group to the wrong axis.
            refuse = self._layout.refusal if encoding.tile.cols and not dynamic else self._layout.unknown
            raise refuse(f"{kind} activations under the strategy {given.get('strategy') or 'tensor'}")
        if encoding.is_mx:
            return activation_format(f"mxfp{encoding.bits}:scale={'rceil' if encoding.bits == 8 else 'even'}")
        family = "fp8:" if encoding.element else f"int{encoding.bits}:symmetric={str(encoding.symmetric).lower()},"
        return activation_format(family + (f"scale={encoding.tile.spelling('token')}" if dynamic else "static=true"))


class _Targets:
    """Values by target. As in the library, a module's name comes before a "re:" pattern, and that before its class."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values, self._patterns = values, []
        for target in sorted(one for one in values if one.startswith("re:")):
            try:
                Expression(pattern := target.removeprefix("re:"))
                self._patterns.append((Expression(f"^(?:{pattern})"), values[target]))
            except re.error as error:
                raise QbenchError(f'{CONFIG}: "{target}" is no regular expression: {error}. Correct it.') from None
        # The files may spell a model's outer names otherwise than the targets do.
        self._in_layers: dict[object, Any] = {}
        for target, value in values.items():
            if not target.startswith("re:") and (split := split_at_layer(target)):
                self._in_layers[split[1:]] = value if self._in_layers.get(split[1:], value) == value else None

    def find(self, names: Iterable[str], kinds: Iterable[str]) -> Any:
        found = [self._values.get(name) for name in names]
        found += [value for pattern, value in self._patterns if any(map(pattern.search, names))]
        found += [self._in_layers.get(split[1:]) for name in names if (split := split_at_layer(name))]
        return next(filter(None, (*found, *map(self._values.get, kinds))), None)
