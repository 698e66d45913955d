"""Writes a quantized model as a compressed-tensors checkpoint."""

import copy
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qbench_quantizers.checkpoint.companions import copy_companions
from qbench_quantizers.checkpoint.files import CONFIG, GENERATION_CONFIG
from qbench_quantizers.checkpoint.quantized.compressed_tensors import weight_tensors
from qbench_quantizers.checkpoint.tensors import read_tensors, write_json, write_weights
from qbench_quantizers.common.devices import dtype_name
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.compat.model_building import meta_model
from qbench_quantizers.export.bits import narrowest
from qbench_quantizers.export.compressed import formats, vllm
from qbench_quantizers.export.compressed.config import CompressedConfig
from qbench_quantizers.export.compressed.formats import Layer
from qbench_quantizers.export.contents import Contents, Outline
from qbench_quantizers.export.destinations import export_folder
from qbench_quantizers.formats.base import COMPRESSED_TENSORS
from qbench_quantizers.grids import Scales, for_export
from qbench_quantizers.saving.architecture import config_json, generation_json


class CompressedWriter:
    """Writes a compressed-tensors folder. Its constructor makes every check that needs no weights."""

    def __init__(self, outline: Outline, tokenizer: Path | None, *, for_vllm: bool) -> None:
        self._outline, self._tokenizer, self._for_vllm = outline, tokenizer, for_vllm
        self._config = CompressedConfig(outline, for_vllm)
        self.notices = self._config.notices()
        self.dtype: torch.dtype = outline.dtype
        layers = self._config.layers.values()
        narrow = next((one.grid for one in layers if one.storage in formats.BFLOAT16_ONLY), None)
        if narrow is not None and self.dtype != torch.bfloat16:
            self.dtype = torch.bfloat16
            self.notices.append(
                f"config.json asks for bfloat16, to which transformers always decodes {narrow.format.name}, "
                f"and the model's floats are {dtype_name(outline.dtype)}"
            )
        ties = outline.skeleton.all_tied_weights_keys
        self._splits_tie = any(name in self._config.layers for pair in ties.items() for name in pair)
        if self._splits_tie:
            _check_untying(outline.skeleton, self._config.layers)
            self.notices.append("the head and the embedding are stored apart: transformers ties no quantized layers")
        self._rounding = 0.0

    def write(self, contents: Contents, path: Path) -> int:
        """Returns the size of all the files."""
        if self._for_vllm:
            vllm.check_scales(contents, self._config.layers)
        ties, held = self._outline.skeleton.all_tied_weights_keys, contents.packed.keys() | contents.floats.keys()
        tied = not self._splits_tie and all(contents.shared(*pair) for pair in ties.items() if held >= set(pair))
        with export_folder(path) as folder:
            write_weights(folder, self._tensors(contents, set(ties) if tied else set()))
            self._write_configs(contents, folder, tied)
            copy_companions(self._tokenizer, contents.source, folder)
            nbytes = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        if self._rounding:
            self.notices.append(
                f"the stored scales are exact, but a loader casts them to the model's {dtype_name(self.dtype)}, "
                f"which moves them by up to {self._rounding:.2%}"
            )
        return nbytes

    def _tensors(self, contents: Contents, left_out: set[str]) -> Iterator[tuple[str, Tensor]]:
        names, rearranged = self._config.names, {}
        for name in contents.skeleton.state_dict():
            if layer := self._config.layers.get(name):
                yield from self._quantized(contents, layer)
            if name in left_out or not (name in contents.floats or name in self._config.decoded):
                continue
            held = contents.floats.get(name)
            values = (contents.packed[name].decode(self.dtype) if held is None else held).cpu()
            if values.dtype == torch.float32 and values.ndim > 1:
                values = narrowest(values, (torch.bfloat16, torch.float16))
            if name in names.whole:
                yield names.whole[name], values
            else:
                rearranged[name] = values
        # transformers takes whatever it must join or split to be quantized, and drops it if it is not.
        yield from rearranged.items()
        if rearranged and not self._for_vllm:
            self.notices.append(
                f"{len(rearranged)} float tensors, such as {next(iter(rearranged))}, keep the names and shapes of "
                "transformers' modules, as it would not load them otherwise; other loaders may not know these"
            )
        if contents.rest is not None:
            yield from read_tensors(contents.rest.folder, contents.rest.tensors)
        for (module, side), (scale, zero) in contents.ranges.items():
            if side != "input" and (format := self._config.kv_cache):
                weight = next(name for name in names.whole if name.startswith(f"{module}."))
                stored = names.whole[weight].removesuffix(weight.removeprefix(module))
                yield from self._under(stored, formats.range_tensors(format, side, scale, zero))

    def _quantized(self, contents: Contents, layer: Layer) -> Iterator[tuple[str, Tensor]]:
        grid, names = layer.grid, self._config.names
        if layer.inputs is not None and layer.inputs.static:
            scale, zero = contents.ranges[layer.parameter.removesuffix(".weight"), "input"]
            ranges = formats.range_tensors(layer.inputs, "input", scale, zero)
            yield from self._under(names.module(layer.parameter), ranges)
        if grid is None:
            return
        weight = contents.packed[layer.parameter]
        if not layer.pieces:
            codes, scales = grid.unpack(for_export(weight.tensor().to("cpu"), COMPRESSED_TENSORS))
            tensors = weight_tensors(grid, layer.storage, codes, scales)
            yield from self._under(names.module(layer.parameter), tensors)
        for piece in layer.pieces:
            codes, scales = grid.unpack(for_export(weight.tensor(piece.expert).to("cpu"), COMPRESSED_TENSORS))
            part = Scales(scales.scale[piece.rows]) if grid.tile.rows else scales
            tensors = weight_tensors(grid, layer.storage, codes[piece.rows], part)
            if grid.scale_dtype == torch.float16 and self.dtype == torch.float32:
                # transformers decodes experts in their scales' dtype, and other layers in the model's.
                tensors["weight_scale"] = part.scale
            yield from self._under(piece.module, tensors)

    def _under(self, module: str, tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors.items():
            if name.endswith("_scale") and name != "weight_global_scale" and tensor.itemsize > 1:
                exact = tensor.float()
                moved = ((exact.to(self.dtype).float() - exact) / exact).nan_to_num(nan=0.0, posinf=1.0).abs()
                self._rounding = max(self._rounding, float(moved.max()))
            yield f"{module}.{name}", tensor

    def _write_configs(self, contents: Contents, folder: Path, tied: bool) -> None:
        config = copy.deepcopy(contents.skeleton.config) if tied else _untied(contents.skeleton.config)
        config.architectures = [type(contents.skeleton).__name__]
        for part in _parts(config):
            part.dtype = self.dtype
        write_json(folder / CONFIG, json.loads(config_json(config)) | {"quantization_config": self._config.to_dict()})
        if contents.generation_config is not None:
            write_json(folder / GENERATION_CONFIG, json.loads(generation_json(contents.generation_config)))


def _parts(config: Any) -> list[Any]:
    parts = (config, *(getattr(config, key, None) for key in config.sub_configs))
    return [part for part in parts if hasattr(part, "to_dict")]


def _untied(config: Any) -> Any:
    config = copy.deepcopy(config)
    for part in _parts(config):
        if getattr(part, "tie_word_embeddings", False):
            part.tie_word_embeddings = False
    return config


def _check_untying(skeleton: Any, quantized: Collection[str]) -> None:
    """Refuse a quantized head that is tied again when its config is read, as T5's is."""
    config = type(skeleton.config).from_dict(_untied(skeleton.config).to_dict())
    ties = meta_model(type(skeleton), config, skeleton.dtype).all_tied_weights_keys
    if name := next((name for pair in ties.items() for name in pair if name in quantized), None):
        raise QbenchError(
            f"{name}: transformers always ties this architecture's head, and cannot tie a quantized one. "
            'Use head = "keep".'
        )
