import itertools
import logging
import os
import pwd
import stat
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from conrod.store import Cache, cache_folder

MB = 1 << 20
TRAILER_BYTES = 40


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


def files_of(cache):
    return sorted(path for path in cache.folder.rglob("*") if path.is_file())


def noise(size):
    return np.random.default_rng(size).bytes(size)


def python(source, *arguments):
    return subprocess.Popen([sys.executable, "-c", source, *map(str, arguments)], stdout=subprocess.PIPE, text=True)


def test_the_folder_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("CONROD_CACHE", str(tmp_path / "a"))
    assert cache_folder() == Cache().folder == tmp_path / "a"
    monkeypatch.setenv("CONROD_CACHE", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "b"))
    assert cache_folder() == tmp_path / "b/conrod"
    assert not list(tmp_path.iterdir())


def test_a_user_with_no_home_has_no_cache(monkeypatch):
    for name in ("CONROD_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    cache = Cache()
    assert cache.folder is None
    assert not cache.put("kernel", "k", b"x")
    assert cache.get("kernel", "k") is cache.map("kernel", "k") is None
    assert cache.usage().entries == cache.clear() == 0


@pytest.mark.parametrize("size", [0, 1, 2 * MB - 1, 2 * MB, 4 * MB + 3])
def test_what_is_put_comes_back(cache, size):
    assert cache.get("weights", "k") is cache.map("weights", "k") is None
    assert cache.put("weights", "k", noise(size))
    assert cache.get("weights", "k") == noise(size)
    pages = cache.map("weights", "k")
    assert pages.address % (2 * MB) == 0
    assert bytes(pages.view) == noise(size)
    assert cache.get("kernel", "k") is cache.get("weights", "other") is None


@pytest.mark.parametrize("seed", range(4))
def test_chunks_may_be_cut_anywhere(cache, seed):
    data = noise(9 * MB + 1)
    cuts = [0, *sorted(np.random.default_rng(seed).integers(0, len(data), 3**seed)), len(data)]
    assert cache.put_pages("weights", "k", (data[start:end] for start, end in itertools.pairwise(cuts)))
    assert cache.get("weights", "k") == data


def test_chunks_may_be_arrays_of_any_type_and_stride(cache):
    grid = np.arange(24, dtype=np.float32).reshape(4, 6)
    arrays = [grid, grid.T, grid[0, ::2], grid[:0], np.array(5), grid.astype(ml_dtypes.bfloat16), grid.data]
    assert cache.put_pages("weights", "k", [*arrays, bytearray(b"end"), b""])
    assert cache.get("weights", "k") == b"".join(array.tobytes() for array in arrays) + b"end"


def test_keys_are_any_text_and_kinds_are_words(cache):
    keys = ["../../up", "a/b", "", "\0", "\udc80", "long" * 500, b"\xff"]
    for index, key in enumerate(keys):
        cache.put("kernel", key, bytes([index]))
    assert [cache.get("kernel", key)[0] for key in keys] == list(range(len(keys)))
    assert len({path.parent for path in files_of(cache)}) == 1
    with pytest.raises(ValueError, match="kind"):
        cache.put("../kernel", "k", b"")


def flip(*positions):
    def damage(data):
        for position in positions:
            data[position] ^= 0x80

    return damage


def swap(first, second, size):
    def damage(data):
        one, other = slice(first, first + size), slice(second, second + size)
        data[one], data[other] = data[other], data[one]

    return damage


DAMAGE = {
    "first byte": flip(0),
    "second block": flip(3 * MB),
    "tail": flip(4 * MB + 50),
    "length": flip(-TRAILER_BYTES),
    "checksum": flip(-1),
    "two top bits of a row": flip(7, 15),
    "two top bits of a column": flip(7, 7 + MB),
    "words swapped": swap(0, 8, 8),
    "pages swapped": swap(0, 8192, 4096),
    "blocks swapped": swap(0, 2 * MB, 2 * MB),
    "page lost": lambda data: data.__setitem__(slice(4096, 8192), bytes(4096)),
    "truncated": bytearray.pop,
    "extended": lambda data: data.append(0),
    "emptied": bytearray.clear,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_misses_and_can_be_replaced(cache, caplog, damage):
    cache.put("weights", "k", noise(4 * MB + 100))
    [path] = files_of(cache)
    data = bytearray(path.read_bytes())
    DAMAGE[damage](data)
    path.write_bytes(data)
    with caplog.at_level(logging.DEBUG, "conrod"):
        assert cache.get("weights", "k") is cache.map("weights", "k") is None
    assert [record.levelno for record in caplog.records] == [logging.INFO] * 2
    assert cache.put("weights", "k", b"new")
    assert cache.get("weights", "k") == b"new"


def test_an_entry_under_another_key_misses(cache):
    cache.put("kernel", "a", b"one")
    cache.put("kernel", "b", b"two")
    first, second = files_of(cache)
    first.replace(second)
    assert cache.get("kernel", "a") is cache.get("kernel", "b") is None


def test_the_cache_is_private(cache, monkeypatch):
    cache.put("kernel", "k", b"code")
    [path] = files_of(cache)
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in (cache.folder, path.parent)} == {0o700}
    if os.geteuid() == 0:
        os.chown(path, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    assert cache.get("kernel", "k") is None


def test_a_folder_that_cannot_exist_only_misses(tmp_path):
    (tmp_path / "file").write_text("in the way")
    cache = Cache(tmp_path / "file/cache")
    assert not cache.put("kernel", "k", b"x")
    assert cache.get("kernel", "k") is None
    assert cache.usage().entries == cache.clear() == 0


def test_a_read_only_cache_still_serves(cache, monkeypatch):
    cache.put("kernel", "old", b"x")
    real_open = os.open

    def refuse(*arguments, **options):
        raise OSError(30, "Read-only file system")

    def open_for_reading(path, flags, *arguments, **options):
        return refuse() if flags & os.O_CREAT else real_open(path, flags, *arguments, **options)

    with monkeypatch.context() as patch:  # Permissions would not stop the administrator.
        patch.setattr(os, "open", open_for_reading)
        patch.setattr(os, "utime", refuse)
        patch.setattr(os, "unlink", refuse)
        assert not cache.put("kernel", "new", b"y")
        assert cache.clear() == 0
        assert cache.get("kernel", "old") == b"x"


def test_a_write_that_runs_out_of_room_keeps_the_old_entry(cache):
    cache.put("weights", "k", b"old")
    source = """
import resource, sys
from conrod.store import Cache
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
print([Cache(sys.argv[1]).put("weights", "k", bytes(size)) for size in (990, 3 << 20)])
"""
    assert python(source, cache.folder).communicate()[0].strip() == "[False, False]"
    assert cache.get("weights", "k") == b"old"
    assert len(files_of(cache)) == 1


def test_the_producers_error_is_raised_and_leaves_nothing(cache):
    with pytest.raises(ZeroDivisionError):
        cache.put_pages("weights", "k", (bytes(3 * MB // divisor) for divisor in (1, 0)))
    assert files_of(cache) == []


def test_the_least_recently_used_entry_goes_first(tmp_path):
    cache = Cache(tmp_path, limit_bytes=3500)
    for key in "abc":
        cache.put("kernel", key, bytes(1000))
    cache.get("kernel", "a")
    cache.put("kernel", "d", bytes(1000))
    assert [key for key in "abcd" if cache.get("kernel", key)] == ["a", "c", "d"]

    assert not cache.put("kernel", "too large", bytes(3500))
    assert cache.usage().entries == len(files_of(cache)) == 3
    assert cache.put("kernel", "nearly all", bytes(3400))
    assert cache.usage().kinds == {"kernel": (1, 3400 + TRAILER_BYTES)}


def test_small_writes_keep_the_bound_with_few_scans(tmp_path, monkeypatch):
    scans = []
    real_scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scans.append(path) or real_scandir(path))
    for index in range(300):
        Cache(tmp_path / "roomy").put("kernel", str(index), bytes(1000))
    assert len(scans) == 1

    tight = Cache(tmp_path / "tight", limit_bytes=20_000)
    for index in range(400):
        tight.put("kernel", str(index), bytes(60))
        assert tight.usage().bytes <= 20_000
    assert tight.usage().bytes > 18_000


def test_mapped_pages_outlive_their_entry(cache):
    cache.put("weights", "k", noise(3 * MB))
    pages = cache.map("weights", "k")
    cache.put("weights", "k", b"replaced")
    cache.clear()
    assert bytes(pages.view) == noise(3 * MB)


def test_a_dead_writers_file_is_swept_once_it_is_old(cache):
    source = """
import os, sys
from conrod.store import Cache
Cache(sys.argv[1]).put_pages("weights", "k", (bytes(3 << 20) if alive else os._exit(0) for alive in (True, False)))
"""
    for _ in range(2):
        python(source, cache.folder).communicate()
    assert cache.get("weights", "k") is None
    assert cache.usage().entries == 0
    old, recent = files_of(cache)
    os.utime(old, (0, 0))
    cache.put("kernel", "k", b"x")
    assert (old.exists(), recent.exists()) == (False, True)


def test_usage_and_clear_see_only_conrods_files(cache):
    cache.put("kernel", "a", bytes(10))
    cache.put("kernel", "b", bytes(20))
    cache.put("weights", "a", bytes(300))
    ours = files_of(cache)[0]
    others = [cache.folder / ours.name, cache.folder / "thesis.txt", ours.parent / "notes.partial"]
    for path in others:
        path.write_text("mine")

    usage = cache.usage()
    assert usage.kinds == {"kernel": (2, 30 + 2 * TRAILER_BYTES), "weights": (1, 300 + TRAILER_BYTES)}
    assert (usage.folder, usage.limit_bytes, usage.entries) == (cache.folder, 8 << 30, 3)
    assert cache.clear() == usage.bytes
    assert files_of(cache) == sorted(others)
    assert cache.put("kernel", "a", b"again")


def test_processes_that_race_see_only_whole_entries(tmp_path):
    source = """
import logging, sys
from conrod.store import Cache
logging.basicConfig(level=logging.INFO, stream=sys.stdout)  # A torn entry would be logged.
cache, mark, hits = Cache(sys.argv[1], limit_bytes=350_000), int(sys.argv[2]), 0
for turn in range(200):
    assert cache.put("kernel", str(turn % 4), bytes([mark]) * 100_000)
    if data := cache.get("kernel", str(turn % 3)):
        assert data == data[:1] * 100_000
        hits += 1
print(hits > 0)
"""
    writers = [python(source, tmp_path, mark) for mark in range(3)]
    assert [writer.communicate()[0] for writer in writers] == ["True\n"] * 3


def test_a_warm_start_imports_nothing_heavy(tmp_path, monkeypatch):
    monkeypatch.setenv("CONROD_CACHE", str(tmp_path))
    source = """
import sys
from conrod.store import Cache
Cache().get("kernel", "k")
print(sys.modules.keys() & {"llvmlite", "onnx", "ml_dtypes", "platformdirs"})
"""
    assert python(source).communicate()[0].strip() == "set()"
