"""Starts the gateway process, exchanges messages with it, and ends it."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import psutil

from qbench.compat.ray import private_environment
from qbench.execute.cluster.node import NodeRequest
from qbench.workers.client import log_tail, start_module

_EXIT_SECONDS = 5
_SHORT_PATH = 20  # Ray's sockets lie deep in its folder, and a socket's path holds about 100 bytes


@dataclass(frozen=True)
class Settings:
    request: NodeRequest
    wait_seconds: float  # for a device to come free
    address: str | None = None
    runtime_env: dict[str, Any] | None = None
    runtime: dict[str, Any] | None = None  # this machine's, when the gateway is to start a Ray on it


class GatewayClient:
    def __init__(self, settings: Settings) -> None:
        parent = None if len(tempfile.gettempdir()) <= _SHORT_PATH else "/tmp"
        self._folder = tempfile.mkdtemp(prefix="qbench-", dir=parent)
        environment = {"RAY_ENABLE_AUTO_CONNECT": "0"} | (private_environment() if settings.address is None else {})
        self._process, self._socket, self._log = start_module(
            "qbench.execute.cluster.gateway", environment, self._folder
        )
        self._connection = Connection(os.dup(self._socket.fileno()))
        self.send(settings)

    def send(self, message: object) -> None:
        with suppress(OSError):  # a dead gateway is reported on receiving
            self._connection.send(message)

    def receive(self, seconds: float | None = None) -> tuple[str, Any]:
        """Returns the next message's kind and payload. A timeout or a dead gateway gives the kind "failed"."""
        try:
            if not self._connection.poll(seconds):
                return "failed", f"there was no answer in {seconds:g} s"
            kind, payload = self._connection.recv()
        except (EOFError, OSError):
            return "failed", f"Ray's driver exited{self._last_output()}"
        return kind, payload

    def close(self) -> None:
        started = []
        if self._process.poll() is None:
            with suppress(psutil.Error):
                gateway = psutil.Process(self._process.pid)
                started = [gateway, *gateway.children(recursive=True)]
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # which also wakes a thread that is receiving
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        end_processes(started)
        self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
        for resource in (self._connection, self._socket, self._log):
            resource.close()

    def _last_output(self) -> str:
        with suppress(OSError, ValueError, IndexError):
            return ": " + log_tail(self._log).strip().splitlines()[-1].rstrip(".")
        return ""


def end_processes(processes: list[psutil.Process]) -> None:
    """Kills each process and waits for it. Ray's processes leave their parent's group, so a group kill misses them."""
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + _EXIT_SECONDS
    for process in processes:
        with suppress(psutil.Error):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)
