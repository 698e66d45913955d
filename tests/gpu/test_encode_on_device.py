"""`encode` packs a weight on its GPU, to the CPU's bytes and with the CPU's errors."""

import dataclasses

import pytest
import torch

from gpu_device import needs_gpu
from qbench_kernels.errors import QbenchError
from qbench_kernels.reference import encode as reference
from qbench_quantizers import packed
from qbench_quantizers.formats import get_format
from qbench_quantizers.formats.base import KernelFormat

encoder = pytest.importorskip("qbench_kernels.gpu.encoding.encode", reason="Triton is built for Linux only")

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),  # The interpreter's numpy, on NaN and Inf.
    pytest.mark.filterwarnings("error::qbench_kernels.gpu.trust.KernelWarning"),
]


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def forbid_the_host(monkeypatch):
    monkeypatch.setattr(
        "qbench_quantizers.layers.encoding._encode_planes", lambda *arguments: pytest.fail("the weight went to the CPU")
    )


@pytest.mark.parametrize(
    ("format", "cols"),
    [
        ("int8", 64),
        ("int4", 96),
        ("nvfp4", 64),
        ("mxfp4:scale=ceil", 64),
        ("mx4", 33),
        ("mx4:rounding=stochastic,stochastic_casting=true,seed=7", 64),
    ],
)
def test_a_stack_gets_the_cpus_bytes_without_leaving_its_device(device, format, cols, monkeypatch):
    weight = random(2, 16, cols)
    expected = packed.encode(weight.numpy(), format)
    forbid_the_host(monkeypatch)
    found = packed.encode(torch.nn.Parameter(weight.to(device)), format)
    assert (found.device, found.shape, found.to_bytes()) == (device, expected.shape, expected.to_bytes())


@pytest.mark.parametrize(
    ("format", "value"), [("int8", torch.nan), ("mx4", -torch.inf), ("int4", 1e7), ("int8", 1e300)]
)
def test_a_faulty_weight_gets_the_cpus_error(device, format, value):
    weight = random(4, 32).double()
    weight[3, 5] = value
    with pytest.raises(QbenchError, match=r"^fc: ") as on_cpu:
        packed.encode(weight.numpy(), format, name="fc")
    with pytest.raises(QbenchError) as on_device:
        packed.encode(weight.to(device), format, name="fc")
    assert str(on_device.value) == str(on_cpu.value)


@pytest.mark.parametrize("shape", [(0, 32), (4, 0), (0, 4, 32)])
def test_an_empty_weight(device, shape):
    assert packed.encode(torch.zeros(shape, device=device), "mxfp4").nbytes == 0


def test_without_a_trusted_kernel_the_cpu_encodes(device, monkeypatch):
    monkeypatch.setattr(encoder, "trusted", lambda *arguments: False)
    monkeypatch.setattr(encoder.ggml, "encoder", lambda *arguments: None)
    for format in ("int8", "q8_0"):
        found = packed.encode(random(4, 32).to(device), format)
        assert (found.device, found.to_bytes()) == (device, packed.encode(random(4, 32).numpy(), format).to_bytes())


def test_a_format_with_an_encoder_of_its_own_keeps_it(device):
    class Halving(KernelFormat):
        def encode(self, weight, importance=None, **where):
            return super().encode(weight / 2, importance, **where)

    built_in = get_format("int8")
    format = Halving(**{field.name: getattr(built_in, field.name) for field in dataclasses.fields(KernelFormat)})
    expected = packed.encode(random(4, 32).numpy() / 2, "int8")
    assert packed.encode(random(4, 32).to(device), format).to_bytes() == expected.to_bytes()


@pytest.mark.parametrize("stack", [(), (2,)])
@pytest.mark.parametrize("transposed", [False, True])
def test_each_matrix_reaches_the_ggml_encoder_with_its_own_importance(device, stack, transposed, monkeypatch):
    """The torch reference stands in for CUDA."""

    def stand_in(layout, weight, importance):
        planes, finite = reference.encode(layout, weight.cpu(), importance.cpu())
        return {"data": planes["data"].to(device)}, finite

    monkeypatch.setattr(encoder.ggml, "encoder", lambda *arguments: object())
    monkeypatch.setattr(encoder.ggml, "encode", stand_in)
    monkeypatch.setattr(encoder, "CHUNK_WEIGHTS", 1)
    weight = random(*stack, 64, 20).mT if transposed else random(*stack, 20, 64)
    importance = random(*stack, 64).exp() ** 3
    expected = packed.encode(weight.numpy(), "q4_0", importance)
    forbid_the_host(monkeypatch)
    assert packed.encode(weight.to(device), "q4_0", importance).to_bytes() == expected.to_bytes()


@needs_gpu
@pytest.mark.parametrize("format", ["int8", "nvfp4", "mx4", "q8_0"])
@pytest.mark.parametrize("transposed", [False, True])
def test_memory_beyond_the_result_is_bounded(device, format, transposed, monkeypatch):
    if format == "q8_0" and encoder.ggml.encoder(format, device) is None:
        pytest.skip("needs nvcc")
    forbid_the_host(monkeypatch)
    weight = torch.ones(8192, 8192, dtype=torch.bfloat16, device=device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = packed.encode(weight.T if transposed else weight, format)
    assert torch.cuda.max_memory_allocated() - before - result.nbytes < (24 if transposed else 4) << 20
