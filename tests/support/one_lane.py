"""The CUDA encoders' source built for the host, and the cases that it shares with the tests on a GPU."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from qbench.testing._samples import IMPORTANCES, WEIGHTS, every_weight, sample_importance, sample_weight
from qbench_kernels import encoding
from qbench_kernels.gpu.cuda import cubins
from qbench_kernels.gpu.encoding import ggml
from qbench_kernels.layouts import GGML_BLOCKS


@functools.cache
def _library() -> ctypes.CDLL:
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    flags = ["-std=c++17", "-O1", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    flags += ["-I", cubins.sources() / "cuda", "-I", cubins.sources() / "cpu"]
    flags.append("-DQBENCH_KINDS=" + " ".join(f"KIND({kind})" for kind in GGML_BLOCKS))
    with tempfile.TemporaryDirectory() as folder:
        command = ["c++", *flags, Path(__file__).with_name("one_lane_host.cpp"), "-o", f"{folder}/one_lane.so"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return ctypes.CDLL(f"{folder}/one_lane.so")


class HostProgram:
    def __init__(self, kind):
        self._kind = kind

    def launch(self, kernel, threads, argument):
        # A GPU too runs more threads than were asked for.
        getattr(_library(), f"{kernel}_{self._kind}")(ctypes.byref(argument), ctypes.c_int64(threads + 3))


def host_encoder(kind: str) -> ggml.BlockEncoder:
    return ggml.BlockEncoder(kind, HostProgram(kind), torch.device("cpu"))


def wrong_rows(encoder: ggml.BlockEncoder, weight, importance=None) -> list[int]:
    """Where the bytes are not the CPU's: the core's, or without one those of the torch references."""
    weight = torch.as_tensor(weight)
    expected = encoding.encode(encoder.layout, weight.float().numpy(), importance)["data"]
    found, finite = encoder.encode(weight.to(encoder.device), None if importance is None else torch.tensor(importance))
    assert finite
    return np.flatnonzero((found.cpu().numpy() != expected).any(axis=1)).tolist()


def assert_hard_cases_match(encoder: ggml.BlockEncoder, rows_each: int) -> None:
    """Every kind of weight under every kind of importance, and then magnitudes at which the searches underflow."""
    wrong = {}
    weight = every_weight(rows_each, 512)
    for name in IMPORTANCES:
        if name != "none" or encoder.layout.kind not in encoding.NEED_IMPORTANCE:
            rows = wrong_rows(encoder, weight, sample_importance(name, 512))
            wrong[name] = sorted({list(WEIGHTS)[row // rows_each] for row in rows})
    weight = sample_weight("normal", 8 * rows_each, 256) * np.float32(np.logspace(-44, 2, 8 * rows_each))[:, None]
    for size in (1e-42, 1e-20, 1e12):
        wrong[size] = wrong_rows(encoder, weight, sample_importance("some-zeros", 256) * np.float32(size))
    wrong = {importance: weights for importance, weights in wrong.items() if weights}
    assert not wrong, f"{encoder.layout.kind} differs from the CPU, by importance: {wrong}"


def assert_first_faulty_row_is_found(encoder: ggml.BlockEncoder) -> None:
    importance = torch.ones(256, device=encoder.device)
    data = torch.empty(7, encoder.layout.plane_bytes(256)["data"], dtype=torch.uint8, device=encoder.device)
    cases = [(dtype, value) for dtype in ggml.DTYPES for value in (np.nan, np.inf, -np.inf)]
    if encoder.layout.kind != "f8_e4m3":  # which saturates
        cases.append((torch.float32, 3.4e38))
    if encoder.layout.kind not in ("bf16", "ggml_mxfp4", "f8_e4m3"):
        cases.append((torch.float32, 1e9))  # which passes as a weight, and overflows a scale
    for dtype, value in cases:
        weight = torch.tensor(sample_weight("normal", 7, 256)).to(encoder.device, dtype)
        fault = torch.full((1,), 99, device=encoder.device)
        encoder.launch(weight, importance, data, fault)
        assert fault.item() == 0
        weight[2, 255] = weight[5, 0] = value
        encoder.launch(weight, importance, data, fault)
        assert 7 - fault.item() == 2, (dtype, value)


def peaks_around_powers_of_two() -> np.ndarray:
    """Blocks of 32 whose exponent in ggml_mxfp4 hangs on how a logarithm rounds."""
    peaks = np.float32((8 - 2.0**-21 * np.arange(-2, 50)) * 2.0 ** np.arange(-152, 124)[:, None])
    return (peaks[..., None] * np.float32(np.linspace(-1, 1, 32))).reshape(len(peaks), -1)


def every_finite(dtype: torch.dtype) -> torch.Tensor:
    values = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32).to(torch.int16).view(dtype)
    return values[values.isfinite()].view(-1, 256)
