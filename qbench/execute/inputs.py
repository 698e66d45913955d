"""Pins down what a suite reads, and from that the cache key of every measurement."""

import json
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qbench.artifacts.code import Borrowed, borrowed_code, imports_digest
from qbench.artifacts.gguf_files import FileSource, pin_file, pin_listed
from qbench.artifacts.models import ModelRef, ModelSource, checkpoint_ref, locate
from qbench.data import python_docs
from qbench.data.conversations import Corpus
from qbench.data.held_out import CalibrationText, calibration_reach, read_calibration
from qbench.data.hub import Hub
from qbench.data.prompts import has_prompts
from qbench.data.sources import Stamper, data_roots, unconfirmed_datasets
from qbench.data.task_index import CLOZE
from qbench.data.text import TextRequest, as_corpus, text_request
from qbench.execute.identity import backend_build, plug_in_fingerprints
from qbench.execute.replies import Replier
from qbench.measurements.examples import USUAL_REPLIES
from qbench.measurements.registry import measurements_of
from qbench.protocols.inputs import DataAccess, ItemsRequest, PreparedItems, PreparedTask, TaskRequest
from qbench.protocols.jobs import CellSpec, Job, task_step
from qbench.runtimes.converter.running import converter_fingerprint
from qbench.store.cache import Cache, digest
from qbench.store.suite_schema import Calibration, DatasetText, Fidelity
from qbench.suite.load import Suite
from qbench.suite.workloads import scored_sections, sections_for
from qbench.system.machine import device_identity, library_versions, machine_fingerprint
from qbench.workers.calls import LazyModule, Worker
from qbench.workloads.registry import get_workload
from qbench_quantizers.common.errors import QbenchError, at

if TYPE_CHECKING:
    from qbench.artifacts import functions
    from qbench.execute import prepare_data
    from qbench.measurements.harness import tasks
else:
    functions = LazyModule("qbench.artifacts.functions")
    prepare_data = LazyModule("qbench.execute.prepare_data")
    tasks = LazyModule("qbench.measurements.harness.tasks")


