"""A backend with scripted figures and no model, for testing suites, gates and plug-ins in milliseconds.

Its model is a JSON file whose name ends in `.fake`, with any of the keys of `Script`. A token is one byte of text.
"""

import json
import random
import re
import zlib
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NoReturn

import numpy as np
from pydantic import BaseModel, NonNegativeInt, ValidationError

from qbench.data.conversations import Corpus, TextRecord
from qbench.data.held_out import CalibrationText
from qbench.data.prompts import replies_protocol, reply_limit, reply_seed, with_reply
from qbench.protocols.backend import Backend, Build, Inspector, cannot_run
from qbench.protocols.inputs import Artifact, CalibrationWindows, LoadOptions, Round, TimingSetup, Windows
from qbench.protocols.jobs import CellSpec, Job
from qbench.protocols.models import LoadedModel, Logits, Memory, Timing
from qbench.protocols.pool import WorkerPool
from qbench.store.cache import digest
from qbench.store.measurement_result import MeasurementResult, Weights
from qbench.store.samples import MemorySamples, PlanRow, Samples
from qbench.store.suite_schema import RECORDS, Calibration, Fidelity, Speed, Tasks
from qbench.workers.calls import LazyModule, Progress
from qbench.workers.client import WorkerError
from qbench_kernels.errors import QbenchError
from qbench_quantizers.planning.scheme import Scheme

transformers = LazyModule("transformers")

_VOCABULARY, _FIRST_BYTE, _POSITIONS = 384, 3, 2048  # the first two are those of ByT5's tokenizer, which tasks use
_SHAPE = 1024, 1024
_NOTICE = "The backend is fake: no model ran, and every figure is scripted."


class Script(BaseModel, extra="forbid"):
    """What a fake model does. Each table is by the name of a scheme, or "baseline"."""

    seed: NonNegativeInt = 0
    noise: dict[str, float] = {}  # the spread of the error in its logits. By default it halves with each bit
    seconds: dict[str, float] = {}  # of a decode step. By default they are in proportion to the bits
    crashes: list[str] = []  # the schemes that crash as they load


class FakeBackend(Backend):
    capabilities = frozenset({Logits, Timing, Memory})
    suffix, in_process = ".fake", True

    def build(self) -> Build:
        return Build("fake")

    def check(self, cell: CellSpec) -> frozenset[type]:
        if cell.model.backend != self.name or cell.model.workload is not None:
            raise cannot_run(cell, "the fake backend runs only .fake files, as causal language models")
        if cell.scheme is not None and (cell.scheme.file or cell.scheme.outside):
            raise cannot_run(cell, "a fake model has no weights to replace")
        return self.capabilities

    def inspect(self, options: LoadOptions) -> Inspector:
        return FakeModel(None, options)

    def prepare(self, job: Job, pool: WorkerPool) -> Artifact:
        return Artifact("fake", pool.options(job).file, scheme=job.scheme)

    def load(self, artifact: Artifact, options: LoadOptions) -> LoadedModel:
        model = FakeModel(artifact.scheme, options)
        if model.name in model.script.crashes:
            raise WorkerError(f"the script crashes {model.name}")
        return model


