import hashlib
import os
import time

import numpy as np
import pytest

from conrod import system
from conrod.store import Cache, digest_file

CONTENT = np.random.default_rng(0).bytes(700_001)
DIGEST = hashlib.sha256(CONTENT).hexdigest()
SECOND = 10**9


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


@pytest.fixture
def model(tmp_path):
    with open(tmp_path / "model", "w+b", buffering=0) as file:
        file.write(CONTENT)
        yield file


def set_clock(monkeypatch, file, age_ns):
    now = system.file_signature(file.fileno()).ctime_ns + age_ns
    monkeypatch.setattr(time, "time_ns", lambda: now)


def overwrite_keeping_mtime(file):
    before = os.fstat(file.fileno())
    while os.fstat(file.fileno()).st_ctime_ns == before.st_ctime_ns:  # Until the file system's clock ticks.
        os.pwrite(file.fileno(), b"new", 0)
        os.utime(file.fileno(), ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_settled_file_is_read_once(cache, model, monkeypatch):
    set_clock(monkeypatch, model, 10 * SECOND)
    model.seek(5)
    assert digest_file(cache, model.fileno()) == DIGEST
    assert model.tell() == 5
    with open(model.name, "ab") as unreadable:
        assert digest_file(cache, unreadable.fileno()) == DIGEST


def test_a_change_that_keeps_size_and_mtime_is_seen(cache, model, monkeypatch):
    set_clock(monkeypatch, model, 10 * SECOND)
    digest_file(cache, model.fileno())
    overwrite_keeping_mtime(model)
    assert digest_file(cache, model.fileno()) == hashlib.sha256(b"new" + CONTENT[3:]).hexdigest()


@pytest.mark.parametrize(
    ("ctime_ns", "age_ns", "remembered"),
    [
        (SECOND + 1, SECOND // 100, 0),
        (SECOND + 1, -SECOND, 0),
        (SECOND + 1, SECOND, 1),
        (SECOND, 2 * SECOND, 0),
        (SECOND, 4 * SECOND, 1),
    ],
)
def test_a_fresh_file_is_not_remembered(cache, model, monkeypatch, ctime_ns, age_ns, remembered):
    real_signature = system.file_signature
    monkeypatch.setattr(system, "file_signature", lambda fd: real_signature(fd)._replace(ctime_ns=ctime_ns))
    set_clock(monkeypatch, model, age_ns)
    assert digest_file(cache, model.fileno()) == DIGEST
    assert cache.usage().entries == remembered


def test_a_file_that_changes_while_it_is_read_is_not_remembered(cache, model, monkeypatch):
    set_clock(monkeypatch, model, 10 * SECOND)
    real_read = system.read_at
    monkeypatch.setattr(system, "read_at", lambda *where: overwrite_keeping_mtime(model) or real_read(*where))
    digest_file(cache, model.fileno())
    assert cache.usage().entries == 0
