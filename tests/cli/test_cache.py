import pytest

from conrod.store import Cache
from conrod.store.shelf import Shelf


@pytest.fixture(autouse=True)
def cache(folder, monkeypatch):
    monkeypatch.setenv("CONROD_CACHE", str(folder))
    Cache().put("kernel", "key", bytes(5000))


def test_info_and_clear(conrod, folder):
    before = conrod("cache", "info", "--json").json
    assert (before["folder"], before["entries"], list(before["kinds"])) == (str(folder), 1, ["kernel"])
    assert before["bytes"] >= 5000
    assert conrod("cache", "info").out.splitlines()[-1].split()[:2] == ["kernel", "1"]

    assert conrod("cache", "clear", "--json").json == {"freed_bytes": before["bytes"]}
    assert conrod("cache", "info").out.startswith(f"{folder} holds 0 bytes of ")
    assert conrod("cache", "clear") == (0, "Freed 0 bytes.\n", "")
    assert (folder / "relu.onnx").exists()


def test_clear_fails_if_files_stay(conrod, monkeypatch):
    monkeypatch.setattr(Shelf, "remove", lambda self, name: False)
    status, _, err = conrod("cache", "clear")
    assert status == 1
    assert "1 file could not be removed" in err
