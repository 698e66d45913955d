"""Files on their way from the driver to a node."""

import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qbench.data.models import ModelRef, ModelSource
from qbench.data.sources import DataRoots
from qbench.execute.cluster import shipping
from qbench.execute.jobs import Job
from qbench.measure.inputs import DataAccess, TaskRequest
from qbench.store.cache import Cache
from qbench_kernels.errors import QbenchError


def _job(folder, names, **fields):
    source = ModelSource(ModelRef("model", "org/model", folder), "", None, tuple(names))
    access = DataAccess(DataRoots(()), Path(), {})
    return Job("model::baseline", source, None, ("weights", *fields.get("tasks", ())), False, "", access, **fields)


def _pack(root, files):
    (folder := root / "model").mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    job = _job(folder, files)
    return job, shipping.Packer(Cache(root / "driver"), None, root / "results").pack(job)


def _send(bundle, depot):
    sizes = []
    for name in depot.lacks(bundle):
        for chunk in bundle.chunks(name):
            depot.receive(bundle.key, name, bundle.files[name], chunk)
            sizes.append(len(chunk))
    return sizes


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(st.dictionaries(st.text("ab é", min_size=1, max_size=3), st.binary(max_size=40), min_size=1, max_size=4))
def test_files_arrive_whole_in_bounded_chunks_and_only_once(files):
    with tempfile.TemporaryDirectory() as root, mock.patch.object(shipping, "CHUNK_BYTES", 8):
        job, luggage = _pack(Path(root), files)
        depot = shipping.Depot(Cache(Path(root, "node")))
        assert max(_send(luggage.model, depot)) <= 8
        copy = depot.unpack(job, luggage).source.fetch()
        assert copy.is_relative_to(Path(root, "node"))
        assert {file.name: file.read_bytes() for file in copy.iterdir()} == files
        assert _send(luggage.model, depot) == []


def test_a_damaged_copy_is_sent_again(tmp_path):
    job, luggage = _pack(tmp_path, {"weights": b"right", "config": b"{}"})
    depot = shipping.Depot(Cache(tmp_path / "node"))
    _send(luggage.model, depot)
    copy = depot.unpack(job, luggage).source.fetch() / "weights"
    copy.write_bytes(b"wrong")
    assert sum(_send(luggage.model, depot)) == 5
    assert copy.read_bytes() == b"right"


def test_a_file_that_changes_after_packing_is_refused_and_not_kept(tmp_path):
    _, luggage = _pack(tmp_path, {"weights": b"before"})
    (tmp_path / "model" / "weights").write_bytes(b"after!")
    with pytest.raises(QbenchError, match="weights changed during the run"):
        _send(luggage.model, shipping.Depot(Cache(tmp_path / "node")))
    assert list((tmp_path / "node" / "shipped").iterdir()) == []


def test_a_shard_outside_the_checkpoint_is_refused(tmp_path):
    with pytest.raises(QbenchError, match="outside the folder"):
        _pack(tmp_path, {"../shard": b""})


def test_a_hub_model_is_left_for_the_node_to_download(tmp_path):
    assert shipping.Packer(Cache(tmp_path), None, tmp_path).pack(_job(None, ["config.json"])).bundles == []


def test_results_inside_the_include_path_stay_behind(tmp_path):
    for name in ("task.py", "results/results.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    job = _job(None, [], tasks={"task own": (TaskRequest([], None, None, False), "")})
    luggage = shipping.Packer(Cache(tmp_path / "cache"), tmp_path, tmp_path / "results").pack(job)
    assert list(luggage.include.files) == ["task.py"]
