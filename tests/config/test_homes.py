"""A path in the home folder of a user who doesn't exist."""

import pytest

from tests.support import refusal


@pytest.mark.parametrize("sweep", [[], ["-m", "seed=1,2"]])
@pytest.mark.parametrize(
    "key", ["run_dir", "checkpoint.load", "checkpoint.branch", "model.pretrained", "data.cache_dir"]
)
def test_it_is_refused_by_its_key(key, sweep, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    message = refusal(capfd, *sweep, f"{key}=~nouser/x")
    assert f"{key}=~nouser/x" in message
    assert "no such home folder" in message
    assert not any(tmp_path.iterdir())
