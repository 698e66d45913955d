"""Suites whose schemes name GGUF files and outside runtimes."""

import importlib.util
import os
import re
import subprocess
import sys

import pytest

from gguf_models import llama_quantized
from llama_cpp_reference import llama_program
from qbench.workers.client import ForkServer
from qbench_quantizers.gguf.conversion.convert import convert


def require_llama_cpp_python():
    if importlib.util.find_spec("llama_cpp") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs llama-cpp-python: run `make llama`")


def scheme_table(name, **keys):
    return "\n".join([f"[scheme.{name}]", *(f"{key} = {value!r}" for key, value in keys.items()), ""])


def gguf_of(checkpoint, mix):
    """llama-quantize's file for a checkpoint folder, beside it and named after the mix."""
    convert(checkpoint, source := checkpoint.with_name("f32.gguf"), "f32")
    return source if mix == "f32" else llama_quantized(source, mix)


def llama_perplexity(*arguments):
    """Its cache is float32 here, so that it computes what torch does."""
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1", "--no-warmup"]
    for _ in range(10):  # on a busy machine it can exit before its logging thread has printed the last lines
        done = subprocess.run([llama_program("llama-perplexity"), *exact, *map(str, arguments)], capture_output=True)
        printed = (done.stdout + done.stderr).decode(errors="replace")
        assert done.returncode == 0, printed[-1500:]
        if re.search("Final estimate:|Same top p:", printed):
            break
    return lambda label: float(re.search(rf"{re.escape(label)}\s*[:=]\s*(\S+)", printed)[1])


_PLUG_IN = """
import os
import sys
from pathlib import Path

import numpy as np

from qbench.runtimes import Build
from qbench_quantizers.gguf.container.header import open_model

HERE = Path(__file__).parent


class Uniform:
    def build(self):
        return Build("uniform 1.0", [HERE / "binary"])

    def load(self, file, threads):
        table = open_model(file).tensors["token_embd.weight"]
        self.vocabulary = table.rows
        with (HERE / "loads").open("a") as log:
            print(table.type, threads, file=log)
        return self

    def session(self, sequences, positions):
        return self

    def run(self, ids, start, outputs):
        if (HERE / "binary").read_text() == "abort":
            os.abort()
        return np.zeros((len(ids), outputs, self.vocabulary), np.float32)

    def close(self):
        pass
"""


def install_runtime(site, monkeypatch):
    """A plug-in that finds every token equally likely, for this process and its workers."""
    (info := site / "uniform-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: uniform\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[qbench.runtimes]\nuniform = uniform_runtime:Uniform\n")
    (site / "uniform_runtime.py").write_text(_PLUG_IN)
    (site / "binary").write_text("")
    monkeypatch.syspath_prepend(site)
    monkeypatch.delitem(sys.modules, "uniform_runtime", raising=False)
    fork = ForkServer.fork

    def fork_with_site(server):
        worker = fork(server)
        # In front: the shared server keeps the path of the test that started it, with that test's plug-in.
        worker.request("builtins:exec", f"import sys; sys.path.insert(0, {str(site)!r})")
        return worker

    monkeypatch.setattr(ForkServer, "fork", fork_with_site)
    return site
