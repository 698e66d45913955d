"""What a run tells whoever shows its progress."""

from qbench.protocols.jobs import Job
from qbench.store.results import Cell


class Listener:
    """The base class, which shows nothing."""

    def activity(self, text: str) -> None:
        pass

    def notice(self, text: str) -> None:
        pass

    def announce(self, text: str) -> None:
        """A line of ordinary output."""

    def files(self, rows: list[tuple[str, str, str]]) -> None:
        """The name and size of each file that the suite lists, and why any is left out. None is downloaded yet."""

    def expect(self, cell_ids: list[str]) -> None:
        """The cells of a run that is about to start."""

    def planned(self, jobs: list[Job]) -> None:
        pass

    def progress(self, cell_id: str, step: str, done: float) -> None:
        """Reports the share of a step that is done. It may be called from any thread."""

    def finished(self, cell: Cell, *, cached: bool, detail: str) -> None:
        """`detail` is the traceback or the last output of a crash."""
