import pytest


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("QBENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.chdir(tmp_path)
