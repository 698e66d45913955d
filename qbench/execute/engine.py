"""A run of a suite: select cells, find what the cache lacks, measure that, judge, and store."""

import json
import os
import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from qbench.data.conversations import as_file
from qbench.execute import identity
from qbench.execute.assemble import assemble, blank_cell
from qbench.execute.cell_state import CellState
from qbench.execute.cluster.executor import RayExecutor
from qbench.execute.cluster.shipping import FileSender
from qbench.execute.downloads import check_downloads
from qbench.execute.folder import ResultsFolder
from qbench.execute.inputs import Inputs
from qbench.execute.listener import Listener
from qbench.execute.local import LocalExecutor
from qbench.execute.preflight import plan_jobs
from qbench.execute.replies import Replier
from qbench.execute.runner import Executor
from qbench.gates.changes import with_changes
from qbench.gates.judge import SpeedJudge, enough_rounds, judge_cell
from qbench.gates.targets import applies
from qbench.measurements.examples import find_examples
from qbench.measurements.registry import measurements_of
from qbench.protocols.jobs import EXAMPLES, SPEED, WEIGHTS, CellSpec, Job
from qbench.report.local_paths import with_paths_from
from qbench.report.next_steps import NextSteps
from qbench.store.cache import Cache, digest
from qbench.store.examples import CellExamples
from qbench.store.files import from_here, relative_to
from qbench.store.housekeeping import in_use
from qbench.store.measurement_result import MeasurementResult
from qbench.store.results import FUNCTION, RANDOM, Cell, Results, load_results
from qbench.store.suite_schema import SELF_CHAT
from qbench.suite.keyword import compile_keyword
from qbench.suite.load import load_suite
from qbench.workers.calls import Worker
from qbench.workers.client import ForkServer, Server, ThisProcess, WorkerError
from qbench_quantizers.common.devices import parse_device
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.common.files import user_path
from qbench_quantizers.gguf.quantizing.request import parse_size
from qbench_quantizers.layers.user_kernels import warn_if_left_behind

_FEW_CELLS = 20


@dataclass(frozen=True)
class Options:
    keyword: str = ""
    last_failed: bool = False
    out: Path | None = None
    data_dir: Path | None = None
    device: str = "auto"
    use_cache: bool = True
    baseline: Path | None = None
    executor: str = "local"
    trust_remote_code: bool = False
    first_baseline: bool = False  # in CI, `max_regression` gates may then do without `baseline`
    collect_only: bool = False  # building a `Run` then leaves earlier results in place
    show: int | None = None  # takes the place of the suite's `examples`
    memory: str | int | None = None  # the most that the run's processes may take, as "4GB" or in bytes
    precision: str | None = None  # in place of the suite's


