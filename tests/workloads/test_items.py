"""Which items are scored and which calibrate, and how their labels are read."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qbench.data.sources import DataRoots
from qbench.protocols.inputs import DataAccess, ItemsRequest
from qbench.store.cache import Cache
from qbench.store.suite_schema import Data
from qbench.workloads.datasets.loader import DataLoader
from qbench.workloads.items.classes import Label, label_numbers, label_sets
from qbench.workloads.items.division import divide
from qbench_kernels.errors import QbenchError
from workload_files import save_rows


def divided(splits, calibrates=True, **keys):
    """The texts that are scored, and those that calibrate."""
    with tempfile.TemporaryDirectory() as folder:
        for split, texts in splits.items():
            save_rows(f"{folder}/d", split, text=list(map(str, texts)))
        cache = Cache(Path(folder, "cache"))
        loader = DataLoader(DataAccess(DataRoots((Path(folder),)), cache.datasets, {}), cache)
        found = divide(loader, ItemsRequest(Data(dataset="d", **keys), "text", calibrates))
        parts = (found.scored, found.calibrating)
        return [part and [int(row.values["text"]) for row in part.rows.take(part.indices)] for part in parts]


def test_nothing_is_held_out_unless_a_scheme_calibrates():
    assert divided({"test": range(40)}, calibrates=False) == [list(range(40)), None]


def test_calibration_takes_what_the_limit_leaves_then_the_train_split_then_a_quarter():
    splits = {"test": range(40), "train": range(100, 108)}
    assert divided(splits, limit=20) == [list(range(0, 40, 2)), list(range(1, 40, 2))]
    assert divided(splits) == [list(range(40)), list(range(100, 108))]
    scored, calibrating = divided({"test": range(40)})
    assert (len(calibrating), sorted(scored + calibrating)) == (10, list(range(40)))


def test_a_named_split_that_only_repeats_the_scored_one_is_refused():
    with pytest.raises(QbenchError, match="also scored"):
        divided({"test": range(40)}, calibration_split="test[:8]")


@pytest.mark.slow
@settings(max_examples=12, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(0, 30), max_size=30),
    st.lists(st.integers(0, 40), max_size=30),
    st.sampled_from([None, 3, 20]),
    st.sampled_from([None, "test", "train"]),
)
def test_no_scored_text_calibrates_even_where_rows_repeat(test, train, limit, split):
    splits = {"test": [*test, *range(50, 66)], "train": [*train, 99]}
    scored, calibrating = divided(splits, limit=limit, calibration_split=split, calibration_items=5)
    assert scored
    assert 0 < len(calibrating) <= 5
    assert not set(scored) & set(calibrating)


def test_parts_share_no_text_with_each_other_or_with_calibration_even_where_rows_repeat():
    splits, keys = {"test": [*range(30), *range(20)]}, {"limit": 8, "calibration_items": 6}
    parts = [divided(splits, part=part, **keys) for part in (1, 2, 3)]
    calibrating = parts[0][1]
    assert all(sorted(one) == sorted(calibrating) for _, one in parts)
    assert sorted(text for one in (calibrating, *(scored for scored, _ in parts)) for text in one) == list(range(30))
    assert divided(splits, calibrates=False, part=2, **keys) == [parts[1][0], None]
    with pytest.raises(QbenchError, match="part 4 starts after 30 items, and there are only 30 different"):
        divided(splits, part=4, **keys)
    with pytest.raises(ValueError, match="`part` needs a `limit`"):
        Data(dataset="d", part=1)


@pytest.mark.parametrize("name", ["a.jsonl", "a.CSV", "a.txt", "test.parquet"])
def test_one_file_is_a_data_set(tmp_path, name):
    save_rows(tmp_path, text=["one", "two"])
    for other, content in {"a.jsonl": '{"text": "one"}\n"two"', "a.CSV": "text\none\ntwo", "a.txt": "one\ntwo"}.items():
        (tmp_path / other).write_text(content)
    cache = Cache(tmp_path / "cache")
    loader = DataLoader(DataAccess(DataRoots((tmp_path,)), cache.datasets, {}), cache)
    scored = divide(loader, ItemsRequest(Data(dataset=name), "text", False)).scored
    assert [row.values["text"] for row in scored.rows.take(scored.indices)] == ["one", "two"]
    assert list(loader.used) == [f"files:{name}"]


@pytest.mark.parametrize(
    "given",
    [
        [[0, 2], [], [1]],
        [[1, 0, 1], [0, 0, 0], [0, 1, 0]],
        [["Rude", "spam"], [], ["off topic"]],
        ["rude; spam", None, "off topic"],
        ["[0, 2]", "[]", 1],
        ["[1. 0. 1.]", "0 0 0", "0,1,0"],
    ],
)
def test_several_labels_may_be_listed_or_ticked(given):
    found = label_sets([Label("", one) for one in given], None, 3, {0: "rude", 1: "off topic", 2: "spam"})
    assert found.tolist() == [[1, 0, 1], [0, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize(
    ("names", "given", "expected"),
    [
        (["1", "2", "3"], [1, 2, 2], [0, 1, 1]),
        (["1", "2", "3"], [0, 2, 1], [0, 2, 1]),
        (["-1", "0", "1"], [-1, 1, 0], [0, 2, 1]),
        (["1", "0"], [1, 1, 0], [0, 0, 1]),
    ],
)
def test_numbers_that_are_the_models_class_names_go_by_name(names, given, expected):
    labels = [Label(f"line {line}", value) for line, value in enumerate(given)]
    assert label_numbers(labels, None, len(names), dict(enumerate(names))).tolist() == expected
