"""The CUDA kernel for few tokens builds for Ampere and Hopper, by NVRTC and with no GPU."""

import ctypes
import importlib.metadata

import pytest
import torch

pytest.importorskip("triton", reason="Triton is built for Linux only")

from qbench_kernels.gpu.cuda import nvrtc
from qbench_kernels.gpu.launch import Hardware
from qbench_kernels.gpu.products import few_tokens

GPUS = {"sm_80": Hardware(8, 108, 163 * 1024), "sm_90": Hardware(9, 132, 227 * 1024)}


@pytest.fixture(autouse=True)
def _nvrtc_without_cuda(tmp_path, monkeypatch):
    """A CPU build of torch does not bring the library."""
    files = {file.name.partition(".so.")[0]: file.locate() for file in importlib.metadata.files("nvidia-cuda-nvrtc")}
    ctypes.CDLL(files["libnvrtc-builtins"])
    monkeypatch.setattr(nvrtc, "library", lambda: ctypes.CDLL(files["libnvrtc"]))
    monkeypatch.setenv("QBENCH_CACHE", str(tmp_path))


@pytest.mark.parametrize("architecture", GPUS)
@pytest.mark.parametrize("spec", few_tokens.LAYOUTS, ids=lambda spec: spec.kind)
def test_every_layout_builds_in_both_dtypes(spec, architecture):
    for dtype, blocks, tokens in ((torch.bfloat16, 16, 1), (torch.float16, 43, 16)):
        macros = few_tokens._plan(spec, blocks, tokens, GPUS[architecture]).macros(dtype)
        assert nvrtc.build(few_tokens.SOURCE, architecture, macros).startswith(b"\x7fELF")


def test_a_build_is_reused_and_a_failure_gives_the_compilers_words(monkeypatch):
    macros = few_tokens._plan(few_tokens.LAYOUTS[0], 1, 1, GPUS["sm_90"]).macros(torch.bfloat16)
    with pytest.raises(RuntimeError, match=r"(?s)NVRTC cannot build product\.cu.*q9_z"):
        nvrtc.build(few_tokens.SOURCE, "sm_90", macros | {"LAYOUT": "q9_z"})
    first = nvrtc.build(few_tokens.SOURCE, "sm_90", macros)
    monkeypatch.setattr(nvrtc, "_compile", None)
    assert nvrtc.build(few_tokens.SOURCE, "sm_90", macros) == first
