"""A file's new name reaches the disk, where the system can promise that."""

import os

from opegym_core.files.atomic import atomic_write


def test_the_folder_is_synced_once_the_file_has_its_name(tmp_path, monkeypatch):
    path, synced = tmp_path / "log", []
    monkeypatch.setattr(os, "fsync", lambda x: synced.append((os.fstat(x).st_ino, path.exists())))
    with atomic_write(path) as file:
        file.write(b"whole")
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_a_folder_that_cannot_be_opened_is_no_error(tmp_path, monkeypatch):
    def as_on_windows(*_):
        raise PermissionError

    with monkeypatch.context() as patch, atomic_write(tmp_path / "log") as file:
        patch.setattr(os, "open", as_on_windows)
        file.write(b"whole")
    assert (tmp_path / "log").read_bytes() == b"whole"
