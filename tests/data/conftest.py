import pytest


@pytest.fixture(autouse=True)
def empty_cache(cache):
    """Every test of the data starts with an empty cache."""
