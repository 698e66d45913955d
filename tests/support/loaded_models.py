"""A torch module as the measurements see it, without a checkpoint or a worker."""

import io
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from qbench.backends.torch.models.causal_lm import CausalLM
from qbench.backends.torch.scoring import reference
from qbench.measurements import divergence


def loaded(module):
    model = SimpleNamespace(module=module, torch_module=lambda: module, reset=lambda: None, options=None)
    model.logits, model.kept_tokens = partial(reference.sequence_logits, module), None
    return model


def against_stored_baseline(baseline, model, windows):
    """The model's samples, and the baseline's stored frames."""
    with tempfile.TemporaryDirectory() as folder:
        path, head = Path(folder, "reference"), Path(folder, "head")
        divergence.record_reference(loaded(baseline), windows, path, lambda _: None)
        CausalLM.record_head(loaded(baseline), head)
        result = divergence.compare_with_reference(loaded(model), windows, path, head, lambda _: None)
        return result.samples.fidelity, io.BytesIO(path.read_bytes())
