"""Finds out what a cluster's nodes are, and picks the one kind that a run measures on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from qbench.execute.cluster.node import NodeRequest, describe_hardware, hardware_key, probe
from qbench_kernels.errors import QbenchError

_PROBE_SECONDS = 180  # a cold node may have to build a runtime environment, and import torch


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
    nodes = [
        Node(
            node["NodeID"],
            f"node {node['NodeManagerAddress']} ({node['NodeID'][:6]})",
            node["Resources"].get("CPU", 0),
            int(node["Resources"].get("GPU", 0)),
        )
        for node in ray.nodes()
        if node["Alive"]
    ]
    return [node for node in nodes if node.cpus >= 1]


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
    asked = {
        node: task.options(scheduling_strategy=node.pin).remote(request) for node in nodes if node.slots(request.device)
    }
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
