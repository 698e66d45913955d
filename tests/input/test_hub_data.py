"""A hub data set in CSV files is read as a local one is, also offline."""

import json
from urllib.parse import parse_qs

import datasets
import pytest
from huggingface_hub import HfFileSystem

from mock_hub import serving
from qbench.data.sources import DataRoots
from qbench.protocols.inputs import DataAccess, DataUnavailableError
from qbench.store.cache import Cache
from qbench.workloads.datasets.loader import DataLoader

CARD = """---
dataset_info:
  features:
  - {name: text, dtype: string}
  - {name: score, dtype: float64}
configs:
- {config_name: default, sep: ";", data_files: [{split: test, path: rows.csv}]}
---
"""
FILES = {
    "plain": {"test.csv": "text,score\nNA,1.5,\nnull,,\n"},
    "declared": {"README.md": CARD, "rows.csv": "text;score\nNA;1.5\nnull;NA\n"},
    "json": {"test.jsonl": '{"text": "NA", "score": 1.5}\n{"text": "null", "score": null}\n'},
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "hub") as hub:

        class Handler(hub.RequestHandlerClass):
            def do_GET(self):
                self.path = self.path.replace("/api/datasets", "/api/models").removeprefix("/datasets")
                super().do_GET()

            do_HEAD = do_GET

            def send_response(self, code):
                super().send_response(code)
                if code == 404:
                    self.send_header("X-Error-Code", "EntryNotFound")

            def do_POST(self):  # which of some paths exist
                asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
                files = hub.commits[hub.main["org/rows"]]
                rows = [
                    {"type": "file", "path": one, "size": len(files[one]), "oid": "0"} for one in asked if one in files
                ]
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps(rows).encode())

        hub.RequestHandlerClass = Handler
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_DATASETS_CACHE": tmp_path / "datasets"}
        for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_UPDATE_DOWNLOAD_COUNTS": False}).items():
            monkeypatch.setattr(datasets.config, name, value)
        monkeypatch.delenv("HF_DATASETS_OFFLINE", raising=False)
        HfFileSystem.clear_instance_cache()
        yield hub


def push(hub, folder, files):
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_text(content)
    hub.push("org/rows", folder)


def rows_of(folder):
    cache = Cache(folder / "cache")
    return (
        DataLoader(DataAccess(DataRoots((folder,)), cache.datasets, {}), cache).load("org/rows", split="test").to_list()
    )


@pytest.mark.parametrize("form", FILES)
def test_cells_that_look_missing_are_kept_online_and_offline(hub, tmp_path, monkeypatch, form):
    push(hub, tmp_path / "first", FILES[form])
    expected = [{"text": "NA", "score": 1.5}, {"text": "null", "score": None}]
    assert rows_of(tmp_path) == expected
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    hub.requests.clear()
    assert rows_of(tmp_path) == expected
    assert hub.requests == []


def test_a_new_commit_gives_its_own_rows(hub, tmp_path):
    for word in ("old", "new"):
        push(hub, tmp_path / word, {"test.csv": f"text\n{word}\n"})
        assert rows_of(tmp_path) == [{"text": word}]


def test_one_that_was_never_downloaded_is_unavailable_offline(hub, tmp_path, monkeypatch):
    push(hub, tmp_path / "first", FILES["plain"])
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    with pytest.raises(DataUnavailableError, match="HF_DATASETS_OFFLINE"):
        rows_of(tmp_path)
    assert hub.requests == []
