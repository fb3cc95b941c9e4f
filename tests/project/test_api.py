"""`api.run` and `api.load`."""

import json
import os
import subprocess
import sys

import hydra
import pytest
import torch
import transformers

from runner import api
from runner.tokenizers.tokenizer import byte_tokenizer
from tests.support import ROOT, metrics, tiny
from tests.support.theirs import save_random


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("runs") / "it's ${here}"
    quoted = str(run_dir).replace("$", r"\$")
    result = api.run(tiny(f'run_dir="{quoted}"', "model.layers=2", "ema.decay=0.9"))
    assert result.run_dir == run_dir
    return result


def test_the_result_has_the_rows(trained):
    lines = (trained.run_dir / "metrics.jsonl").read_text().splitlines()
    assert trained.metrics == list(map(json.loads, lines)) and len(lines) == 6


def test_an_evaluation_gives_one_row(trained, tmp_path):
    (tmp_path / "run").symlink_to(trained.run_dir)
    (row,) = api.run(["task=eval", f"checkpoint.load={tmp_path}/run", "eval.batches=1"]).metrics
    assert row["valid/loss"] == pytest.approx(trained.metrics[-1]["valid/loss"])


def test_a_sweep_gives_its_points_even_inside_another_hydra_program(tmp_path):
    with hydra.initialize(version_base=None):
        keys = tiny(f"run_dir={tmp_path}", "model.layers=1", "train.steps=1", "seed=1,2")
        result = api.run(["-m", *keys])
        assert hydra.compose(overrides=["+a=1"]) == {"a": 1}
    first, second = (point.metrics[0]["train/loss"] for point in result.points)
    assert result.run_dir == tmp_path and first != second


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["optim.lrr=1"], "did you mean optim.lr"),
        ("optim.lr=1", "list of strings"),
        (["--no-such-flag"], "runs no task"),
        (["--cfg", "job"], "runs no task"),
        (["callbacks=[__main__:Mine]", "parallel.dp=2"], "a file of its own"),
    ],
)
def test_bad_input_raises(overrides, words):
    with pytest.raises(api.InputError, match=words):
        api.run(overrides)


SCRIPT = """
import sys
from runner import api

assert not {"hydra", "runner.cli", "runner.job"} & set(sys.modules)
print("the script has started")

class Mine(api.Callback):
    def on_step(self, run):
        run.log("mine", run.step)

assert api.run([*sys.argv[1:], "run_dir=one", "callbacks=[__main__:Mine]"]).metrics[1]["mine"] == 2
assert len(api.run([*sys.argv[1:], "run_dir=two", "parallel.dp=2"]).metrics) == 2
"""


def test_a_script_needs_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py", *tiny("model.layers=1", "train.steps=2")]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert output.count("the script has started") == 1
    one, two = (metrics(tmp_path / name)[-1]["valid/loss"] for name in ("one", "two"))
    assert one == pytest.approx(two, rel=1e-5)


def test_a_loaded_checkpoint_has_the_saved_weights(trained):
    plain, ema = (api.load(trained.run_dir, keys) for keys in ([], ["checkpoint.weights=ema"]))
    ids = torch.tensor([plain.tokenizer.encode("def f(x):")])
    assert plain.model(ids).shape == (1, 9, 257)
    assert not torch.allclose(plain.model(ids), ema.model(ids))
    assert "blocks.1.mlp.up.weight" in dict(plain.model.named_parameters())
    texts = [plain.generate("def", max_tokens=8, seed=seed) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    for call, words in [
        (lambda: plain.generate("def", max_token=1), "did you mean max_tokens"),
        (lambda: plain.generate("def", temperature=-1), "generate.temperature=-1"),
        (lambda: plain.model(ids[0]), r"\[batch, sequence\]"),
        (lambda: plain.model(ids + 257), "from 0 to 256"),
        (lambda: plain.model(ids.repeat(1, 2)), "model.max_positions=16"),
        (lambda: api.load(trained.run_dir / "logs"), "holds no checkpoint"),
        (lambda: api.load(trained.run_dir / "nothing"), "no such folder"),
    ]:
        with pytest.raises(api.InputError, match=words):
            call()


def test_a_list_of_checkpoints_is_averaged(trained, tmp_path):
    other = api.run(tiny(f"run_dir={tmp_path}", "model.layers=2", "train.steps=1", "seed=9"))
    folders = [trained.run_dir, other.run_dir]
    one, two, mean = (api.load(path).model.state_dict() for path in (*folders, folders))
    torch.testing.assert_close(mean, {name: (one[name] + two[name]) / 2 for name in one})
    with pytest.raises(api.InputError, match=r"checkpoint\.load"):
        api.load([])


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_a_loaded_model_equals_that_of_transformers(kind, tmp_path):
    save_random(kind, tmp_path)
    byte_tokenizer().save(tmp_path)
    loaded, ids = api.load(tmp_path), torch.arange(97, 109).view(2, 6)
    if kind == "t5":
        theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
        expected = theirs(ids, decoder_input_ids=ids[:, :3]).logits
        torch.testing.assert_close(
            loaded.model(ids, decoder_tokens=ids[:, :3]), expected, atol=1e-4, rtol=1e-4
        )
        return
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.model(ids), theirs(ids).logits, atol=1e-4, rtol=1e-4)
    beyond_the_tokenizer = list(range(257, 361))
    greedy = theirs.generate(ids, max_new_tokens=5, suppress_tokens=beyond_the_tokenizer)
    texts = loaded.generate(["abcdef", "ghijkl"], temperature=0, max_tokens=5)
    assert texts == [loaded.tokenizer.decode(row[6:]) for row in greedy]
