"""What a run tells whoever shows its progress."""

from qbench.protocols.jobs import Job
from qbench.store.results import Cell


class Listener:
    """This one shows nothing."""

    def activity(self, text: str) -> None:
        pass

    def notice(self, text: str) -> None:
        pass

    def planned(self, jobs: list[Job]) -> None:
        pass

    def progress(self, cell_id: str, step: str, done: float) -> None:
        """May be called from any thread."""

    def finished(self, cell: Cell, *, cached: bool, detail: str) -> None:
        """`detail` is the traceback or the last output of a crash."""
