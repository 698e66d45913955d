"""Builds the torch module of a model that has a workload, with its processor and its classes."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from qbench.artifacts import functions, timm_resnets
from qbench.backends.torch.loading import checkpoints, dtypes
from qbench.protocols.inputs import LoadOptions
from qbench.workloads import Feed, Workload
from qbench.workloads.items import sentence_modules
from qbench.workloads.items.classes import classes_in
from qbench.workloads.items.processors import ModelProcessor
from qbench.workloads.registry import GENERATION, get_workload
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.devices import resolve_device
from qbench_quantizers.compat.model_building import meta_model
from qbench_quantizers.layers.stored_dtypes import note_dtypes


def processor_for(options: LoadOptions, **known: Any) -> ModelProcessor:
    sentence = sentence_modules.sentence_settings(sentence_modules.sentence_folder(options))
    return ModelProcessor(options.processor or options.folder, options.trust_remote_code, sentence=sentence, **known)


class WorkloadModule:
    def __init__(self, options: LoadOptions, workload: Workload | None = None, *, weights: bool = True) -> None:
        """By default the workload is the model's own. Without `weights`, a checkpoint's model is on the meta device."""
        named = str(options.ref.workload)
        kind = workload or GENERATION.get(named) or get_workload(named)
        model_class, output = kind.model_class, kind.output
        ref, given, self._output = options.ref, None, output
        device = resolve_device(options.device) if weights else torch.device("cpu")
        self.stored_dtype: torch.dtype | None = None
        self.module: Any
        if ref.function is not None:
            self.module, given, state = functions.call(ref.function, options.folder, options.trust_remote_code)
            if options.fingerprint not in (None, state):
                raise QbenchError(f"{ref.function} gave another model than when the run began. Make it repeatable.")
        else:
            self.module = self._checkpoint(options, model_class, device, weights)
        if ref.dtype and (ref.function or timm_resnets.timm_config(options.folder)):
            self.module.to(getattr(torch, ref.dtype))
        config = getattr(self.module, "config", None)
        self.processor = processor_for(options, given=None if options.processor else given, config=config)
        if ref.function is None and model_class == "AutoModelForSequenceClassification":
            text_config = self.module.config.get_text_config()
            # A decoder takes no batch without one, and many training scripts set it only as they run.
            if getattr(text_config, "pad_token_id", None) is None:
                text_config.pad_token_id = self.processor.pad_id()
        self.outputs = [output]  # the last is scored
        modules = sentence_modules.read_modules(options, self.processor.prompt_tokens, weights=weights)
        if modules is not None:
            if dtypes.keeps_stored_dtypes(ref.dtype, device):
                note_dtypes(modules, modules.stored_dtypes)
            sentence_modules.attach(self.module, modules.to(checkpoints.dtype_of(self.module)))
            self.outputs.append(sentence_modules.SENTENCE_EMBEDDING)
        self.module.eval().requires_grad_(False)
        if weights:
            self.module.to(device)
        self.device, self.dtype = device, checkpoints.dtype_of(self.module)
        described = {key: getattr(config, key, None) for key in ("id2label", "label2id", "problem_type")}
        self.classes = classes_in(described if output == "logits" else {}, are_logits=ref.function is None)
        parameters = inspect.signature(self.module.forward).parameters.values()
        self._names = [one.name for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]

    def _checkpoint(self, options: LoadOptions, model_class: str, device: torch.device, weights: bool) -> Any:
        folder, trust = options.folder, options.trust_remote_code
        if (timm := timm_resnets.timm_config(folder)) is not None:
            self.stored_dtype = torch.float32
            with torch.device("cpu" if weights else "meta"):
                return timm_resnets.load(folder, timm) if weights else timm_resnets.build(timm)
        config, kind = checkpoints.load_any_config(folder, trust), getattr(transformers, model_class)
        if self._output == "last_hidden_state" and hasattr(config, "num_decoder_layers"):  # T5 embeds with its encoder
            kind = transformers.AutoModelForTextEncoding
        try:
            model = meta_model(kind, config, getattr(torch, options.ref.dtype or "float32"), trust)
        except ValueError as error:
            what = f'transformers has no {model_class} for "{config.model_type}". Check `workload`. The cause'
            raise checkpoints.refusal(error, what) from None
        if not weights and options.ref.dtype is None:
            dtypes.note_checkpoint(model, folder)
        unused = "pooler." if self._output == "last_hidden_state" else None
        if weights:
            model, self.stored_dtype = checkpoints.load_as(kind, folder, options.ref.dtype, device, trust, unused)
        if unused and getattr(model, "pooler", None) is not None:
            model.pooler = None  # no embedding passes through it, and many checkpoints have none
        return model

    def taken(self, feed: Feed) -> Feed:
        """The inputs that `forward` has names for. A lone one, or else the first, may have any name."""
        known = {name: values for name, values in feed.items() if name in self._names}
        first = next(iter(feed))
        return known if first in known else {self._names[0] if self._names else "": feed[first]} | known

    def tensors(self, feed: Feed) -> dict[str, torch.Tensor]:
        found = {name: torch.tensor(values, device=self.device) for name, values in self.taken(feed).items()}
        return {name: one.to(self.dtype) if one.is_floating_point() else one for name, one in found.items()}

    def arguments(self, feed: Feed) -> Any:
        """The feed as one input for calibration."""
        tensors = self.tensors(feed)
        return tensors.get("", tensors)

    def call(self, tensors: Mapping[str, torch.Tensor], module: Any = None) -> tuple[torch.Tensor, ...]:
        """Runs the module, and returns a tensor for each of `outputs`."""
        named = {name: one for name, one in tensors.items() if name}
        result = (module or self.module)(*([tensors[""]] if "" in tensors else []), **named)
        if isinstance(result, Mapping):
            if len(self.outputs) > 1:
                return tuple(result[name] for name in self.outputs)
            result = result[self._output] if self._output in result else next(iter(result.values()))
        result = result[0] if isinstance(result, tuple | list) else result
        if not isinstance(result, torch.Tensor):
            raise QbenchError(f"the model returned a {type(result).__name__}. Return a tensor.")
        return (result,)

    @torch.inference_mode()
    def run(self, feed: Feed) -> NDArray[np.float32]:
        return self.call(self.tensors(feed))[-1].float().cpu().numpy()
