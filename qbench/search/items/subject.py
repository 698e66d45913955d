"""A classifier or an embedder with its data, as the subject of a search."""

import shlex
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qbench.artifacts.models import ModelRef, ModelSource, locate
from qbench.data.hub import Hub
from qbench.data.sources import data_roots
from qbench.execute.engine import Options, checked_data_dir, checked_memory
from qbench.execute.listener import Listener
from qbench.protocols.inputs import DataAccess, LoadOptions
from qbench.protocols.jobs import Job
from qbench.report import text
from qbench.report.content.fronts import FILE_SIZE
from qbench.search import recipe
from qbench.search.allocation import Option
from qbench.search.cached import CachedWorker
from qbench.search.items.asking import data_table
from qbench.search.items.divergence import CosineDistance
from qbench.search.items.formats import FORMATS, HELD_OUT, SEARCHED_ON, STOCK, Contents, Dealt
from qbench.search.recipe import Destination
from qbench.search.space import Budget, Candidate, Choice, Costs, Reference, Settings, Space
from qbench.search.subject import Divergence, Recipe, Schemes
from qbench.store.cache import Cache
from qbench.store.files import as_argument, relative_to
from qbench.store.housekeeping import in_use
from qbench.store.results import ONNX_RUNTIME
from qbench.store.suite_schema import Data
from qbench.suite.writing import toml_value
from qbench.workers.calls import LazyModule, Worker
from qbench.workloads.built_in import Embeddings
from qbench.workloads.registry import get_workload
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.formats.base import ONNX
from qbench_quantizers.planning.methods import Steps, steps_of
from qbench_quantizers.planning.scheme import KEEP

if TYPE_CHECKING:
    from qbench.search.items import worker as in_worker
else:
    in_worker = LazyModule("qbench.search.items.worker")

RUNTIME = {"runtime": ONNX_RUNTIME}
_ONE_FILE_BYTES = 2**31 - 2**21
# What a worker takes when it is idle, and for each parameter: the model, its copy, gradients, errors and Hessians.
_IDLE_BYTES, _PARAMETER_BYTES = 1 << 30, 24


