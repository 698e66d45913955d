import ctypes
import mmap
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from packed_planes import CPU_LAYOUTS, assert_same_bits, bound, expected_weights, layout_id, random_bytes, random_planes
from qbench_kernels import core
from qbench_kernels.decoding import bind, decode
from qbench_kernels.encoding import encode
from qbench_kernels.errors import QbenchError
from qbench_kernels.ggml import codebooks
from qbench_kernels.layouts import layout

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def run_python(code, **env):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | env, capture_output=True, text=True)


@pytest.mark.parametrize("cap", core.ISAS)
def test_the_environment_caps_the_instruction_set(compiled, cap):
    expected = cap if cap in core.supported_isas() else core.supported_isas()[-1]
    done = run_python("from qbench_kernels import core; print(core.describe())", QBENCH_ISA=cap)
    assert done.stdout.strip() == expected


def test_an_unknown_instruction_set_is_an_error():
    done = run_python("from qbench_kernels import core; core.describe()", QBENCH_ISA="avx3")
    assert 'QbenchError: QBENCH_ISA: unknown instruction set "avx3"' in done.stderr


def test_a_missing_core_is_reported():
    code = "import sys; sys.modules['qbench_kernels._core'] = None; from qbench_kernels import core"
    assert run_python(code + "; print(core.describe())").stdout.strip() == "torch reference (no compiled core)"


@linux_only
def test_loading_the_core_starts_no_thread_and_imports_no_torch(compiled):
    code = """
import os, sys
from qbench_kernels import core, decoding
before = len(os.listdir("/proc/self/task"))
core.describe()
print(len(os.listdir("/proc/self/task")) - before, "torch" in sys.modules)
"""
    assert run_python(code).stdout.split() == ["0", "False"]


@linux_only
def test_the_core_follows_torchs_thread_count(compiled, set_threads):
    for threads in (1, 3):
        set_threads(threads)
        assert compiled.max_threads() == threads


@linux_only
def test_a_worker_sets_its_own_thread_count(compiled):
    before = compiled.max_threads()
    with ThreadPoolExecutor(1, initializer=core.set_threads, initargs=(before + 3,)) as pool:
        assert pool.submit(compiled.max_threads).result() == before + 3
    assert compiled.max_threads() == before
    with pytest.raises(QbenchError, match="1 or more"):
        core.set_threads(0)


def test_python_runs_while_another_thread_encodes(compiled):
    weight, order = np.ones((4096, 1024), np.float32), []
    encode(layout("iq4_xs"), weight[:1])  # Reading the codebook would let go of the GIL too.

    def work():
        encode(layout("iq4_xs"), weight)
        order.append("encoded")

    # With no forced switch, `start` returns only once the worker gives up the GIL.
    interval, worker = sys.getswitchinterval(), threading.Thread(target=work)
    sys.setswitchinterval(100)
    try:
        worker.start()
        order.append("started")
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert order == ["started", "encoded"]


def test_only_the_iq_types_need_the_gguf_package(compiled):
    code = """
import sys, numpy
sys.modules["gguf"] = None
from qbench_kernels import decoding, encoding, layouts
for kind in ("q4_k", "tq1_0", "ggml_mxfp4", "bf16", "iq4_xs"):
    spec = layouts.layout(kind)
    decoding.decode(spec, encoding.encode(spec, numpy.ones((1, 256), "f4")), 256)
    print(kind)
"""
    done = run_python(code)
    assert done.stdout.split() == ["q4_k", "tq1_0", "ggml_mxfp4", "bf16"]
    assert "QbenchError: the IQ types take their codebooks from the gguf package" in done.stderr


