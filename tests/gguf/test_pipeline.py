"""The pipeline of `--device cuda`, on a stand-in for the GPU that does its work as late as a GPU may."""

import errno
import itertools
import os
import re
import threading
import tracemalloc
import warnings

import pytest
import torch

from gguf_on_device import FAULTS, MODEL, SHAPES, quantized, spoilt_model
from gguf_process import write_large_gguf
from one_lane import host_encoder
from qbench_kernels.gpu.encoding import ggml
from qbench_kernels.gpu.trust import KernelWarning
from qbench_quantizers.common.atomic import PartialFile
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.gguf.container.header import open_model
from qbench_quantizers.gguf.quantizing import pipeline, torch_encoders
from qbench_quantizers.gguf.quantizing.request import Request
from qbench_quantizers.gguf.quantizing.torch_encoders import TorchEncoder
from synthetic_gguf import assert_same_file, llama_quantize, write_gguf, write_imatrix


class LateBuffer:
    """Copies and encodes only when it is waited for, so whatever touches it too early spoils the file."""

    def __init__(self, device, size):
        self._device, self._host = device, torch.full((size,), 0xA5, dtype=torch.uint8)
        self.host, self.closed = self._host.numpy(), False

    def submit(self, batch):
        self._device.batches.append(batch)
        self._device.on_submit()
        undone = [batch]

        def wait():
            assert threading.current_thread() is not threading.main_thread()
            while undone:
                twin = torch.full_like(self._host, 0x5A)
                twin[: batch.front] = self._host[: batch.front]
                for piece in undone.pop().pieces:
                    torch_encoders.launch(host_encoder(piece.chunk.step.target.type), piece, twin)
                self._host[batch.back :] = twin[batch.back :]

        return wait

    def close(self):
        self.closed = True


class StandIn(TorchEncoder):
    def __init__(self, without=(), on_submit=lambda: None):
        super().__init__("cpu", torch.get_num_threads())
        self._without, self.on_submit = ("f32", *without), on_submit
        self.buffers, self.batches = [], []

    def serves(self, type):
        return type not in self._without

    def buffer(self, size):
        self.buffers.append(LateBuffer(self, size))
        return self.buffers[-1]

    @property
    def pieces(self):
        return [piece for batch in self.batches for piece in batch.pieces]


@pytest.fixture
def source(tmp_path):
    return write_gguf(tmp_path / "in.gguf", SHAPES, MODEL, dtype="f16")


@pytest.fixture
def output(tmp_path):
    """An older file of this name must outlive every failure, alone, and no thread may."""
    (tmp_path / "out").mkdir()
    path, threads = tmp_path / "out" / "out.gguf", set(threading.enumerate())
    path.write_bytes(b"older")
    yield path
    assert {file.name: file.read_bytes() for file in path.parent.iterdir()} == {path.name: b"older"}
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize(
    ("dtype", "mix", "steered"),
    [("f16", "q4_k_m", False), ("bf16", "q4_0", True), ("f32", "iq3_m", True), ("bf16", "f16", False)],
)
def test_the_file_is_llama_quantizes_and_goes_up_in_its_own_type(dtype, mix, steered, tmp_path):
    shapes = {name: shape for name, shape in SHAPES.items() if all(shape)}
    source = write_gguf(tmp_path / "in.gguf", shapes, MODEL, dtype=dtype)
    imatrix = str(write_imatrix(tmp_path / "im.gguf", shapes)) if steered else None
    llama_quantize(*(["--imatrix", imatrix] if steered else []), source, tmp_path / "theirs.gguf", mix)
    device = StandIn()
    ours = quantized(source, tmp_path / "ours.gguf", Request(mix, imatrix=imatrix), device)
    assert_same_file(ours, tmp_path / "theirs.gguf")
    assert len(device.batches) > len(device.buffers) > 1
    assert {piece.uploaded for piece in device.pieces} == {dtype}


def test_a_quantized_input_is_widened_on_the_host(source, tmp_path):
    packed, request = quantized(source, tmp_path / "q8.gguf", Request("q8_0")), Request("q4_1", allow_requantize=True)
    ours = quantized(packed, tmp_path / "ours.gguf", request, StandIn())
    assert ours.read_bytes() == quantized(packed, tmp_path / "cpu.gguf", request).read_bytes()


def test_a_type_that_the_device_lacks_takes_the_references(source, tmp_path):
    device = StandIn(without=["q6_k"])
    ours = quantized(source, tmp_path / "ours.gguf", Request("q4_0"), device)
    assert ours.read_bytes() == quantized(source, tmp_path / "cpu.gguf", Request("q4_0")).read_bytes()
    assert open_model(ours).tensors["output.weight"].type == "q6_k"
    assert {piece.chunk.step.target.type for piece in device.pieces} == {"q4_0"}


@pytest.mark.parametrize(
    ("lacking", "path"),
    [
        ([], "CUDA encoders"),
        (["q6_k"], "CUDA encoders, and torch references for Q6_K"),
        (["q4_0", "q6_k"], "torch references"),
    ],
)
def test_the_command_names_its_path_and_says_why_it_fell_back(lacking, path, source, tmp_path, monkeypatch, cli):
    def encoder(kind, device):
        return warnings.warn(f"no {kind}", KernelWarning, 1) if kind in lacking else host_encoder(kind)

    monkeypatch.setattr(ggml, "encoder", encoder)
    monkeypatch.setattr(torch_encoders, "encoder_on", lambda _, threads: torch_encoders.CudaEncoder("cpu", threads))
    monkeypatch.setattr(torch_encoders.CudaEncoder, "buffer", lambda _, size: StandIn().buffer(size))
    result = cli("gguf", "quantize", "--device", "cuda", source, tmp_path / "ours.gguf", "q4_0")
    assert f"({path}).\n" in result.output
    assert re.findall("^warning: no (.*)", result.output, re.MULTILINE) == lacking
    assert_same_file(tmp_path / "ours.gguf", quantized(source, tmp_path / "cpu.gguf", Request("q4_0")))


