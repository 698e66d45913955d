"""How classes are matched, and what a processor's fingerprint covers."""

import copy
import json

import numpy as np
import pytest
from PIL import Image
from tokenizers import normalizers

from qbench import QbenchError
from qbench.artifacts.functions import _settings
from qbench.artifacts.models import processor_files
from qbench.workloads.items.classes import names_in, numbers_for
from qbench.workloads.items.processors import ModelProcessor
from suite_files import tiny_tokenizer
from workload_files import pictures

BIRDS = {0: "Crane", 1: "heron", 2: "crane", 3: "stork"}


@pytest.mark.parametrize(
    "config",
    [
        {"id2label": {"0": "a", "1": "b"}, "label2id": {"LABEL_0": 0, "LABEL_1": 1}},
        {"id2label": {"0": "LABEL_0", "1": "LABEL_1"}, "label2id": {"a": "0", "b": "1"}},
        {"id2label": {0: "a", 1: "b"}, "label2id": {"a": 1, "b": 0}},
        {"id2label": None, "label2id": {"b": 1, "a": 0}},
    ],
)
def test_class_names_come_from_the_table_that_has_them(config):
    assert names_in(config) == {0: "a", 1: "b"}


@pytest.mark.parametrize(
    ("names", "is_ordered", "numbers"),
    [
        (["crane", "heron", "crane", "stork"], True, [0, 1, 2, 3]),
        (["Stork", "heron"], False, [3, 1]),
        (["0", "10", "2"], False, [0, 10, 2]),
        (["n01", "n02", "n03", "stork"], True, [0, 1, 2, 3]),
    ],
)
def test_classes_are_matched(names, is_ordered, numbers):
    assert numbers_for(names, is_ordered, 4, BIRDS) == numbers


@pytest.mark.parametrize(
    ("names", "is_ordered", "words"),
    [
        (["crane", "heron"], False, 'named "crane"'),
        (["a", "b", "c", "heron"], False, 'the label "a"'),
        (["a", "b"], True, "has 2 classes"),
        (["heron", "a", "b", "c"], True, "class 0 in the data set and 1 in the model"),
    ],
)
def test_classes_that_could_be_mixed_up_are_refused(names, is_ordered, words):
    with pytest.raises(QbenchError, match=words):
        numbers_for(names, is_ordered, 4, BIRDS)


def test_a_processors_own_code_is_among_its_files(tmp_path):
    (tmp_path / "own.py").touch()
    (config := tmp_path / "preprocessor_config.json").write_text("{}")
    assert processor_files(tmp_path) == [config.name]
    config.write_text('{"auto_map": {"AutoImageProcessor": "own.Processor"}}')
    assert set(processor_files(tmp_path)) == {config.name, "own.py"}


def test_a_tokenizer_is_more_than_its_vocabulary():
    plain, shorter = copy.deepcopy(tiny_tokenizer()), copy.deepcopy(tiny_tokenizer())
    lowering = copy.deepcopy(plain)
    shorter.model_max_length, lowering.backend_tokenizer.normalizer = 5, normalizers.Lowercase()
    assert _settings(shorter) != _settings(plain) != _settings(lowering)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_timms_images_are_resized_as_its_config_says(tmp_path, interpolation):
    settings = {"input_size": [3, 16, 16], "mean": [0], "std": [1], "crop_pct": 1, "interpolation": interpolation}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": settings}))
    picture = pictures(1)[0].resize((40, 40))
    expected = np.asarray(picture.resize((16, 16), Image.Resampling[interpolation.upper()])).transpose(2, 0, 1)
    np.testing.assert_allclose(ModelProcessor(tmp_path, False).pixels(picture), expected / 255, atol=1e-6)
