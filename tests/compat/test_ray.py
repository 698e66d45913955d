"""What qbench.compat.ray relies on in Ray. These read Ray's source, and start nothing."""

import importlib.util
import re
from pathlib import Path

import pytest

from qbench.compat.ray import private_environment, without_api_server


def _source(name):
    return Path(importlib.util.find_spec("ray").origin).parent.joinpath(name).read_text()


def test_the_patch_replaces_the_method_that_starts_the_api_server():
    from ray._private.node import Node

    original = Node.start_api_server
    with without_api_server():
        assert Node.start_api_server is not original
    assert Node.start_api_server is original


def test_a_node_starts_the_api_server_only_through_that_method():
    source = _source("_private/node.py")
    methods = {text.partition("(")[0]: text for text in source.split("\n    def ")}
    assert "self.start_api_server(" in methods["start_head_processes"]
    assert [name for name, text in methods.items() if "services.start_api_server(" in text] == ["start_api_server"]
    assert re.findall(r"^def (\w*(?:api_server|dashboard)\w*)", _source("_private/services.py"), re.M) == [
        "start_api_server"
    ]


def test_init_still_takes_the_private_folder_argument():
    assert 'kwargs.pop("_temp_dir"' in _source("_private/worker.py")


def test_a_stated_accelerator_count_still_skips_detection():
    source = _source("_private/resource_and_label_spec.py")
    assert re.search(r"num_accelerators = resources\.get\(resource_name\)\s+if num_accelerators is None:", source)


_READERS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "_private/ray_constants.py",
    "RAY_USAGE_STATS_ENABLED": "_common/usage/usage_constants.py",
    "RAY_AUTH_MODE": "_private/authentication/authentication_token_setup.py",
    "RAY_AUTH_TOKEN": "_private/runtime_env/image_uri.py",
}


@pytest.mark.parametrize("variable", private_environment())
def test_ray_still_knows_each_variable(variable):
    assert f'"{variable}"' in _source(_READERS[variable])
