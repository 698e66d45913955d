"""Pretrained models on public data, beside published figures."""

import pytest

import qbench
from qbench.store.cache import Cache
from qbench.suite.load import load_suite
from suite_files import write_suite
from workload_files import entry


@pytest.mark.hub
def test_timms_resnet_gets_275_of_the_334_sample_images_right(real_data, tmp_path, monkeypatch):
    monkeypatch.setenv("QBENCH_CACHE", str(tmp_path / "cache"))
    model = entry("timm/resnet18.a1_in1k", "image-classification", "'EliSchwartz/imagenet-sample-images'")
    suite = write_suite(tmp_path, models=[model], schemes=["baseline"])
    (cell,) = qbench.run(suite, data_dir=real_data, out=tmp_path / "results").cells
    # That count is for a crop of 87.5%. The checkpoint's own is 95%.
    assert 334 * cell.value("imagenet-sample-images.acc") == pytest.approx(275, abs=5)


def test_the_shipped_suites_cover_every_workload(tmp_path):
    cells = [cell for name in ("vision", "encoders") for cell in load_suite(name, Cache(tmp_path)).cells]
    assert {cell.model.workload for cell in cells} == {
        "image-classification",
        "text-classification",
        "embeddings",
        "seq2seq",
    }
