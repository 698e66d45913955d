import pytest

from qbench.testing._format_checks import BACK_ENDS, threads
from qbench_kernels import core


@pytest.fixture(autouse=True)
def _one_thread():
    """The references make thousands of small torch calls, which crawl when their threads wait for a busy core."""
    with threads(1):
        yield


@pytest.fixture(params=BACK_ENDS, ids=lambda isa: isa or "torch")
def back_end(request):
    """Runs a test on each instruction set, and on the torch references."""
    with core.use_isa(request.param):
        yield request.param
