import os

import pytest


@pytest.fixture(autouse=True)
def _no_outside_cluster(monkeypatch):
    """A developer's own cluster is never the one under test."""
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        monkeypatch.delenv(name)
