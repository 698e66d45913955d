"""The fidelity protocol: which tokens are scored."""

from typing import Any

from qbench.measure.inputs import Windows
from qbench.store.cache import digest
from qbench_kernels.errors import QbenchError

PROTOCOL = "consecutive-windows"


def cut_windows(ids: list[int], tokens: int, context: int, model: Any) -> Windows:
    """The first `tokens` ids in consecutive windows of `context`. A last, shorter window is kept if it scores any."""
    if len(ids) < min(tokens, context):
        raise QbenchError(
            f"fidelity.text: it gives {len(ids)} tokens, less than one window of {min(tokens, context)}. "
            "Use a longer text, or lower `context`."
        )
    notices = []
    if len(ids) < tokens:
        notices.append(f"The fidelity text gives only {len(ids)} of the {tokens} tokens asked for; all were used.")
    ids = ids[:tokens]
    vocabulary = model.get_input_embeddings().num_embeddings
    if max(ids) >= vocabulary:
        raise QbenchError(
            f"its tokenizer gives id {max(ids)}, but the model has {vocabulary} tokens: they do not match."
        )
    windows = [ids[start : start + context] for start in range(0, len(ids) - 1, context)]
    return Windows(windows, digest(PROTOCOL, windows), notices)
