"""The results folder, which earlier runs and concurrent ones may also have written to."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from qbench.report.files import check_replaceable, remove_reports, write_reports
from qbench.store.examples import CellExamples, Examples, load_examples, save_examples
from qbench.store.files import discard_previous, from_here, previous, set_aside
from qbench.store.housekeeping import remove_abandoned
from qbench.store.results import FILE_NAME, NewerFormatError, Results, load_results, results_file, save_results
from qbench.suite.load import find_suite
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.atomic import atomic_file, write_text
from qbench_quantizers.common.files import user_path

_OWNER = ".suite"  # holds the suite's path from the folder. results.json may be published, and so does not


class ResultsFolder:
    def __init__(self, suite: str | os.PathLike[str], out: Path | None, warn: Callable[[str], None]) -> None:
        """The suite need not be valid, or exist."""
        try:
            self._suite = find_suite(suite)
        except QbenchError:
            self._suite = user_path(suite)
        self.path, self._warn = out or Path("results", self._suite.stem), warn
        self._file = self.path / FILE_NAME

    def holds(self, results: Path) -> bool:
        file = results_file(results)
        return self._file.resolve() == file.resolve() or self.path.resolve() == file.parent.resolve()

    def read(self) -> Results | None:
        """The stored results, or else those that `withdraw` set aside. None when there are none that can be read."""
        return _readable(self._file) or _readable(previous(self._file))

    def withdraw(self) -> None:
        """Sets earlier results aside and removes their reports, so that none outlasts a run that fails or is killed."""
        if os.path.exists(self._file) and self._namesake() is None:  # noqa: PTH110 - Path.exists can raise
            with self._locked():
                stored = _readable(self._file)
                remove_reports(self.path)
                set_aside([] if stored is None else [self._file])

    def create(self) -> None:
        self._refuse_namesake()
        check_replaceable(self.path)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise QbenchError(f"--out {self.path}: cannot make the folder: {error.strerror}.") from None
        if not os.access(self.path, os.W_OK | os.X_OK):
            raise QbenchError(f"--out {self.path}: the folder is not writable. Choose another.")
        remove_abandoned(self.path)
        if (stored := self.read()) is not None and stored.suite != self._suite.stem:
            self._warn(f'{self.path} holds results of the suite "{stored.suite}". This run replaces them.')

    def keep_replies(self, model: str, records: str | None, texts: Iterable[Path]) -> None:
        """Writes the conversations that a model answered, as a file that a suite can name. None removes it.

        It is left as it is if it is one of the suite's own `texts`, as when prompts were added to it.
        """
        file = self.path / "replies" / (re.sub(r"[^\w.-]", "_", model) + ".jsonl")
        if os.path.realpath(file) in map(os.path.realpath, texts):
            return
        if records is None:
            file.unlink(missing_ok=True)
        else:
            write_text(file, records)

    def update(
        self,
        merge: Callable[[Results | None], Results],
        examples: Mapping[str, CellExamples | None] | None = None,
        *,
        plots: bool = True,
    ) -> Results:
        """Stores what `merge` makes of the stored results, and rewrites the reports to match.

        `examples` replace the stored ones of those cells. None removes every cell's.
        """
        with self._locked():
            self._claim()
            stored, file = _readable(self._file), self._file
            if stored is None and file.exists():
                aside = next(name for n in range(1, 10_000) if not (name := file.with_suffix(f".{n}.old")).exists())
                file.rename(aside)
                self._warn(f"{file} was not a readable results file. It is kept as {aside.name}.")
            results = merge(stored or _readable(previous(file)))
            merged = {} if examples is None else {**self._stored_examples(results), **examples}
            kept = {cell.id: own for cell in results.cells if (own := merged.get(cell.id))}
            save_examples(kept, self.path)
            save_results(results, self.path)
            discard_previous([file])
            write_reports(results, self.path, kept, plots=plots)
        return results

    def _stored_examples(self, results: Results) -> Examples:
        try:
            return load_examples(self.path, results)
        except QbenchError:
            return {}

    def _claim(self) -> None:
        if _owner(self.path) != self._suite.resolve():
            self._refuse_namesake()  # it may have finished since this run began
            with atomic_file(self.path / _OWNER) as draft:
                draft.write_bytes(os.fsencode(os.path.relpath(self._suite.resolve(), self.path.resolve())))

    def _refuse_namesake(self) -> None:
        if (other := self._namesake()) is not None:
            raise QbenchError(
                f"{self.path} holds the results of {other}, another suite of the same name as {self._suite}. "
                "Rename one of the two, give --out another folder, or delete this folder."
            )

    def _namesake(self) -> Path | None:
        """The other suite of this name whose results are here. One that was moved or deleted has no claim."""
        owner = _owner(self.path)
        if owner is None or owner == self._suite.resolve() or owner.stem != self._suite.resolve().stem:
            return None
        return owner if owner.is_file() and (self._file.exists() or previous(self._file).exists()) else None

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with FileLock(self.path / ".lock"):
                yield
        except OSError as error:
            raise QbenchError(f"{self.path}: cannot write the results: {error.strerror}.") from None


def suite_of(path: Path, name: str) -> Path | None:
    """The file of the suite `name` that wrote the results at `path`, if it is still where it was."""
    owner = _owner(results_file(path).parent)
    return from_here(owner) if owner and owner.stem == name and os.path.isfile(owner) else None  # noqa: PTH113


def _owner(folder: Path) -> Path | None:
    with suppress(OSError, ValueError):
        return (folder.resolve() / os.fsdecode((folder / _OWNER).read_bytes())).resolve()
    return None


def _readable(file: Path) -> Results | None:
    try:
        return load_results(file)
    except NewerFormatError as error:
        raise QbenchError(f"{error} Or choose another folder with --out.") from None
    except QbenchError:
        return None
