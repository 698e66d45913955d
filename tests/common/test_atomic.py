import errno
import os
import stat

import pytest

from qbench_quantizers.common.atomic import atomic_folder, atomic_output, write_files
from qbench_quantizers.common.errors import QbenchError


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_text() for path in folder.rglob("*")}


def fill(path, meanwhile=lambda: None, **options):
    with atomic_folder(path, **options) as folder:
        (folder / "new").write_text("new")
        meanwhile()


def fill_the_disk(monkeypatch, after):
    synced = []

    def fsync(descriptor):
        synced.append(descriptor)
        if len(synced) > after:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)


def test_no_file_is_replaced_until_all_are_on_disk(tmp_path, monkeypatch):
    write_files({tmp_path / "a": b"old", tmp_path / "b": b"old"})
    fill_the_disk(monkeypatch, after=1)
    with pytest.raises(QbenchError, match=r"b: cannot write the file: No space left on device\. Free some space"):
        write_files({tmp_path / "a": b"new", tmp_path / "b": b"new"})
    assert contents(tmp_path) == {"a": "old", "b": "old"}


def test_an_output_keeps_its_link_and_permissions_and_takes_its_side_file(tmp_path):
    (tmp_path / "real").write_text("old")
    (tmp_path / "real").chmod(0o640)
    (tmp_path / "link").symlink_to("real")
    with atomic_output(tmp_path / "link") as path:
        path.write_text("new")
        path.with_suffix(".data").write_text("side")
    assert contents(tmp_path) == {"link": "new", "real": "new", "real.data": "side"}
    assert ((tmp_path / "link").is_symlink(), stat.S_IMODE((tmp_path / "real").stat().st_mode)) == (True, 0o640)


def test_a_folder_replaces_the_older_one_whole_or_not_at_all(tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/old").write_text("old")
    with monkeypatch.context() as patch:
        fill_the_disk(patch, after=0)
        with pytest.raises(QbenchError, match="No space left"):
            fill(tmp_path / "out")
    assert contents(tmp_path) == {"out": False, "out/old": "old"}
    fill(tmp_path / "out")
    assert contents(tmp_path) == {"out": False, "out/new": "new"}


def test_a_folder_that_appeared_meanwhile_is_kept_unless_it_may_be_replaced(tmp_path):
    with pytest.raises(QbenchError, match="cannot write there"):
        fill(tmp_path / "out", lambda: write_files({tmp_path / "out/theirs": b"theirs"}), replace=False)
    assert contents(tmp_path) == {"out": False, "out/theirs": "theirs"}
