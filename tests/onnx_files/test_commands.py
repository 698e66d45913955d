"""The three commands, as a user types them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnxruntime import quantization

from onnx_graphs import cnn, node, normal, run, save, weight_in
from qbench.onnx import benchmark, info, quantize


def test_quantize_prints_what_it_did_and_skipped(cli):
    done = cli("onnx", "quantize", cnn("m.onnx"), "-b", "4", "--block-size", "32", "--layer-bits", "fc.weight=8")
    assert done.code == 0
    for words in ("m.onnx -> model_quantized.onnx", "x smaller", "99.3% of parameters", "MSE", "17 -> 21"):
        assert words in done.output
    assert "skipped: a bias, a norm or a constant (74 parameters): stem.bias, block.bias and fc.bias" in done.output
    assert "y, optimizer on" in done.output


def test_the_reported_error_is_what_a_user_measures(cli):
    np.save("x.npy", x := normal(9, 3, 16, 16))
    done = cli("onnx", "quantize", cnn("m.onnx"), "-o", "q.onnx", "-b", "4", "--inputs", "x.npy", "--format", "JSON")
    figures, expected, found = (
        json.loads(done.output)["check"]["optimizer_off"]["y"],
        run("m.onnx", x=x),
        run("q.onnx", x=x),
    )
    assert figures["max_abs_error"] == pytest.approx(np.abs(found - expected).max(), rel=1e-3)
    assert figures["relative_error"] == pytest.approx(
        np.linalg.norm(found - expected) / np.linalg.norm(expected), rel=1e-3
    )
    assert figures["top1_agreement"] == np.mean(found.argmax(1) == expected.argmax(1))


@pytest.mark.parametrize(("options", "name"), [([], "model_quantized.onnx"), (["-o", "."], "net_quantized.onnx")])
def test_another_models_output_is_never_replaced_unasked(cli, monkeypatch, options, name):
    for seed, folder in enumerate("ab"):
        Path(folder).mkdir()
        save(f"{folder}/net.onnx", [node("MatMul", ["x", "w"], ["y"])], {"w": normal(32, 32, seed=seed)}, (1, 32))
    assert cli("onnx", "quantize", "a/net.onnx", *options).code == 0
    assert cli("onnx", "quantize", "a/net.onnx", "-b", "4", *options).code == 0
    first, refused = Path(name).read_bytes(), cli("onnx", "quantize", "b/net.onnx", *options)
    assert (refused.code, name in refused.output, Path(name).read_bytes()) == (4, True, first)
    monkeypatch.setenv("QBENCH_CACHE", "an empty cache")
    assert cli("onnx", "quantize", "b/net.onnx", *options).code == 4
    assert cli("onnx", "quantize", "a/net.onnx", "-b", "4", *options).code == 0
    assert cli("onnx", "quantize", "b/net.onnx", "-o", name).code == 0
    assert Path(name).read_bytes() != first


def test_several_models_go_to_a_folder_and_a_bad_one_stops_no_other(cli):
    Path("bad.onnx").write_text("no")
    done = cli("onnx", "quantize", cnn("a.onnx"), "bad.onnx", cnn("b.onnx"), "-o", "out")
    assert done.code == 4
    assert "error: bad.onnx" in done.output
    assert sorted(file.name for file in Path("out").iterdir()) == ["a_quantized.onnx", "b_quantized.onnx"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("-b 6", "Give 8 or 4"),
        ("--per-channel --block-size 32", "Keep one"),
        ("--block-size 0", "at least 2"),
        ("--layer-bits fc.weight", "NAME=8"),
        ("--method mse", "Give --calibrate"),
        ("--calibrate gone.npy", "cannot read the file"),
        ("--calibrate . --method mes", 'Did you mean "mse"'),
        ("--image-mean 0.5", "a folder of images only"),
        ("--calibrate . --image-std a,b", "are numbers"),
        ("m.onnx", "two of the models"),
        ("other.onnx -o one.onnx", "Name a folder"),
        ("m_quantized.onnx", "would overwrite the input"),
        ("-o gone/out.onnx", "does not exist"),
    ],
)
def test_a_mistake_is_one_message(cli, arguments, words):
    cnn("m_quantized.onnx")
    done = cli("onnx", "quantize", cnn("m.onnx"), *arguments.split())
    assert (done.code, done.output.count("\n")) == (4, 1)
    assert words in done.output


def test_info(cli):
    quantize(cnn("m.onnx"), "q.onnx", bits=4)
    found = json.loads(cli("onnx", "info", "q.onnx", "--format", "json").output)
    assert found == info("q.onnx")
    assert found["inputs"] == [{"name": "x", "type": "float32", "shape": ["n", 3, 16, 16]}]
    assert (found["opset"], found["operators"]["Conv"], found["operators"]["DequantizeLinear"]) == (21, 2, 3)
    assert found["parameters"]["uint4"] == {"tensors": 6, "elements": 10400 + 3, "bytes": 5200 + 3}
    assert "uint4" in cli("onnx", "info", "q.onnx").output


def test_names_stay_text(cli):
    name = "\x1b[31m[bold]w\nerror"
    save(
        "m.onnx",
        [node("MatMul", ["x", "w"], ["a"]), node("Add", ["a", name], [name + "y"])],
        {"w": normal(8, 8), name: normal(8)},
        (1, 8),
        outputs=[name + "y"],
    )
    for command in ("quantize", "info"):
        assert "\\x1b[31m[bold]w\\nerror" in cli("onnx", command, "m.onnx").output


@pytest.mark.slow
def test_benchmark_sees_a_slower_and_larger_model(cli):
    def chain(path, length):
        names = ["x", *map(str, range(length - 1)), "y"]
        nodes = [node("MatMul", [names[index], f"w{index}"], [names[index + 1]]) for index in range(length)]
        return save(
            path, nodes, {f"w{index}": normal(1024, 1024, seed=index) / 32 for index in range(length)}, (2, 1024)
        )

    found = json.loads(
        cli("onnx", "benchmark", chain("a.onnx", 1), chain("b.onnx", 9), "--rounds", 4, "--format", "json").output
    )
    first, second = found["original"], found["quantized"]
    assert found["speedup"]["value"] == pytest.approx(first["latency_ms"]["value"] / second["latency_ms"]["value"])
    for figure in (found["speedup"], first["latency_ms"], first["peak_memory_bytes"], found["outputs"]["y"]["cosine"]):
        assert figure["low"] <= figure["value"] <= figure["high"]
    assert second["peak_memory_bytes"]["value"] - first["peak_memory_bytes"]["value"] > 0.9 * (32 << 20)
    assert abs(found["outputs"]["y"]["cosine"]["value"]) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("maker", ["qbench", "dynamic"])
def test_benchmark_finds_each_tensors_error(cli, maker, monkeypatch):
    monkeypatch.setattr("qbench.onnx._figures._PROCESSES", 1)
    monkeypatch.setattr("qbench.onnx._figures._ROUND_SECONDS", 0.001)
    weight = normal(32, 48)
    save(
        "m.onnx",
        [node("MatMul", ["x", "w"], ["a"]), node("Add", ["a", "b"], ["y"])],
        {"w": weight, "b": normal(48)},
        (1, 32),
    )
    if maker == "qbench":
        quantize("m.onnx", "q.onnx", per_channel=True, symmetric=True)
    else:
        quantization.quantize_dynamic("m.onnx", "q.onnx", per_channel=True)
    quantize("m.onnx", "same.onnx", per_channel=True, symmetric=True)
    rows = {one["name"]: one for one in benchmark("m.onnx", "q.onnx", rounds=4)["tensors"]}
    assert rows["w"]["mse"] == pytest.approx(np.mean((weight_in("same.onnx", "w") - weight) ** 2), rel=1e-3)
    assert (rows["w"]["stored_as"], rows["b"]["mse"]) == ("int8", 0)
    assert "Unchanged: 1 tensor." in cli("onnx", "benchmark", "m.onnx", "q.onnx", "--rounds", 4).output


@pytest.mark.slow
def test_no_command_imports_torch():
    np.save("x.npy", normal(2, 3, 16, 16))
    script = f"""
import sys, qbench
import qbench.onnx._figures
from qbench.cli.app import invoke
qbench.onnx._figures._PROCESSES, qbench.onnx._figures._ROUND_SECONDS = 1, 0.001
assert invoke(["onnx", "quantize", "{cnn("m.onnx")}", "--calibrate", "x.npy", "--method", "mse"]) == 0
assert invoke(["onnx", "benchmark", "m.onnx", "model_quantized.onnx", "--rounds", "4"]) == 0
assert qbench.onnx.info("m.onnx")["nodes"] == 9
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
