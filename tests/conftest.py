"""Fixtures for running suites on tiny checkpoints."""

import atexit
import functools
import gc
import os
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import cores  # noqa: F401
import gpu_device  # noqa: F401  (before anything imports Triton)

SLOW_FOLDERS = ("gpu", "scale")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports torch and transformers. Every full garbage collection would walk their millions of objects."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked
        gc.set_threshold(20_000)
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def _earlier_objects_are_not_walked():
    """Tests import and cache more as they go, and qbench collects garbage whenever it looks at free memory."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in SLOW_FOLDERS or item.get_closest_marker("hub"):
            item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_is_heard():
    """A shell starts its background jobs with SIGINT ignored, and every process that a test starts would inherit it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(scope="session", autouse=True)
def _the_disk_is_not_waited_for():
    """A run syncs dozens of files, for milliseconds each. Workers still do, and so do the commands that tests start."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture(scope="session", autouse=True)
def _stock_tasks_are_read_once():
    """Reading lm-eval's task files takes five seconds, and each test starts with an empty cache."""
    with pytest.MonkeyPatch.context() as patch:
        if index := sys.modules.get("qbench.data.task_index"):  # tests/gpu must run without the harness's libraries
            read, read_once = index._read_index, functools.cache(index._read_index)
            patch.setattr(index, "_read_index", lambda at: (read_once if index.is_stock(at.resolve()) else read)(at))
        yield


@pytest.fixture(scope="session")
def _tiny_checkpoint(tmp_path_factory):
    from suite_files import save_checkpoint

    return save_checkpoint(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="session")
def _shared_server(tmp_path_factory):
    """Starting a fork server costs the import of transformers, so runs in this process share one."""
    from qbench.workers.client import ForkServer

    class SharedServer(ForkServer):
        _MODULE = "shared_server"

        def fork(self, *arguments, **options):
            worker = super().fork(*arguments, **options)
            worker.request("os:chdir", Path.cwd())  # as a server of this run's own would have started there
            return worker

        def close(self):
            pass

    environment = {"HF_HUB_OFFLINE": "1", "QBENCH_CONVERTER": ""}  # not that of the test that happens to start it
    server = SharedServer(environment | {"HF_DATASETS_CACHE": str(tmp_path_factory.mktemp("datasets"))})
    yield server
    ForkServer.close(server)


@pytest.fixture
def project(tmp_path, monkeypatch, _tiny_checkpoint, _shared_server):
    """The working folder of a user with a checkpoint in ./tiny, an empty cache, and no hub."""
    from qbench.report.plots.data import model_plots

    folder = tmp_path / "project"
    shutil.copytree(_tiny_checkpoint, folder / "tiny")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("QBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("QBENCH_DATA_DIR", raising=False)
    monkeypatch.delenv("QBENCH_CONVERTER", raising=False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", _shared_server._environment["HF_DATASETS_CACHE"])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("qbench.execute.engine.ForkServer", lambda: _shared_server)
    monkeypatch.setattr("qbench.workers.client.ForkServer", lambda: _shared_server)
    monkeypatch.setattr("qbench.measurements.speed._SETTLE_SECONDS", 0)  # it only steadies timings
    # Drawing a run's plots takes a fifth of a second. They are still worked out, and tests/report draws them.
    monkeypatch.setattr("qbench.report.views.page.model_plots", lambda *model: model_plots(*model)[:0])
    return folder


@pytest.fixture(scope="session")
def _nf4_installed(tmp_path_factory):
    from installed_plugin import install_example

    return install_example("nf4", tmp_path_factory.mktemp("nf4"))


@pytest.fixture
def site(_nf4_installed, tmp_path, monkeypatch):
    """A folder on the path of this process and of new ones, with the NF4 example installed in it."""
    site = shutil.copytree(_nf4_installed, tmp_path / "site")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    yield site
    sys.modules.pop("qbench_nf4", None)


@pytest.fixture(scope="session")
def _commands_are_built_once():
    """typer works every command's options out anew for each call, which takes longer than most commands here."""
    import typer.main

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(typer.main, "get_command", functools.cache(typer.main.get_command))
        yield


@pytest.fixture
def cli(capsys, _commands_are_built_once):
    """Runs a command in this process. Returns its exit code and all that it printed."""
    from qbench.cli.app import invoke

    def run(*arguments):
        capsys.readouterr()
        code = invoke([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        return SimpleNamespace(code=code, output=printed.out + printed.err)

    return run


@pytest.fixture(scope="session")
def real_data():
    """Public data sets, laid out as for --data-dir."""
    folder = os.environ.get("QBENCH_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs WikiText-2 and ARC: set QBENCH_TEST_DATA to a folder of data sets laid out as <org>/<name>/")
    return Path(folder).absolute()


@pytest.fixture
def measured(monkeypatch):
    """The (cell id, step) of every measurement that is really taken."""
    from qbench.execute.runner import Runner

    taken, run = [], Runner.run

    def spy(runner, job, sink):
        taken.extend((job.cell_id, step) for step in job.steps)
        run(runner, job, sink)

    monkeypatch.setattr(Runner, "run", spy)
    return taken
