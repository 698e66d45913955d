"""The process that talks to Ray for a run.

Ray's driver takes over signal handlers, prints, blocks for minutes on a dead address, and exits when it loses its
cluster. Here none of that touches the run, or a Ray that the caller has initialised. When the parent's end of the
socket closes, however the parent died, this process ends, and takes with it all that it started.
"""

import os
import shutil
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import psutil
import ray

from qbench.compat.ray import start_private
from qbench.execute.cluster.dispatch import Dispatcher, QueuedJob, cause, choose_device, choose_nodes, live_nodes
from qbench.execute.cluster.executor import Settings, end_processes

_SHUTDOWN_SECONDS = 3


class Gateway:
    """Receives settings and then jobs from the run, and sends back (kind, payload) messages."""

    def __init__(self, connection: Connection, folder: Path) -> None:
        self._connection, self._folder = connection, folder
        self._sending = threading.Lock()

    def serve(self) -> NoReturn:
        settings: Settings = self._connection.recv()
        threading.Thread(target=self._listen, args=[settings], daemon=True).start()
        try:
            self._work(settings)
        except Exception as error:  # the parent reports it, and closes the socket
            traceback.print_exc()
            self._send("failed", cause(error))
        while True:
            threading.Event().wait()

    def _work(self, settings: Settings) -> None:
        request, left_out = settings.request, set[str]()
        if settings.runtime is not None:
            runtime = settings.runtime
            start_private(self._folder, runtime["cores"], runtime["devices"] if runtime["device"] == "cuda" else 0)
            self._send("connected", None)
        else:
            os.chdir(self._folder)  # Ray puts the driver's working folder on every worker's import path
            ray.init(settings.address, runtime_env=settings.runtime_env, log_to_driver=False)
            self._send("connected", None)
            nodes = live_nodes()
            request = replace(request, device=choose_device(request.device, nodes))
            runtime, left_out = choose_nodes(request, nodes, lambda text: self._send("notice", text))
        self._dispatcher = Dispatcher(request, runtime, settings.wait_seconds, self._send)
        self._send("ready", runtime)  # the run sends jobs only after this
        self._dispatcher.supervise(left_out)

    def _listen(self, settings: Settings) -> NoReturn:
        try:
            with suppress(EOFError, OSError):
                while True:
                    job, job_files = self._connection.recv()
                    self._dispatcher.submit(QueuedJob(job, job_files))
            if settings.runtime is None:
                # After a clean shutdown a cluster frees the devices at once, and otherwise only after a timeout.
                shutdown = threading.Thread(target=ray.shutdown, daemon=True)
                shutdown.start()
                shutdown.join(_SHUTDOWN_SECONDS)
        finally:
            end_processes(psutil.Process().children(recursive=True))
            shutil.rmtree(self._folder, ignore_errors=True)
            os._exit(0)

    def _send(self, kind: str, payload: Any) -> None:
        with self._sending, suppress(OSError):
            self._connection.send((kind, payload))


if __name__ == "__main__":
    Gateway(Connection(int(sys.argv[1])), Path(sys.argv[2])).serve()
