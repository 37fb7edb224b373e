import logging

import pytest


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The folder of an empty cache."""
    monkeypatch.setenv("CONROD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiled(cache, caplog):
    """A function that lists the size classes that have been compiled, starting from an empty cache."""
    caplog.set_level(logging.INFO, "conrod")
    return lambda: [record.args[1] for record in caplog.records if record.msg.startswith("compiling")]