class FakeModel(LoadedModel):
    """Predicts from a random table of byte pairs, to which a scheme adds noise. It is its own inspector too."""

    def __init__(self, scheme: Scheme | None, options: LoadOptions) -> None:
        self.options, self.name = options, scheme.name if scheme else "baseline"
        try:
            self.script = Script.model_validate_json(options.file.read_bytes())
        except ValidationError as error:
            fault = ": ".join([*map(str, (first := error.errors()[0])["loc"]), first["msg"]])
            raise QbenchError(f"it is no fake model: {fault}. An empty one is {{}}.") from None
        self._format = scheme and (scheme.weights or scheme.mix)
        self._bits = int(found[0]) if (found := re.search(r"\d+", self._format or "")) else 32
        noise = self.script.noise.get(self.name, 2.0 ** (2 - self._bits) if scheme else 0)
        seeds = self.script.seed, zlib.crc32(json.dumps(scheme and scheme.to_dict()).encode())
        table, errors = (np.random.default_rng(seed).standard_normal((_VOCABULARY,) * 2, np.float32) for seed in seeds)
        self._table = table + np.float32(noise) * errors

    def logits(self, ids: Sequence[int], first: int) -> Iterator[Any]:
        yield self._table[list(ids[first:])]

    def time_round(self, speed: Speed, batch: int, steps: int) -> Round:
        step = self.script.seconds.get(self.name, 1e-4 * self._bits) * np.random.default_rng().uniform(0.999, 1.001)
        return Round(4 * step, 4 * step, steps * step, TimingSetup("fake", self._nbytes))

    def run_once(self, speed: Speed, batch: int) -> None:
        pass

    def peak_memory(self, speed: Speed, machine: str) -> MeasurementResult:
        peaks = [self._nbytes + (batch << 20) for batch in speed.batch]
        memory = MemorySamples(machine=machine, batch=speed.batch, peak_bytes=peaks, idle_bytes=1 << 19)
        return MeasurementResult(samples=Samples(memory=memory))

    def weights(self) -> MeasurementResult:
        errors = {"squared_error": 4.0**-self._bits, "squared_weight": 1.0} if self._format else {}
        row = {"name": "table", "shape": [*_SHAPE], "numel": _SHAPE[0] * _SHAPE[1], "role": "linear"}
        row |= {"dtype": "float32", "format": self._format, "requested": self._format}
        plan = [PlanRow.model_validate(row | errors | {"nbytes": self._nbytes, "reason": "it is scripted"})]
        weights = Weights(plan=plan, quantize_seconds=0.0, dtype="float32", head="float32")
        return MeasurementResult(weights=weights, notices=[_NOTICE])

    def tokenizer(self, needed_by: str = "") -> Any:
        return transformers.ByT5Tokenizer()

    def config(self) -> Any:
        return transformers.PretrainedConfig(vocab_size=_VOCABULARY, max_position_embeddings=_POSITIONS)

    def has_room(self, parameters: float) -> bool:
        return True

    def check_model(self, items: bool) -> int:
        return _POSITIONS

    def check_tokenizer(self, section: Tasks) -> None:
        if section.chat_template:
            raise QbenchError("a fake model has no chat template. Remove tasks.chat_template.")

    def check_scheme(self, scheme: Scheme | None, checkpoint: object) -> dict[str, Any]:
        return {"parameters": _SHAPE[0] * _SHAPE[1]}

    def explain(self, scheme: Scheme | None, checkpoint: object) -> NoReturn:
        raise QbenchError("a fake model has no parameters to plan.")

    def windows(self, text: Corpus, section: Fidelity, needed_by: str) -> Windows:
        if not isinstance(text, str):
            return _record_windows(text, section)
        ids = [byte + _FIRST_BYTE for byte in text.encode()[: section.tokens]]
        cut = [ids[start : start + section.context] for start in range(0, len(ids) - 1, section.context)]
        return Windows(cut, digest(cut), [], section.protocol, 0)

    def calibration(self, text: CalibrationText | None, section: Calibration) -> CalibrationWindows:
        return CalibrationWindows([[_FIRST_BYTE] * section.tokens], digest(text, section.tokens), [])

    def check_prompts(self, records: list[TextRecord], section: Fidelity | Calibration) -> None:
        pass

    def answer(
        self, records: list[TextRecord], section: Fidelity | Calibration, progress: Progress
    ) -> list[TextRecord]:
        """Each reply is random letters, which follow from the prompt and the script's seed."""
        taken, left = [], section.tokens
        for record in records:
            if not record.is_answered and left > 0:
                seeded = random.Random(reply_seed(record) + self.script.seed)
                letters = seeded.choices(b"abcdefghijklmnopqrstuvwxyz    ", k=reply_limit(section.tokens))
                record = with_reply(record, bytes(letters).decode(), [byte + _FIRST_BYTE for byte in letters])
            taken += [record] * record.is_answered
            left -= len(record.scored_text.encode())
        return taken

    @property
    def _nbytes(self) -> int:
        return _SHAPE[0] * _SHAPE[1] * self._bits // 8


def _record_windows(records: list[TextRecord], section: Fidelity) -> Windows:
    """Each record's scored text is one window."""
    cut = [[byte + _FIRST_BYTE for byte in f" {one.scored_text}".encode()[: section.context]] for one in records]
    count = 1 + bisect_left(list(accumulate(len(ids) - 1 for ids in cut)), section.tokens)
    masks = [range(len(ids) - 1) for ids in cut]
    windows = Windows(cut, digest(cut[:count]), [], RECORDS, 0, records=records, masks=masks).head(count)
    return replace(windows, settings=replies_protocol(records[:count]))
