"""How often a 20% speed gate is wrong, over whole `qbench run --no-cache` processes."""

import os
from collections import Counter

import pytest

from suite_files import language_model, save_checkpoint, start_cli, stored_cells, write_suite

RUNS = 20
SECTIONS = """
[speed]
prompt = 16
generate = 16

[[gates]]
metric = "decode_speedup"
max_regression = "20%"
"""

# Loaded by the fork server alone. Every forward pass of a quantized model then takes half as long again.
SLOWDOWN = """
import sys, time
if "qbench.workers.server" in sys.orig_argv:
    import qbench_quantizers.dispatch as packing
    quantize = packing.quantize

    def quantize_and_slow(model, *arguments, **options):
        plan, forward = quantize(model, *arguments, **options), model.forward

        def slow_forward(*inputs, **keywords):
            start = time.perf_counter()
            output = forward(*inputs, **keywords)
            until = start + 1.5 * (time.perf_counter() - start)
            while time.perf_counter() < until:
                pass
            return output

        slow_forward.__wrapped__ = forward
        model.forward = slow_forward
        return plan

    packing.quantize = quantize_and_slow
"""


@pytest.fixture(scope="module")
def gated_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speed-gates")
    # 30M parameters: the float weights are well beyond the cache, as a real model's are.
    model = language_model(hidden_size=768, intermediate_size=2560, num_hidden_layers=4, initializer_range=0.02)
    save_checkpoint(folder / "tiny", model)
    suite = write_suite(folder, SECTIONS)

    def run(out, *arguments, **environment):
        environment["QBENCH_CACHE"] = str(folder / "cache")
        with start_cli("run", suite, "--no-cache", "--out", folder / out, *arguments, **environment) as process:
            output = process.communicate()[0]
        assert process.returncode in (0, 1), output
        return stored_cells(folder / out)["tiny::int8"]

    run("main", "--first-baseline")
    return lambda **environment: run("change", "--baseline", folder / "main", **environment)


@pytest.mark.parametrize("planted", [False, True], ids=["unchanged", "planted-slowdown"])
def test_speed_gate(benchmark, gated_run, tmp_path, capsys, planted):
    environment, cells = {}, []
    if planted:
        (tmp_path / "sitecustomize.py").write_text(SLOWDOWN)
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    benchmark.pedantic(lambda: cells.append(gated_run(**environment)), rounds=RUNS)
    regressions = sorted(cell["gates"][0]["observed"]["value"] for cell in cells)
    benchmark.extra_info.update(
        verdicts=dict(Counter(cell["status"] for cell in cells)),
        rounds=dict(Counter(cell["protocol"]["speed"]["rounds"] for cell in cells)),
        regression=f"{regressions[0]:.1%} to {regressions[-1]:.1%}",
    )
    with capsys.disabled():
        print(f"\n{'planted slowdown' if planted else 'unchanged'}: {benchmark.extra_info}")
