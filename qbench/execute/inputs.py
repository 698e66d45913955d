"""Pins down what a suite reads, and from that the cache key of every measurement."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from qbench.artifacts.code import Borrowed, borrowed_code, imports_digest
from qbench.artifacts.gguf_files import FileSource, pin_file
from qbench.artifacts.models import ModelRef, ModelSource, checkpoint_ref, locate
from qbench.data import python_docs
from qbench.data.held_out import CalibrationText, ScoredText, calibration_reach, hold_out
from qbench.data.hub import Hub
from qbench.data.sources import Stamper, data_roots, unconfirmed_datasets
from qbench.data.task_index import CLOZE
from qbench.data.text import text_request
from qbench.execute.identity import device_identity, library_versions, machine_fingerprint, runtime_build, tuning
from qbench.execute.jobs import AGREEMENT, FIDELITY, MEMORY, SPEED, WEIGHTS, task_step
from qbench.execute.workloads import FINGERPRINT
from qbench.protocols.inputs import DataAccess, ItemsRequest, TaskRequest
from qbench.store.cache import Cache, digest
from qbench.store.suite_schema import Calibration, DatasetText, Fidelity
from qbench.suite.load import CellSpec, Suite
from qbench.suite.messages import at
from qbench.suite.workloads import sections_for
from qbench.workers.calls import Worker
from qbench.workloads.registry import get_workload
from qbench_kernels.errors import QbenchError
from qbench_quantizers.planning.scheme import ONNX_RUNTIME


@dataclass(frozen=True)
class PreparedTask:
    request: TaskRequest
    fingerprint: str | None
    unavailable: str | None  # why there is no fingerprint
    scoring: str  # a digest of its definition, and of the code that this runs


class PreparedItems(NamedTuple):
    fingerprints: tuple[str, ...] | None = None
    unavailable: str | None = None


class Inputs:
    """With a warm cache, none of this starts a worker or imports a heavy library, unless a function is a model."""

    def __init__(
        self,
        suite: Suite,
        cache: Cache,
        helper: Callable[[], Worker],
        code: str,
        runtime: dict[str, Any],
        data_dir: Path | None,
        trust_remote_code: bool,
        builds: dict[str, dict[str, str]],
    ) -> None:
        """`builds` are a cluster's outside runtimes. Any other is looked for on this machine."""
        self._suite, self.cache, self._helper, self._code, self._runtime = suite, cache, helper, code, runtime
        self.trust_remote_code = trust_remote_code
        self.machine = machine_fingerprint(runtime)
        roots = data_roots(data_dir, suite.folder)
        self.access = DataAccess(roots, cache.datasets, {})
        self._hub = Hub()
        self._stamper = Stamper(roots, cache, self._hub, patient=False)
        self._sources: dict[ModelRef, ModelSource] = {}
        self._items: dict[ModelRef, PreparedItems] = {}
        self._files: dict[str, FileSource] = {}
        self._checkpoints: dict[str, ModelSource] = {}
        self._borrowed_code = lru_cache(lambda source: borrowed_code(source, cache, self._hub))
        self._unconfirmed_data: dict[str, None] = {}
        self._versions = lru_cache(library_versions)
        self._builds: dict[str, dict[str, str]] = dict(builds)

    def place(self, model: ModelRef) -> str:
        return f"models[{list(dict.fromkeys(cell.model for cell in self._suite.cells)).index(model)}]"

    def source(self, model: ModelRef) -> ModelSource:
        if model not in self._sources:
            with at(self._suite.path, self.place(model)):
                _check_device_map(model, self._runtime["device"])
                if model.processor is not None:
                    with at("processor"):
                        self._sources[model.processor] = locate(model.processor, self.cache, self._hub)
                if model.function is None:
                    self._sources[model] = locate(model, self.cache, self._hub)
                else:  # only running it shows what it reads
                    state = self._helper().request(FINGERPRINT, model.function, model.folder, self.trust_remote_code)
                    self._sources[model] = ModelSource(model, state)
        return self._sources[model]

    def processor(self, model: ModelRef) -> ModelSource | None:
        self.source(model)
        return self._sources[model.processor] if model.processor else None

    def items(self, model: ModelRef) -> PreparedItems:
        if model.data is not None and model not in self._items:
            calibrates = any(cell.calibrated for cell in self._suite.cells if cell.model == model)
            request = ItemsRequest(model.data, get_workload(str(model.workload)).column, calibrates)
            with at(self._suite.path, f"{self.place(model)}.data"):
                fingerprints, unavailable = self._prepare(request, [model.data.model_dump(), *request[1:]])
            self._items[model] = PreparedItems(fingerprints and tuple(fingerprints), unavailable)
        return self._items.get(model, PreparedItems())

    def file(self, cell: CellSpec) -> FileSource | None:
        if cell.scheme is not None and cell.scheme.file is not None and cell.scheme_name not in self._files:
            with at(self._suite.path, f"scheme.{cell.scheme_name}", "file"):
                self._files[cell.scheme_name] = pin_file(cell.scheme, self.cache)
        return self._files.get(cell.scheme_name)

    def checkpoint(self, cell: CellSpec) -> ModelSource | None:
        if cell.checkpoint is not None and cell.scheme_name not in self._checkpoints:
            with at(self._suite.path, f"scheme.{cell.scheme_name}", "checkpoint"):
                self._checkpoints[cell.scheme_name] = locate(checkpoint_ref(cell.checkpoint), self.cache, self._hub)
        return self._checkpoints.get(cell.scheme_name)

    def sources(self, cell: CellSpec) -> list[ModelSource]:
        """All that the cell loads: its model, and any processor or quantized checkpoint."""
        return [one for one in (self.source(cell.model), self.processor(cell.model), self.checkpoint(cell)) if one]

    def unconfirmed(self, cell: CellSpec) -> list[str]:
        """What the cell takes from an earlier download, because the hub did not say which commit is the latest."""
        sources = [one for source in self.sources(cell) for one in (source, source.base) if one and one.is_unconfirmed]
        pins = [(one.ref.path, one.commit) for one in sources]
        pins += [(one.repo, one.commit) for one in self._borrowed(cell) if one.is_unconfirmed]
        return [*(f"{name} at commit {str(commit)[:7]}" for name, commit in pins), *self._unconfirmed_data]

    def _borrowed(self, cell: CellSpec) -> list[Borrowed]:
        return [one for source in self.sources(cell) if self.trust_remote_code for one in self._borrowed_code(source)]

    def libraries(self, cell: CellSpec) -> dict[str, str] | None:
        """Those of the cell's outside quantizer that are installed."""
        return self._versions(cell.scheme.outside.libraries) if cell.scheme and cell.scheme.outside else None

    def build(self, cell: CellSpec) -> dict[str, str] | None:
        """Of the cell's outside runtime, where its jobs run."""
        if (host := cell.host) is None:
            return None
        place = [f"scheme.{cell.scheme_name}", "runtime"] if cell.runtime else [self.place(cell.model)]
        with at(self._suite.path, *place):
            if host not in self._builds:
                self._builds[host] = runtime_build(host, self.cache)
        return self._builds[host]

    @cached_property
    def text(self) -> str | None:
        return self._suite.text or self._dataset_text("fidelity", self._suite.document.fidelity)

    @cached_property
    def calibration_text(self) -> CalibrationText | None:
        """With what is scored, as far as the text repeats it."""
        section, fidelity = self._suite.document.calibration, self._suite.document.fidelity
        if section is None:
            return None
        longer = section.model_copy(update={"tokens": calibration_reach(section, fidelity)})
        if (text := self._suite.calibration_text or self._dataset_text("calibration", longer)) is None:
            return None
        scored = ScoredText(self.text, fidelity.tokens) if fidelity and self.text else None
        tasks = (task for task in self.tasks.values() if task.fingerprint)
        return hold_out(text, scored, {task.request.name: self._scored_passages(task, text) for task in tasks})

    def _scored_passages(self, task: PreparedTask, text: str) -> list[str]:
        def find() -> Any:
            arguments = (task.request, self.access, self.cache, text)
            return self._helper().request("qbench.measurements.harness.tasks:scored_passages", *arguments)

        return list(self.cache.remember(digest("scored passages", self._code, task.fingerprint, text), find))

    def _dataset_text(self, name: str, section: Fidelity | Calibration | None) -> str | None:
        if section is None or not isinstance(section.text, DatasetText):
            return None
        with at(self._suite.path, f"{name}.text"):
            text, unavailable = self._prepare(request := text_request(section), request.model_dump())
            if unavailable is not None:
                raise QbenchError(unavailable)
        return str(text)

    @cached_property
    def tasks(self) -> dict[str, PreparedTask]:
        """By step."""
        section, index, prepared = self._suite.document.tasks, self._suite.task_index, {}
        scored = any(sections_for(self._suite.document, cell.model).tasks for cell in self._suite.cells)
        for position, entry in enumerate(self._suite.tasks if scored else ()):
            assert section is not None
            assert index is not None
            options = (section.limit, section.fewshot, self.trust_remote_code, section.chat_template)
            request = TaskRequest(index.closure(entry), *options)
            own = python_docs.cloze_items() if entry.name == CLOZE else index.side_files_fingerprint()
            imported = imports_digest(*index.code(entry.name), self.cache)
            definition = [entry.name, index.fingerprint, options, own, imported]
            scoring = digest(index.definition(entry.name), imported)
            with at(self._suite.path, f"tasks.names[{position}]", entry.name):
                prepared[task_step(entry.name)] = PreparedTask(request, *self._prepare(request, definition), scoring)
        return prepared

    def keys(self, cell: CellSpec) -> dict[str, str]:
        """For each step that can run, in order, the key of its measurement."""
        document, subject = sections_for(self._suite.document, cell.model), self._subject(cell)
        keys = {WEIGHTS: digest(WEIGHTS, subject, self.machine)}
        if document.speed is not None:
            shape = document.speed.model_dump(include={"batch", "prompt", "generate"})
            keys[MEMORY] = digest(MEMORY, subject, shape, self.machine, tuning())
        if document.fidelity is not None or self.items(cell.model).fingerprints:
            keys[FIDELITY] = digest(FIDELITY, subject, self._scored_key(cell.model))
        if cell.runtime not in (None, ONNX_RUNTIME):
            windows = self._windows_key if document.fidelity else digest(python_docs.evaluation_text())
            keys[AGREEMENT] = digest(AGREEMENT, subject, windows)
        for step, task in self.tasks.items():
            if task.fingerprint is not None and document.tasks is not None:
                keys[step] = digest(step, subject, task.fingerprint, task.scoring)
        if document.speed is not None:
            timing = document.speed.model_dump(include={"rounds", "compile", "cuda_graph", "fused_step"})
            keys[SPEED] = digest(SPEED, subject, shape, timing, self.machine, tuning())
        return keys

    def model_key(self, model: ModelRef) -> str:
        return digest(self._subject(CellSpec(model, "", None)))

    def reference_key(self, model: ModelRef) -> str:
        return "" if model.random else digest("reference", self.model_key(model), self._scored_key(model))

    def _scored_key(self, model: ModelRef) -> str:
        if model.workload is None:
            return self._windows_key
        return digest((self.items(model).fingerprints or ())[:1], model.data and model.data.model_dump())

    def _subject(self, cell: CellSpec) -> list[Any]:
        source = self.source(cell.model)
        own_code = self.trust_remote_code and any(
            name.endswith(".py") for one in self.sources(cell) for name in (*one.files, *(one.base or one).files)
        )
        device = device_identity(self._runtime)
        scheme = cell.scheme.to_dict() if cell.scheme else {}
        if (file := self.file(cell)) is not None:
            scheme["file"] = [file.fingerprint, self._versions(("llama-cpp-python",))]  # it checks rare tokenizers
        if (checkpoint := self.checkpoint(cell)) is not None:
            scheme = {"checkpoint": checkpoint.fingerprint}
        calibration = None
        if cell.calibrated and not cell.model.generates:
            calibration = digest(self.items(cell.model).fingerprints, self._scored_key(cell.model))
        elif cell.calibrated:
            calibration = self._calibration_sizes if cell.model.random else self._calibration_key
        # One build of an outside runtime may choose its kernels, and so its rounding, by the processor and the threads.
        outside = [self.build(cell), self.machine] if cell.host else self.libraries(cell)
        loading: list[Any] = [own_code, cell.model.dtype, cell.model.device_map]
        loading += [one.commit for one in self._borrowed(cell)]
        if cell.model.workload is not None:
            processor = self.processor(cell.model)
            loading += [cell.model.workload, cell.model.file, processor and processor.fingerprint]
            loading.append(self._versions(("pillow",)))
        return [self._code, device, source.fingerprint, loading, scheme, calibration, outside]

    @cached_property
    def _calibration_key(self) -> str:
        return digest(self.calibration_text, self._calibration_sizes)

    @cached_property
    def _calibration_sizes(self) -> str:
        section = self._suite.document.calibration
        return digest(section and (section.tokens, section.context))

    @cached_property
    def _windows_key(self) -> str:
        fidelity = self._suite.document.fidelity
        return digest(self.text, fidelity and (fidelity.tokens, fidelity.context, fidelity.protocol))

    def _prepare(self, source: TaskRequest | DatasetText | ItemsRequest, definition: Any) -> tuple[Any, str | None]:
        """The content, or why it is unavailable. A stored answer holds while all that it read has the same stamps."""
        key = digest("prepared", self._code, definition)
        prepared = self.cache.get(key)
        if prepared is None or any(self._stamper.stamp(name) != stamp for name, stamp in prepared["stamps"].items()):
            prepared = self._helper().request(
                "qbench.backends.torch.preflight:prepare_data", source, self.access, self.cache
            )
            if not prepared["volatile"]:
                self.cache.put(key, prepared)
        self.access.stamps.update(prepared["stamps"])
        if prepared["unavailable"] is None:
            self._unconfirmed_data |= dict.fromkeys(unconfirmed_datasets(prepared["stamps"]))
        return prepared["content"], prepared["unavailable"]


def _check_device_map(model: ModelRef, device: str) -> None:
    """Figures are stored under the run's device."""
    table = json.loads(model.device_map or "null")
    for name, place in table.items() if isinstance(table, dict) else ():
        kind = "cuda" if isinstance(place, int) else place.partition(":")[0]
        if kind not in (device, "cpu"):
            raise QbenchError(f'device_map: "{name}" is put on {kind}, and this run is on {device}. Change one.')
