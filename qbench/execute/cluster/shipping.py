"""Takes a job's local files to a node that shares no disk with the driver, and points the job at the copies."""

import importlib.util
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path

from qbench.artifacts.models import ModelSource
from qbench.data.hub import Hub
from qbench.data.sources import UNREACHABLE, DataRoots, Stamper, files_under
from qbench.protocols.inputs import DataAccess
from qbench.protocols.jobs import Job
from qbench.store.cache import Cache, digest
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.atomic import partial_path

CHUNK_BYTES = 16 << 20


@dataclass(frozen=True)
class FileSet:
    """Files that keep their places relative to one another."""

    folder: Path  # on the driver
    files: dict[str, str]  # name within the folder -> digest

    @cached_property
    def key(self) -> str:
        return digest(self.files)

    def chunks(self, name: str) -> Iterator[bytes]:
        """Yields a file in chunks, and then an empty one to mark its end."""
        try:
            with (self.folder / name).open("rb") as file:
                while chunk := file.read(CHUNK_BYTES):
                    yield chunk
        except OSError as error:
            raise QbenchError(f"{self.folder / name}: cannot read the file: {error.strerror}.") from None
        yield b""


@dataclass(frozen=True)
class JobFiles:
    """All the files that a job reads from the driver's disk."""

    include: FileSet | None = None  # the user's own task definitions
    datasets: dict[str, FileSet] = field(default_factory=dict)
    patterns: dict[str, list[FileSet]] = field(default_factory=dict)  # one file in each
    stock_tasks: Path | None = None  # where the driver has lm-eval
    gguf: FileSet | None = None  # the shards of a scheme's GGUF file
    models: dict[str, FileSet] = field(default_factory=dict)  # by the name of the job's field

    @property
    def file_sets(self) -> list[FileSet]:
        """Each distinct set, once."""
        matches = chain.from_iterable(self.patterns.values())
        every = (*self.models.values(), self.gguf, self.include, *self.datasets.values(), *matches)
        return list({file_set.key: file_set for file_set in every if file_set}.values())


class FileSender:
    """Lists and hashes, on the driver, the files that each job needs."""

    def __init__(self, cache: Cache, include: Path | None, results: Path) -> None:
        self._cache, self._include, self._results = cache, include, results
        self._model_files = lru_cache(None)(self._file_set)  # a model's cells all need the same
        self._for_tasks: JobFiles | None = None

    def files_of(self, job: Job) -> JobFiles:
        job_files, models = JobFiles(), {}
        if job.tasks.keys() & job.steps or job.items.fingerprints:
            job_files = self._for_tasks = self._for_tasks or self._task_files(job.access)
        for name in ("source", "checkpoint", "processor"):
            source: ModelSource | None = getattr(job, name)
            # A function may read any file, so a node needs the suite's folder in the same place.
            if source is not None and source.ref.folder is not None and not source.ref.function:
                models[name] = self._model_files(source.ref.folder, source.files)
        shards = job.file.shards if job.file else ()  # a node downloads a file on the hub itself
        gguf = self._file_set(shards[0].parent, [one.name for one in shards]) if shards else None
        return replace(job_files, gguf=gguf, models=models)

    def _task_files(self, access: DataAccess) -> JobFiles:
        datasets, patterns = {}, {}
        stamper = Stamper(access.roots, self._cache, Hub(), patient=False)
        for source, stamp in access.stamps.items():
            kind, _, name = source.partition(":")
            if kind == "files":
                patterns[name] = [self._file_set(file.parent, [file.name]) for file in access.roots.files(name)]
            elif folder := access.roots.dataset(name):
                datasets[name] = self._file_set(folder, _names(folder, files_under(folder)))
            else:
                continue
            if stamper.stamp(source) != stamp:
                raise QbenchError(f'the data "{name}" changed during the run. Run again.')
        return JobFiles(self._include_files(), datasets, patterns, _lm_eval_folder())

    def _include_files(self) -> FileSet | None:
        if self._include is None:
            return None
        written = [path for path in (self._results.resolve(), self._cache.folder.resolve()) if path != self._include]
        written = [path for path in written if path.is_relative_to(self._include)]
        files = [file for file in files_under(self._include) if not any(map(file.is_relative_to, written))]
        # A task's own Python code may read any file beside it. YAML reads only YAML, and data, which travels apart.
        if not any(file.suffix == ".py" for file in files):
            files = [file for file in files if file.suffix in ("", ".yaml", ".yml")]
        return self._file_set(self._include, _names(self._include, files))

    def _file_set(self, folder: Path, names: Iterable[str]) -> FileSet:
        files = {name: _content(folder / name, self._cache) for name in names}
        if outside := [name for name in files if Path(name).is_absolute() or ".." in Path(name).parts]:
            raise QbenchError(f"{folder}: {outside[0]} is outside the folder, so it cannot go to a node. Move it in.")
        return FileSet(folder.absolute(), files)


