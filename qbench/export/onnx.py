"""What a worker does for `qbench export --to onnx`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from qbench.artifacts.models import ModelRef
from qbench.artifacts.timm_resnets import timm_config
from qbench.backends.onnxruntime.files import write_file
from qbench.backends.torch.loading.modules import WorkloadModule
from qbench.export import Written
from qbench.protocols.inputs import DataAccess, ItemsRequest, LoadOptions
from qbench.report.text import size
from qbench.standalone.worker import required_data
from qbench.workloads import Workload
from qbench.workloads.built_in import TextClassification
from qbench.workloads.registry import get_workload
from qbench_kernels.errors import QbenchError
from qbench_quantizers.checkpoint.files import CONFIG, read_table
from qbench_quantizers.common.atomic import atomic_output
from qbench_quantizers.common.progress import listening
from qbench_quantizers.methods.resume import resuming
from qbench_quantizers.onnx.graph.files import read_model
from qbench_quantizers.onnx.running.sessions import RuntimeRefusal, Session
from qbench_quantizers.onnx.running.signature import random_feeds
from qbench_quantizers.planning.scheme import Scheme
from qbench_quantizers.saving.rest import find_rest

_TOKEN_HEADS = ("ForTokenClassification", "ForMaskedLM")
_NO_CACHE = "the export gives logits for whole sequences and has no KV cache, so it generates slowly"


class _EachToken(TextClassification):
    """A model with logits for every token, which no workload scores."""

    def __init__(self, model_class: str) -> None:
        self.model_class = model_class


def head_class(folder: Path) -> str | None:
    """Returns the auto class of an encoder that was saved with a head for each token, and is no embedder."""
    names = () if (folder / "modules.json").exists() else read_table(folder / CONFIG).get("architectures") or ()
    return next((f"AutoModel{head}" for name in names for head in _TOKEN_HEADS if name.endswith(head)), None)


def item_fingerprints(model: ModelRef, access: DataAccess) -> list[str]:
    assert model.data is not None
    return list(required_data(ItemsRequest(model.data, get_workload(str(model.workload)).column), access))


def write(
    setup: LoadOptions,
    scheme: Scheme,
    out: Path,
    head: str | None,
    partial: bool,
    resume: Path | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> Written:
    """Writes the file, provided that it runs with ONNX Runtime's optimizer off and on.

    `head` is what `head_class` found. `partial` allows a graph that has only some of the checkpoint's tensors.
    A method keeps its finished work in `resume`.
    """
    named = setup.ref.workload
    workload = get_workload(named) if named else _EachToken(head or "AutoModelForCausalLM")
    if not partial:
        _check_whole(setup, workload)
    with atomic_output(out) as draft, resuming(resume), listening(lambda step, done: progress(f"{step} {done:.0%}")):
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
        return Written(f"{setup.ref.name}::{scheme.name}, {size(written.file_bytes)} of ONNX", notices)


def _check_whole(setup: LoadOptions, workload: Workload) -> None:
    """Refuses a graph that would drop some of the checkpoint's tensors, other than a pooler left from pretraining."""
    if timm_config(setup.folder) is not None:
        return
    model = WorkloadModule(setup, workload, weights=False).module
    rest = find_rest(model, setup.folder)
    if rest and (tensors := {name: one for name, one in rest.tensors.items() if "pooler" not in name.split(".")}):
        raise replace(rest, tensors=tensors).refusal(f"the ONNX graph of a {type(model).__name__}")
