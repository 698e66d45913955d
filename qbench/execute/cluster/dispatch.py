"""Hands jobs to the cluster's devices, one at a time to each, and again when a worker is lost."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from qbench.execute.cluster.node import ENDED, DeviceActor, Event, NodeRequest
from qbench.execute.cluster.node_discovery import Node, cause, live_nodes
from qbench.execute.cluster.shipping import JobFiles
from qbench.protocols.jobs import WEIGHTS, Job
from qbench_kernels.errors import QbenchError

ATTEMPTS = 3
_POLL_SECONDS = 1
_QUIET_SECONDS = 20  # a wait longer than this is reported


@dataclass
class QueuedJob:
    job: Job  # its steps are those that have no outcome yet
    job_files: JobFiles | None
    step: str = WEIGHTS  # the last step that the node reported
    losses: int = 0  # how many times its worker has died


class Dispatcher:
    """A thread serves each device. It takes a job only once it holds the device, so a busy node delays nothing."""

    def __init__(
        self, request: NodeRequest, runtime: dict[str, Any], wait_seconds: float, send: Callable[[str, Any], None]
    ) -> None:
        self._request, self._runtime, self._wait_seconds, self._send = request, runtime, wait_seconds, send
        self._unit = "GPU" if request.device == "cuda" else "whole node"
        self._actor: Any = ray.remote(DeviceActor)
        self._changed = threading.Condition()
        self._waiting: deque[QueuedJob] = deque()
        self._held: set[threading.Thread] = set()
        self._last_error = "its nodes have left"

    def submit(self, queued: QueuedJob) -> None:
        """Queues a job. One that is being retried goes first."""
        with self._changed:
            self._waiting.insert(0 if queued.losses else len(self._waiting), queued)
            self._changed.notify_all()

    def supervise(self, left_out: set[str]) -> None:
        """Puts nodes to work as they join, and gives up on jobs that no device will take. Never returns."""
        device, seen = self._request.device, set(left_out)
        threads: list[threading.Thread] = []
        served, told = time.monotonic(), False
        while True:
            for node in live_nodes():
                if node.id not in seen and node.slots(device) and node.threads(device) >= self._runtime["threads"]:
                    seen.add(node.id)
                    arguments = node, threading.Lock()
                    for _ in range(node.slots(device)):
                        threads.append(threading.Thread(target=self._serve, args=arguments, daemon=True))
                        threads[-1].start()
            if self._held or not self._waiting:
                served, told = time.monotonic(), False
            waited = time.monotonic() - served
            if not any(thread.is_alive() for thread in threads):
                if waited > min(_QUIET_SECONDS, self._wait_seconds):
                    self._give_up(f"the Ray cluster has no node left that can run the cell: {self._last_error}")
            elif waited > self._wait_seconds:
                self._give_up(f"no {self._unit} came free on the Ray cluster in {waited:.0f} s. See `ray status`")
            elif waited > _QUIET_SECONDS and not told:
                self._send("notice", f"Waiting for a {self._unit} of the Ray cluster to come free.")
                told = True
            time.sleep(_POLL_SECONDS)

    def _give_up(self, why: str) -> None:
        while queued := self._take(0):
            self._report(queued, ("crashed", (WEIGHTS, f"{why}.", "")), ENDED)

    def _report(self, queued: QueuedJob, *events: Event) -> None:
        for event in events:
            self._send("event", (queued.job.cell_id, event))

    def _take(self, seconds: float) -> QueuedJob | None:
        with self._changed:
            return self._waiting.popleft() if self._changed.wait_for(lambda: self._waiting, seconds) else None

    def _serve(self, node: Node, shipping: threading.Lock) -> None:
        failures = 0
        while failures < ATTEMPTS:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
            options = node.reservation(self._request.device)
            actor = self._actor.options(scheduling_strategy=node.pin, **options).remote()
            try:
                if self._acquire(actor):
                    failures = 0
                    while (queued := self._take(_POLL_SECONDS)) and self._attempt(queued, actor, node, shipping):
                        pass
            except RayError as error:
                refused = isinstance(error, RayTaskError) and isinstance(error.cause, QbenchError)
                failures = ATTEMPTS if refused else failures + 1
                self._last_error = f"{node.name}: {cause(error)}"
                if failures == ATTEMPTS:
                    self._send("notice", f"Ray {node.name} is left out: {cause(error)}.")
            finally:
                self._held.discard(threading.current_thread())
                with suppress(RayError):
                    ray.kill(actor)

    def _acquire(self, actor: Any) -> bool:
        """Waits for Ray to grant the device. Returns False if other devices take every job in the meantime."""
        granted = actor.granted.remote()
        while not ray.wait([granted], timeout=_POLL_SECONDS)[0]:
            if not self._waiting:
                return False
        ray.get(granted)
        self._held.add(threading.current_thread())
        ray.get(actor.open.remote(self._request, self._runtime))
        return True

    def _attempt(self, queued: QueuedJob, actor: Any, node: Node, shipping: threading.Lock) -> bool:
        """Runs the job once, and queues it again if its worker dies. Returns whether the actor is still usable."""
        usable, loss = True, None
        queued.step = WEIGHTS
        try:
            if queued.job_files is not None:
                with shipping:  # a node's other actors then find the files there
                    _ship(queued.job_files, actor)
            ray.get(actor.start.remote(queued.job, queued.job_files))
            loss = self._follow(queued, actor)
        except Exception as error:  # whatever it is, the cell must end
            if isinstance(error, RayError) and not isinstance(error, RayTaskError):
                usable, loss = False, (queued.step, "its Ray worker was lost", str(error))
            else:
                self._report(queued, ("crashed", (WEIGHTS, f"{node.name}: {cause(error)}.", "")))
        if loss is not None and queued.job.steps:
            queued.losses += 1
            step, message, detail = loss
            if queued.losses < ATTEMPTS:
                self._send("notice", f"{queued.job.cell_id} is retried. On {node.name}, {message}.")
                self.submit(queued)
                return usable
            self._report(queued, ("crashed", (step, f"{message} (tried {ATTEMPTS} times)", detail)))
        self._report(queued, ENDED)
        return usable

    def _follow(self, queued: QueuedJob, actor: Any) -> tuple[Any, ...] | None:
        """Passes on the job's events. Returns the death of a measuring process, if there was one."""
        loss = None
        while True:
            for name, arguments in ray.get(actor.events.remote()):
                if (name, arguments) == ENDED:
                    return loss
                queued.step = arguments[0]
                if name == "lost":
                    loss = loss or arguments
                    continue
                if name != "progress":
                    remaining = tuple(step for step in queued.job.steps if step != queued.step)
                    queued.job = replace(queued.job, steps=remaining)
                self._report(queued, (name, arguments))


def _ship(job_files: JobFiles, actor: Any) -> None:
    """Sends the files that the node lacks, a chunk at a time, so that none has to fit in Ray's object store."""
    file_sets = job_files.file_sets
    for file_set, names in zip(file_sets, ray.get(actor.missing.remote(file_sets)), strict=True):
        for name in names:
            for chunk in file_set.chunks(name):
                ray.get(actor.receive.remote(file_set.key, name, file_set.files[name], chunk))
