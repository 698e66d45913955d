"""`qbench gguf quantize --device cuda` on a GPU, against the CPU's file."""

import numpy as np
import pytest
import torch

pytest.importorskip("gguf")
pytest.importorskip("pydantic")

from gguf_on_device import FAULTS, MODEL, SHAPES, quantized, spoilt_model
from gpu_device import needs_gpu
from qbench.cli.gguf.quantize import run_quantize
from qbench.testing._format_checks import threads
from qbench_kernels.gpu.cuda import nvcc
from qbench_kernels.gpu.encoding import ggml
from qbench_kernels.layouts import layout
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.gguf.container.header import open_model
from qbench_quantizers.gguf.quantizing import torch_encoders
from qbench_quantizers.gguf.quantizing.request import Request
from qbench_quantizers.gguf.quantizing.streaming import choose_encoder
from synthetic_gguf import assert_same_file, write_gguf, write_imatrix

pytestmark = [needs_gpu, pytest.mark.skipif(nvcc.find() is None, reason="needs nvcc")]


@pytest.fixture(autouse=True)
def _one_thread():
    with threads(1):
        yield


@pytest.mark.parametrize(
    ("dtype", "mix", "steered", "memory"),
    [("f16", "q4_k_m", False, "1M"), ("bf16", "q4_0", True, "4G"), ("f32", "iq4_xs", True, "2M")],
)
def test_the_command_writes_the_file_of_the_cpu_and_names_its_path(dtype, mix, steered, memory, tmp_path, capsys):
    source = write_gguf(tmp_path / "in.gguf", SHAPES, MODEL, dtype=dtype)
    shapes = {name: shape for name, shape in SHAPES.items() if all(shape)}
    imatrix = str(write_imatrix(tmp_path / "im.gguf", shapes)) if steered else None
    options = ["--device", "cuda", "--mem", memory, *(["--imatrix", imatrix] if imatrix else [])]
    run_quantize([*options, str(source), str(tmp_path / "ours.gguf"), mix])
    printed = capsys.readouterr()
    assert "on cuda (CUDA encoders)" in printed.out, printed.err
    expected = quantized(source, tmp_path / "cpu.gguf", Request(mix, imatrix=imatrix), memory=1 << 30)
    assert_same_file(tmp_path / "ours.gguf", expected)


def test_nothing_is_written_or_reused_before_a_slow_gpu_is_done(tmp_path, monkeypatch):
    def launch(*arguments, real=torch_encoders.launch):
        torch.cuda._sleep(5_000_000)
        real(*arguments)

    monkeypatch.setattr(torch_encoders, "launch", launch)
    source = write_gguf(tmp_path / "in.gguf", SHAPES, MODEL, dtype="f16")
    ours = quantized(source, tmp_path / "ours.gguf", Request("q8_0"), choose_encoder("cuda:0", 2))
    assert_same_file(ours, quantized(source, tmp_path / "cpu.gguf", Request("q8_0")))


def test_full_buffers_hold_the_bytes_of_one_launch(tmp_path):
    weight = torch.randn(16384, 4096, device="cuda", generator=torch.Generator("cuda").manual_seed(0)).half()
    shapes = {"blk.0.ffn_up.weight": weight.shape}
    source = write_gguf(tmp_path / "in.gguf", shapes, MODEL, dtype="f16", values=lambda *_: weight.cpu().numpy())
    ours = quantized(source, tmp_path / "ours.gguf", Request("q4_k_s"), choose_encoder("cuda", 2), 1 << 28)
    expected = ggml.encode(layout("q4_k"), weight)[0]["data"].cpu().numpy()
    assert np.array_equal(open_model(ours).tensors["blk.0.ffn_up.weight"].read().ravel(), expected.ravel())


def test_a_weight_that_cannot_be_stored_gets_the_error_of_the_cpu(tmp_path):
    for dtype, mix, faults in FAULTS:
        source = spoilt_model(tmp_path / "in.gguf", dtype, faults)
        with pytest.raises(QbenchError) as on_cpu:
            quantized(source, tmp_path / "out.gguf", Request(mix))
        with pytest.raises(QbenchError) as on_gpu:
            quantized(source, tmp_path / "out.gguf", Request(mix), choose_encoder("cuda", 2))
        assert str(on_gpu.value) == str(on_cpu.value)
        assert list(tmp_path.iterdir()) == [source]


def test_a_type_that_fails_its_check_takes_the_references_and_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("qbench_kernels.gpu.trust._verdicts", {})
    monkeypatch.setattr(ggml, "matches_the_cpu", lambda candidate: candidate.layout.kind != "q6_k")
    source = write_gguf(tmp_path / "in.gguf", SHAPES, MODEL, dtype="f16")
    run_quantize(["--device", "cuda", str(source), str(tmp_path / "ours.gguf"), "q4_0"])
    printed = capsys.readouterr()
    assert "(CUDA encoders, and torch references for Q6_K)" in printed.out
    assert "warning: On cuda:0, the kernel for encoding q6_k does not match its reference" in printed.err
    assert_same_file(tmp_path / "ours.gguf", quantized(source, tmp_path / "cpu.gguf", Request("q4_0")))
