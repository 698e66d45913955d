"""The process that talks to Ray for a run.

Ray's driver takes over signal handlers, prints, blocks for minutes on a dead address, and exits when it loses its
cluster. Here none of that touches the run, or a Ray that the caller has initialised. When the parent's end of the
socket closes, however the parent died, this process ends, and takes with it all that it started.
"""

import os
import queue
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

from qbench.execute.cluster.dispatch import Dispatcher, Order
from qbench.execute.cluster.link import Settings, end_processes
from qbench.execute.cluster.private import start_private
from qbench.execute.cluster.survey import cause, choose_device, live_nodes, survey

_GOODBYE_SECONDS = 3


class Gateway:
    def __init__(self, connection: Connection, folder: Path) -> None:
        self._connection, self._folder = connection, folder
        self._sending = threading.Lock()
        self._orders: queue.SimpleQueue[Order] = queue.SimpleQueue()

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
            runtime, left_out = survey(request, nodes, self._notice)
        self._send("ready", runtime)
        dispatcher = Dispatcher(
            request, runtime, settings.patience, lambda *event: self._send("event", event), self._notice
        )
        threading.Thread(target=self._forward, args=[dispatcher], daemon=True).start()
        dispatcher.supervise(left_out)

    def _forward(self, dispatcher: Dispatcher) -> None:
        while True:
            dispatcher.submit(self._orders.get())

    def _listen(self, settings: Settings) -> NoReturn:
        try:
            with suppress(EOFError, OSError):
                while True:
                    self._orders.put(Order(*self._connection.recv()))
            if settings.runtime is None:
                # A cluster frees the devices at once on a goodbye, and otherwise when it notices the silence.
                goodbye = threading.Thread(target=ray.shutdown, daemon=True)
                goodbye.start()
                goodbye.join(_GOODBYE_SECONDS)
        finally:
            end_processes(psutil.Process().children(recursive=True))
            shutil.rmtree(self._folder, ignore_errors=True)
            os._exit(0)

    def _notice(self, text: str) -> None:
        self._send("notice", text)

    def _send(self, kind: str, payload: Any) -> None:
        with self._sending, suppress(OSError):
            self._connection.send((kind, payload))


if __name__ == "__main__":
    Gateway(Connection(int(sys.argv[1])), Path(sys.argv[2])).serve()
