"""`qbench onnx quantize` on ResNet-18 and all-MiniLM-L6-v2, beside ONNX Runtime's own quantizer."""

import itertools
import statistics
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pandas as pd
import pytest
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from transformers import AutoTokenizer

import qbench.onnx
from qbench_quantizers.onnx.running.sessions import Session
from real_tasks import data_folder
from resnet18 import export_resnet18, sample_images

pytestmark = pytest.mark.hub

MIB, CALIBRATION_IMAGES = 1 << 20, 64


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    return export_resnet18(tmp_path_factory.mktemp("onnx") / "resnet18.onnx")


@pytest.fixture(scope="module")
def images():
    return sample_images(data_folder())


@pytest.fixture
def show(capsys):
    def printed(words):
        with capsys.disabled():
            print(f"\n{words}", flush=True)

    return printed


def logits(path, pixels, optimize=True):
    session = Session(path, optimize=optimize)
    return np.concatenate([session.run({"pixel_values": part})["logits"] for part in np.array_split(pixels, 64)])


@pytest.mark.parametrize(("options", "most"), [("-b 8", 11.4), ("--per-channel", 11.4), ("-b 4 --block-size 32", 7.2)])
def test_size_and_time(resnet, tmp_path, show, options, most):
    out, seconds = tmp_path / "out.onnx", []
    for _ in range(5):
        started = time.perf_counter()
        command = [sys.executable, "-m", "qbench", "onnx", "quantize", resnet, "-o", out, *options.split()]
        subprocess.run(command, check=True, capture_output=True)
        seconds.append(time.perf_counter() - started)
    sizes = f"{resnet.stat().st_size / MIB:.2f} to {out.stat().st_size / MIB:.2f} MiB"
    show(f"{options}: {sizes} in {statistics.median(seconds):.2f} s")
    assert out.stat().st_size <= most * MIB


def test_top_1_by_channel(resnet, images, tmp_path, show):
    qbench.onnx.quantize(resnet, out := tmp_path / "out.onnx", per_channel=True)
    floats, ours = ((logits(path, images[0]).argmax(1) == images[1]).sum() for path in (resnet, out))
    show(f"right of {len(images[1])}: float {floats}, INT8 by channel {ours}")
    assert abs(ours - floats) <= 0.01 * len(images[1])


def test_calibrated(against_peer, resnet, images, tmp_path, show):
    pixels, ours, theirs = images[0], tmp_path / "ours.onnx", tmp_path / "theirs.onnx"
    samples = pixels[np.arange(CALIBRATION_IMAGES) * len(pixels) // CALIBRATION_IMAGES]

    class Reader(quantization.CalibrationDataReader):
        feeds = iter(samples[:, None])

        def get_next(self):
            return next(({"pixel_values": one} for one in self.feeds), None)

    qbench.onnx.quantize(resnet, ours, per_channel=True, calibrate=samples)
    quantization.quantize_static(resnet, theirs, Reader(), per_channel=True)
    floats, agreed = logits(resnet, pixels), {}
    for path, optimize in itertools.product((ours, theirs), (False, True)):
        found = logits(path, pixels, optimize)
        agreed[path] = (found.argmax(1) == floats.argmax(1)).sum()
        error = np.linalg.norm(found - floats) / np.linalg.norm(floats)
        show(f"{path.stem}, optimizer {'on' if optimize else 'off'}: {agreed[path]} agree, logits off by {error:.2%}")
    assert agreed[ours] >= agreed[theirs]

    def runs(session):
        for _ in range(10):
            session.run({"pixel_values": pixels[:1]})

    own, original, peer = (partial(runs, Session(path, threads=2)) for path in (ours, resnet, theirs))
    against_peer(own, original, "float32", rounds=15, others={"quantize_static": peer})


def test_minilm(tmp_path, show):
    model, name = (
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        "sentence-transformers/all-MiniLM-L6-v2",
    )
    sentences = pd.read_parquet(data_folder() / "nyu-mll/glue/sst2/validation.parquet")["sentence"].tolist()
    inputs = AutoTokenizer.from_pretrained(name)(sentences[:256], padding=True, return_tensors="np")
    result = qbench.onnx.quantize(model, tmp_path / "out.onnx", per_channel=True, inputs=dict(inputs))
    cosines = [result["check"][key]["last_hidden_state"]["cosine"] for key in ("optimizer_on", "optimizer_off")]
    show(f"{result['compression']:.2f} times smaller; mean cosine {cosines[0]:.4f}, optimizer off {cosines[1]:.4f}")
    assert result["compression"] >= 3.7
    assert min(cosines) >= 0.99
