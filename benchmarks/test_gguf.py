"""`qbench gguf quantize` beside llama-quantize: whole processes, on the same threads and a file of 424M parameters.

Choose cases by id: `-k "Q4_K_M or COPY"`, `-k cheap`, `-k imatrix`, `-k memory`. llama-quantize takes minutes for each
IQ mix.
"""

import filecmp
import math
import os
import shutil
import statistics
import subprocess
import time

import pytest

from gguf_process import COMMAND, llama_shapes, peak_memory, write_large_gguf
from llama_cpp_reference import llama_quantize_path
from synthetic_gguf import write_imatrix

THREADS = "2"
SHAPES = llama_shapes(layers=12, width=1536, inner=4608, vocabulary=32_000)
START_UP_SECONDS = 0.5

# mix: how many times faster it is meant to be
SEARCHING = {"Q4_K_M": 5, "Q5_K_M": 5, "Q2_K": 5, "Q6_K": 2, "IQ4_XS": 3, "IQ3_S": 2, "IQ3_M": 2}
WITH_IMATRIX = {"Q4_K_M": 5, "Q2_K": 5, "IQ4_XS": 3} | dict.fromkeys(
    ["IQ3_XS", "IQ3_XXS", "IQ2_M", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"], 2
)
CHEAP = ["COPY", "F16", "BF16", "F32", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "Q3_K_M", "TQ1_0", "TQ2_0", "MXFP4_MOE"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    assert sum(map(math.prod, SHAPES.values())) >= 400e6
    write_large_gguf(folder / "large.gguf", SHAPES, tokens=150_000)
    write_large_gguf(folder / "tiny.gguf", llama_shapes(1, 256, 256, 16))
    write_imatrix(folder / "imatrix.gguf", SHAPES)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def race(against_peer, benchmark, folder):
    def run(source, mix, *options, rounds, **notes):
        seconds = {"ours": [], "theirs": []}

        def quantize(who, *program):
            # A dry run is warm-up enough. Each output has a new name, since replacing one costs more than COPY does.
            warming = ["--dry-run"] if not seconds[who] and not benchmark.disabled else []
            words = [*warming, *options, folder / source, folder / f"{who}-{len(seconds[who])}.out", mix, THREADS]
            start = time.perf_counter()
            subprocess.run([*program, *words], capture_output=True, check=True)
            seconds[who].append(time.perf_counter() - start)

        os.sync()
        try:
            against_peer(
                lambda: quantize("ours", *COMMAND, "quantize"),
                lambda: quantize("theirs", llama_quantize_path()),
                "llama-quantize",
                rounds=rounds,
                seconds=lambda own: own,
                **{"seconds behind": lambda own: own - statistics.median(seconds["theirs"][1:])},
                **notes,
            )
            assert filecmp.cmp(max(folder.glob("ours-*.out")), max(folder.glob("theirs-*.out")), shallow=False)
        finally:
            for output in folder.glob("*.out"):
                output.unlink()

    return run


@pytest.mark.parametrize("mix", SEARCHING)
def test_quantize(race, mix):
    race("large.gguf", mix, rounds=1, target=SEARCHING[mix])


@pytest.mark.parametrize("mix", WITH_IMATRIX)
def test_quantize_with_imatrix(race, folder, mix):
    race("large.gguf", mix, "--imatrix", folder / "imatrix.gguf", rounds=1, target=WITH_IMATRIX[mix])


@pytest.mark.parametrize("mix", CHEAP)
def test_quantize_cheap(race, mix):
    race("large.gguf", mix, rounds=1 if mix == "F32" else 3, allowed=START_UP_SECONDS)


@pytest.mark.parametrize("mix", ["Q8_0", "IQ4_NL"])
def test_start_up(race, mix):
    race("tiny.gguf", mix, rounds=9, allowed=START_UP_SECONDS)


@pytest.mark.parametrize("mix", ["Q4_K_M", "F32"])
def test_memory(folder, mix, record_property, capsys):
    budget, size = 64 << 20, (folder / "large.gguf").stat().st_size
    options = ["--mem", str(budget), "--imatrix", folder / "imatrix.gguf"]
    peak = peak_memory("quantize", *options, folder / "large.gguf", folder / "memory.out", mix, THREADS)
    (folder / "memory.out").unlink()
    record_property("peak_memory_bytes", peak)
    with capsys.disabled():
        print(f"\n{mix}: a peak of {peak / 1e6:.0f} MB, with --mem 64M on a file of {size / 1e6:.0f} MB")
    assert size >= 10 * budget
    assert peak < budget + 300e6
