"""The worker's side of a `Request`: loading its model and reading its data."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from qbench.artifacts.models import locate
from qbench.artifacts.timm_resnets import timm_config
from qbench.backends.torch.loading import checkpoints
from qbench.data.conversations import Corpus
from qbench.data.held_out import read_calibration
from qbench.data.hub import Hub
from qbench.data.prompts import has_prompts
from qbench.data.text import TextRequest, as_corpus, read_source, text_request
from qbench.execute.replies import Replier
from qbench.protocols.inputs import CalibrationWindows, DataAccess, ItemsRequest, TaskRequest
from qbench.standalone.request import Request
from qbench.store.cache import Cache
from qbench.store.results import SEQ2SEQ
from qbench.store.suite_schema import Calibration, Fidelity
from qbench.workloads.text.windows import calibration_windows, worded_as_flags
from qbench_quantizers.common.devices import resolve_device
from qbench_quantizers.common.errors import QbenchError, at

_BY_CLASS_NAME = {"ForImageClassification": "image-classification", "ForSequenceClassification": "text-classification"}


class RequestWorker:
    """The base of a command's worker. Building one needs no weights, so bad input is refused before a download.

    The exception is a text with prompts whose replies are not cached. `progress` is told while they are written.
    """

    def __init__(self, folder: Path, request: Request, progress: Callable[[str], None]) -> None:
        self._replier = Replier(Cache(), request.device, request.trust_remote_code, show=progress)
        self._request, self._device = request, resolve_device(request.device)
        self._skeleton = checkpoints.load_skeleton(folder, request.model.dtype, request.trust_remote_code)

    def _load_model(self, folder: Path) -> Any:
        request = self._request
        return checkpoints.load_model(folder, request.model.dtype, self._device, request.trust_remote_code)[0]

    def _read_text(self, section: Calibration | Fidelity) -> Corpus:
        request, is_calibration = self._request, isinstance(section, Calibration)
        with at(*filter(None, [request.suite]), "calibration.text" if is_calibration else "fidelity.text"):
            if isinstance(section.text, str):
                return read_source(section.text, request.folder, tokens=section.tokens, calibration=is_calibration)
            return as_corpus(required_data(text_request(section), request.access))

    def _answered(self, text: Corpus, section: Calibration | Fidelity) -> Corpus:
        if not has_prompts(text):  # locating a folder would hash its weights
            return text
        return self._replier.answered(locate(self._request.model, Cache(), Hub()), text, section)

    def _calibration_windows(self, tokenizer: Any, section: Calibration, *, from_flags: bool) -> CalibrationWindows:
        """Cuts them as a run does, so that the model gets the codes that its suite scored."""
        text = read_calibration(section, self._request.fidelity, self._read_text, self._task_passages, self._answered)
        with worded_as_flags("calibration", self._skeleton, section.context, from_flags):
            return calibration_windows(tokenizer, text, section, self._skeleton)

    def _task_passages(self, text: str) -> dict[str, list[str]]:
        passages, access = {}, self._request.access
        for task in self._request.tasks:
            from qbench.measurements.harness.tasks import scored_passages  # only tasks need lm-eval

            if why_unavailable(task, access) is None:
                passages[task.name] = scored_passages(task, access, Cache(), text)
        return passages


def why_unavailable(task: TaskRequest, access: DataAccess) -> str | None:
    """Returns why a task's data cannot be read, or None if it can."""
    from qbench.execute.prepare_data import prepare_data  # datasets is slow to import

    return cast(str | None, prepare_data(task, access, Cache())["unavailable"])


def required_data(request: TextRequest | ItemsRequest, access: DataAccess) -> Any:
    """Returns a data set's text, or its items' fingerprints. It is an error if they cannot be reached."""
    from qbench.execute.prepare_data import prepare_data

    prepared = prepare_data(request, access, Cache())
    if prepared["unavailable"] is not None:
        raise QbenchError(prepared["unavailable"])
    return prepared["content"]


def guess_workload(folder: Path, trust_remote_code: bool) -> str | None:
    """Returns the workload that the checkpoint's class suggests. None is a causal language model."""
    if timm_config(folder) is not None:
        return "image-classification"
    config = checkpoints.load_any_config(folder, trust_remote_code)
    for name in getattr(config, "architectures", None) or ():
        if found := next((workload for part, workload in _BY_CLASS_NAME.items() if part in name), None):
            return found
    if getattr(config, "is_encoder_decoder", False):
        return SEQ2SEQ
    return "embeddings" if checkpoints.has_encoder(config) else None
