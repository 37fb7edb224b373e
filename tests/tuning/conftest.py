import pytest


@pytest.fixture(autouse=True)
def default_database(tmp_path, monkeypatch):
    """Its path. Each test starts without one."""
    monkeypatch.setenv("CONROD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tuning.sqlite"
