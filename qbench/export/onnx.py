"""What a worker does for `qbench export --to onnx`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qbench.artifacts.timm_resnets import timm_config
from qbench.backends.onnxruntime.files import write_file
from qbench.backends.torch.loading import checkpoints as loading
from qbench.backends.torch.loading.modules import WorkloadModule
from qbench.protocols.inputs import LoadOptions
from qbench.store.results import SEQ2SEQ
from qbench.workloads import Workload
from qbench.workloads.classifiers import TextClassification
from qbench.workloads.registry import get_workload
from qbench_kernels.errors import QbenchError
from qbench_quantizers.checkpoint.files import CONFIG, read_table
from qbench_quantizers.common.atomic import atomic_output
from qbench_quantizers.onnx.graph.files import read_model
from qbench_quantizers.onnx.running.sessions import RuntimeRefusal, Session
from qbench_quantizers.onnx.running.signature import random_feeds
from qbench_quantizers.planning.scheme import Scheme
from qbench_quantizers.saving.rest import find_rest

_BY_CLASS_NAME = {"ForImageClassification": "image-classification", "ForSequenceClassification": "text-classification"}
_TOKEN_HEADS = ("ForTokenClassification", "ForMaskedLM")
_NO_CACHE = "the export gives logits for whole sequences and has no KV cache, so it generates slowly"


class _EachToken(TextClassification):
    """A model with logits for every token, which no workload scores."""

    def __init__(self, model_class: str) -> None:
        self.model_class = model_class


def head_class(folder: Path) -> str | None:
    """The auto class of an encoder that was saved with a head for each token, and is no embedder."""
    names = () if (folder / "modules.json").exists() else read_table(folder / CONFIG).get("architectures") or ()
    return next((f"AutoModel{head}" for name in names for head in _TOKEN_HEADS if name.endswith(head)), None)


def guess_workload(folder: Path, trust_remote_code: bool) -> str | None:
    """From the checkpoint's class. None is a causal language model."""
    if timm_config(folder) is not None:
        return "image-classification"
    config = loading.load_any_config(folder, trust_remote_code)
    for name in getattr(config, "architectures", None) or ():
        if found := next((workload for part, workload in _BY_CLASS_NAME.items() if part in name), None):
            return found
    if getattr(config, "is_encoder_decoder", False):
        return SEQ2SEQ
    return "embeddings" if loading.has_encoder(config) else None


def write(setup: LoadOptions, scheme: Scheme, out: Path, head: str | None, partial: bool) -> dict[str, Any]:
    """The file takes its name once it has run, with ONNX Runtime's optimizer off and on.

    `head` is what `head_class` found. `partial` allows a graph that has only some of the checkpoint's tensors.
    """
    named = setup.ref.workload
    workload = get_workload(named) if named else _EachToken(head or "AutoModelForCausalLM")
    if not partial:
        _check_whole(setup, workload)
    with atomic_output(out) as draft:
        notices = write_file(setup, workload, scheme, draft).notices + [_NO_CACHE] * (not (named or head))
        written = read_model(draft)
        (feed,) = random_feeds(written.proto.graph, 1, tokens=8)
        for optimize in (False, True):
            try:
                results = Session(draft, optimize=optimize).run(feed).values()
            except RuntimeRefusal as error:
                raise QbenchError(f"ONNX Runtime cannot run the export, so it was not written: {error}.") from None
            if not all(np.isfinite(one).all() for one in results):
                raise QbenchError("the export returns NaN or Inf, so it was not written. Try another scheme.")
        return {"nbytes": written.file_bytes, "notices": [notice.rstrip(".") for notice in notices]}


def _check_whole(setup: LoadOptions, workload: Workload) -> None:
    """A pooler does not count: many checkpoints keep the one from pretraining, and only a classifier runs it."""
    if timm_config(setup.folder) is not None:
        return
    model = WorkloadModule(setup, workload, weights=False).module
    rest = find_rest(model, setup.folder)
    if rest and (tensors := {name: one for name, one in rest.tensors.items() if "pooler" not in name.split(".")}):
        raise replace(rest, tensors=tensors).refusal(f"the ONNX graph of a {type(model).__name__}")
