"""Data that the objective's sample format can't use is refused before the ranks start."""

import pytest

from tests.support import refusal, tiny


def test_t5_refuses_completions(tmp_path, capfd):
    (path := tmp_path / "pairs.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 50)
    command = tiny("model=t5", f"data.path={path}", f"run_dir={tmp_path}/run")
    assert "learns by filling in spans of plain text" in refusal(capfd, *command)


@pytest.mark.parametrize("length", ["train.steps=2", "train.epochs=1"])
def test_a_provider_must_give_training_samples(length, tmp_path, capfd):
    (path := tmp_path / "own.py").write_text("def empty(*_):\n    return [], None, None\n")
    command = f"data.provider={path}:empty", length, f"run_dir={tmp_path}/run"
    assert "gave no training samples" in refusal(capfd, *command)
