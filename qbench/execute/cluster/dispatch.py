"""Picks the kind of node that a run measures on, and hands jobs to its devices, again when a worker is lost."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from qbench.execute.cluster.node import ENDED, DeviceActor, Event, NodeRequest, describe_hardware, hardware_key, probe
from qbench.execute.cluster.shipping import JobFiles
from qbench.protocols.jobs import WEIGHTS, Job
from qbench_kernels.errors import QbenchError

_PROBE_SECONDS = 180  # a cold node may have to build a runtime environment, and import torch
ATTEMPTS = 3
_POLL_SECONDS = 1
_QUIET_SECONDS = 20  # a wait longer than this is reported


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    cpus: float
    gpus: int

    @property
    def pin(self) -> NodeAffinitySchedulingStrategy:
        return NodeAffinitySchedulingStrategy(self.id, soft=False)

    def slots(self, device: str) -> int:
        """Returns how many cells it can run at once."""
        return self.gpus if device == "cuda" else 1

    def threads(self, device: str) -> int:
        """Returns the threads that each of its devices gets."""
        return max(int(self.cpus) // self.slots(device), 1)

    def reservation(self, device: str) -> dict[str, float]:
        if device != "cuda":
            return {"num_cpus": self.cpus}
        return {"num_gpus": 1, "num_cpus": self.cpus // self.gpus}


def live_nodes() -> list[Node]:
    """Returns the nodes that take work; a head node often offers no CPUs."""
    nodes = []
    for node in ray.nodes():
        if node["Alive"] and (offered := node["Resources"]).get("CPU", 0) >= 1:
            name = f"node {node['NodeManagerAddress']} ({node['NodeID'][:6]})"
            nodes.append(Node(node["NodeID"], name, offered["CPU"], int(offered.get("GPU", 0))))
    return nodes


def cause(error: BaseException) -> str:
    """Returns an error's message on one line, without the traceback that Ray wraps it in."""
    if isinstance(error, RayTaskError):
        error = error.cause
    if isinstance(error, QbenchError):
        return str(error).rstrip(".")
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return next((line for line in reversed(lines) if "Error: " in line), lines[0]).rstrip(".")


def choose_device(requested: str, nodes: list[Node]) -> str:
    if not nodes:
        raise QbenchError("the cluster has no node that offers a CPU. Start a worker node, then run again.")
    has_gpus = any(node.gpus for node in nodes)
    if requested == "cuda" and not has_gpus:
        raise QbenchError("--device cuda: no node of the cluster offers a GPU. Add one, or use --device cpu.")
    return requested if requested != "auto" else "cuda" if has_gpus else "cpu"


def choose_nodes(
    request: NodeRequest, nodes: list[Node], notice: Callable[[str], None]
) -> tuple[dict[str, Any], set[str]]:
    """Returns the hardware that can run the most cells at once, and the ids of the nodes that are left out."""
    task = ray.remote(num_cpus=0, max_calls=1, max_retries=1)(probe)
    able = [node for node in nodes if node.slots(request.device)]
    asked = {node: task.options(scheduling_strategy=node.pin).remote(request) for node in able}
    answered, _ = ray.wait(list(asked.values()), num_returns=len(asked), timeout=_PROBE_SECONDS)
    found, refused = {}, {}
    for node, answer in asked.items():
        try:
            if answer not in answered:
                raise QbenchError(f"it did not answer in {_PROBE_SECONDS} s")
            runtime = ray.get(answer)
        except (RayError, QbenchError) as error:
            missing = "No module named 'qbench" in str(error)
            refused[node] = "it has no qbench, or another release. Install the driver's" if missing else cause(error)
            continue
        share = max(runtime["threads"] // node.slots(request.device), 1)
        found[node] = runtime | {"threads": min(share, node.threads(request.device))}
    if not found:
        reasons = "".join(f"\n{node.name}: {why}." for node, why in refused.items())
        raise QbenchError(f"no node of the cluster can run cells.{reasons}")

    def rank(runtime: dict[str, Any]) -> tuple[int, int, str]:
        alike = [node for node, other in found.items() if hardware_key(other) == hardware_key(runtime)]
        return sum(node.slots(request.device) for node in alike), runtime["threads"], hardware_key(runtime)

    chosen = max(found.values(), key=rank)
    for node, runtime in found.items():
        if hardware_key(runtime) != hardware_key(chosen):
            refused[node] = f"it is {describe_hardware(runtime)}, and this run measures on {describe_hardware(chosen)}"
    for node, why in refused.items():
        notice(f"Ray {node.name} is left out: {why}.")
    return chosen, {node.id for node in refused}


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
