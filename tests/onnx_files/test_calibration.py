"""Static activations, and the samples that they are calibrated on."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnxruntime import quantization
from PIL import Image

from onnx_graphs import cnn, node, normal, run, save, stored, value, weight_in
from qbench import QbenchError
from qbench.onnx import quantize

OUT = "model_quantized.onnx"
DATA = normal(24, 3, 16, 16, seed=7)


def input_range(name="x"):
    scale, zero = (float(numpy_helper.to_array(stored(OUT)[f"{name}_{part}"])) for part in ("scale", "zero_point"))
    return -zero * scale, (255 - zero) * scale


def error(path, optimize=True):
    expected = run("m.onnx", x=DATA)
    return np.linalg.norm(run(path, optimize, x=DATA) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("options", [{}, {"per_channel": True}, {"symmetric": True}], ids=str)
def test_convolutions_and_what_lies_between_them_run_on_integers(options):
    result = quantize(cnn("m.onnx"), calibrate=DATA, **options)
    onnx.checker.check_model(OUT, full_check=True)
    run(OUT, True, "optimized.onnx", x=DATA)
    operators = Counter(one.op_type for one in onnx.load("optimized.onnx").graph.node)
    assert (operators["QLinearConv"], operators["QLinearAdd"], operators["Conv"]) == (2, 1, 0)
    assert operators["QuantizeLinear"] == 1
    assert stored(OUT)["block.bias"].data_type == TensorProto.FLOAT
    assert max(error(OUT), error(OUT, optimize=False)) < 0.02
    assert sum(bool(one["activations"]) for one in result["tensors"]) == 3


def test_ranges_and_error_are_those_of_onnx_runtimes_own_quantizer():
    class Reader(quantization.CalibrationDataReader):
        samples = iter(DATA[:, None])

        def get_next(self):
            return next(({"x": one} for one in self.samples), None)

    quantize(cnn("m.onnx"), calibrate=DATA, per_channel=True)
    quantization.quantize_static(
        "m.onnx", "peer.onnx", Reader(), per_channel=True, activation_type=quantization.QuantType.QUInt8
    )
    ours, theirs = stored(OUT), stored("peer.onnx")
    for name in ("x_scale", "x_zero_point", "b_scale", "d_scale", "d_zero_point", "f_scale"):
        assert numpy_helper.to_array(ours[name]) == pytest.approx(numpy_helper.to_array(theirs[name]), rel=1e-5)
    assert error(OUT, optimize=False) < 1.1 * error("peer.onnx", optimize=False)


@pytest.mark.parametrize("method", ["percentile:percent=99.9", "entropy", "smoothed", "MSE"])
def test_a_method_cuts_an_outlier_that_minmax_keeps(method):
    data = normal(200, 3, 16, 16)
    data[0, 0, 0, 0] = 40
    quantize(cnn("m.onnx"), calibrate=data)
    assert input_range()[1] == pytest.approx(40, abs=0.2)
    quantize("m.onnx", calibrate=data, method=method)
    assert 2 < input_range()[1] < 39.5


def test_a_dead_channels_bias_does_not_overflow():
    weight = normal(32, 32, 3, 3) / 17
    weight[0], weight[1] = 0, weight[1] * 1e-12
    quantize(
        cnn("m.onnx", weights={"block.weight": weight, "block.bias": np.full(32, 2, np.float32)}),
        calibrate=DATA,
        per_channel=True,
    )
    assert error(OUT) < 0.02


def test_padding_stays_out_of_a_range_and_the_residual_stays_float():
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("Add", ["a", "x"], ["y"])]
    inputs = [value("x", ("n", 6, 32)), value("attention_mask", ("n", 6), TensorProto.INT64)]
    x, mask = normal(4, 6, 32).clip(-1, 1), np.ones((4, 6), np.int32)
    x[:, 4:], mask[:, 4:] = 1000, 0
    np.savez("data.npz", x=x, attention_mask=mask, labels=np.arange(4))
    result = quantize(save("m.onnx", nodes, {"w": normal(32, 32)}, inputs), calibrate="data.npz")
    assert input_range() == pytest.approx((-1, 1), abs=0.01)
    assert onnx.load(OUT).graph.node[-1].input == ["a", "x"]
    assert result["check"]["optimizer_off"]["y"]["relative_error"] < 0.02


def test_images_are_found_in_any_case_and_mode_and_normalized():
    Path("pictures/inner").mkdir(parents=True)
    Image.new("RGBA", (40, 30), (255, 255, 255, 255)).save("pictures/inner/white.PNG")
    Image.new("L", (9, 50), 0).save("pictures/black.jpeg")
    Path("pictures/._black.jpeg").write_text("left by a Mac")
    Path("pictures/labels.txt").write_text("a, b")
    result = quantize(cnn("m.onnx"), calibrate="pictures")
    assert input_range() == pytest.approx((-0.485 / 0.229, (1 - 0.406) / 0.225), abs=0.02)
    assert "the 2 images" in result["notices"][-1]
    quantize("m.onnx", calibrate="pictures", image_mean=0, image_std=0.5)
    assert input_range() == pytest.approx((0, 2))
    Path("pictures/cut.png").write_bytes(Path("pictures/inner/white.PNG").read_bytes()[:40])
    with pytest.raises(QbenchError, match=r"cut\.png: cannot read the image"):
        quantize("m.onnx", calibrate="pictures")


def test_the_figures_come_from_samples_that_did_not_calibrate_and_the_file_from_all():
    data = DATA[:8].copy()
    data[6] = data[2] * 30  # held out, and far beyond the others' range
    data[0] = data[2]  # a copy of a held-out sample
    check = quantize(cnn("m.onnx"), calibrate=data)["check"]
    assert input_range()[1] == pytest.approx(data.max(), rel=0.01)
    apart = quantize("m.onnx", "apart.onnx", calibrate=data[[1, 3, 4, 5, 7]], inputs=data[[2, 6]])["check"]
    assert (check["inputs"], check["optimizer_on"]) == ("held-out calibration data", apart["optimizer_on"])
    assert check["optimizer_on"]["y"]["relative_error"] > 0.5


@pytest.mark.parametrize("data", [DATA[:1], DATA[[0] * 5]], ids=["one", "copies"])
def test_with_no_sample_to_spare_the_figures_come_from_random_inputs(data):
    assert quantize(cnn("m.onnx"), calibrate=data)["check"]["inputs"] == "random inputs"


def test_a_fixed_batch_is_filled():
    result = quantize(cnn("m.onnx", shape=(5, 3, 16, 16)), calibrate=DATA.astype(np.float64))
    assert result["check"]["runs"] == 1  # a quarter of the four batches
    assert "the last 4 of the samples" in result["notices"][-1]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (
            DATA.transpose(0, 2, 3, 1),
            r"takes float32 \[n, 3, 16, 16\], and the samples have the shape \[24, 16, 16, 3\]",
        ),
        (DATA.astype(np.uint8), "the samples are uint8"),
        (DATA[:0], "too few samples"),
        (DATA * np.float32("nan"), "sample 0 .* holds NaN"),
        (np.array([{}], object), "not a whole .npy"),
    ],
    ids=["channels last", "bytes", "empty", "nan", "pickle"],
)
def test_samples_that_do_not_fit_are_refused(data, words):
    np.save("data.npy", data)
    with pytest.raises(QbenchError, match=rf"data\.npy: .*{words}"):
        quantize(cnn("m.onnx"), calibrate="data.npy")
    assert not Path(OUT).exists()


def test_no_two_neighbouring_weights_can_saturate_a_16_bit_sum():
    """On a CPU without VNNI, the integer kernels then give what the graph says."""
    level = {"block.weight": np.abs(normal(32, 32, 3, 3, seed=2)) / 100 + 0.05}
    quantize(cnn("m.onnx", weights=level), calibrate=DATA, per_channel=True)
    codes = numpy_helper.to_array(stored(OUT)["block.weight_quantized"]).astype(int)
    assert 120 < np.abs(codes[:, ::2] + codes[:, 1::2]).max() <= 128
    assert error(OUT) < 1.2 * error(OUT, optimize=False) < 0.02


@pytest.mark.parametrize("options", [{}, {"per_channel": True}], ids=str)
def test_rounding_errors_cancel_in_each_kernel_and_channel(options):
    quantize(cnn("m.onnx"), calibrate=DATA, **options)
    scales = numpy_helper.to_array(stored(OUT)["block.weight_scale"]).reshape(-1, 1, 1, 1)
    errors = (weight_in(OUT, "block.weight") - normal(32, 32, 3, 3, seed=2) / 17) / scales
    assert np.abs(errors).max() < 1
    assert np.abs(errors.sum((2, 3))).max() < 1
    assert np.abs(errors.sum((1, 2, 3))).mean() < 0.4  # to nearest, about 4