def test_the_bindings_check_codebooks_themselves(compiled):
    points, signs = codebooks.grid("iq2_xxs").view(np.int8), codebooks.signs()
    for kind, wrong in [("iq2_xs", points), ("q4_k", points), ("iq2_xxs", np.resize(np.int8(range(5)), (256, 8)))]:
        with pytest.raises(ValueError, match=r"does not match|too many"):
            compiled.Codebook(kind, wrong, signs)
    for codebook in (None, compiled.Codebook("iq2_xxs", points, signs)):
        with pytest.raises(ValueError, match="codebook is missing"):
            compiled.Weight("iq2_s", 256, 256, np.zeros((1, 82), np.uint8), codebook=codebook)
    with pytest.raises(ValueError, match="no encoder"):
        compiled.encode("iq4_nl", 32, 0, np.ones((1, 32), np.float32), None, np.zeros((1, 18), np.uint8))


@pytest.mark.parametrize(
    ("kind", "group", "cols", "message"),
    [
        ("q9", None, 32, "unknown layout"),
        ("int4", 3, 6, "positive even"),
        ("mx4", 0, 32, "positive even"),
        ("mx4", 1 << 40, 33, "would be padded"),
        ("q4_0", 64, 64, "always 32"),
        ("q4_k", None, 576, "whole number of blocks"),
    ],
)
def test_impossible_layouts_are_refused(kind, group, cols, message):
    with pytest.raises(QbenchError, match=message):
        layout(kind, group).plane_bytes(cols)


def test_wrong_planes_are_refused_by_name():
    planes = random_bytes(layout("int8"), 4, 8)
    for scales in (planes["scales"][:3], planes["scales"].view(np.int8), planes["scales"].ravel()):
        with pytest.raises(QbenchError, match='plane "scales"'):
            decode(layout("int8"), planes | {"scales": scales}, 8)
    with pytest.raises(QbenchError, match="got the planes"):
        decode(layout("int8"), {"data": planes["data"]}, 8)


@pytest.mark.parametrize("spec", CPU_LAYOUTS, ids=layout_id)
def test_the_bindings_check_every_plane_themselves(compiled, spec):
    cols = 4 * spec.block
    planes = random_bytes(spec, 3, cols, matrices=3)
    for name, plane in planes.items():
        for short in [plane[..., :-1]] + ([plane[:-1]] if len(planes) > 1 else []):
            with pytest.raises(ValueError, match="plane"):
                bind(spec, planes | {name: short}, cols)
    if len(planes) > 1:
        with pytest.raises(ValueError, match="missing"):
            bind(spec, {"data": planes["data"]}, cols)


def test_a_shared_plane_must_have_a_band_for_every_row(compiled):
    spec = layout("fp8_block")
    planes = random_bytes(spec, 258, 130, matrices=2)
    for scales in (planes["scales"][:, :1], planes["scales"][:1], planes["scales"][:0], np.zeros((4, 1, 8), np.uint8)):
        with pytest.raises(QbenchError, match='plane "scales"'):
            decode(spec, planes | {"scales": scales}, 130)
        with pytest.raises(ValueError, match="rows share"):
            bind(spec, planes | {"scales": scales}, 130)


def test_the_bindings_check_every_argument_themselves(compiled):
    handle = bind(layout("int8"), random_bytes(layout("int8"), 4, 8), 8)

    def floats(*shape):
        return np.zeros(shape, np.float32)

    for out, x, bias in [((2, 4), (2, 7), 4), ((1, 4), (2, 8), 4), ((2, 3), (2, 8), 4), ((2, 4), (2, 8), 3)]:
        with pytest.raises(ValueError, match="does not match"):
            handle.linear(floats(*out), floats(*x), floats(bias))
    for out, indices in [((3, 8), None), ((4, 7), None), ((1, 8), np.int64([0, 1]))]:
        with pytest.raises(ValueError, match="does not match"):
            handle.decode(floats(*out), indices)
    for index in (-1, 4):
        with pytest.raises(IndexError):
            handle.decode(floats(1, 8), np.int64([index]))
    read_only = floats(4, 8)
    read_only.flags.writeable = False
    for out in (floats(4, 16)[:, ::2], np.zeros((4, 8)), np.zeros((4, 8), np.int32), read_only):
        with pytest.raises(TypeError):
            handle.decode(out)


