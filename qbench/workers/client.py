"""The parent's handles on the fork server and its workers."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, Protocol

from qbench.workers.calls import InProcessWorker, Worker

_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # some tasks order their choices by a set
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TQDM_DISABLE": "1",
}


class WorkerError(Exception):
    """A call crashed. `detail` holds the traceback, or the last of what the worker printed."""

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.detail = detail


class WorkerDiedError(WorkerError):
    """The process is gone."""


class Server(Protocol):
    """Where workers come from."""

    def fork(self) -> Worker: ...

    def close(self) -> None: ...


class ThisProcess:
    """Gives workers that run in the caller's own process."""

    def fork(self) -> Worker:
        return InProcessWorker()

    def close(self) -> None:
        pass


class ForkServer(AbstractContextManager["ForkServer"]):
    """The process that forks workers. It starts on first use, and again if it has been killed.

    Inside `shared` it starts none, and has its workers forked by that one.
    """

    _MODULE = "qbench.workers.server"

    def __init__(self, environment: dict[str, str] | None = None) -> None:
        self._environment = environment or {}
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False
        self._shared, self._borrowed = None if environment else _SHARED.get(), list[ProcessWorker]()

    @classmethod
    @contextmanager
    def shared(cls, environment: dict[str, str] | None = None) -> Iterator[None]:
        """A context in which all runs and commands have one fork server, so that torch is imported only once."""
        with cls(environment) as server:
            token = _SHARED.set(server)
            try:
                yield
            finally:
                _SHARED.reset(token)

    def fork(self) -> "ProcessWorker":
        if self._shared is not None and not self._closed:
            self._borrowed.append(worker := self._shared.fork())
            return worker
        ours, theirs = socket.socketpair()
        log = tempfile.TemporaryFile()  # noqa: SIM115 - the worker's handle closes it
        with self._lock, ours, theirs:
            if self._process is None or self._process.poll() is not None:
                self._start()
            pid = self._ask(b"fork", [theirs.fileno(), log.fileno()])
            if pid is None:
                log.close()
                raise WorkerDiedError("the process that starts workers died", log_tail(self._log))
            return ProcessWorker(self, self._process, pid, Connection(ours.detach()), log)

    def end(self, owner: object, pid: int) -> int | None:
        """Ends a worker if it still runs. Returns its exit code, negative for a signal, if that can be known."""
        with self._lock:
            return self._ask(f"end {pid}".encode(), []) if owner is self._process else None

    def close(self) -> None:
        self._closed = True
        while self._borrowed:
            self._borrowed.pop().close()
        self._stop()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> None:
        if self._closed:
            raise WorkerDiedError("the run has ended")
        self._stop()
        self._process, self._control, self._log = start_module(self._MODULE, _ENVIRONMENT | self._environment)
        if self._closed:  # by another thread, which saw no process to end
            self._stop()

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            self._control.close()
            self._log.close()

    def _ask(self, request: bytes, descriptors: list[int]) -> int | None:
        try:
            socket.send_fds(self._control, [request], descriptors)
            answer = self._control.recv(64)
        except OSError:
            return None
        except BaseException:  # interrupted between a request and its answer, so the two are out of step
            self._stop()
            raise
        return int(answer) if answer else None


_SHARED: ContextVar[ForkServer | None] = ContextVar("shared server", default=None)
one_server = ForkServer.shared


class ProcessWorker(Worker):
    """A process that the fork server started."""

    def __init__(self, server: ForkServer, owner: object, pid: int, connection: Connection, log: IO[bytes]) -> None:
        self._server, self._owner, self.pid, self._connection, self._log = server, owner, pid, connection, log

    @property
    def closed(self) -> bool:
        return self._connection.closed

    @property
    def alive(self) -> bool:
        # Between calls a worker sends nothing, so a readable socket is one that has closed.
        return not self._connection.closed and not self._connection.poll()

    def request(self, target: str, /, *arguments: Any, **options: Any) -> Any:
        """Sleeps until the worker answers, so that it takes no time from a worker that is being timed."""
        progress = options.pop("progress", None)
        with suppress(OSError):  # a dead worker is reported on receiving
            self._connection.send((target, arguments, options, progress is not None))
        while True:
            try:
                kind, payload = self._connection.recv()
            except (EOFError, OSError):
                detail = "" if self._log.closed else log_tail(self._log)
                raise WorkerDiedError(_cause_of_death(self.close()), detail) from None
            if kind == "result":
                return payload
            if kind == "raise":
                raise payload
            if kind == "crash":
                raise WorkerError(*payload)
            assert progress is not None
            progress(payload)

    def close(self) -> int | None:
        if self._connection.closed:
            return None
        code = self._server.end(self._owner, self.pid)
        self._connection.close()
        self._log.close()
        return code


def start_module(
    module: str, environment: dict[str, str], *arguments: str
) -> tuple[subprocess.Popen[bytes], socket.socket, IO[bytes]]:
    """Runs a module as a process, whose first argument is a socket. Returns it, the other socket, and its output."""
    ours, theirs = socket.socketpair()
    log = tempfile.TemporaryFile()  # noqa: SIM115 - the caller closes it
    paths = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno()), *arguments],
            env={**os.environ, **environment, "PYTHONPATH": paths},
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C reaches the parent alone, which then ends the rest in order
        )
    return process, ours, log


def log_tail(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - 4000))
    return log.read().decode(errors="replace")


def _cause_of_death(code: int | None) -> str:
    if code is None:
        return "the worker process died"
    if code == -signal.SIGKILL:
        return "the worker process was killed (SIGKILL), which most often means that memory ran out"
    if code < 0:
        return f"the worker process crashed: {signal.strsignal(-code)}"
    return f"the worker process exited with code {code}"
