"""Building the CUDA encoders, and doing without them. None of this needs a GPU."""

import functools
import shutil
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from gpu_device import ON_GPU
from one_lane import HostProgram, host_encoder
from qbench_kernels.errors import QbenchError
from qbench_kernels.folders import cache_folder
from qbench_kernels.gpu import trust
from qbench_kernels.gpu.cuda import cubins, nvcc
from qbench_kernels.gpu.encoding import ggml
from qbench_kernels.layouts import GGML_BLOCKS, layout

ROOT = Path(__file__).parents[2]
GPU = torch.device("cuda", 0)
needs_nvcc = pytest.mark.skipif(nvcc.find() is None, reason="needs nvcc")
without_gpu = pytest.mark.skipif(ON_GPU, reason="test_cuda_encoders.py builds every type for this GPU")

# Its output names its arguments, and it counts its runs.
STAND_IN = """#!/bin/sh
[ "$1" = --version ] && exec echo "release {release}"
echo >> "$0.runs"
for last; do :; done
echo "$@" > "$last"
"""


@pytest.fixture(autouse=True)
def _fresh(tmp_path, monkeypatch):
    """As a new process with an empty cache."""
    monkeypatch.setenv("QBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(trust, "_verdicts", {})
    for name in ("_has_nvcc", "_cubin", "_load"):
        monkeypatch.setattr(ggml, name, functools.cache(getattr(ggml, name).__wrapped__))


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """Installs a script as nvcc. Returns a way to count its builds."""

    def install(script=STAND_IN, release="1"):
        compiler = tmp_path / f"toolkit {release}" / "bin" / "nvcc"
        compiler.parent.mkdir(parents=True)
        compiler.write_text(script.format(release=release))
        compiler.chmod(0o755)
        monkeypatch.setenv("CUDA_HOME", str(compiler.parents[1]))
        return lambda: len(compiler.with_suffix(".runs").read_text())

    return install


@needs_nvcc
@without_gpu
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("kind", ["q4_k", "iq2_s"])
def test_a_type_compiles_to_machine_code(kind, architecture):
    cubin = nvcc.build("ggml.cu", kind, architecture)
    assert cubin.startswith(b"\x7fELF")
    assert all(text.encode() in cubin for text in ("prepare_rows", "encode_blocks", f"-arch {architecture}"))


@needs_nvcc
@without_gpu
def test_every_type_compiles_with_the_rounding_of_the_cpu(tmp_path):
    """In one file, and only as far as the PTX that serves sm_80 and later: whole builds would take minutes."""
    kernel = 'extern "C" __global__ void {0}(Job job) {{ prepare_row<kinds::{0}>(job, threadIdx.x); '
    kernel += "encode_block<kinds::{0}>(job, threadIdx.x); }}"
    lines = ['#include "ggml_threads.h"', "using namespace qbench::cuda;", *map(kernel.format, GGML_BLOCKS)]
    (tmp_path / "all.cu").write_text("\n".join(lines))
    flags = [flag.replace("-cubin", "-ptx") for flag in nvcc._FLAGS]
    flags += ["-arch=sm_80", "-Icuda", "-Icpu", "-Werror=all-warnings"]
    command = [nvcc.find(), *flags, tmp_path / "all.cu", "-o", tmp_path / "all.ptx"]
    done = subprocess.run(command, cwd=cubins.sources(), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    ptx = (tmp_path / "all.ptx").read_text()
    assert ptx.count(".entry ") == len(GGML_BLOCKS)
    # The assembler may fuse a product and a sum that do not name their rounding.
    inexact = {"add.f32", "sub.f32", "mul.f32", "fma.rn.f32", "mad.rn.f32", "div.full.f32"}
    found = {word for word in set(ptx.split()) if word.endswith(".f32")}
    assert {"add.rn.f32", "mul.rn.f32", "div.rn.f32", "sqrt.rn.f32"} <= found
    assert {word for word in found if word in inexact or ".ftz" in word or ".approx" in word} == set()


def test_a_build_is_reused_until_its_type_target_compiler_flags_or_sources_change(toolkit, tmp_path, monkeypatch):
    for folder in ("cpu", "cuda"):
        shutil.copytree(ROOT / "kernels" / folder, tmp_path / "sources" / folder)
    monkeypatch.setattr(cubins, "sources", lambda: tmp_path / "sources")
    builds = toolkit()
    first = nvcc.build("ggml.cu", "q4_k", "sm_90")
    assert (nvcc.build("ggml.cu", "q4_k", "sm_90"), builds()) == (first, 1)
    assert b"=q5_k" in nvcc.build("ggml.cu", "q5_k", "sm_90")
    assert b"=sm_80" in nvcc.build("ggml.cu", "q4_k", "sm_80")
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-lineinfo")
    nvcc.build("ggml.cu", "q4_k", "sm_90")
    for name in ("cuda/ggml.cu", "cuda/one_lane.h", "cpu/simd.h", "cpu/encode/search.h"):
        with (tmp_path / "sources" / name).open("a") as file:
            file.write("\n")
        nvcc.build("ggml.cu", "q4_k", "sm_90")
    assert builds() == 8
    builds = toolkit(release="2")
    nvcc.build("ggml.cu", "q4_k", "sm_90")
    assert builds() == 1


def test_a_damaged_entry_is_built_again(toolkit):
    builds = toolkit()
    nvcc.build("ggml.cu", "q4_k", "sm_90")
    (entry,) = (cache_folder() / "cuda").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert nvcc.build("ggml.cu", "q4_k", "sm_90").endswith(b"\n")
    assert builds() == 2


def test_processes_that_race_each_get_a_whole_build_and_leave_one_entry(toolkit):
    toolkit()
    program = f"import sys; sys.path.insert(0, {str(ROOT / 'kernels')!r}); from qbench_kernels.gpu.cuda import nvcc; "
    program += "sys.stdout.buffer.write(nvcc.build('ggml.cu', 'q4_k', 'sm_90'))"
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(subprocess.check_output, 4 * [[sys.executable, "-c", program]]))
    assert all(output.endswith(b".cubin\n") for output in outputs)
    assert len(list((cache_folder() / "cuda").iterdir())) == 1


def test_a_cache_that_cannot_be_written_does_not_stop_a_build(toolkit, tmp_path):
    toolkit()
    (tmp_path / "cache").write_text("a file")
    assert b"=q4_k" in nvcc.build("ggml.cu", "q4_k", "sm_90")


def test_the_cache_is_where_the_rest_of_qbench_keeps_its_own(tmp_path, monkeypatch):
    assert cache_folder() == tmp_path / "cache"
    monkeypatch.delenv("QBENCH_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_folder() == tmp_path / "xdg" / "qbench"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_folder() == Path.home() / ".cache" / "qbench"


def test_a_wheel_holds_the_sources_where_they_are_looked_for(tmp_path, monkeypatch):
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["scikit-build"]
    for source, target in settings["wheel"]["force-include"].items():
        shutil.copytree(ROOT / source, tmp_path / target)
    monkeypatch.setattr(cubins, "__file__", str(tmp_path / "qbench_kernels" / "gpu" / "cuda" / "cubins.py"))
    assert all((cubins.sources() / name).is_file() for name in ("cuda/ggml.cu", "cpu/simd.h", "cpu/encode/search.h"))


def test_other_devices_and_other_formats_are_passed_over_in_silence(recwarn):
    assert ggml.encode(layout("q4_k"), torch.ones(1, 256), None) is None
    assert ggml.encoder("int8", GPU) is None
    assert not recwarn


def test_without_nvcc_there_is_one_warning_and_the_references_are_named(monkeypatch):
    monkeypatch.setattr(nvcc, "find", lambda: None)
    with pytest.warns(trust.KernelWarning, match="nvcc was not found.*set CUDA_HOME") as warned:
        assert [ggml.path(kind, GPU) for kind in ("q4_k", "q6_k")] == 2 * ["torch reference"]
    assert len(warned) == 1
    with pytest.raises(QbenchError, match="nvcc was not found"):
        nvcc.build("ggml.cu", "q4_k", "sm_90")


@pytest.fixture
def _any_gpu(monkeypatch):
    monkeypatch.setattr(ggml, "architecture", lambda device: "sm_90")
    monkeypatch.setattr(trust, "capturing", lambda device: False)


@pytest.mark.usefixtures("_any_gpu")
@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_a_compiler_that_fails_is_a_warning_with_its_reason(toolkit):
    toolkit("#!/bin/sh\necho 'nvcc fatal   : Unsupported gpu architecture' >&2\necho more >&2\nexit 1\n")
    ggml.build_ahead(["q4_k"], GPU, 2)
    with pytest.warns(trust.KernelWarning, match="encoding q4_k .* Unsupported gpu architecture. Set CUDA_HOME"):
        assert ggml.path("q4_k", GPU) == "torch reference"


@without_gpu
@pytest.mark.usefixtures("_any_gpu")
@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_a_build_that_gives_other_bytes_is_not_used(toolkit, monkeypatch):
    class Deaf(HostProgram):
        def launch(self, kernel, threads, argument):
            argument.importance = None
            super().launch(kernel, threads, argument)

    toolkit()
    encoders = {"q4_k": ggml.BlockEncoder("q4_k", Deaf("q4_k"), torch.device("cpu")), "q6_k": host_encoder("q6_k")}
    monkeypatch.setattr(ggml, "_load", lambda kind, device: encoders[kind])
    with pytest.warns(trust.KernelWarning, match="encoding q4_k does not match"):
        assert [ggml.path(kind, GPU) for kind in encoders] == ["torch reference", "cuda"]