def test_small_tensors_share_a_round_trip_and_progress_is_in_order(source, tmp_path):
    device, heard = StandIn(), []

    def advance(step, weights):
        assert threading.current_thread() is threading.main_thread()
        heard.append((step.target.name, weights))

    ours = quantized(source, tmp_path / "ours.gguf", Request("q8_0"), device, 1 << 30, advance=advance)
    assert len(device.batches) == len(device.buffers) == 1
    totals = [
        (name, sum(weights for _, weights in run)) for name, run in itertools.groupby(heard, lambda pair: pair[0])
    ]
    assert totals == [(name, tensor.numel) for name, tensor in open_model(ours).tensors.items()]


def test_the_device_gets_every_other_buffer_while_a_write_waits(source, tmp_path, monkeypatch):
    all_queued, real = threading.Event(), PartialFile.write
    device = StandIn(on_submit=lambda: len(device.batches) == pipeline.BUFFERS and all_queued.set())

    def write(draft, offset, data):
        assert threading.current_thread() is threading.main_thread() or all_queued.wait(20)
        real(draft, offset, data)

    monkeypatch.setattr(PartialFile, "write", write)
    quantized(source, tmp_path / "ours.gguf", Request("q8_0"), device)


@pytest.mark.parametrize("memory", [2 << 20, 7 << 20])
def test_memory_stays_within_the_budget_on_tensors_many_times_larger(memory, tmp_path):
    source = write_large_gguf(tmp_path / "in.gguf", {"token_embd.weight": (2000, 4096), "one.row": (1 << 21,)})
    device = StandIn(on_submit=lambda: device.batches.clear())
    host_encoder("q8_0").encode(torch.zeros(1, 32), None)
    tracemalloc.start()  # which sees numpy's arrays, and not torch's
    try:
        quantized(source, tmp_path / "ours.gguf", Request("q8_0"), device, memory)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak + sum(buffer.host.nbytes for buffer in device.buffers) < memory


def test_a_row_wider_than_a_buffers_share_still_passes(tmp_path):
    shapes = {"blk.0.attn_q.weight": (3, 1 << 15)}
    source = write_gguf(tmp_path / "in.gguf", shapes, MODEL)
    request = Request("q4_0", imatrix=str(write_imatrix(tmp_path / "im.gguf", shapes)))
    ours = quantized(source, tmp_path / "ours.gguf", request, StandIn())
    assert ours.read_bytes() == quantized(source, tmp_path / "cpu.gguf", request).read_bytes()


@pytest.mark.parametrize(("dtype", "mix", "faults"), FAULTS)
def test_a_weight_that_cannot_be_stored_gets_the_error_of_the_cpu(dtype, mix, faults, tmp_path, output):
    source, device = spoilt_model(tmp_path / "in.gguf", dtype, faults), StandIn()
    with pytest.raises(QbenchError, match=next(iter(faults))) as on_cpu:
        quantized(source, output, Request(mix))
    with pytest.raises(QbenchError) as on_device:
        quantized(source, output, Request(mix), device)
    assert str(on_device.value) == str(on_cpu.value)
    assert all(buffer.closed for buffer in device.buffers)


def test_a_fault_that_the_cpu_does_not_find_is_still_an_error(source, output, monkeypatch):
    monkeypatch.setattr(torch_encoders, "launch", lambda _, piece, twin: twin[piece.fault].view(torch.int64).fill_(1))
    with pytest.raises(QbenchError, match="the GPU refuses a row that the CPU encodes"):
        quantized(source, output, Request("q8_0"), StandIn())


def test_a_device_that_runs_out_of_memory_midway_is_reported(source, output):
    def on_submit():
        with torch_encoders.within_memory(torch.device("cuda", 1)):
            if len(device.batches) == 6:
                raise torch.OutOfMemoryError

    device = StandIn(on_submit=on_submit)
    with pytest.raises(QbenchError, match="cuda:1 ran out of memory"):
        quantized(source, output, Request("q8_0"), device)


def test_an_input_that_shrinks_meanwhile_is_an_error(source, output):
    with pytest.raises(QbenchError, match="became shorter"):
        quantized(source, output, Request("q8_0"), StandIn(on_submit=lambda: os.truncate(source, 5000)))


def test_a_disk_that_fills_up_is_an_error(source, output, monkeypatch):
    def pwrite(descriptor, data, offset, real=os.pwrite):
        if offset > 90_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", pwrite)
    with pytest.raises(QbenchError, match="No space left on device"):
        quantized(source, output, Request("q8_0"), StandIn())


def test_ctrl_c_stops_the_work_and_waits_for_the_device(source, output):
    def advance(step, weights):
        raise KeyboardInterrupt

    device = StandIn()
    with pytest.raises(KeyboardInterrupt):
        quantized(source, output, Request("q8_0"), device, advance=advance)
    assert len(device.batches) <= pipeline.BUFFERS
    assert all(buffer.closed for buffer in device.buffers)
