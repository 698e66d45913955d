"""The GGML types' CUDA encoders on a GPU, against the CPU's bytes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gpu_device import needs_gpu
from one_lane import (
    assert_first_faulty_row_is_found,
    assert_hard_cases_match,
    every_finite,
    peaks_around_powers_of_two,
    wrong_rows,
)
from qbench.testing._format_checks import threads
from qbench.testing._samples import sample_importance, sample_weight
from qbench_kernels import encoding
from qbench_kernels.ggml.codebooks import GRID_SHAPES, IQ4_KINDS
from qbench_kernels.gpu.cuda import nvcc
from qbench_kernels.gpu.encoding import ggml
from qbench_kernels.layouts import GGML_BLOCKS, layout

pytestmark = [needs_gpu, pytest.mark.skipif(nvcc.find() is None, reason="needs nvcc")]
GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _one_thread():
    """The references make thousands of small torch calls, which crawl when their threads wait for a busy core."""
    with threads(1):
        yield


@pytest.mark.parametrize("kind", GGML_BLOCKS)
def test_bytes_and_faults_are_those_of_the_cpu(kind):
    """One test for each type, so that only one process compiles it."""
    if kind in GRID_SHAPES or kind in IQ4_KINDS:
        pytest.importorskip("gguf")
    encoder = ggml._load(kind, GPU)  # before the check at first use, which would not say what differs
    assert_hard_cases_match(encoder, rows_each=9 if kind in GRID_SHAPES else 33)
    assert_first_faulty_row_is_found(encoder)
    assert ggml.path(kind, GPU) == "cuda"

    # More blocks than the GPU has threads, in rows that do not fill its groups.
    rows, importance = sample_weight("heavy-tailed", 7, 2816), sample_importance("spread", 2816)
    expected = torch.tensor(encoding.encode(layout(kind), rows, importance)["data"], device=GPU)
    order = torch.randint(7, (30011,), generator=torch.Generator().manual_seed(0)).to(GPU)
    planes, finite = ggml.encode(layout(kind), torch.tensor(rows, device=GPU)[order], torch.tensor(importance))
    assert finite
    assert torch.equal(planes["data"], expected[order])


def test_mxfp4_rounds_its_logarithm_as_the_cpu_does():
    assert wrong_rows(ggml.encoder("ggml_mxfp4", GPU), peaks_around_powers_of_two()) == []


@pytest.mark.parametrize(("kind", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_every_sixteen_bit_value_is_read_exactly(kind, dtype):
    weight = every_finite(dtype).to(GPU)
    assert torch.equal(ggml.encode(layout(kind), weight)[0]["data"], weight.view(torch.uint8))


def test_a_view_is_encoded_in_order_on_a_new_threads_own_stream():
    rows = sample_weight("normal", 33, 96)

    def encode():
        with torch.cuda.stream(torch.cuda.Stream(GPU)):
            room, values = torch.zeros(rows.size + 1, device=GPU), torch.tensor(rows, device=GPU)
            torch.cuda._sleep(100_000_000)  # a kernel on another stream would overtake the copy
            weight = room[1:].view(33, 96).copy_(values)
            return ggml.encode(layout("q8_0"), weight)[0]["data"].cpu()

    assert ggml.path("q8_0", torch.device("cuda")) == "cuda"
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(encode).result()
    assert torch.equal(found, torch.tensor(encoding.encode(layout("q8_0"), rows)["data"]))


def test_offsets_beyond_32_bits():
    if torch.cuda.mem_get_info(GPU)[0] < 16 << 30:
        pytest.skip("needs 16 GB free on the GPU")
    last = torch.tensor(sample_weight("normal", 1, 4096)).half()
    weight = torch.zeros((1 << 20) + 1, 4096, dtype=torch.float16, device=GPU)
    weight[-1:] = last.to(GPU)
    found = ggml.encode(layout("q8_0"), weight)[0]["data"][-1:].cpu()
    del weight
    torch.cuda.empty_cache()
    assert torch.equal(found, torch.tensor(encoding.encode(layout("q8_0"), last.float().numpy())["data"]))
