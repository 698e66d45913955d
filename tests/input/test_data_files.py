"""Data sets in CSV, JSON and text files give the clean rows however they were saved, or name the bad line."""

import csv
import io
import json
import tracemalloc
import unicodedata
from pathlib import Path

import datasets
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from qbench.data.hub import Hub
from qbench.data.records import read_records
from qbench.data.sources import DataRoots
from qbench.data.text import TextRequest, read_source
from qbench.protocols.inputs import DataAccess, DataUnavailableError, ItemsRequest
from qbench.store.cache import Cache
from qbench.store.suite_schema import CONSECUTIVE, Calibration, Data
from qbench.workloads.datasets.loader import DataLoader, dataset_text
from qbench.workloads.items.classes import Classes
from qbench.workloads.items.division import divide
from qbench.workloads.text.windows import calibration_windows, text_windows
from qbench_kernels.errors import QbenchError
from suite_files import language_model

TEXTS, LABELS = ["A fine café, really", "NA", 'She said "no"; twice', "null", "007"], [1, 0, 0, 1, 1]
ROWS = [{"text": text, "label": label} for text, label in zip(TEXTS, LABELS, strict=True)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def table(header=("text", "label"), labels=LABELS, extra=(), **dialect):
    rows = [[text, label, *extra] for text, label in zip(TEXTS, labels, strict=True)]
    csv.writer(file := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return file.getvalue()


@pytest.fixture
def saved(tmp_path):
    """Writes one file of the data set "d", and returns a loader."""

    def save(name, content):
        (file := tmp_path / "d" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        cache = Cache(tmp_path / "cache")
        return DataLoader(DataAccess(DataRoots((tmp_path,)), cache.datasets, {}), cache)

    return save


def text_of(loader, tokens=100, **keys):
    return dataset_text(loader, TextRequest(dataset="d", tokens=tokens, **keys))


def labels_of(loader):
    items = divide(loader, ItemsRequest(Data(dataset="d"), "text", calibrates=False))
    items.fingerprints()
    return items.labels.numbered(2, Classes({0: "bad", 1: "good"})).tolist()


SAVED = {
    "clean": ("test.csv", table()),
    "trailing commas": ("test.csv", table(extra=[""])),
    "trailing commas in the header too": ("test.csv", table(("text", "label", "", ""), extra=["", ""])),
    "semicolons": ("test.csv", table(delimiter=";")),
    "tabs in a csv": ("test.csv", table(delimiter="\t")),
    "tabs and no quoting": ("test.tsv", table(delimiter="\t", quoting=csv.QUOTE_NONE, quotechar=None)),
    "header in another case": ("test.csv", table(("TEXT", " Label "))),
    "names in another case": ("Test.CSV", table()),
    "folder in another case": ("TEST/rows.Csv", table()),
    "title and blank rows": ("test.csv", "sep=;\nExported, on Monday;\n;\n" + table(delimiter=";") + ";\n\n"),
    "Excel's Unicode text": ("test.tsv", table(delimiter="\t", lineterminator="\r\n").encode("utf-16")),
    "decomposed accents": ("test.csv", unicodedata.normalize("NFD", table()).encode("utf-8-sig")),
    "decimal labels": ("test.csv", table(labels=map(float, LABELS))),
    "truth values": ("test.csv", table(labels=[("FALSE", "TRUE")[one] for one in LABELS])),
    "class names": ("test.csv", table(labels=[("Bad ", " GOOD")[one] for one in LABELS])),
    "json lines": ("test.JSONL", (LINES.replace('"label"', '"Label"', 2) + "\n").encode("utf-16")),
    "json lines with trailing commas": ("test.jsonl", LINES.replace("}\n", "},\n")),
    "json list": ("test.json", json.dumps(ROWS, indent=2).encode("utf-8-sig")),
    "parquet": ("Test.PARQUET", pd.DataFrame({"Text": TEXTS, "LABEL": LABELS}).to_parquet()),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_gives_the_clean_texts_and_labels_however_it_was_saved(saved, form):
    loader = saved(*SAVED[form])
    assert text_of(loader) == "\n\n".join(TEXTS)
    assert labels_of(loader) == LABELS


@pytest.mark.parametrize("form", ["trailing commas", "semicolons", "header in another case", "json lines"])
def test_a_task_gets_the_clean_rows_too(saved, form):
    name, content = SAVED[form]
    loader, reader = saved(name, content), "csv" if name.endswith("csv") else "json"
    for rows in (loader.load("d")["test"], loader.load(reader, data_files={"test": f"d/{name}"}, split="test")):
        assert rows.select_columns(["text", "label"]).to_list() == ROWS


def test_a_task_that_names_its_columns_keeps_cells_that_look_missing(saved):
    loader = saved("rows.csv", table().partition("\n")[2])
    assert loader.load("csv", data_files="d/rows.csv", column_names=["text", "label"])["train"].to_list() == ROWS


@pytest.mark.parametrize("ending", ["", ","])
def test_a_single_column_keeps_each_text_whole(saved, ending):
    texts = ["One; two", "Three"] if ending else ["One, two", "Three; four"]
    assert text_of(saved("test.csv", "text\n" + "".join(f"{one}{ending}\n" for one in texts))) == "\n\n".join(texts)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("test.csv", 'text,label\n"two\nlines",1\nOne, two,0\n', "test.csv: line 4 has 3 cells"),
        ("Test.CSV", "text,label\nOne,1\nstray\n", "d/Test.CSV: line 3 has 1 cell"),
        ("test.csv", 'text,label\nOne,1\n"open,1\nTwo,0\n', "test.csv: line 3 has a quote"),
        ("test.csv", "text,label\nOne,1\ncafé,0\n".encode("cp1252"), "test.csv: line 3 is not valid UTF-8"),
        ("test.csv", "text,label\nOne,1\nTwo,\n", "test.csv: line 3 has no label"),
        ("test.csv", "text,label\nOne,1\nTwo,#N/A\n", 'test.csv: line 3: the label "#N/A"'),
        ("test.csv", "text,label\nOne,1\n,0\n", 'test.csv: line 3: it has nothing in "text"'),
        ("test.csv", "text,label,Label ,label\nOne,1,1,1\n", 'names the column "label" twice'),
        ("test.csv", "sentence,label\nOne,1\n", "The columns are sentence, label"),
        ("test.csv", "", "test.csv has no rows"),
        ("test.jsonl", '{"text": "one"}\n\n{"text": "two",}\n', "test.jsonl: line 3 is not valid JSON"),
        ("test.jsonl", '{"text": "one"}\n{"text": "\\ud83d"}\n', "test.jsonl: line 2 is not valid JSON"),
        ("test.json", '[\n{"text": "one"},\n{"text": two}\n]', "test.json: line 3 is not valid JSON"),
        ("test.parquet", "no table", "test.parquet: cannot be read"),
    ],
)
def test_a_bad_line_is_named(saved, name, content, words):
    with pytest.raises(QbenchError) as error:
        labels_of(saved(name, content))
    assert words in str(error.value)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.text(' ,;\t|"\nNA1é', max_size=6).map("x{}".format), min_size=3, max_size=3), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_any_table_that_a_csv_writer_saves_is_read_back(tmp_path_factory, rows, delimiter, quoting, encoding):
    with (path := tmp_path_factory.getbasetemp() / "any.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([["id", "text", "note"], *rows])
    assert [list(record.values.values()) for record in read_records(path, "text")] == rows


def test_part_of_a_split_is_the_part_that_the_library_takes(saved):
    loader = saved("test.csv", table())
    assert text_of(loader, split="test[1:3]+test[-1:]") == "\n\n".join([*TEXTS[1:3], TEXTS[-1]])
    with pytest.raises(QbenchError, match=r"Unknown split \"dev\".*test"):
        text_of(loader, split="dev")


@pytest.mark.parametrize("name", ["test.txt", "test.jsonl"])
def test_a_few_tokens_take_only_the_start_of_a_large_text(saved, tmp_path, name):
    line = "Some words of a large corpus. " * 30
    text_of(saved(name, LINES), 128)  # what a first read imports is not counted
    loader = saved(name, ((json.dumps({"text": line}) if "json" in name else line) + "\n").encode() * 30_000 + b"\xff")
    tracemalloc.start()
    texts = [text_of(loader, 128)] + ([] if "json" in name else [read_source(f"d/{name}", tmp_path, tokens=128)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert all(line in text for text in texts)
    assert peak < Path(tmp_path, "d", name).stat().st_size / 2


def test_a_sample_of_records_goes_through_a_large_file_without_holding_it(tmp_path, monkeypatch):
    monkeypatch.setenv("QBENCH_CACHE", str(tmp_path / "cache"))
    lines = (json.dumps({"text": f"{number} " + "Some words of a corpus. " * 400}) + "\n" for number in range(3000))
    (path := tmp_path / "large.jsonl").write_text("".join(lines))
    tracemalloc.start()
    records = read_source(path.name, tmp_path, tokens=128)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(int(record.text.split()[0]) for record in records) > 2000
    assert peak < path.stat().st_size / 2


@pytest.mark.parametrize("padding", [" ", "e\u0301"], ids=["dropped", "decomposed"])
def test_a_text_that_was_cut_never_gives_fewer_tokens_than_asked(saved, tmp_path, monkeypatch, padding):
    monkeypatch.setattr("qbench.data.text._SPARE_CHARACTERS", 0)
    loader = saved("test.txt", "word " * 8 + padding * 2000 + " word" * 100)
    words = Tokenizer(models.WordLevel({"word": 0, "other": 1}, unk_token="other"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer, model = PreTrainedTokenizerFast(tokenizer_object=words), language_model()
    for text in (read_source("d/test.txt", tmp_path, tokens=16), text_of(loader, 16)):
        with pytest.raises(QbenchError, match=r"fidelity\.text: its first .* fewer than 16 tokens"):
            text_windows(tokenizer, text, 16, 4, CONSECUTIVE, model)
        with pytest.raises(QbenchError, match=r"calibration\.text: its first"):
            calibration_windows(tokenizer, text, Calibration(tokens=16, context=4), model)
    assert "only 8 of the 16" in text_windows(tokenizer, "word " * 8, 16, 4, CONSECUTIVE, model).notices[0]


def test_the_librarys_offline_setting_is_honoured(saved, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(Hub, "listing", lambda *_, **__: pytest.fail("the hub was asked"))
    with pytest.raises(DataUnavailableError, match="HF_DATASETS_OFFLINE is set"):
        saved("test.csv", table()).load("org/absent")