@dataclass(frozen=True)
class _ShippedRoots(DataRoots):
    """Finds data by the name that the driver found it under, which may be an absolute path there."""

    datasets: dict[str, Path]
    patterns: dict[str, list[Path]]

    def dataset(self, name: str) -> Path | None:
        return self.datasets.get(name) or super().dataset(name)

    def files(self, pattern: str) -> list[Path]:
        return self.patterns[pattern] if pattern in self.patterns else super().files(pattern)


class NodeFileCache:
    """The copies of the driver's files in a node's cache, in a folder for each file set."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self._folder = cache, cache.folder / "shipped"
        self._arriving: Path | None = None

    def missing(self, file_set: FileSet) -> list[str]:
        """Returns the names of the files that the node needs. A damaged copy counts as missing."""
        copies = {name: self._place(file_set) / name for name in file_set.files}
        found = {name: _content(copy, self._cache) for name, copy in copies.items() if copy.is_file()}
        return [name for name, content in file_set.files.items() if found.get(name) != content]

    def receive(self, key: str, name: str, content: str, chunk: bytes) -> None:
        """Adds to a file. At the empty chunk it takes its name, if it has the content that the run began with."""
        target = self._folder / key / name
        try:
            if self._arriving is None:
                self._arriving = partial_path(self._folder) / target.name
                self._arriving.parent.mkdir(parents=True)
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

    def relocate(self, job: Job, job_files: JobFiles) -> Job:
        """Returns the job with its paths pointing at this node's copies."""
        for name, file_set in job_files.models.items():
            source = getattr(job, name)
            job = replace(job, **{name: replace(source, ref=replace(source.ref, folder=self._place(file_set)))})
        if job.file is not None and job_files.gguf is not None:
            shards = tuple(self._place(job_files.gguf) / name for name in job_files.gguf.files)
            job = replace(job, file=replace(job.file, shards=shards))
        datasets = {name: self._place(file_set) for name, file_set in job_files.datasets.items()}
        patterns = {
            pattern: [self._place(file_set) / name for file_set in matches for name in file_set.files]
            for pattern, matches in job_files.patterns.items()
        }
        roots = _ShippedRoots((self._folder,), datasets, patterns)
        # The node may reach a hub that the driver cannot. A task's fingerprint shows whether the items are the same.
        stamps = {name: stamp for name, stamp in job.access.stamps.items() if not stamp.startswith(UNREACHABLE)}
        move, tasks = self._task_mover(job_files), {}
        for step in job.tasks.keys() & job.steps:
            request = job.tasks[step].request
            entries = [replace(entry, file=entry.file and move(Path(entry.file))) for entry in request.entries]
            tasks[step] = job.tasks[step]._replace(request=replace(request, entries=entries))
        return replace(job, access=DataAccess(roots, self._cache.datasets, stamps), tasks=tasks)

    def _task_mover(self, job_files: JobFiles) -> Callable[[Path], str]:
        moves = [(job_files.stock_tasks, _lm_eval_folder())]
        if job_files.include is not None:
            moves.append((job_files.include.folder, self._place(job_files.include)))

        def move(file: Path) -> str:
            for old, new in moves:
                if old is not None and new is not None and file.is_relative_to(old):
                    return str(new / file.relative_to(old))
            raise QbenchError(f"{file} is neither lm-eval's nor in tasks.include_path, so no node has it. Move it in.")

        return move

    def _place(self, file_set: FileSet) -> Path:
        return self._folder / file_set.key


def _content(file: Path, cache: Cache) -> str:
    return cache.files_digest(file.parent, [file])


def _names(folder: Path, files: list[Path]) -> list[str]:
    return [file.relative_to(folder).as_posix() for file in files]


def _lm_eval_folder() -> Path | None:
    spec = importlib.util.find_spec("lm_eval")
    return Path(spec.origin).parent if spec and spec.origin else None
