"""Files on their way from the driver to a node."""

import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qbench.artifacts.models import ModelRef, ModelSource
from qbench.data.sources import DataRoots
from qbench.execute.cluster import shipping
from qbench.protocols.inputs import DataAccess, TaskRequest
from qbench.protocols.jobs import Job, PreparedTask
from qbench.store.cache import Cache
from qbench_kernels.errors import QbenchError


def _job(folder, names, **fields):
    source = ModelSource(ModelRef("model", "org/model", folder), "", None, tuple(names))
    access = DataAccess(DataRoots(()), Path(), {})
    return Job(None, None, source, access, "", 1, steps=("weights", *fields.get("tasks", ())), **fields)


def _pack(root, files):
    (folder := root / "model").mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    job = _job(folder, files)
    return job, shipping.FileSender(Cache(root / "driver"), None, root / "results").files_of(job)


def _send(file_set, node_files):
    sizes = []
    for name in node_files.missing(file_set):
        for chunk in file_set.chunks(name):
            node_files.receive(file_set.key, name, file_set.files[name], chunk)
            sizes.append(len(chunk))
    return sizes


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(st.dictionaries(st.text("ab é", min_size=1, max_size=3), st.binary(max_size=40), min_size=1, max_size=4))
def test_files_arrive_whole_in_bounded_chunks_and_only_once(files):
    with tempfile.TemporaryDirectory() as root, mock.patch.object(shipping, "CHUNK_BYTES", 8):
        job, job_files = _pack(Path(root), files)
        node_files = shipping.NodeFileCache(Cache(Path(root, "node")))
        assert max(_send(job_files.models["source"], node_files)) <= 8
        copy = node_files.relocate(job, job_files).source.fetch()
        assert copy.is_relative_to(Path(root, "node"))
        assert {file.name: file.read_bytes() for file in copy.iterdir()} == files
        assert _send(job_files.models["source"], node_files) == []


def test_a_damaged_copy_is_sent_again(tmp_path):
    job, job_files = _pack(tmp_path, {"weights": b"right", "config": b"{}"})
    node_files = shipping.NodeFileCache(Cache(tmp_path / "node"))
    _send(job_files.models["source"], node_files)
    copy = node_files.relocate(job, job_files).source.fetch() / "weights"
    copy.write_bytes(b"wrong")
    assert sum(_send(job_files.models["source"], node_files)) == 5
    assert copy.read_bytes() == b"right"


def test_a_file_that_changes_after_packing_is_refused_and_not_kept(tmp_path):
    _, job_files = _pack(tmp_path, {"weights": b"before"})
    (tmp_path / "model" / "weights").write_bytes(b"after!")
    with pytest.raises(QbenchError, match="weights changed during the run"):
        _send(job_files.models["source"], shipping.NodeFileCache(Cache(tmp_path / "node")))
    assert list((tmp_path / "node" / "shipped").iterdir()) == []


def test_a_shard_outside_the_checkpoint_is_refused(tmp_path):
    with pytest.raises(QbenchError, match="outside the folder"):
        _pack(tmp_path, {"../shard": b""})


def test_a_hub_model_is_left_for_the_node_to_download(tmp_path):
    assert shipping.FileSender(Cache(tmp_path), None, tmp_path).files_of(_job(None, ["config.json"])).file_sets == []


def test_results_inside_the_include_path_stay_behind(tmp_path):
    for name in ("task.py", "results/results.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    job = _job(None, [], tasks={"task own": PreparedTask(TaskRequest([], None, None, False), "", None, "")})
    job_files = shipping.FileSender(Cache(tmp_path / "cache"), tmp_path, tmp_path / "results").files_of(job)
    assert list(job_files.include.files) == ["task.py"]