class Run(AbstractContextManager["Run"]):
    """One run of a suite. The constructor withdraws earlier results and checks the suite; `start` does the rest."""

    def __init__(self, suite: str | os.PathLike[str], options: Options, listener: Listener | None = None) -> None:
        self.options, self._listener = options, listener or Listener()
        self.folder = results_folder(suite, options, self._listener.notice)
        if not options.collect_only:
            self.folder.withdraw()
        self._cache = Cache(reuse=options.use_cache)
        self.suite = load_suite(
            suite, self._cache, trust_remote_code=options.trust_remote_code, precision=options.precision
        )
        if options.show is not None:
            self.suite = replace(self.suite, document=self.suite.document.model_copy(update={"examples": options.show}))
        self._device, self._data_dir = parse_device(options.device), checked_data_dir(options.data_dir)
        self._memory = checked_memory(options.memory)
        self._earlier = self._load_earlier()
        self.selected = self._select()
        self._backends = {cell.backend.name: cell.backend for cell in self.selected}
        in_process = all(backend.in_process for backend in self._backends.values())
        self._server: Server = ThisProcess() if in_process else ForkServer()
        self._holding = ExitStack()
        self._helper: Worker | None = None
        self._executor: Executor | None = None
        self._states: dict[CellSpec, CellState] = {}
        self._finished: dict[CellSpec, Cell] = {}
        self._examples: dict[str, CellExamples | None] = {}
        self._unsaved, self._next_save = True, 0.0

    def with_baselines(self, cells: list[CellSpec]) -> list[CellSpec]:
        """The cells in the suite's order, with the baselines that they are compared with."""
        wanted = {*cells, *(cell.baseline for cell in cells)}
        return [cell for cell in self.suite.cells if cell in wanted]

    def start(self) -> None:
        """Resolves the inputs, and checks every plan that is about to run."""
        self._require_baseline()
        self.folder.create()
        self._holding.enter_context(in_use(self._cache.folder))
        if self._earlier is not None and all(gate.max_regression is None for gate in self.suite.document.gates):
            self._listener.notice("--baseline is not used by any gate: the suite has no max_regression gate.")
        warn_if_left_behind()
        self._listener.activity("checking the models and the data")
        code = identity.code_fingerprint(self._cache)
        self._executor = self._make_executor(code)
        replier = Replier(self._cache, "auto", self.suite.trust_remote_code, self._server.fork, self._listener.activity)
        replier.memory = self._memory
        try:
            self._runtime = self._executor.describe()
            code, builds = self._runtime.pop("code", code), self._runtime.pop("runtimes", {})
            self._environment = identity.environment(self._runtime)
            # A cluster's driver answers prompts itself, and need not have the nodes' kind of device.
            if self.options.executor == "local":
                replier.device = self._runtime["device"] if self._device == "auto" else self._device
                replier.own_gpus = self._device != "cpu"
            settings = code, self._runtime, self._data_dir, builds
            self._inputs = Inputs(self.suite, self._cache, self._help, *settings, replier=replier, device=self._device)
            for cell in self.selected:  # a missing runtime or a misspelt model is reported before any data is fetched
                self._inputs.build(cell)
                self._inputs.source(cell.model)
                self._inputs.checkpoint(cell)
            self._states = {cell: self._recall(cell) for cell in self.selected}
            missing = [state.job_left for state in self._states.values() if state.missing]
            jobs = plan_jobs(self._inputs, self._help, missing)
        except WorkerError as error:
            raise QbenchError(f"the run cannot start: {error}\n{error.detail}".strip()) from None
        finally:
            replier.worker = None  # a model that is not selected is not loaded, though its stored cells are looked at
            if self._helper is not None:
                self._helper.close()
        section, calibration = self.suite.document.fidelity, self.suite.document.calibration
        is_private = self.suite.document.examples == 0 and section and section.text_name.lower() != SELF_CHAT
        for model, text in self._inputs.replies().items():
            texts = (self.suite.folder / user_path(one.text_name) for one in (section, calibration) if one)
            self.folder.keep_replies(model.name, None if is_private else as_file(text)[1], texts)
        for notice in self._inputs.skipped():
            self._listener.notice(notice)
        planned = [job for job in jobs.values() if isinstance(job, Job)]
        files = [job.file for job in planned if job.file and self.options.executor == "local"]  # or a node downloads
        if downloads := check_downloads(files, self._cache):
            self._listener.announce(downloads)
        self._listener.planned(planned)
        for cell, job in jobs.items():
            state = self._states[cell]
            if isinstance(job, WorkerError):
                state.wait = partial(state.crashed, WEIGHTS, str(job), job.detail)
            else:
                job = replace(job, enough_rounds=self._enough_rounds(cell), memory=self._memory)
                state.wait = self._executor.submit(job, state)

    def result(self, spec: CellSpec) -> Cell:
        """Runs a selected cell, after its baseline, unless it has already run."""
        if spec not in self._finished:
            if spec.scheme is not None:
                self.result(spec.baseline)
            state = self._states[spec]
            if state.wait is not None:
                state.wait()
            self._finished[spec] = cell = self._judge(self._assemble(state), self._finished.get(spec.baseline))
            baseline = self._states[spec.baseline].measurements
            self._examples[cell.id] = find_examples(state.job, cell, state.measurements, baseline)
            self._unsaved = True
            if state.wait is not None:
                self._save_progress()
            self._listener.finished(cell, cached=state.wait is None, detail=state.detail)
        return self._finished[spec]

    def execute(self, *, exit_first: bool = False) -> Results:
        self.start()
        try:
            for spec in self.selected:
                if not self.result(spec).accepted and exit_first:
                    break
        except KeyboardInterrupt:
            self.close()
            self.save()
            raise
        self.close()
        return self.save()

    def next_steps(self) -> NextSteps:
        """Writes the advice for this run's cells."""
        baseline = self.options.baseline and from_here(self.options.baseline)
        settings = from_here(self.suite.path), baseline, self._repeated_options(), from_here(self.folder.path)
        return NextSteps(self.suite.name, self.suite.resolved()["models"], *settings)

    def _repeated_options(self, outside: str | None = None) -> dict[str, str | bool]:
        """Those that a later command needs too. `outside` stands for a data folder that is not under the suite's."""
        options, data = self.options, None
        if options.data_dir and self._data_dir:
            data = relative_to(self.suite.folder, self._data_dir)
            data = (outside or str(self._data_dir)) if data.startswith("..") else data
        given: dict[str, str | bool | None] = {
            "data-dir": data,
            "device": self._device != "auto" and self._device,
            "trust-remote-code": options.trust_remote_code,
            "precision": options.precision,
            "executor": options.executor != "local" and options.executor,
        }
        return {name: value for name, value in given.items() if value}

    @property
    def finished(self) -> list[Cell]:
        return list(self._finished.values())

    def save(self, *, plots: bool = True) -> Results:
        """Stores the results and their reports. Plots are slow to draw, so only the run's last save has them."""
        if self._unsaved:
            examples = None if self.suite.document.examples == 0 else self._examples
            self._saved, self._unsaved = self.folder.update(self._merge, examples=examples, plots=plots), not plots
        return self._saved

    def close(self) -> None:
        if self._executor is not None:
            self._executor.close()
        self._server.close()
        self._holding.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _save_progress(self) -> None:
        """A save rewrites every cell, so with many cells it waits until it takes only a tenth of the run's time."""
        if (start := time.monotonic()) >= self._next_save and len(self.save(plots=False).cells) > _FEW_CELLS:
            self._next_save = start + 10 * (time.monotonic() - start)

    def _select(self) -> list[CellSpec]:
        matches = compile_keyword(self.options.keyword)
        cells = [cell for cell in self.suite.cells if matches(cell.id)]
        if self.options.last_failed and (stored := self.folder.read()):
            failed = {*stored.pending, *(cell.id for cell in stored.cells if not cell.accepted)}
            # As in pytest, everything runs when nothing failed.
            cells = [cell for cell in cells if failed & {cell.id, cell.baseline.id}] or cells
        return self.with_baselines(cells)

    def _load_earlier(self) -> Results | None:
        if self.options.baseline is None:
            return None
        if self.options.first_baseline:
            raise QbenchError("--first-baseline says that there is no earlier run, and --baseline names one. Drop one.")
        with at("--baseline"):
            return load_results(self.options.baseline)

    def _require_baseline(self) -> None:
        """Refuses to skip a `max_regression` gate in CI, where a lost baseline would let every change through."""
        if not os.environ.get("CI") or self._earlier is not None or self.options.first_baseline:
            return
        for position, gate in enumerate(self.suite.document.gates):
            gated = any(applies(gate, cell.model.name, cell.scheme_name) for cell in self.selected)
            if gated and gate.max_regression is not None:
                raise QbenchError(
                    f"{self.suite.path}: gates[{position}] has max_regression, and CI is set, so it cannot be skipped. "
                    "Name the earlier run with --baseline RESULTS, or pass --first-baseline if this run makes the "
                    "first one."
                )

    def _make_executor(self, code: str) -> Executor:
        if self.options.executor not in ("local", "ray"):
            raise QbenchError(f'--executor: unknown executor "{self.options.executor}". Use local or ray.')
        spread = any(cell.model.device_map or cell.model.is_gguf for cell in self.selected)
        here = LocalExecutor(self._server, self._cache, self._device, code, self._listener.notice, spread=spread)
        if self.options.executor == "local":
            return here
        index = self.suite.task_index
        sender = FileSender(self._cache, index.include if index else None, self.folder.path)
        runtimes = tuple(sorted(self._backends))
        return RayExecutor(here, self._cache, self._device, code, sender, self._listener.notice, runtimes)

    def _help(self) -> Worker:
        """A worker for questions that need torch but no weights."""
        if self._helper is None or not self._helper.alive:
            self._helper = self._server.fork()
        return self._helper

    def _recall(self, spec: CellSpec) -> CellState:
        state = CellState(self._inputs.job(spec), self._inputs.keys(spec), self._cache, self._listener)
        for step, key in state.keys.items():
            if (stored := self._cache.get(key)) is not None:
                state.measurements[step] = MeasurementResult.model_validate(stored)
        timed, enough = state.measurements.get(SPEED), self._enough_rounds(spec)
        # Timings that leave a gate undecided are taken again, unless more rounds were tried for as long as allowed.
        if timed and enough and timed.gave_up_at < enough.speed.max_seconds and not enough(timed.samples.speed):
            del state.measurements[SPEED]
        for one in measurements_of(state.job):
            if (reason := one.unavailable()) is not None:
                state.measurements[one.name] = MeasurementResult(unavailable=reason)
        return state

    def _enough_rounds(self, spec: CellSpec) -> SpeedJudge | None:
        return enough_rounds(blank_cell(spec), self.suite.document, self._earlier)

    def _assemble(self, state: CellState) -> Cell:
        spec, source, ref = state.job.cell, state.job.source, state.job.cell.model
        cell = blank_cell(spec)
        cell.key = _figures_key(state.keys)
        model = {"path": ref.path or None, "revision": source.commit, "fingerprint": source.fingerprint}
        model["weights"] = RANDOM if ref.random else None
        model["device_map"] = json.loads(ref.device_map or "null")
        model["workload"] = ref.workload
        model["form"] = Path(ref.file).suffix[1:].lower() if ref.file else ref.function and FUNCTION
        if (processor := state.job.processor) is not None:
            model |= {"processor": processor.ref.path, "processor_fingerprint": processor.fingerprint}
        cell.protocol = {"model": {name: part for name, part in model.items() if part is not None}}
        if spec.scheme is not None:
            cell.protocol["scheme"] = spec.scheme.to_dict()
        if (file := state.job.file) is not None:
            cell.protocol["file"] = file.protocol
        if (checkpoint := state.job.checkpoint) is not None:
            pins = {"revision": checkpoint.commit, "fingerprint": checkpoint.fingerprint}
            cell.protocol["checkpoint"] = {name: part for name, part in pins.items() if part is not None}
        cell.notices = [notice for one in self._inputs.sources(spec) for notice in one.notices]
        cell.notices += [file.repository.notice] if file and file.repository and file.repository.notice else []
        cell.notices += self.suite.files.notices.get(ref.name, []) if spec.scheme is None else []
        cell.unconfirmed = self._inputs.unconfirmed(spec)
        if libraries := state.job.libraries:
            cell.protocol["libraries"] = dict(libraries)
        if (build := state.job.build) is not None:
            cell.protocol["runtime"] = {"name": spec.backend.name, **build}
        baseline = self._states[spec.baseline].measurements
        cell = assemble(cell, state.job, state.measurements, baseline, state.crashes)
        if cell.reason and file and file.listed:  # the row names it already, and a download's folder is of no use
            cell.reason = re.sub(rf"/[^:\n]*/(?={re.escape(file.listed.stem)}[^/:]*:)", "", cell.reason)
        return with_paths_from(self.suite.folder, cell)

    def _judge(self, cell: Cell, baseline: Cell | None) -> Cell:
        judged = judge_cell(cell, baseline, self.suite.document.gates, self._earlier, self._inputs.machine)
        return with_changes(judged, self._environment, self._earlier)

    def _merge(self, stored: Results | None) -> Results:
        """This run's cells, and those stored cells whose inputs have not changed."""
        kept, cells = {cell.id: cell for cell in stored.cells} if stored else {}, {}
        for spec in self.suite.cells:
            if spec in self._finished:
                cells[spec] = self._finished[spec]
            elif spec.id in kept:
                with suppress(QbenchError):  # a model that is not selected need not be within reach
                    if kept[spec.id].key == _figures_key(self._inputs.keys(spec)):
                        cells[spec] = self._judge(kept[spec.id], cells.get(spec.baseline))
        unreached = {spec.id for spec in self.selected if spec not in self._finished}
        unreached |= {*stored.pending} - {cell.id for cell in cells.values()} if stored else set()
        return Results(
            suite=self.suite.name,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            environment=self._environment,
            resolved_suite=self.suite.resolved(),
            options=self._repeated_options("DIR"),  # results may be published
            pending=[spec.id for spec in self.suite.cells if spec.id in unreached],
            cells=list(cells.values()),
        )


def _figures_key(keys: dict[str, str]) -> str:
    """A digest of the keys of a cell's steps, but for the one that gives no figure."""
    return digest({step: key for step, key in keys.items() if step != EXAMPLES})


def results_folder(suite: str | os.PathLike[str], options: Options, warn: Callable[[str], None]) -> ResultsFolder:
    folder = ResultsFolder(suite, options.out, warn)
    if options.baseline is not None and folder.holds(options.baseline):
        raise QbenchError(f"--baseline {options.baseline} is in this run's own folder. Give --out another.")
    return folder


def checked_memory(given: str | int | None) -> int | None:
    with at("--memory"):
        return None if given is None else parse_size(str(given))


def checked_data_dir(given: Path | None) -> Path | None:
    name, chosen = ("--data-dir", given) if given else ("QBENCH_DATA_DIR", os.environ.get("QBENCH_DATA_DIR"))
    if not chosen:
        return None
    if not (folder := user_path(chosen).absolute()).is_dir():
        raise QbenchError(f"{name}: no such folder: {chosen}. Name a folder of data sets laid out as <org>/<name>/.")
    return folder
