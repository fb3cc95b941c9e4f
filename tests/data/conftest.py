import pytest

from runner.tracking.logs import set_up_console


@pytest.fixture(autouse=True)
def cache(private_cache, tmp_path_factory, monkeypatch):
    """An empty cache for each test, so that none passes on another's tokens."""
    monkeypatch.setenv("LOCKSTEP_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@pytest.fixture
def console(capfd):
    """A function that returns what was logged since its last call."""
    set_up_console(prints=True)
    return lambda: "".join(capfd.readouterr())
