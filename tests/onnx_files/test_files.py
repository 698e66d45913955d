"""Side files, and outputs that appear whole and proved, or not at all."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from onnx_graphs import cnn, node, normal, run, save
from qbench import QbenchError
from qbench.onnx import info, quantize
from qbench_quantizers.onnx.graph import files
from qbench_quantizers.onnx.quantizing import storing

EXTERNAL = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}


@pytest.fixture
def external():
    Path("in").mkdir()
    return Path(cnn("in/m.onnx", **EXTERNAL))


def repoint(path, **place):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = place.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


def test_sizes_include_side_files_and_saving_twice_gives_the_same(external, monkeypatch):
    monkeypatch.setattr(files, "ONE_FILE_BYTES", 1000)
    first, second = (quantize(external, "out.onnx", bits=4, block_size=32) for _ in range(2))
    assert first == second
    assert first["input"]["bytes"] == sum(file.stat().st_size for file in external.parent.iterdir())
    assert first["output"]["side_files"] == ["out.onnx.data"]
    assert first["output"]["bytes"] == sum(file.stat().st_size for file in Path().glob("out.*"))
    monkeypatch.setattr(files, "ONE_FILE_BYTES", 1 << 30)
    quantize(cnn("inline.onnx"), "whole.onnx", bits=4, block_size=32)
    x = normal(1, 3, 16, 16)
    np.testing.assert_array_equal(run("out.onnx", x=x), run("whole.onnx", x=x))


@pytest.mark.slow
def test_a_model_of_over_2_gb_has_its_opset_converted():
    """The side file is sparse, and only its last weight holds anything."""
    side, count = 4096, 33
    names = ["x", *(f"a{index}" for index in range(count - 1)), "y"]
    nodes = [node("MatMul", ["x", f"w{index}"], [f"b{index}"]) for index in range(count)]
    nodes += [node("Add", [names[index], f"b{index}"], [names[index + 1]]) for index in range(count)]
    model = onnx.load(save("m.onnx", nodes, {}, (1, side), opset=11))
    with Path("weights.bin").open("wb") as file:
        file.seek((count - 1) * side * side * 4)
        file.write(normal(side, side).tobytes())
    for index in range(count):
        tensor = model.graph.initializer.add(name=f"w{index}", dims=[side, side], data_type=1, data_location=1)
        tensor.external_data.add(key="location", value="weights.bin")
        tensor.external_data.add(key="offset", value=str(index * side * side * 4))
    Path("m.onnx").write_bytes(model.SerializeToString())
    result = quantize("m.onnx", per_channel=True, exclude=[f"w{index}" for index in range(count - 1)])
    for file in ("weights.bin", "model_quantized.onnx.data"):
        Path(file).unlink()
    assert result["input"]["bytes"] > result["output"]["bytes"] > 2**31
    assert 0.001 < result["check"]["optimizer_off"]["y"]["relative_error"] < 0.02


@pytest.mark.parametrize("location", ["../secret.bin", "sub/../../secret.bin", "..\\secret.bin", "absolute", "link"])
def test_a_side_file_outside_the_folder_is_refused(external, location):
    secret = Path("secret.bin").absolute()
    secret.write_bytes(bytes(1 << 16))
    (external.parent / "link").symlink_to(secret)
    repoint(external, location=str(secret) if location == "absolute" else location)
    for command in (quantize, info):
        with pytest.raises(QbenchError, match="outside the model's folder"):
            command(external)


def test_a_hub_cache_links_both_files_into_one_folder(external):
    Path("snapshot").mkdir()
    for file in external.parent.iterdir():
        Path("snapshot", file.name).symlink_to(file.absolute())
    assert quantize("snapshot/m.onnx")["compression"] > 2


@pytest.mark.parametrize(
    ("place", "words"),
    [
        ({"location": "gone.bin"}, "is missing"),
        ({"offset": "99999999"}, "lies outside"),
        ({"offset": "-4"}, "lies outside"),
        ({"length": "8"}, "do not fit its shape"),
        ({"offset": "x"}, "not a number"),
    ],
)
def test_a_damaged_side_file_is_named(external, place, words):
    repoint(external, **place)
    with pytest.raises(QbenchError, match=f'tensor "stem.weight": .*{words}'):
        quantize(external)


@pytest.mark.parametrize("content", [b"", b"hello", b"PK\x03\x04" + bytes(100), "cut"])
def test_what_is_no_model_is_refused(content):
    Path("bad.onnx").write_bytes(Path(cnn("m.onnx")).read_bytes()[:5000] if content == "cut" else content)
    with pytest.raises(QbenchError, match=r"bad\.onnx: this is not an ONNX model"):
        quantize("bad.onnx")


def test_no_input_is_overwritten(external):
    Path("link.onnx").symlink_to(external)
    np.save("data.npy", normal(2, 3, 16, 16))
    for out in (external, "link.onnx", "in/weights.bin", "data.npy"):
        with pytest.raises(QbenchError, match="would overwrite the input"):
            quantize(external, out, calibrate="data.npy")


@pytest.mark.parametrize("fault", ["does not run", "returns NaN", "fills the disk"])
def test_an_output_that_fails_leaves_the_older_one(monkeypatch, fault):
    real = storing._Replacement

    def faulty(model, names, weight, codes, compact):
        new = real(model, names, weight, codes, compact)
        tensors, nodes = new.stored, new.nodes
        if fault == "does not run":
            nodes[0].op_type = "Nonsense"
        elif fault == "returns NaN":
            tensors[1].CopyFrom(model.tensor_of(tensors[1].name, np.array(np.nan, np.float32)))
        return new

    def full(descriptor):
        raise OSError(28, os.strerror(28))

    Path("out.onnx").write_text("older")
    monkeypatch.setattr(storing, "_Replacement", faulty)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(QbenchError, match="Free some space" if "disk" in fault else "so it was not written"):
        quantize(cnn("m.onnx"), "out.onnx")
    assert Path("out.onnx").read_text() == "older"
    assert sorted(file.name for file in Path().iterdir()) == ["m.onnx", "out.onnx"]


def test_an_original_that_cannot_run_is_quantized_and_said_to_be_unchecked(cli):
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("Special", ["a"], ["y"], domain="own")]
    model = onnx.load(save("m.onnx", nodes[:1], {"w": normal(32, 32)}, (1, 32)))
    model.graph.node.append(nodes[1])
    model.opset_import.append(helper.make_opsetid("own", 1))
    onnx.save(model, "m.onnx")
    done = cli("onnx", "quantize", "m.onnx")
    assert done.code == 1
    assert "NOT CHECKED: ONNX Runtime cannot load the original" in done.output
    assert info("model_quantized.onnx")["operators"]["own.Special"] == 1
