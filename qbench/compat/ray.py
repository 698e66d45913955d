"""Starts a private Ray: one node that listens on loopback only, and talks to no other host.

That takes a patch and settings that Ray does not document for this use.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

_OBJECT_STORE_BYTES = 128 << 20  # only jobs and measurements pass through it


def private_environment() -> dict[str, str]:
    """Returns the variables that must be set before Ray is imported."""
    return {
        # Despite its name it holds on Linux too: Ray binds to 127.0.0.1, and looks for no outward route.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        # Keeps out the machine's other users.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


@contextmanager
def without_api_server() -> Iterator[None]:
    """Keeps Ray from starting its API server, which it has no option for.

    Even with the dashboard and usage statistics off, that process asks cloud metadata services where it is.
    """
    with mock.patch("ray._private.node.Node.start_api_server"):
        yield


def start_private(folder: Path, cpus: int, gpus: int) -> None:
    import ray

    with without_api_server():
        ray.init(
            "local",
            num_cpus=cpus,
            num_gpus=gpus,
            resources={"TPU": 0},  # a TPU that Ray detects is looked up in the metadata service
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            _temp_dir=str(folder),
        )
