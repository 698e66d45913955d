import pytest


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    """Plots are cached, and these tests must draw theirs."""
    monkeypatch.setenv("QBENCH_CACHE", str(tmp_path_factory.mktemp("plots")))
