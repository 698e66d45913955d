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

from qbench.execute.cluster.node import ENDED, Event, Request, Slot
from qbench.execute.cluster.shipping import Luggage
from qbench.execute.cluster.survey import Node, cause, live_nodes
from qbench.execute.jobs import WEIGHTS, Job
from qbench_kernels.errors import QbenchError

ATTEMPTS = 3
_POLL_SECONDS = 1
_QUIET_SECONDS = 20  # a wait longer than this is reported


@dataclass
class Order:
    job: Job  # its steps are those that have no outcome yet
    luggage: Luggage | None
    step: str = WEIGHTS  # the last one heard of
    losses: int = 0


class Dispatcher:
    """A thread serves each device. It takes a job only once it holds the device, so a busy node delays nothing."""

    def __init__(
        self,
        request: Request,
        runtime: dict[str, Any],
        patience: float,
        report: Callable[[str, Event], None],
        notice: Callable[[str], None],
    ) -> None:
        self._request, self._runtime, self._patience = request, runtime, patience
        self._report, self._notice = report, notice
        self._actor: Any = ray.remote(Slot)
        self._changed = threading.Condition()
        self._waiting: deque[Order] = deque()
        self._held: set[threading.Thread] = set()
        self._last_trouble = "its nodes have left"

    def submit(self, order: Order) -> None:
        with self._changed:
            self._waiting.append(order)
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
                if waited > min(_QUIET_SECONDS, self._patience):
                    self._give_up(f"the Ray cluster has no node left that can run the cell: {self._last_trouble}")
            elif waited > self._patience:
                self._give_up(f"no {self._unit} came free on the Ray cluster in {waited:.0f} s. See `ray status`")
            elif waited > _QUIET_SECONDS and not told:
                self._notice(f"Waiting for a {self._unit} of the Ray cluster to come free.")
                told = True
            time.sleep(_POLL_SECONDS)

    @property
    def _unit(self) -> str:
        return "GPU" if self._request.device == "cuda" else "whole node"

    def _give_up(self, why: str) -> None:
        while order := self._take(0):
            self._report(order.job.cell_id, ("crashed", (WEIGHTS, f"{why}.", "")))
            self._report(order.job.cell_id, ENDED)

    def _take(self, seconds: float) -> Order | None:
        with self._changed:
            return self._waiting.popleft() if self._changed.wait_for(lambda: self._waiting, seconds) else None

    def _serve(self, node: Node, shipping: threading.Lock) -> None:
        failures = 0
        while failures < ATTEMPTS:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
            options = node.reservation(self._request.device)
            slot = self._actor.options(scheduling_strategy=node.pin, **options).remote()
            try:
                if self._acquire(slot):
                    failures = 0
                    while (order := self._take(_POLL_SECONDS)) and self._attempt(order, slot, node, shipping):
                        pass
            except RayError as error:
                refused = isinstance(error, RayTaskError) and isinstance(error.cause, QbenchError)
                failures = ATTEMPTS if refused else failures + 1
                self._last_trouble = f"{node.name}: {cause(error)}"
                if failures == ATTEMPTS:
                    self._notice(f"Ray {node.name} is left out: {cause(error)}.")
            finally:
                self._held.discard(threading.current_thread())
                with suppress(RayError):
                    ray.kill(slot)

    def _acquire(self, slot: Any) -> bool:
        """False when other devices have taken every job in the meantime."""
        granted = slot.granted.remote()
        while not ray.wait([granted], timeout=_POLL_SECONDS)[0]:
            if not self._waiting:
                return False
        ray.get(granted)
        self._held.add(threading.current_thread())
        ray.get(slot.open.remote(self._request, self._runtime))
        return True

    def _attempt(self, order: Order, slot: Any, node: Node, shipping: threading.Lock) -> bool:
        """Returns whether the slot is still of use."""
        usable, loss = True, None
        order.step = WEIGHTS
        try:
            if order.luggage is not None:
                with shipping:  # a node's other slots then find the files there
                    _ship(order.luggage, slot)
            ray.get(slot.start.remote(order.job, order.luggage))
            loss = self._follow(order, slot)
        except Exception as error:  # whatever it is, the cell must end
            if isinstance(error, RayError) and not isinstance(error, RayTaskError):
                usable, loss = False, (order.step, "its Ray worker was lost", str(error))
            else:
                self._report(order.job.cell_id, ("crashed", (WEIGHTS, f"{node.name}: {cause(error)}.", "")))
        if loss is not None and order.job.steps:
            order.losses += 1
            step, message, detail = loss
            if order.losses < ATTEMPTS:
                self._notice(f"{order.job.cell_id} is retried. On {node.name}, {message}.")
                with self._changed:
                    self._waiting.appendleft(order)
                    self._changed.notify_all()
                return usable
            self._report(order.job.cell_id, ("crashed", (step, f"{message} (tried {ATTEMPTS} times)", detail)))
        self._report(order.job.cell_id, ENDED)
        return usable

    def _follow(self, order: Order, slot: Any) -> tuple[Any, ...] | None:
        """Passes on the job's events. Returns the death of a measuring process, if there was one."""
        loss = None
        while True:
            for name, arguments in ray.get(slot.events.remote()):
                if (name, arguments) == ENDED:
                    return loss
                order.step = arguments[0]
                if name == "lost":
                    loss = loss or arguments
                    continue
                if name != "progress":
                    order.job = replace(order.job, steps=tuple(step for step in order.job.steps if step != order.step))
                self._report(order.job.cell_id, (name, arguments))


def _ship(luggage: Luggage, slot: Any) -> None:
    """One chunk is under way at a time, so no file has to fit in memory or in Ray's object store."""
    bundles = list({bundle.key: bundle for bundle in luggage.bundles}.values())
    for bundle, names in zip(bundles, ray.get(slot.lacks.remote(bundles)), strict=True):
        for name in names:
            for chunk in bundle.chunks(name):
                ray.get(slot.receive.remote(bundle.key, name, bundle.files[name], chunk))
