"""The results folder, which earlier runs and concurrent ones may also have written to."""

import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from qbench.report.files import check_replaceable, write_reports
from qbench.store.housekeeping import remove_abandoned
from qbench.store.results import FILE_NAME, NewerFormatError, Results, load_results, save_results
from qbench_kernels.errors import QbenchError


class ResultsFolder:
    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self.path, self._warn = path, warn

    def read(self) -> Results | None:
        """What is there now; None when there is nothing that can be read."""
        try:
            return load_results(self.path / FILE_NAME)
        except NewerFormatError as error:
            raise QbenchError(f"{error} Or choose another folder with --out.") from None
        except QbenchError:
            return None

    def create(self, suite: str) -> None:
        check_replaceable(self.path)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise QbenchError(f"--out {self.path}: cannot make the folder: {error.strerror}.") from None
        if not os.access(self.path, os.W_OK | os.X_OK):
            raise QbenchError(f"--out {self.path}: the folder is not writable. Choose another.")
        remove_abandoned(self.path)
        if (stored := self.read()) is not None and stored.suite != suite:
            self._warn(f'{self.path} holds results of the suite "{stored.suite}". This run replaces them.')

    def update(self, merge: Callable[[Results | None], Results]) -> Results:
        """Stores what `merge` makes of the stored results, and rewrites the reports to match."""
        try:
            with FileLock(self.path / ".lock"):
                stored, file = self.read(), self.path / FILE_NAME
                if stored is None and file.exists():
                    aside = next(name for n in range(1, 10_000) if not (name := file.with_suffix(f".{n}.old")).exists())
                    file.rename(aside)
                    self._warn(f"{file} was not a readable results file. It is kept as {aside.name}.")
                results = merge(stored)
                save_results(results, self.path)
                write_reports(results, self.path)
        except OSError as error:
            raise QbenchError(f"{self.path}: cannot write the results: {error.strerror}.") from None
        return results
