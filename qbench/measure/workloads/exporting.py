"""What a worker does for `qbench export --to onnx`."""

from pathlib import Path
from typing import Any

import numpy as np

from qbench.measure import loading
from qbench.measure.inputs import Setup
from qbench.measure.workloads.onnx_cells import write_file
from qbench.measure.workloads.timm_resnets import timm_config
from qbench.store.results import SEQ2SEQ
from qbench.workloads.classifiers import TextClassification
from qbench.workloads.registry import get_workload
from qbench_kernels.errors import QbenchError
from qbench_quantizers.onnx.files import drafting, read_model
from qbench_quantizers.onnx.sessions import RuntimeRefusal, Session
from qbench_quantizers.onnx.signature import random_feeds
from qbench_quantizers.scheme import Scheme

_BY_CLASS_NAME = {"ForImageClassification": "image-classification", "ForSequenceClassification": "text-classification"}
_NO_CACHE = "the export gives logits for whole sequences and has no KV cache, so it generates slowly"


class _NextTokens(TextClassification):
    model_class = "AutoModelForCausalLM"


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


def write(setup: Setup, scheme: Scheme, out: Path) -> dict[str, Any]:
    """The file takes its name once it has run, with ONNX Runtime's optimizer off and on."""
    workload = get_workload(setup.ref.workload) if setup.ref.workload else _NextTokens()
    with drafting(out) as draft:
        notices = write_file(setup, workload, scheme, draft).notices + [_NO_CACHE] * (setup.ref.workload is None)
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
