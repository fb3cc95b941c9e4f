import os

import pytest

from runner.errors import InputError
from runner.weights.hub import fetch_weights


@pytest.fixture
def from_hub():
    """Fetches a model, or skips the test where the hub can't be reached."""

    def fetch(name):
        try:
            fetch_weights(name)
        except InputError as error:
            (pytest.fail if os.environ.get("LOCKSTEP_REQUIRE_ALL") == "1" else pytest.skip)(
                str(error)
            )
        return name

    return fetch
