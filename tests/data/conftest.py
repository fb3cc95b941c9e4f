import pytest


@pytest.fixture(autouse=True)
def cache(private_cache, tmp_path_factory, monkeypatch):
    """An empty cache for each test, so that none passes on another's tokens."""
    monkeypatch.setenv("LOCKSTEP_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder
