"""Takes a job's local files to a node that shares no disk with the driver, and points the job at the copies."""

import importlib.util
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from qbench.data.hub import Hub
from qbench.data.models import ModelSource
from qbench.data.sources import UNREACHABLE, DataRoots, Stamper, files_under
from qbench.execute.jobs import Job
from qbench.measure.inputs import DataAccess
from qbench.store.cache import Cache, digest
from qbench_kernels.errors import QbenchError

CHUNK_BYTES = 16 << 20


@dataclass(frozen=True)
class Bundle:
    """Files that keep their places relative to one another."""

    folder: Path  # on the driver
    files: dict[str, str]  # name within the folder -> digest

    @cached_property
    def key(self) -> str:
        return digest(self.files)

    def chunks(self, name: str) -> Iterator[bytes]:
        """The last is empty."""
        try:
            with (self.folder / name).open("rb") as file:
                while chunk := file.read(CHUNK_BYTES):
                    yield chunk
        except OSError as error:
            raise QbenchError(f"{self.folder / name}: cannot read the file: {error.strerror}.") from None
        yield b""


@dataclass(frozen=True)
class Luggage:
    """All that a job reads from the driver's disk."""

    model: Bundle | None = None
    include: Bundle | None = None
    datasets: dict[str, Bundle] = field(default_factory=dict)
    patterns: dict[str, list[Bundle]] = field(default_factory=dict)  # one file in each
    stock_tasks: Path | None = None  # where the driver has lm-eval
    file: Bundle | None = None  # the shards of a scheme's GGUF file
    checkpoint: Bundle | None = None  # a scheme's quantized checkpoint
    processor: Bundle | None = None

    @property
    def bundles(self) -> list[Bundle]:
        loose = [bundle for matches in self.patterns.values() for bundle in matches]
        named = (self.model, self.file, self.checkpoint, self.processor, self.include)
        return [bundle for bundle in (*named, *self.datasets.values(), *loose) if bundle]


class Packer:
    """The driver's side."""

    def __init__(self, cache: Cache, include: Path | None, results: Path) -> None:
        self._cache, self._include, self._results = cache, include, results
        self._models: dict[tuple[Path, tuple[str, ...]], Bundle] = {}
        self._for_tasks: Luggage | None = None

    def pack(self, job: Job) -> Luggage:
        luggage = Luggage()
        if job.tasks.keys() & job.steps or job.items:
            luggage = self._for_tasks = self._for_tasks or self._pack_tasks(job.access)
        if job.file is not None:
            shards = job.file.shards
            luggage = replace(luggage, file=self._bundle(shards[0].parent, [shard.name for shard in shards]))
        luggage = replace(luggage, processor=self._pack_model(job.processor))
        return replace(luggage, model=self._pack_model(job.source), checkpoint=self._pack_model(job.checkpoint))

    def _pack_model(self, source: ModelSource | None) -> Bundle | None:
        # A function may read any file, so a node needs the suite's folder in the same place.
        if source is None or (folder := source.ref.folder) is None or source.ref.function:
            return None
        # One folder may serve a model with its weights, and another with its config alone.
        if (wanted := (folder, source.files)) not in self._models:
            self._models[wanted] = self._bundle(*wanted)
        return self._models[wanted]

    def _pack_tasks(self, access: DataAccess) -> Luggage:
        datasets, patterns = {}, {}
        stamper = Stamper(access.roots, self._cache, Hub(), patient=False)
        for source, stamp in access.stamps.items():
            kind, _, name = source.partition(":")
            if kind == "files":
                patterns[name] = [self._bundle(file.parent, [file.name]) for file in access.roots.files(name)]
            elif folder := access.roots.dataset(name):
                datasets[name] = self._bundle(folder, _names(folder, files_under(folder)))
            else:
                continue
            if stamper.stamp(source) != stamp:
                raise QbenchError(f'the data "{name}" changed during the run. Run again.')
        return Luggage(None, self._pack_include(), datasets, patterns, _lm_eval_folder())

    def _pack_include(self) -> Bundle | None:
        if self._include is None:
            return None
        written = [path for path in (self._results.resolve(), self._cache.folder.resolve()) if path != self._include]
        written = [path for path in written if path.is_relative_to(self._include)]
        files = [file for file in files_under(self._include) if not any(map(file.is_relative_to, written))]
        # A task's own Python code may read any file beside it. YAML reads only YAML, and data, which travels apart.
        if not any(file.suffix == ".py" for file in files):
            files = [file for file in files if file.suffix in ("", ".yaml", ".yml")]
        return self._bundle(self._include, _names(self._include, files))

    def _bundle(self, folder: Path, names: Iterable[str]) -> Bundle:
        files = {name: _content(folder / name, self._cache) for name in names}
        if outside := [name for name in files if Path(name).is_absolute() or ".." in Path(name).parts]:
            raise QbenchError(f"{folder}: {outside[0]} is outside the folder, so it cannot go to a node. Move it in.")
        return Bundle(folder.absolute(), files)


@dataclass(frozen=True)
class _ShippedRoots(DataRoots):
    """Finds data by the name that the driver found it under, which may be an absolute path there."""

    datasets: dict[str, Path]
    patterns: dict[str, list[Path]]

    def dataset(self, name: str) -> Path | None:
        return self.datasets.get(name) or super().dataset(name)

    def files(self, pattern: str) -> list[Path]:
        return self.patterns[pattern] if pattern in self.patterns else super().files(pattern)


class Depot:
    """A node's side: the copies in its cache, in a folder for each content."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self._folder = cache, cache.folder / "shipped"
        self._arriving: Path | None = None

    def lacks(self, bundle: Bundle) -> list[str]:
        """A damaged copy counts as missing."""
        folder = self._place(bundle)
        return [
            name
            for name, content in bundle.files.items()
            if not (folder / name).is_file() or _content(folder / name, self._cache) != content
        ]

    def receive(self, key: str, name: str, content: str, chunk: bytes) -> None:
        """Adds to a file. At the empty chunk it takes its name, if it has the content that the run began with."""
        target = self._folder / key / name
        try:
            if self._arriving is None:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._arriving = Path(tempfile.mkdtemp(prefix=".partial", dir=self._folder), target.name)
            with self._arriving.open("ab") as file:
                file.write(chunk)
            if chunk:
                return
            if intact := _content(self._arriving, self._cache) == content:
                target.parent.mkdir(parents=True, exist_ok=True)
                self._arriving.replace(target)
        except OSError as error:
            self.discard()
            raise QbenchError(
                f"{target}: cannot write the file: {error.strerror}. Set QBENCH_CACHE on the node to move its cache."
            ) from None
        self.discard()
        if not intact:
            raise QbenchError(f"{name} changed during the run, or on its way to the node. Run again.")

    def discard(self) -> None:
        """Drops a file that has not arrived whole."""
        if self._arriving is not None:
            shutil.rmtree(self._arriving.parent, ignore_errors=True)
            self._arriving = None

    def unpack(self, job: Job, luggage: Luggage) -> Job:
        source = self._moved(job.source, luggage.model)
        if job.checkpoint is not None:
            job = replace(job, checkpoint=self._moved(job.checkpoint, luggage.checkpoint))
        if job.processor is not None:
            job = replace(job, processor=self._moved(job.processor, luggage.processor))
        if job.file is not None and luggage.file is not None:
            shards = tuple(self._place(luggage.file) / name for name in luggage.file.files)
            job = replace(job, file=replace(job.file, shards=shards))
        roots = _ShippedRoots(
            (self._folder,),
            {name: self._place(bundle) for name, bundle in luggage.datasets.items()},
            {
                pattern: [self._place(bundle) / name for bundle in matches for name in bundle.files]
                for pattern, matches in luggage.patterns.items()
            },
        )
        # The node may reach a hub that the driver cannot. A task's fingerprint shows whether the items are the same.
        stamps = {name: stamp for name, stamp in job.access.stamps.items() if not stamp.startswith(UNREACHABLE)}
        move, tasks = self._task_mover(luggage), {}
        for step in job.tasks.keys() & job.steps:
            request, fingerprint = job.tasks[step]
            entries = [replace(entry, file=entry.file and move(Path(entry.file))) for entry in request.entries]
            tasks[step] = replace(request, entries=entries), fingerprint
        access = DataAccess(roots, self._cache.datasets, stamps)
        return replace(job, source=source, access=access, tasks=tasks)

    def _moved(self, source: ModelSource, bundle: Bundle | None) -> ModelSource:
        return source if bundle is None else replace(source, ref=replace(source.ref, folder=self._place(bundle)))

    def _task_mover(self, luggage: Luggage) -> Callable[[Path], str]:
        moves = [(luggage.stock_tasks, _lm_eval_folder())]
        if luggage.include is not None:
            moves.append((luggage.include.folder, self._place(luggage.include)))

        def move(file: Path) -> str:
            for old, new in moves:
                if old is not None and new is not None and file.is_relative_to(old):
                    return str(new / file.relative_to(old))
            raise QbenchError(f"{file} is neither lm-eval's nor in tasks.include_path, so no node has it. Move it in.")

        return move

    def _place(self, bundle: Bundle) -> Path:
        return self._folder / bundle.key


def _content(file: Path, cache: Cache) -> str:
    return cache.files_digest(file.parent, [file])


def _names(folder: Path, files: list[Path]) -> list[str]:
    return [file.relative_to(folder).as_posix() for file in files]


def _lm_eval_folder() -> Path | None:
    spec = importlib.util.find_spec("lm_eval")
    return Path(spec.origin).parent if spec and spec.origin else None
