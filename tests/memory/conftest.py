import pytest


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache of the test's own. Gives the folder of its weights."""
    monkeypatch.setenv("ANYREEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("ANYREEL_CACHE_LIMIT", raising=False)
    return tmp_path / "cache/weights"
