import os
from pathlib import Path

import pytest

from conrod.errors import InputError
from conrod.inspect.files import check_writable, replacing, write_text


def test_an_interrupted_write_leaves_the_old_file_alone(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"new")
        file.flush()
        raise KeyboardInterrupt
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"file": "old"}


def test_a_link_and_the_mode_survive(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to("target")
    write_text(link, "new")
    assert (link.is_symlink(), target.read_text(), target.stat().st_mode & 0o777) == (True, "new", 0o600)


def test_a_pipe_is_written_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        check_writable(pipe)
        write_text(pipe, "text")
        assert reader.read() == "text"
    assert pipe.is_fifo()


def test_a_check_leaves_nothing_behind(tmp_path):
    check_writable(tmp_path / "file")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "cause"), [(".", "a directory"), ("no/file", "No such"), ("x" * 300, "too long")])
def test_what_cannot_be_written_is_found_by_the_check(tmp_path, name, cause):
    with pytest.raises(InputError, match=f"cannot write .*{cause}"):
        check_writable(tmp_path / name)


def test_a_read_only_file_is_not_replaced(tmp_path, monkeypatch):
    (tmp_path / "file").touch(0o400)
    if os.geteuid() == 0:  # Whom no mode stops.
        monkeypatch.setattr(os, "access", lambda path, mode: Path(path).stat().st_mode & 0o200)
    with pytest.raises(InputError, match="Permission denied"):
        write_text(tmp_path / "file", "new")
