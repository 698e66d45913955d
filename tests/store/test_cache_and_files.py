import errno
import os

import pytest

from qbench import QbenchError
from qbench.store import cache as cache_module
from qbench.store.cache import Cache
from qbench_quantizers.common.atomic import atomic_file, write_text


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-3], lambda data: data.replace(b"125", b"126"), lambda _: b"\xff"]
)
def test_a_damaged_entry_is_a_miss(tmp_path, damage):
    Cache(tmp_path).put("key", {"kl": 0.125})
    assert Cache(tmp_path).get("key") == {"kl": 0.125}
    entry = next(path for path in tmp_path.rglob("*") if path.is_file())
    entry.write_bytes(damage(entry.read_bytes()))
    assert Cache(tmp_path).get("key") is None


def test_without_reuse_only_fresh_entries_are_found(tmp_path):
    Cache(tmp_path).put("key", 1)
    fresh = Cache(tmp_path, reuse=False)
    assert fresh.get("key") is None
    fresh.put("key", 2)
    assert (fresh.get("key"), Cache(tmp_path).get("key")) == (2, 2)


def test_new_bytes_with_the_old_size_and_mtime_change_a_remembered_digest(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "_SETTLED_SECONDS", -1)
    file, cache = tmp_path / "weights", Cache(tmp_path / "cache")
    file.write_bytes(bytes(2 << 20))
    before, stat = cache.files_digest(tmp_path, [file]), file.stat()
    while file.stat().st_ctime_ns == stat.st_ctime_ns:
        file.write_bytes(b"\1" * (2 << 20))
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert cache.files_digest(tmp_path, [file]) != before


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(OSError(errno.ENOSPC, "No space left"), QbenchError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_write_leaves_the_older_file_and_nothing_else(tmp_path, fault, raised):
    target = tmp_path / "results.json"
    write_text(target, "old")

    def write_half():
        with atomic_file(target) as scratch:
            scratch.write_text("ne")
            raise fault

    with pytest.raises(raised):
        write_half()
    assert (target.read_text(), list(tmp_path.iterdir())) == ("old", [target])
