"""`+exp=chat_lora`, on the real SmolLM2."""

import pytest

from runner.__main__ import main
from tests.support import last_checkpoint, metrics
from tests.support.chats import random_chats, write_chats

pytestmark = pytest.mark.hub


def test_it_learns_and_its_checkpoint_is_under_40_mb(from_hub, tmp_path, capfd):
    model, run = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path / "run"
    write_chats(chats := tmp_path / "chats.jsonl", random_chats(1) * 3)
    command = ["+exp=chat_lora", f"model.pretrained={model}", f"data.path={chats}", "device=cpu"]
    assert main([*command, f"run_dir={run}", "data.seq_len=48", "data.split=[1,0,0]"]) == 0
    assert "no effect" not in capfd.readouterr().err
    first, *_, last = metrics(run)
    assert last["train/loss"] < first["train/loss"]
    assert sum(file.stat().st_size for file in last_checkpoint(run).rglob("*")) < 40e6
