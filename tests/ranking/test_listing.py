"""Which GGUF files a folder, a glob or a repository holds, and downloading them."""

import hashlib
import random
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest

from mock_hub import serving
from qbench.artifacts.gguf_listing import list_gguf
from qbench.data.hub import Hub
from qbench.store.cache import Cache
from qbench.store.housekeeping import scratch_folder
from qbench_kernels.errors import QbenchError


def write(path, architecture="llama", kind=None, tensors=4, **sharding):
    """A small file from llama.cpp's own writer, whose weights follow from its name."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **sharding)
    if kind:
        writer.add_type(kind)
    for number in range(tensors):
        writer.add_tensor(f"blk.{number}.weight", np.frombuffer(random.Random(str(path)).randbytes(512), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(autouse=True)
def pub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QBENCH_CACHE", str(tmp_path / "cache"))
    for name in ("m-Q4_0", "m-imatrix-IQ4_XS", "._m-Q4_0", ".cache/m"):
        write(f"pub/{name}.gguf")
    write("pub/Q8_0/m-Q8_0.gguf", split_max_tensors=2)
    write("pub/mmproj-F16.gguf", "clip")
    write("pub/vision.gguf", "clip")
    write("pub/m.imatrix.gguf", kind="imatrix")
    Path("pub/README.md").write_text("# m")
    Path("pub/cut.gguf").write_bytes(Path("pub/m-Q4_0.gguf").read_bytes()[:-100])
    return tmp_path / "pub"


@pytest.fixture
def hub(pub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.file_download.time.sleep", lambda _: None)  # between the client's retries
    with serving(monkeypatch, pub.with_name("hub")) as hub:
        hub.push("org/m", pub)
        yield hub


def listed(path):
    return {one.stem: one for one in list_gguf(path, Path(), Cache(), Hub())}


def on_disk(folder):
    return sorted(one.stat().st_size for one in Path(folder).rglob("*") if one.is_file() and one.stat().st_size > 1000)


def test_a_folder_is_told_apart_by_its_headers(pub):
    write("pub/sums.gguf", kind="imatrix")
    write("pub/mmproj-in-name-only.gguf")
    found = listed("pub")
    assert {stem: one.other_kind for stem, one in found.items() if one.other_kind} == {
        **dict.fromkeys(("mmproj-F16", "vision"), "a projector"),
        **dict.fromkeys(("m.imatrix", "sums"), "an importance matrix"),
    }
    models = {stem for stem, one in found.items() if not one.other_kind}
    assert models == {"m-Q4_0", "m-Q8_0", "m-imatrix-IQ4_XS", "mmproj-in-name-only", "cut"}
    assert [stem for stem, one in found.items() if one.problem] == ["cut"]
    assert found["cut"].problem.startswith("cut.gguf: the file is truncated")
    assert found["m-Q8_0"].nbytes == sum(one.stat().st_size for one in (pub / "Q8_0").iterdir())


def test_any_shard_stands_for_the_model_and_a_missing_one_is_its_problem(pub):
    first, second = sorted((pub / "Q8_0").iterdir())
    assert listed(str(second))["m-Q8_0"].shards == (first.name, second.name)
    first.unlink()
    assert "shard 1 of 2 is missing" in listed("pub")["m-Q8_0"].problem


def test_a_glob_takes_the_folders_before_it_literally(pub):
    pub.rename("[new]")
    assert listed("[new]/*Q4*").keys() == {"m-Q4_0", "m-imatrix-IQ4_XS"}
    assert [one.path for one in listed("[new]/**/*Q8*.gguf").values()] == ["[new]/Q8_0/m-Q8_0-00001-of-00002.gguf"]
    assert listed("[new]/README.md")["README.md"].other_kind == "no GGUF file"
    with pytest.raises(QbenchError, match="matches no GGUF file"):
        listed("[new]/*Q2*")
    with pytest.raises(QbenchError, match='Did you mean "m-Q4_0'):
        listed("[new]/m-Q4_1.gguf")


def test_a_repository_is_listed_with_sizes_and_hashes_and_no_download(hub, pub):
    found, local = listed("org/m"), listed("pub")
    assert {stem: (one.nbytes, one.fingerprint(Cache())) for stem, one in found.items()} == {
        stem: (one.nbytes, one.fingerprint(Cache())) for stem, one in local.items()
    }
    assert {stem for stem, one in found.items() if one.other_kind} == {"mmproj-F16", "m.imatrix"}
    assert listed("org/m:*q4*").keys() == {"m-Q4_0", "m-imatrix-IQ4_XS"}
    assert len(listed("org/m:Q8_0")["m-Q8_0"].shards) == len(listed("org/m:m-Q8*2-of*")["m-Q8_0"].shards) == 2
    with pytest.raises(QbenchError, match=r"matches no GGUF file in org/m\. It holds m-Q8_0, cut"):
        listed("org/m:*Q2*")
    assert hub.downloaded == []


def test_a_revision_is_kept_to(hub, pub):
    old = hub.main["org/m"]
    write("pub/m-Q2_K.gguf")
    hub.push("org/m", pub)
    assert listed("org/m").keys() - listed(f"org/m@{old}").keys() == {"m-Q2_K"}


def test_the_last_listing_serves_when_the_hub_is_down_and_says_so(hub):
    before = listed("org/m")
    hub.status = 500
    after = listed("org/m")
    assert [one.nbytes for one in after.values()] == [one.nbytes for one in before.values()]
    assert (before["cut"].repository.notice, "HTTP 500" in after["cut"].repository.notice) == (None, True)
    with pytest.raises(QbenchError, match="cannot be listed on the hub"):
        listed("org/other")


def test_offline_the_hubs_cache_is_the_listing(hub, pub, monkeypatch):
    from huggingface_hub import hf_hub_download

    hf_hub_download("org/m", "m-Q4_0.gguf")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (file,) = listed("org/m").values()
    assert file.fingerprint(Cache()) == listed("pub")["m-Q4_0"].fingerprint(Cache())
    with file.on_disk(Cache(), drop=True) as (path,):
        assert path.read_bytes() == (pub / "m-Q4_0.gguf").read_bytes()


def test_dropping_leaves_nothing_and_never_touches_what_was_there(hub, pub):
    with listed("org/m")["m-Q4_0"].on_disk(Cache()) as (kept,):
        before = on_disk("hub")
    write("pub/m-Q2_K.gguf")
    hub.push("org/m", pub)  # the file is the same at the new commit
    for stem in ("m-Q4_0", "m-Q8_0"):
        with listed("org/m")[stem].on_disk(Cache(), drop=True) as paths:
            assert [one.read_bytes() for one in paths] == [next(pub.rglob(one.name)).read_bytes() for one in paths]
    assert (kept.exists(), set(on_disk("hub")), on_disk("cache/downloads")) == (True, set(before), [])
    assert hub.downloaded.count("m-Q4_0.gguf") == 1


@pytest.mark.parametrize("drop", [False, True])
@pytest.mark.parametrize(("fault", "words"), [("cut", "cannot download"), ("garbled", "its hash is not the hub's")])
def test_a_bad_download_is_an_error_that_the_next_try_mends(hub, pub, drop, fault, words):
    whole, file = (pub / "m-Q4_0.gguf").read_bytes(), listed("org/m")["m-Q4_0"]
    hub.faults["m-Q4_0.gguf"] = [b""] * 20 if fault == "cut" else [whole[:-1] + bytes([whole[-1] ^ 1])]
    with pytest.raises(QbenchError, match=words), file.on_disk(Cache(), drop=drop):
        pass
    assert on_disk("hub") == on_disk("cache/downloads") == []
    hub.faults["m-Q4_0.gguf"] = [whole[:1500]]  # the client takes this one up again by itself
    with file.on_disk(Cache(), drop=drop) as (path,):
        assert hashlib.sha256(path.read_bytes()).digest() == hashlib.sha256(whole).digest()


def test_a_damaged_copy_in_the_hubs_cache_is_refused_and_left(hub):
    file = listed("org/m")["m-Q4_0"]
    with file.on_disk(Cache()) as (path,):
        path.write_bytes(path.read_bytes()[:-4] + b"junk")
    with pytest.raises(QbenchError, match="is not the file that the hub lists"), file.on_disk(Cache(), drop=True):
        pass
    assert path.read_bytes().endswith(b"junk")


def test_what_only_a_download_shows_is_remembered(hub):
    for stem, words in (("vision", "is a projector"), ("cut", "truncated")):
        with pytest.raises(QbenchError, match=words), listed("org/m")[stem].on_disk(Cache(), drop=True):
            pass
    found = listed("org/m")
    assert (found["vision"].other_kind, found["cut"].problem[:9]) == ("a projector", "cut.gguf:")


def test_a_killed_runs_download_is_removed_and_a_running_ones_is_not(tmp_path):
    with scratch_folder(tmp_path / "downloads") as running:
        left = shutil.copytree(running, running.with_name("0" * 32))
        with scratch_folder(tmp_path / "downloads") as new:
            assert (running.exists(), left.exists(), new.exists()) == (True, False, True)
    assert not any((tmp_path / "downloads").iterdir())
