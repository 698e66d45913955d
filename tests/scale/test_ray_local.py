"""`--executor ray` with no cluster to join."""

import ipaddress
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from qbench.execute.cluster import executor
from scale_runs import Watcher, quality, run, still_running
from suite_files import FIDELITY, SPEED, start_cli, write_suite


def _gateway(parent):
    for child in parent.children():
        with suppress(psutil.Error):
            if "qbench.execute.cluster.gateway" in child.cmdline():
                return child
    return None


def test_a_local_ray_keeps_to_loopback_prints_nothing_and_leaves_nothing(project, capfd, monkeypatch):
    processes, commands, addresses = [], [], set()

    def look():
        gateway = _gateway(psutil.Process())
        processes.extend([gateway, *gateway.children(recursive=True)])
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                commands.append(process.cmdline())
                addresses.update(
                    end.ip for link in process.net_connections() for end in (link.laddr, link.raddr) if end
                )

    suite = write_suite(project, FIDELITY, SPEED)
    capfd.readouterr()
    results = run(suite, Watcher("tiny::baseline", "speed", look), executor="ray")

    assert capfd.readouterr() == ("", "")
    programs = {Path(part).name for command in commands for part in command[:3]}
    assert {"raylet", "gcs_server"} <= programs
    assert "dashboard.py" not in programs  # the process that would ask cloud metadata services
    assert addresses
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses)
    assert not still_running(processes)
    assert not Path(commands[0][-1]).exists()
    assert not (project.parent / "cache" / "shipped").exists()  # this machine has the files already

    monkeypatch.setattr(executor, "GatewayClient", None)  # a run that finds everything in the cache starts no Ray
    assert run(suite, executor="ray").cells == results.cells
    assert run(suite).cells == results.cells
    assert quality(run(suite, use_cache=False)) == quality(results)


def test_killing_the_run_ends_its_ray(project):
    process = start_cli("run", write_suite(project, FIDELITY), "--executor", "ray")
    try:
        started, deadline = [], time.monotonic() + 120
        while not any(child.name() == "raylet" for child in started):
            assert process.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.1)
            started = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.send_signal(signal.SIGKILL)
        process.communicate()
    assert not still_running(started, seconds=15)


def test_missing_ray_names_the_extra(project, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    done = cli("run", write_suite(project), "--executor", "ray")
    assert done.code == 4
    assert "pip install 'ray>=" in done.output


@pytest.mark.parametrize("listening", [False, True], ids=["closed port", "silent server"])
def test_an_address_where_no_ray_answers_is_a_prompt_error(project, cli, monkeypatch, listening):
    monkeypatch.setattr(executor, "_CONNECT_SECONDS", 3)
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Ray then looks for no outward route
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        if listening:
            own.listen()
        address = f"127.0.0.1:{own.getsockname()[1]}"
        monkeypatch.setenv("RAY_ADDRESS", address)
        done = cli("run", write_suite(project), "--executor", "ray")
    assert done.code == 4
    assert f"cannot connect to Ray at {address}" in done.output
    assert _gateway(psutil.Process()) is None


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.1:port", "127.0.0.1:99999", "ray://", "http://127.0.0.1:0"])
def test_a_malformed_address_is_refused(project, cli, monkeypatch, address):
    monkeypatch.setenv("RAY_ADDRESS", address)
    done = cli("run", write_suite(project), "--executor", "ray")
    assert done.code == 4
    assert "is not the address of a cluster" in done.output
