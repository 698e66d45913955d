import os

import pytest
import torch

from qbench_kernels import core


@pytest.fixture
def compiled():
    """The compiled module. Its absence is a skip for a user, and a failure in CI."""
    if core.compiled() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the core is not built: run `pip install -e .`")
    return core.compiled()


@pytest.fixture(params=[*core.ISAS, "reference"])
def backend(request):
    """Runs the test on each instruction set, and on the torch references."""
    isa = None if request.param == "reference" else request.param
    if isa and isa not in request.getfixturevalue("compiled").supported_isas():
        pytest.skip(f"this CPU has no {isa}")
    with core.use_isa(isa):
        yield request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
