import contextlib
import errno
import os
import stat
from pathlib import Path

import numpy as np
import pytest

from jaxgd._core import storage


def save(path, value):
    storage.write(path, "thing", 1, {"value": value}, {"x": np.full(3, value)})


def saved(path):
    _, description, arrays = storage.read(path, {"thing": 1})
    assert arrays["x"].tolist() == [description["value"]] * 3
    return description["value"]


def fail_to_flush(monkeypatch, is_kind, code):
    flush = os.fsync

    def fsync(descriptor):
        if is_kind(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))
        flush(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF])
def test_a_folder_that_cannot_be_flushed_takes_files(tmp_path, monkeypatch, code):
    fail_to_flush(monkeypatch, stat.S_ISDIR, code)
    save(tmp_path / "file", 1)
    assert saved(tmp_path / "file") == 1


@pytest.mark.parametrize("is_kind, left", [(stat.S_ISREG, 1), (stat.S_ISDIR, 2)])
def test_a_failing_disk_is_reported_and_leaves_a_whole_file(tmp_path, monkeypatch, is_kind, left):
    save(path := tmp_path / "file", 1)
    fail_to_flush(monkeypatch, is_kind, errno.EIO)
    with pytest.raises(OSError) as raised:
        save(path, 2)
    assert (raised.value.errno, raised.value.filename) == (errno.EIO, str(path))
    assert saved(path) == left
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o444])
def test_saving_over_a_file_keeps_its_mode(tmp_path, mode):
    save(path := tmp_path / "file", 1)
    path.chmod(mode)
    save(path, 2)
    assert (saved(path), stat.S_IMODE(path.stat().st_mode)) == (2, mode)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_saving_over_a_file_keeps_its_owner(tmp_path):
    save(path := tmp_path / "file", 1)
    os.chown(path, 1234, 5678)
    save(path, 2)
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


def test_a_new_file_has_the_usual_mode(tmp_path):
    save(tmp_path / "file", 1)
    (tmp_path / "usual").touch()
    assert (tmp_path / "file").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_saving_through_links_keeps_them(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "current").symlink_to("models/first")
    (tmp_path / "latest").symlink_to("current")
    for value in (1, 2):  # at first they lead to nothing
        save(tmp_path / "latest", value)
        assert saved(tmp_path / "models/first") == value
    assert (tmp_path / "latest").is_symlink() and (tmp_path / "current").is_symlink()


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_only_a_regular_file_is_replaced(tmp_path, make):
    make(path := tmp_path / "other")
    with pytest.raises(OSError, match="Not a regular file.*other"):
        save(path, 1)
    assert not path.is_file()


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize(
    "url", ["memory://bucket/run", "gs://a/b", "S3://a", "file:///a", "simplecache::s3://a/b"]
)
def test_a_url_is_refused(tmp_path, monkeypatch, url, kind):
    monkeypatch.chdir(tmp_path)
    for use in (lambda path: save(path, 1), saved):
        with pytest.raises(ValueError, match="path must be a local path, got the URL.*mount"):
            use(kind(url))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["12:30", "rate:0.1", "./gs:"])
def test_a_colon_does_not_make_a_url(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    save(name, 1)
    assert saved(tmp_path / name) == 1


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save("~/file", 1)
    assert saved(tmp_path / "file") == saved("~/file") == 1


@pytest.mark.parametrize("is_from_0_2", [False, True])
def test_any_flipped_bit_is_damage_or_harmless(tmp_path, is_from_0_2):
    storage.write(path := tmp_path / "file", "thing", 2, {"value": 1}, {"x": np.full(3, 1)})
    whole = path.read_bytes()
    if is_from_0_2:
        whole = whole.replace(b"label_crc32", b"label_other")
    for bit in range(8 * len(whole)):
        with path.open("r+b") as file:
            file.write((int.from_bytes(whole) ^ (1 << bit)).to_bytes(len(whole)))
        with contextlib.suppress(storage.DamagedFileError):
            kind, description, arrays = storage.read(path, {"thing": 2})
            assert (kind, description, arrays["x"].tolist()) == ("thing", {"value": 1}, [1] * 3)


def test_the_next_version_is_not_taken_for_damage(tmp_path):
    storage.write(tmp_path / "file", "thing", 3, {}, {})
    with pytest.raises(ValueError, match="format version 3.*Upgrade jaxgd"):
        storage.read(tmp_path / "file", {"thing": 2})


def test_a_description_may_be_longer_than_a_header(tmp_path):
    description = {"text": "x" * 101_000_000}
    storage.write(tmp_path / "file", "thing", 1, description, {})
    assert storage.read(tmp_path / "file", {"thing": 1}) == ("thing", description, {})