class Inputs:
    """Finds and fingerprints a suite's models and data. With a warm cache, only a function's model needs a worker."""

    def __init__(
        self,
        suite: Suite,
        cache: Cache,
        helper: Callable[[], Worker],
        code: str,
        runtime: dict[str, Any],
        data_dir: Path | None,
        builds: dict[str, dict[str, str] | None] | None = None,
        sources: Mapping[ModelRef, ModelSource] | None = None,
        replier: Replier | None = None,
        device: str = "cpu",
    ) -> None:
        """`builds` are those of a cluster's backends. `sources` are of models in memory, which are never cached."""
        self._suite, self.cache, self._helper, self._runtime = suite, cache, helper, runtime
        self._code, self._is_cached, self._device = code, not sources, device
        self.trust_remote_code, self.machine = suite.trust_remote_code, machine_fingerprint(runtime)
        roots = data_roots(data_dir, suite.folder)
        self.access = DataAccess(roots, cache.datasets, {})
        self._hub = Hub()
        self._stamper = Stamper(roots, cache, self._hub, patient=False)
        self._sources, self._builds = dict(sources or {}), dict(builds or {})
        self._items: dict[ModelRef, PreparedItems] = {}
        self._files: dict[str, FileSource] = {}
        self._checkpoints: dict[str, ModelSource] = {}
        self._borrowed_code = lru_cache(lambda source: borrowed_code(source, cache, self._hub))
        self._unconfirmed_data: dict[str, None] = {}
        self._cell_keys = lru_cache(None)(self._cell_key)
        self._plug_ins = lru_cache(lambda name: plug_in_fingerprints("measurement", name, cache))
        self._positions = {model: n for n, model in enumerate(dict.fromkeys(cell.model for cell in suite.cells))}
        self._replier = replier or Replier(cache, runtime["device"], self.trust_remote_code, helper)
        self._replies: dict[ModelRef, Corpus] = {}
        self._calibration_texts = lru_cache(None)(self._calibration_text)
        self._windows_keys = lru_cache(None)(self._windows_key)
        self._versions = lru_cache(library_versions)

    def place(self, model: ModelRef) -> tuple[str, ...]:
        """Where the model stands in the suite, for an error's message."""
        return *self._suite.place, f"models[{self._positions[model]}]"

    def source(self, model: ModelRef) -> ModelSource:
        if model not in self._sources:
            with at(*self.place(model)):
                _check_device_map(model, self._runtime["device"])
                if model.processor is not None:
                    with at("processor"):
                        self._sources[model.processor] = locate(model.processor, self.cache, self._hub)
                if model.function is None:
                    self._sources[model] = locate(model, self.cache, self._hub)
                else:  # only running it shows what it reads
                    state = self._helper().call(
                        functions.fingerprint, model.function, model.folder or Path(), self.trust_remote_code
                    )
                    self._sources[model] = ModelSource(model, state)
        return self._sources[model]

    def processor(self, model: ModelRef) -> ModelSource | None:
        self.source(model)
        return self._sources[model.processor] if model.processor else None

    def items(self, model: ModelRef) -> PreparedItems:
        if model.data is not None and model not in self._items:
            calibrates = any(cell.calibrated for cell in self._suite.cells if cell.model == model)
            request = ItemsRequest(model.data, get_workload(str(model.workload)).column, calibrates)
            with at(*self._suite.place, f"{self.place(model)[-1]}.data"):
                fingerprints, unavailable = self._prepare(request, [model.data.model_dump(), *request[1:]])
            self._items[model] = PreparedItems(fingerprints and tuple(fingerprints), unavailable)
        return self._items.get(model, PreparedItems())

    def file(self, cell: CellSpec) -> FileSource | None:
        if cell.scheme is not None and cell.scheme.file is not None and cell.scheme_name not in self._files:
            with at(*self._suite.place, f"scheme.{cell.scheme_name}", "file"):
                if one := self._suite.files.scored.get(cell.scheme_name):
                    source = pin_listed(one.file, self.cache, drop=one.drop, any_pre_tokenizer=one.any_pre_tokenizer)
                else:
                    source = pin_file(cell.scheme, self.cache)
                self._files[cell.scheme_name] = source
        return self._files.get(cell.scheme_name)

    def checkpoint(self, cell: CellSpec) -> ModelSource | None:
        if cell.checkpoint is not None and cell.scheme_name not in self._checkpoints:
            with at(*self._suite.place, f"scheme.{cell.scheme_name}", "checkpoint"):
                self._checkpoints[cell.scheme_name] = locate(checkpoint_ref(cell.checkpoint), self.cache, self._hub)
        return self._checkpoints.get(cell.scheme_name)

    def sources(self, cell: CellSpec) -> list[ModelSource]:
        """The sources that the cell loads: its model, and any processor or quantized checkpoint."""
        return [one for one in (self.source(cell.model), self.processor(cell.model), self.checkpoint(cell)) if one]

    def unconfirmed(self, cell: CellSpec) -> list[str]:
        """What the cell takes from an earlier download, because the hub did not say which commit is the latest."""
        sources = [one for source in self.sources(cell) for one in (source, source.base) if one and one.is_unconfirmed]
        pins = [(one.ref.path, one.commit) for one in sources]
        pins += [(one.repo, one.commit) for one in self._borrowed(cell) if one.is_unconfirmed]
        if (file := self.file(cell)) is not None and file.repository and file.repository.notice:
            pins.append((file.repository.name, file.repository.commit))
        return [*(f"{name} at commit {str(commit)[:7]}" for name, commit in pins), *self._unconfirmed_data]

    def _borrowed(self, cell: CellSpec) -> list[Borrowed]:
        return [one for source in self.sources(cell) if self.trust_remote_code for one in self._borrowed_code(source)]

    def libraries(self, cell: CellSpec) -> dict[str, str] | None:
        """The installed versions of the cell's third-party quantizer."""
        return self._versions(cell.scheme.outside.libraries) if cell.scheme and cell.scheme.outside else None

    def build(self, cell: CellSpec) -> dict[str, str] | None:
        """The version and fingerprint of the cell's backend, where its jobs run."""
        if (name := cell.backend.name) not in self._builds:
            own = (*self._suite.place, f"scheme.{cell.scheme_name}", "runtime")
            with at(*(own if cell.has_own_backend else self.place(cell.model))):
                self._builds[name] = backend_build(name, self.cache, self._device)
        return self._builds[name]

    def skipped(self) -> list[str]:
        """A notice for each task, and each model's data, that is out of reach."""
        reasons = [(f"task {one.request.name} is skipped", one.unavailable) for one in self.tasks.values()]
        reasons += [(f"{ref.name} is not scored", one.unavailable) for ref, one in self._items.items()]
        return [f"{what}: {reason}" for what, reason in reasons if reason]

    @cached_property
    def text(self) -> Corpus | None:
        return self._suite.text or self._dataset_text("fidelity", self._suite.document.fidelity)

    def scored_text(self, model: ModelRef) -> Corpus | None:
        """The fidelity text, with the model's replies to its prompts."""
        section = self._suite.document.fidelity
        return self._answered(model, self.text, section) if self.text and section else None

    def replies(self) -> Mapping[ModelRef, Corpus]:
        """The fidelity text of each model that has answered prompts in it."""
        return self._replies

    def calibration_text(self, model: ModelRef) -> CalibrationText | None:
        """The calibration text, with the model's replies to its prompts, and the scored passages that it repeats."""
        is_own = has_prompts(self.text) or has_prompts(self._read_calibration_text)
        return self._calibration_texts(model if is_own else None)

    def _answered(self, model: ModelRef | None, text: Corpus, section: Calibration | Fidelity) -> Corpus:
        if model is None or model.workload is not None or model.random or not has_prompts(text):
            return text
        if (
            isinstance(section, Fidelity) and model in self._replies
        ):  # every cell gets the same, whatever the cache does
            return self._replies[model]
        source, backend = self.source(model), next(one for one in self._suite.cells if one.model == model).backend
        with at(*self.place(model), model.name):
            answered = self._replier.answered(source, text, section, backend)
        return self._replies.setdefault(model, answered) if isinstance(section, Fidelity) else answered

    @cached_property
    def _read_calibration_text(self) -> Corpus | None:
        section, fidelity = self._suite.document.calibration, self._suite.document.fidelity
        section = section and section.model_copy(update={"tokens": calibration_reach(section, fidelity)})
        return self._suite.calibration_text or self._dataset_text("calibration", section)

    def _calibration_text(self, model: ModelRef | None) -> CalibrationText | None:
        def read(section: Calibration | Fidelity) -> Corpus:
            return (self.text if isinstance(section, Fidelity) else self._read_calibration_text) or ""

        def passages(text: str) -> dict[str, list[str]]:
            return {
                one.request.name: self._scored_passages(one, text) for one in self.tasks.values() if one.fingerprint
            }

        section, fidelity = self._suite.document.calibration, self._suite.document.fidelity
        return read_calibration(section, fidelity, read, passages, partial(self._answered, model)) if section else None

    def _scored_passages(self, task: PreparedTask, text: str) -> list[str]:
        def find() -> Any:
            return self._helper().call(tasks.scored_passages, task.request, self.access, self.cache, text)

        return list(self.cache.remember(digest("scored passages", self._code, task.fingerprint, text), find))

    def _dataset_text(self, name: str, section: Fidelity | Calibration | None) -> Corpus | None:
        if section is None or not isinstance(section.text, DatasetText):
            return None
        with at(*self._suite.place, f"{name}.text"):
            text, unavailable = self._prepare(request := text_request(section), request.model_dump())
            if unavailable is not None:
                raise QbenchError(unavailable)
        return as_corpus(text)

    @cached_property
    def tasks(self) -> dict[str, PreparedTask]:
        """The suite's tasks, by step."""
        index, prepared = self._suite.task_index, {}
        scored = any(scored_sections(self._suite.document, cell.model).tasks for cell in self._suite.cells)
        for position, request in enumerate(self._suite.task_requests() if scored else ()):
            assert index is not None
            entry = request.entries[0]
            options = request.limit, request.fewshot, request.trust_remote_code, request.chat_template
            own = python_docs.cloze_items() if entry.name == CLOZE else index.side_files_fingerprint()
            imported = imports_digest(*index.code(entry.name), self.cache)
            definition = [entry.name, index.fingerprint, options, request.template_arguments, own, imported]
            scoring = digest(index.definition(entry.name), imported)
            with at(*self._suite.place, f"tasks.names[{position}]", entry.name):
                prepared[task_step(entry.name)] = PreparedTask(request, *self._prepare(request, definition), scoring)
        return prepared

    def job(self, cell: CellSpec) -> Job:
        """The cell with its inputs pinned. No step is chosen yet."""
        suite, model = sections_for(self._suite.document, cell.model), cell.model
        job = Job(cell, suite, self.source(model), self.access, self.machine, self._runtime["threads"])
        tasks = self._suite.tasks if suite.tasks else ()
        job = replace(
            job, trust_remote_code=self.trust_remote_code, task_entries=tasks, tasks=self.tasks if tasks else {}
        )
        if not self._is_cached:
            return job
        return replace(
            job,
            file=self.file(cell),
            checkpoint=self.checkpoint(cell),
            processor=self.processor(model),
            items=self.items(model),
            build=self.build(cell),
            baseline_build=self.build(cell.baseline),
            libraries=self.libraries(cell),
            model_key=self._cell_keys(cell.baseline),
            data_key="" if model.random else self._scored_key(model),
            replies=self._examples if suite.fidelity and not model.random else 0,
            has_records=bool(suite.fidelity and not model.random and isinstance(self.text, list)),
        )

    def keys(self, cell: CellSpec) -> dict[str, str]:
        """For each step that can run, in order, the key of its measurement."""
        steps = (step for step in measurements_of(self.job(cell)) if step.unavailable() is None)
        return {one.name: digest(one.name, self._cell_keys(cell), one.key(), self._plug_ins(one.name)) for one in steps}

    def _scored_key(self, model: ModelRef) -> str:
        if model.workload is None:
            return self._windows_keys(model if has_prompts(self.text) else None)
        return digest((self.items(model).fingerprints or ())[:1], model.data and model.data.model_dump())

    def _cell_key(self, cell: CellSpec) -> str:
        """A digest of what all of a cell's measurements depend on."""
        source = self.source(cell.model)
        own_code = self.trust_remote_code and any(
            name.endswith(".py") for one in self.sources(cell) for name in (*one.files, *(one.base or one).files)
        )
        device = device_identity(self._runtime)
        scheme = cell.scheme.to_dict() if cell.scheme else {}
        if (file := self.file(cell)) is not None:
            scheme["file"] = [file.fingerprint, self._versions(("llama-cpp-python",))]  # it checks rare tokenizers
        elif cell.scheme and cell.scheme.runtime and not cell.model.is_gguf:
            folder = (source.base or source).fetch(weights=False, trust_remote_code=self.trust_remote_code)
            scheme["converter"] = converter_fingerprint(folder, self.cache)
        if (checkpoint := self.checkpoint(cell)) is not None:
            scheme = {"checkpoint": checkpoint.fingerprint}
        calibration = None
        if cell.calibrated and not cell.model.generates:
            calibration = digest(self.items(cell.model).fingerprints, self._scored_key(cell.model))
        elif cell.calibrated and (section := self._suite.document.calibration):
            calibration = digest(
                None if cell.model.random else self.calibration_text(cell.model), section.model_dump(exclude={"text"})
            )
        # One build of a backend may choose its kernels, and so its rounding, by the processor and the threads.
        outside = [build, self.machine] if (build := self.build(cell)) else self.libraries(cell)
        if not cell.backend.is_cached:
            outside = [uuid.uuid4().hex]  # so no stored figure or cell is ever taken for this run's
        loading: list[Any] = [own_code, cell.model.dtype, cell.model.device_map]
        loading += [one.commit for one in self._borrowed(cell)]
        if cell.model.workload is not None:
            processor = self.processor(cell.model)
            loading += [cell.model.workload, cell.model.file, processor and processor.fingerprint]
            loading.append(self._versions(("pillow",)))
        return digest(self._code, device, source.fingerprint, loading, scheme, calibration, outside)

    @cached_property
    def _examples(self) -> int:
        """Plain text and documents are continued only on request."""
        if (asked := self._suite.document.examples) is not None:
            return asked
        return USUAL_REPLIES if isinstance(self.text, list) and any(one.messages for one in self.text) else 0

    def _windows_key(self, model: ModelRef | None) -> str:
        """With no model, that of a text which is the same for all."""
        fidelity = self._suite.document.fidelity
        is_whole = fidelity is not None and not isinstance(self.text, str) and fidelity.given_context is None
        is_shuffled = fidelity is not None and isinstance(self.text, str) and fidelity.precision is not None
        settings = fidelity and fidelity.model_dump(exclude={"text", "precision", "noise_floor"})
        return digest(self.scored_text(model) if model else self.text, settings, is_whole, is_shuffled)

    def _prepare(self, source: TaskRequest | TextRequest | ItemsRequest, definition: Any) -> tuple[Any, str | None]:
        """The content, or why it is unavailable. A stored answer holds while all that it read has the same stamps."""
        key = digest("prepared", self._code, definition)
        prepared = self.cache.get(key)
        if prepared is None or any(self._stamper.stamp(name) != stamp for name, stamp in prepared["stamps"].items()):
            prepared = self._helper().call(prepare_data.prepare_data, source, self.access, self.cache)
            if not prepared["volatile"]:
                self.cache.put(key, prepared)
        self.access.stamps.update(prepared["stamps"])
        if prepared["unavailable"] is None:
            self._unconfirmed_data |= dict.fromkeys(unconfirmed_datasets(prepared["stamps"]))
        return prepared["content"], prepared["unavailable"]


def _check_device_map(model: ModelRef, device: str) -> None:
    """Refuses a map that names another kind of device than the run's, under which figures are stored."""
    table = json.loads(model.device_map or "null")
    for name, place in table.items() if isinstance(table, dict) else ():
        kind = "cuda" if isinstance(place, int) else place.partition(":")[0]
        if kind not in (device, "cpu"):
            raise QbenchError(f'device_map: "{name}" is put on {kind}, and this run is on {device}. Change one.')