class ItemsModel(ExitStack):
    """A `Subject`, to be used in a `with` block. Its sizes are those of the whole ONNX file."""

    size = FILE_SIZE

    def __init__(self, model: ModelRef, data: str | None, parts: int, options: Options, listener: Listener) -> None:
        """`model` has its workload, `data` is --data, and at least so many `parts` of it are held out."""
        super().__init__()
        self.model, self._options, self._listener, self._parts = model, options, listener, parts
        self._cache, self._part = Cache(reuse=options.use_cache), HELD_OUT
        self.workload = workload = get_workload(str(model.workload))
        self._given, self.local_data = data_table(data, workload.unit)
        task = Data.model_validate(self._given).task
        self.divergence = CosineDistance(task) if isinstance(workload, Embeddings) else Divergence()
        if not isinstance(workload, Embeddings) and workload.output != "logits":
            raise QbenchError(f'--workload: a search knows no divergence for "{model.workload}". Name a built-in one.')

    @cached_property
    def dealt(self) -> Dealt:
        """The data, checked and divided. It is read on each run, since only its content can be a cache's key."""
        worker = self.worker.made()
        with at("--data"):
            found = worker.deal(self._given, self._parts + 1)
        needed, memory = least_memory(found), checked_memory(self._options.memory)
        if memory is not None and memory < needed:
            raise QbenchError(
                f"--memory: a classifier or an embedder is searched whole, which takes about {text.size(needed)}. "
                "Raise it, or leave it out."
            )
        return found

    def use_fewer(self, calibrating: int, limit: int) -> None:
        """Lowers how many items calibrate, and how many are in a part."""
        wanted = {"calibration_items": calibrating, "limit": limit}
        if any(self.dealt.table[key] != count for key, count in wanted.items()):
            self._given |= wanted
            del self.dealt

    def suffixes(self, to: Destination, settings: Settings, budget: Budget) -> list[str]:
        return []

    def contents(self, settings: Settings) -> Contents:
        check_settings(settings)
        given = settings.listed or FORMATS, settings.method, STOCK
        notices = self.dealt.notices  # so that bad data is refused before the weights are downloaded
        self._fetch()
        found = self.worker.answer(Contents, ["contents", self.model.workload, given], lambda one: one.contents(*given))
        return found._replace(notices=[*self._source.notices, *notices])

    def space(self, settings: Settings) -> Space:
        contents, method = self.contents(settings), {"method": settings.method} if settings.method else {}
        tensors = []
        for one in contents.weights:
            sizes = {name: one.nbytes(name, settings.method) for name in one.formats}
            steered = [name for name in one.formats if one.by_method and name != KEEP]
            tensors.append(Candidate(one.name, one.role, one.numel, False, [], sizes, steered))
        references = {
            name: Reference(RUNTIME | STOCK[name] | method, contents.nbytes(formats, settings.method), formats)
            for name, formats in contents.stock.items()
        }
        return Space(tensors, contents.other_bytes, contents.parameters, False, references, contents.notices, RUNTIME)

    def costs(self, space: Space, settings: Settings, budget: Budget) -> Costs:
        allowed, floats = budget.nbytes(space.parameters) or 0, [one.sizes.get(KEEP) for one in space.tensors]
        if all(floats) and allowed >= (whole := space.other_bytes + sum(filter(None, floats))):
            raise QbenchError(f"{budget}: the float model's file takes only {text.size(whole)}. Lower it.")
        if min(allowed, space.largest) >= _ONE_FILE_BYTES:
            raise QbenchError(f"{budget}: a search makes one ONNX file, which holds under 2 GiB. Lower it.")
        show, dealt, unit = self._listener.activity, self.dealt, self.workload.unit
        words = f"weighing {len(space.tensors)} tensors on {dealt.table['limit']:,} {unit}"
        self._listener.announce(f"{self.model.name}: {words}.")
        given = {one.name: list(one.sizes) for one in space.tensors}, settings.method

        def measure(one: "in_worker.ItemsWorker") -> dict[str, dict[str, float]]:
            self._fetch()
            show("loading")
            return one.estimates(*given, dealt, progress=lambda done: show(f"weighing {done:.0%}"))

        with self.worker as worker:  # its memory is free again before any trial runs
            found = worker.answer(
                dict[str, dict[str, float]], ["costs", self.model.workload, given, dealt.searched], measure
            )
        options, idle = {}, list[str]()
        for tensor in space.tensors:
            own = [Option(tensor.sizes[name], cost, name) for name, cost in found[tensor.name].items()]
            if len(own) > 1 and not any(one.kl for one in own):
                # That the data did not reach a weight does not show that other data will not.
                wide = [one for one in sorted(own) if one.nbytes >= tensor.numel]
                own, idle = wide[:1] or [max(own)], [*idle, tensor.name]
            options[tensor.name] = own
        notice = f"the {unit} cannot tell the formats of {text.listed(idle, 3)} apart, so a wide one is taken"
        return Costs(options, "f32", [notice] * bool(idle))

    def trial_lines(self, folder: Path, schemes: Schemes, held_out: bool) -> list[str]:
        return self.suite_lines(folder, schemes, self._part if held_out else SEARCHED_ON)

    def before_jobs(self, jobs: list[Job]) -> None:
        """Nothing that was measured for the prices serves a run."""

    def use_held_out(self, part: int) -> bool:
        if (number := SEARCHED_ON + part if part else HELD_OUT) <= self.dealt.parts:
            self._part = number
        return number <= self.dealt.parts

    def held_out_words(self) -> str:
        return f"{self.dealt.table['limit']:,} held-out {self.workload.unit}"

    def recipe(self, to: Destination, space: Space, costs: Costs, choice: Choice) -> Recipe:
        model, scheme = self.model, f"{as_argument(to.path)}::{recipe.SEARCHED}"
        path = as_argument(model.folder) if model.folder else model.path
        export = ["qbench", "export", path, scheme, "--to", ONNX, "-o", "model-searched.onnx"]
        lines = self.suite_lines(to.path.parent, {recipe.SEARCHED: choice.scheme})
        return Recipe(lines, {}, [shlex.join(export)], {"divergence": self.divergence.label})

    def suite_lines(self, folder: Path, schemes: Schemes, part: int | None = None) -> list[str]:
        """Returns a suite in `folder` that scores one part of the data, by default the one that is held out."""
        model, data = self.model, self.dealt.table | {"part": part or self._part}
        data |= {"dataset": relative_to(folder, self.local_data)} if self.local_data else {}
        path = model.path if model.folder is None else relative_to(folder, model.folder)
        entry: dict[str, Any] = {"path": path, "name": model.name, "revision": self._source.commit}
        entry |= {"workload": model.workload, "data": data}
        return [f"models = {toml_value([entry])}", *recipe.scheme_lines(schemes)]

    @cached_property
    def worker(self) -> "CachedWorker[in_worker.ItemsWorker]":
        source, options = self._source, self._options
        access = DataAccess(data_roots(checked_data_dir(options.data_dir), None), self._cache.datasets, {})

        def make(worker: Worker) -> "in_worker.ItemsWorker":
            folder = source.fetch(weights=False, trust_remote_code=options.trust_remote_code).absolute()
            load = LoadOptions(self.model, folder, None, options.device, options.trust_remote_code, self._cache, access)
            return worker.create(in_worker.ItemsWorker, load)

        return self.enter_context(CachedWorker(source, options, self._cache, make))

    @cached_property
    def _source(self) -> ModelSource:
        self.enter_context(in_use(self._cache.folder))
        return locate(self.model, self._cache, Hub())

    def _fetch(self) -> None:
        """Downloads the weights, into the folder that the worker has."""
        self._source.fetch(trust_remote_code=self._options.trust_remote_code)


def least_memory(dealt: Dealt) -> int:
    return _IDLE_BYTES + _PARAMETER_BYTES * dealt.parameters


def check_settings(settings: Settings) -> None:
    if settings.target not in (None, ONNX):
        raise QbenchError(f"--to: {settings.target} is for causal language models. Use {ONNX}.")
    if settings.effort or settings.needs_gguf or (settings.listed and settings.formats != settings.listed):
        flag = "--effort" if settings.effort else "--formats gguf"
        raise QbenchError(f"{flag}: ONNX holds none of GGML's types. Leave it out.")
    if (steps := steps_of(settings.method)) != Steps(steps.name, rounder=steps.rounder):
        raise QbenchError(
            f'--method: for ONNX a search takes only a way of rounding, such as gptq, not "{steps.name}".'
        )
