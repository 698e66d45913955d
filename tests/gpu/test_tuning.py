"""The autotuner's choices and its cache, with a fake timer; and its real timer, on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gpu_device import needs_gpu
from qbench_kernels.errors import QbenchError
from qbench_kernels.folders import cache_folder

triton = pytest.importorskip("triton", reason="Triton is built for Linux only")
tuning = pytest.importorskip("qbench_kernels.gpu.tuning")

GPU = torch.device("cuda", 0)
# The fake timer takes what a candidate returns for its time.
THREE = {"slow": lambda: 3.0, "fast": lambda: 1.0, "fast_too": lambda: 2.0}


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("QBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "_choices", {})


@pytest.fixture
def timed(monkeypatch):
    """The calls that the fake timer has been given."""
    calls = []
    monkeypatch.setattr(tuning, "_seconds", lambda call, device: calls.append(call) or call())
    monkeypatch.setattr(tuning, "capturing", lambda device: False)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Some GPU")
    return calls


def too_large():
    raise triton.runtime.errors.OutOfResources(300_000, 200_000, "shared memory")


def test_the_fastest_is_chosen_and_remembered_in_memory_and_on_disk(timed):
    assert tuning.best("k", GPU, THREE) == "fast"
    assert tuning.best("k", GPU, THREE) == "fast"
    tuning._choices.clear()
    assert tuning.best("k", GPU, THREE) == "fast"
    assert len(timed) == 3


def test_one_candidate_and_the_interpreter_are_not_timed(timed):
    assert tuning.best("k", GPU, {"only": too_large}) == "only"
    assert tuning.best("k", torch.device("cpu"), THREE) == "slow"
    assert not timed
    assert not cache_folder().exists()


def test_a_capture_gets_what_is_known_or_else_the_first_which_is_not_remembered(timed, monkeypatch):
    tuning.best("known", GPU, THREE)
    tuning._choices.clear()
    with monkeypatch.context() as patch:
        patch.setattr(tuning, "capturing", lambda device: True)
        assert [tuning.best(key, GPU, THREE) for key in ("known", "new")] == ["fast", "slow"]
    assert len(timed) == 3
    assert tuning.best("new", GPU, THREE) == "fast"


def test_only_a_lack_of_resources_is_skipped(timed):
    assert tuning.best("k", GPU, {"large": too_large, "small": lambda: 9.0}) == "small"
    with pytest.raises(QbenchError, match="k: every variant"):
        tuning.best("k", GPU, {"large": too_large, "larger": too_large})
    with pytest.raises(ZeroDivisionError):
        tuning.best("k", GPU, {"broken": lambda: 1 / 0, "sound": lambda: 1.0})


@pytest.mark.parametrize("change", ["key", "names", "gpu", "triton", "torch", "sources"])
def test_a_choice_made_under_other_conditions_is_a_miss(timed, monkeypatch, change):
    tuning.best("k", GPU, THREE)
    tuning._choices.clear()
    match change:
        case "gpu":
            monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Another GPU")
        case "triton" | "torch":
            monkeypatch.setattr(f"{change}.__version__", "99")
        case "sources":
            monkeypatch.setattr(tuning, "_sources_digest", lambda: "edited")
    now = THREE | {"slow": lambda: 0.5} | ({"new": lambda: 4.0} if change == "names" else {})
    assert tuning.best("other" if change == "key" else "k", GPU, now) == "slow"


@pytest.mark.parametrize("damage", [b"", b"\xff\xfe\n", b"unknown\n", b"slow"])
def test_a_damaged_record_is_a_miss_and_is_repaired(timed, damage):
    tuning.best("k", GPU, THREE)
    (record,) = (cache_folder() / "tuning").iterdir()
    record.write_bytes(damage)
    for _ in range(2):
        tuning._choices.clear()
        assert tuning.best("k", GPU, THREE) == "fast"
    assert len(timed) == 6


def test_an_unwritable_cache_leaves_the_choice_in_memory(timed):
    cache_folder().write_text("a file where the folder should be")
    assert [tuning.best("k", GPU, THREE) for _ in range(2)] == ["fast", "fast"]
    assert len(timed) == 3


def test_a_reader_among_writers_sees_only_whole_records():
    def write_and_read(choice):
        tuning._write("record", choice)
        return tuning._read("record")

    choices = ["a" * 9000, "b"]
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, choices * 50)) <= set(choices)
    assert [file.name for file in (cache_folder() / "tuning").iterdir()] == ["record"]


def test_the_cache_folder_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_folder() == tmp_path / "cache"
    monkeypatch.delenv("QBENCH_CACHE")
    assert cache_folder() == tmp_path / "xdg" / "qbench"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_folder() == tmp_path / ".cache" / "qbench"


@needs_gpu
def test_the_real_timer_prefers_less_work(device):
    values = torch.ones(1 << 27, device=device)
    assert tuning.best("copy", device, {"all": values.clone, "some": values[:1024].clone}) == "some"
