"""llama-server and Ollama, each on a free local port. Ollama's conda prefix is ollama/ in $QBENCH_LLAMA_CPP."""

import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import pytest

from llama_cpp_reference import llama_program


def _free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextmanager
def _running(command, ready, log, environment=None):
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)), env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        for _ in range(1200):
            assert process.poll() is None, log.read_text(errors="replace")[-1500:]
            with suppress(httpx2.HTTPError):
                if httpx2.get(ready, trust_env=False).is_success:
                    break
            time.sleep(0.05)
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Ollama runs each model in a process of its own
        process.wait()


@contextmanager
def llama_server(file, *options):
    """Yields its URL."""
    port = _free_port()
    command = [llama_program("llama-server"), "--model", file, "--host", "127.0.0.1", "--port", port, "--offline"]
    command += ["--threads", 1, "--ctx-size", 2048, "--parallel", 2, *options]
    with _running(command, f"http://127.0.0.1:{port}/health", file.with_suffix(".log")):
        yield f"http://127.0.0.1:{port}/v1"


@contextmanager
def ollama(folder, modelfiles):
    """Yields its URL, once it has a model for each Modelfile, by name. It asks no other host for anything."""
    program = Path(os.environ.get("QBENCH_LLAMA_CPP", "/nowhere"), "ollama/bin/ollama")
    if not program.exists():
        reason = "needs Ollama: install conda-forge's ollama=0.24.0 in the prefix $QBENCH_LLAMA_CPP/ollama"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    host = f"127.0.0.1:{_free_port()}"
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
    with _running([program, "serve"], f"http://{host}/api/version", folder / "ollama.log", environment):
        for name, text in modelfiles.items():
            (folder / "Modelfile").write_text(f"{text}\nPARAMETER num_thread 1\n")
            subprocess.run([program, "create", name], cwd=folder, env=environment, capture_output=True, check=True)
        yield f"http://{host}/v1"
