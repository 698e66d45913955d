"""What a sentence-transformers checkpoint adds to its encoder: a prompt, pooling, dense layers and normalization."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import load_file
from torch import nn

from qbench.protocols.inputs import LoadOptions
from qbench.store.files import read_text
from qbench.workloads.built_in import SIMILARITIES, Embeddings
from qbench.workloads.registry import get_workload
from qbench_quantizers.checkpoint.files import reading
from qbench_quantizers.common.errors import QbenchError, at

SENTENCE_EMBEDDING = "sentence_embedding"

# Older configs have a switch for each mode. Several are joined in this order.
_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_REMEDY = 'Build the model in a function of your own, and name that as "module:function".'


@dataclass(frozen=True)
class SentenceSettings:
    """A sentence-transformers checkpoint's settings. The defaults are those of any other model."""

    prompt: str = ""
    lower_case: bool = False
    max_tokens: int | None = None
    width: int | None = None  # to which the embeddings are cut
    similarity: str = "cosine"


def sentence_folder(options: LoadOptions) -> Path | None:
    """The folder of the model's sentence-transformers files, if it has them and is scored for its embeddings."""
    folder = options.processor or options.folder if options.ref.file else options.folder
    if options.ref.function or options.ref.generates or not (folder / "modules.json").is_file():
        return None
    return folder if isinstance(get_workload(str(options.ref.workload)), Embeddings) else None


def read_modules(
    options: LoadOptions, prompt_tokens: Callable[[], int], *, weights: bool = True
) -> "SentenceModules | None":
    if (folder := sentence_folder(options)) is None:
        return None
    pooling = cast(Embeddings, get_workload(str(options.ref.workload))).pooling
    return SentenceModules(folder, pooling, prompt_tokens, weights=weights).eval().requires_grad_(False)


def sentence_settings(folder: Path | None) -> SentenceSettings:
    if folder is None:
        return SentenceSettings()
    whole = _json(folder / "config_sentence_transformers.json")
    encoder = _json(min(folder.glob("sentence_*_config.json"), default=folder / "sentence_bert_config.json"))
    if (similarity := whole.get("similarity_fn_name") or "cosine") not in SIMILARITIES:
        raise QbenchError(f'config_sentence_transformers.json: the similarity "{similarity}" is unknown. {_REMEDY}')
    prompt = (whole.get("prompts") or {}).get(whole.get("default_prompt_name")) or ""
    tokens = encoder.get("max_seq_length")
    return SentenceSettings(prompt, bool(encoder.get("do_lower_case")), tokens, whole.get("truncate_dim"), similarity)