def before_a_guard_page(array):
    """A copy that ends where unreadable memory starts, so that a step past its end crashes."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    guarded = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    guarded[...] = array
    return guarded


@pytest.mark.parametrize("backend", core.ISAS, indirect=True)
@pytest.mark.parametrize("spec", CPU_LAYOUTS, ids=layout_id)
@pytest.mark.parametrize("blocks", [3, 8, 11])
def test_no_kernel_steps_past_a_buffer(backend, spec, blocks):
    # With 11 blocks, a row that can be ragged is.
    rows, cols = 7, blocks * spec.block - (spec.pads and blocks == 11)
    planes = random_planes(spec, rows, cols)
    expected = expected_weights(spec, planes, cols)
    handle = bind(spec, {name: before_a_guard_page(plane) for name, plane in planes.items()}, cols)
    decoded = before_a_guard_page(np.zeros_like(expected))
    handle.decode(decoded)
    assert_same_bits(decoded, expected)
    for bfloat in (False, True):
        handle.decode_halves(before_a_guard_page(np.zeros((rows, cols), np.uint16)), bfloat)
    for tokens in (1, 3, 31):
        out, x, bias = (before_a_guard_page(np.ones(s, np.float32)) for s in [(tokens, rows), (tokens, cols), rows])
        handle.linear(out, x, bias)
        np.testing.assert_allclose(out, x @ expected.T + 1, atol=1e-5 * np.abs(expected).sum() + 1e-6)


@pytest.mark.parametrize("backend", core.ISAS, indirect=True)
@pytest.mark.parametrize("cols", [1, 7, 31, 32, 33, 64, 65, 96, 100])
def test_no_integer_kernel_steps_past_a_buffer(backend, compiled, cols):
    x, out = (before_a_guard_page(np.ones(shape, np.float32)) for shape in [(7, cols), (7, 7)])
    for spec in [layout(f"uint{bits}_channel") for bits in range(2, 9)] + [layout("int8")]:
        planes = {name: before_a_guard_page(plane) for name, plane in random_planes(spec, 7, cols).items()}
        expected, handle = expected_weights(spec, planes, cols), bind(spec, planes, cols)
        (handle.linear_w8a8 if spec.kind == "int8" else handle.linear)(out, x)
        np.testing.assert_allclose(out, x @ expected.T, atol=1e-5 * np.abs(expected).sum())
        if spec.kind != "int8":
            assert compiled.encode_integers(spec.integers.arguments, x, 0, 0, **planes)
            np.testing.assert_allclose(decode(spec, planes, cols), x, rtol=1e-6)


def test_the_bindings_refuse_integers_that_they_cannot_read(compiled):
    planes, x = random_bytes(layout("int3_group", 8), 2, 16), np.ones((2, 16), np.float32)
    for form in [
        (1, True, 1, 8),
        (9, True, 1, 8),
        (3, True, 1, 5),
        (3, True, -1, 8),
        (3, False, 1, 8),
        (4, True, 1, 8),
    ]:
        with pytest.raises(ValueError, match=r"integers|plane"):
            compiled.Weight(form, 16, **planes)
        with pytest.raises(ValueError, match=r"integers|plane"):
            compiled.encode_integers(form, x, 0, 0, **planes)
    with pytest.raises(ValueError, match="not int8"):
        compiled.Weight((3, True, 1, 8), 16, **planes).linear_w8a8(np.ones((2, 2), np.float32), x)


def test_offsets_beyond_two_gigabytes(compiled):
    # Pages that are never written take no memory.
    rows, cols = (1 << 19) + 1, 4096
    planes = {"data": np.zeros((rows, cols), np.uint8), "scales": np.ones((rows, 1), np.float32).view(np.uint8)}
    planes["data"][-1] = 3
    weight = bound(layout("int8"), planes, cols)
    assert (weight.decode_rows(torch.tensor([rows - 1])) == 3).all()
    out = weight.linear(torch.ones(cols))
    assert (out[-1], out.count_nonzero()) == (3 * cols, 1)
