"""What qbench_kernels.compat relies on in torch and Triton. None of it needs a GPU."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import forward_ad

from qbench_kernels import compat


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tracing_is_seen():
    seen = [compat.is_tracing()]
    torch.jit.trace(lambda x: seen.append(compat.is_tracing()) or x + 1, torch.ones(1), check_trace=False)
    assert seen == [False, True]


def test_forward_mode_is_seen():
    with forward_ad.dual_level():
        assert compat.in_forward_mode()
    assert not compat.in_forward_mode()


def test_eight_bit_products_are_wide_and_unscaled():
    left, right = torch.arange(32 * 16).view(32, 16) % 9 - 4, torch.arange(16 * 16).view(16, 16).T % 7 - 3
    exact = left @ right
    torch.testing.assert_close(compat.int8_matmul(left.to(torch.int8), right.to(torch.int8)), exact.int())
    fp8 = [one.to(torch.float8_e4m3fn) for one in (left, right)]
    torch.testing.assert_close(compat.fp8_matmul(*fp8, torch.ones(())), exact.float())


def test_a_stall_is_counted_in_cycles(monkeypatch):
    stalls = []
    monkeypatch.setattr(torch._C, "_cuda_sleep", stalls.append, raising=False)  # a build without CUDA lacks it
    compat.stall_gpu(5)
    assert (stalls, list(inspect.signature(torch.cuda._sleep).parameters)) == ([5], ["cycles"])


def test_a_launch_passes_what_tritons_own_does(monkeypatch):
    triton = pytest.importorskip("triton", reason="Triton is built for Linux only")
    calls = []

    class Loaded(triton.compiler.CompiledKernel):
        def __init__(self):
            self.module, self.function, self.packed_metadata, self._run = None, None, "metadata", None

        def _init_handles(self):
            self.function, self._run = "function", lambda *arguments: calls.append(arguments)

    streams = SimpleNamespace(get_current_device=lambda: 1, get_current_stream=lambda index: f"stream {index}")
    monkeypatch.setattr(type(triton.runtime.driver), "active", streams)
    for hook in ("launch_enter_hook", "launch_exit_hook"):
        monkeypatch.setattr(triton.knobs.runtime, hook, None)
    Loaded()[4, 2, 1]("x", "y")
    run, handles = compat.launcher(Loaded(), (4, 2))
    run(compat.stream_of(torch.device("cuda", 1))(), *handles, "x", "y")
    assert calls == 2 * [(4, 2, 1, "stream 1", "function", "metadata", None, None, None, "x", "y")]