class SentenceModules(nn.Module):
    """Turns the encoder's token states into one vector for each text."""

    def __init__(self, folder: Path, pooling: str | None, prompt_tokens: Callable[[], int], *, weights: bool) -> None:
        """`pooling` takes the place of the checkpoint's. Without `weights`, the layers are on the meta device."""
        super().__init__()
        listed = _json(folder / "modules.json", list)
        if not all(isinstance(entry, dict) and {"type", "path"} <= entry.keys() for entry in listed):
            raise QbenchError("modules.json: each entry needs a type and a path. Save the model again.")
        kinds = [str(entry["type"]).rpartition(".")[2] for entry in listed]
        for position, (entry, kind) in enumerate(zip(listed, kinds, strict=True)):
            allowed = (["Transformer"], ["Pooling"], _LAYERS)[min(position, 2)]
            if kind not in allowed or not entry["type"].startswith("sentence_transformers."):
                raise QbenchError(f"modules.json: qbench cannot run {entry['type']} as module {position}. {_REMEDY}")
            # Only such folders are downloaded, and count in the model's fingerprint.
            if position and not re.fullmatch(r"\d+_\w+", str(entry["path"])):
                raise QbenchError(f'modules.json: name the folder "{entry["path"]}" as "{position}_{kind}".')
        config = _json(folder / listed[1]["path"] / "config.json", needed=True) if listed[1:] else {}
        self._modes = [pooling] if pooling else _modes(config)
        self._skipped = 0 if config.get("include_prompt", True) else prompt_tokens()
        self._width = sentence_settings(folder).width
        self.stored_dtypes: dict[str, torch.dtype] = {}  # of the weights that were read
        if pooling and len(_modes(config)) > 1 and {"Dense", "LayerNorm"} & set(kinds):
            raise QbenchError("its layers take several poolings side by side. Leave `pooling` out of the workload.")
        for position, (entry, kind) in enumerate(zip(listed[2:], kinds[2:], strict=True), 2):
            self._add(f"{position}_{kind}", kind, folder / entry["path"], weights)

    def forward(self, states: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        mask = torch.ones_like(states[..., 0]) if mask is None else mask
        vectors = torch.cat([pooled(states.float(), mask.float(), mode, self._skipped) for mode in self._modes], -1)
        vectors = vectors.to(states.dtype)
        for layer in self.children():
            vectors = layer(vectors)
        return vectors[:, : self._width] if self._width else vectors

    def _add(self, name: str, kind: str, folder: Path, weights: bool) -> None:
        config = _json(folder / "config.json", needed=kind in ("Dense", "LayerNorm"))
        if {config.get(key) for key in ("module_input_name", "module_output_name")} - {None, SENTENCE_EMBEDDING}:
            raise QbenchError(f"{folder.name} works on something else than the text's embedding. {_REMEDY}")
        try:
            with torch.device("cpu" if weights else "meta"):
                layer = _LAYERS[kind](config)
        except (KeyError, TypeError, RuntimeError) as error:
            raise QbenchError(
                f"{folder.name}/config.json does not describe a layer: {error}. Save the model again."
            ) from None
        if weights and layer.state_dict():
            safe, pickled = folder / "model.safetensors", folder / "pytorch_model.bin"
            with at(folder.name), reading(file := pickled if pickled.is_file() and not safe.is_file() else safe):
                state = load_file(file) if file == safe else torch.load(file, "cpu", weights_only=True)
                if not all(tensor.is_floating_point() and tensor.itemsize > 1 for tensor in state.values()):
                    raise ValueError("it holds quantized codes")
                layer.load_state_dict(state)
            self.stored_dtypes |= {f"{name}.{key}": tensor.dtype for key, tensor in state.items()}
        self.add_module(name, layer)


def attach(encoder: nn.Module, modules: SentenceModules) -> None:
    """Adds the embedding to the encoder's output. The modules are then planned, timed and exported with it."""
    encoder.add_module("sentence", modules)
    encoder.register_forward_hook(_with_embedding, with_kwargs=True)


def _with_embedding(encoder: nn.Module, _arguments: Any, named: dict[str, Any], output: Any) -> Any:
    output[SENTENCE_EMBEDDING] = encoder.get_submodule("sentence")(output[0], named.get("attention_mask"))
    return output


def _modes(config: dict[str, Any]) -> Sequence[str]:
    given = config.get("pooling_mode") or [mode for key, mode in _SWITCHES.items() if config.get(key)] or "mean"
    modes = [given] if isinstance(given, str) else list(given)
    if unknown := next((mode for mode in modes if mode not in _SWITCHES.values()), None):
        raise QbenchError(f'its pooling "{unknown}" is unknown. {_REMEDY}')
    return modes


def pooled(states: torch.Tensor, mask: torch.Tensor, mode: str, skipped: int) -> torch.Tensor:
    """[batch, tokens, width] to [batch, width], without padding and the first `skipped` tokens."""
    positions = mask.cumsum(1) * mask  # from 1, and 0 for padding
    kept = (positions > skipped).float()
    if mode == "max":
        return states.masked_fill(kept[..., None] == 0, -torch.inf).amax(1)
    count = kept.sum(1, keepdim=True).clamp(min=1e-9)
    if mode == "cls":
        shares = (positions == skipped + 1).float()
    elif mode in ("last", "lasttoken"):
        shares = (positions == mask.sum(1, keepdim=True)) * kept
    elif mode == "weightedmean":
        shares = positions * kept / (positions * kept).sum(1, keepdim=True).clamp(min=1e-9)
    else:
        shares = kept / (count if mode == "mean" else count.sqrt())
    return (states * shares[..., None]).sum(1)


class _Dense(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        sizes = config["in_features"], config["out_features"]
        self.linear = nn.Linear(*sizes, bias=config.get("bias", True))
        named = config.get("activation_function", "torch.nn.Tanh")
        kind = getattr(nn, named.rpartition(".")[2], None) if named.startswith("torch.nn.") else None
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise QbenchError(f"a dense layer's activation, {named}, is none of torch's. {_REMEDY}")
        self.activation_function = kind()
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.activation_function(self.linear(vectors))
        return result if self.residual is None else result + self.residual(vectors)


class _LayerNorm(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config["dimension"])

    def forward(self, vectors: torch.Tensor) -> Any:
        return self.norm(vectors)


class _Normalize(nn.Module):
    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return nn.functional.normalize(vectors, dim=-1)


_LAYERS: dict[str, Callable[[dict[str, Any]], nn.Module]] = {
    "Dense": _Dense,
    "LayerNorm": _LayerNorm,
    "Normalize": lambda _: _Normalize(),
    "Dropout": lambda _: nn.Identity(),
}


def _json(path: Path, kind: type = dict, *, needed: bool = False) -> Any:
    if not needed and not path.is_file():
        return kind()
    with at(path.parent.name) if needed else nullcontext(), reading(path):
        if not isinstance(found := json.loads(read_text(path)), kind):
            raise TypeError(f"it holds no {kind.__name__}")
    return found
