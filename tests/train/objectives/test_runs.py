"""DPO, GRPO and a user's objective through the command line."""

import json
import math
import shutil

import pytest

from runner import api
from runner.__main__ import main
from tests.support import (
    assert_same_run,
    last_checkpoint,
    metrics,
    refusal,
    saved_tensors,
    tiny,
    train,
)
from tests.support.corpora import json_lines, write
from tests.support.post_training import OWN, REWARD, SIMPO, write_pairs

SMALL = "model.layers=2", "data.split=[3,1,0]", "launcher.threads=1"
DPO = *SMALL, "objective=dpo", "optim.lr=0.01"
GRPO = *SMALL, "objective=grpo", "objective.group_size=4", "generate.max_tokens=4", REWARD
RMS = "layers/blocks.1/activation_rms"


@pytest.fixture
def data(tmp_path):
    return f"data.path={write_pairs(tmp_path / 'pairs.jsonl')[0]}"


def resume(run_dir, *keys):
    assert main([f"run_dir={run_dir}", *keys]) == 0
    return metrics(run_dir)


def test_dpo_keeps_its_reference_when_the_weights_that_it_started_from_are_gone(tmp_path, data):
    train(tmp_path / "base", "model.layers=2", "train.steps=2")
    keys = *DPO, data, f"checkpoint.load={tmp_path}/base", "ema.decay=0.5"
    whole = train(tmp_path / "whole", *keys)
    assert whole[0]["train/loss"] == pytest.approx(math.log(2))
    train(tmp_path / "run", *keys, "train.stop_at=2")
    base = saved_tensors(last_checkpoint(tmp_path / "base"))
    shutil.rmtree(tmp_path / "base")
    assert_same_run(resume(tmp_path / "run", "parallel.tp=2", "parallel.dp=2", "ddp=fsdp"), whole)

    saved = saved_tensors(last_checkpoint(tmp_path / "run"))
    references = {key.partition("/")[2]: saved[key] for key in saved if "reference/" in key}
    assert references.keys() == {key[6:] for key in base if key.startswith("model/")}
    assert all(tensor.equal(base[f"model/{name}"]) for name, tensor in references.items())
    (scores,) = api.run(["task=eval", f"checkpoint.load={tmp_path}/run"]).metrics
    for name in ("valid/loss", "valid/reward_margin", "valid/reward_accuracy"):
        assert scores[name] == pytest.approx(whole[-1][name], rel=1e-4)

    text = write(tmp_path / "text.txt", "The objective goes with its data. " * 9)
    (scores,) = api.run(
        ["task=eval", f"checkpoint.load={tmp_path}/run", f"data.path={text}", "data.packing=stream"]
    ).metrics
    assert scores["valid/perplexity"] > 1


def test_under_lora_the_reference_is_only_a_copy_of_the_adapters(tmp_path, data):
    rows = train(tmp_path / "run", *DPO, data, "model.lora.rank=2")
    assert rows[-1]["train/reward_margin"] != 0
    saved = saved_tensors(last_checkpoint(tmp_path / "run"))
    references = [key for key in saved if key.startswith("reference/")]
    assert references and all("lora_" in key for key in references)
    assert not any(saved[key].any() for key in references if key.endswith("lora_B"))


@pytest.mark.parametrize(
    "extra", ["model.moe.experts=4", "model.dropout=0.2", "model=qwen3_5", "model=llama"]
)
def test_the_micro_batch_changes_no_result_of_dpo(tmp_path, data, extra):
    keys = *DPO, data, extra, "train.steps=2", "optim.eps=1e-4", "diagnostics.every=1"
    one, six = (train(tmp_path / f"{size}", *keys, f"train.micro_batch={size}") for size in (1, 6))
    for row, other in zip(one, six, strict=True):
        for name in ("train/loss", "train/grad_norm", "moe/balance_loss", RMS):
            assert row.get(name, 0) == pytest.approx(other.get(name, 0), rel=1e-4)
    assert 1 <= one[0].get("moe/balance_loss", 1) < 4  # a mean over tokens, and not over pairs


def test_grpo_resumes_on_another_dp_with_the_same_bits(tmp_path, data, capfd):
    keys = *GRPO, data, "train.exact=true", "objective.beta=0.1", "train.micro_batch=2"
    keys += "generate.temperature=0.8", "generate.batch_size=4"
    whole = train(tmp_path / "whole", *keys)
    assert capfd.readouterr().out.count("step 3  sample:") == 2
    assert len({row["train/checksum"] for row in whole}) == 6
    assert all(0 < row["train/logprob_gap"] < 1e-5 for row in whole)
    assert whole[2]["valid/loss"] == -whole[2]["valid/reward"] < 0
    train(tmp_path / "run", *keys, "train.stop_at=2", "parallel.dp=2", "ddp=fsdp")
    for key in ("generate.batch_size=8", "objective.group_size=2", "objective=lm"):
        assert f"{key.partition('=')[2]}, but" in refusal(
            capfd, f"run_dir={tmp_path}/run", key, REWARD
        )
    assert resume(tmp_path / "run", "parallel.dp=4", REWARD) == whole
    (scores,) = api.run(["task=eval", f"checkpoint.load={tmp_path}/run", REWARD]).metrics
    assert scores["valid/reward"] == whole[-1]["valid/reward"]
    assert main(["task=verify", f"checkpoint.branch={tmp_path}/run", REWARD]) == 0


def test_verify_follows_the_routers_and_rollouts_of_one_process(data, capfd):
    keys = "task=verify", "parallel.pp=2", "precision=bf16", "model.moe.experts=4"
    assert main(tiny(*DPO, data, *keys)) == 0
    assert main(tiny(*GRPO, data, *keys, "objective.beta=0.1")) == 0
    assert "of 36 differ" in capfd.readouterr().out


def test_verify_refuses_to_compare_gradients_that_are_all_zero(data, capfd):
    keys = *SMALL, "objective=grpo", "objective.group_size=4", "generate.max_tokens=4", data
    assert "leaves nothing to compare" in refusal(capfd, *tiny(*keys, "task=verify"))


def test_the_shipped_experiment_learns_from_chance(tmp_path):
    keys = "+exp=grpo_letters", "device=cpu", "launcher.threads=1", "eval.every=100"
    assert main([*keys, f"run_dir={tmp_path}"]) == 0
    rows = metrics(tmp_path)
    assert rows[0]["train/reward"] < 1 / 8 and rows[-1]["valid/reward"] > 0.9


def test_an_epoch_of_grpo_gives_each_prompt_one_group(tmp_path):
    records = [{"prompt": f"{n}:", "answer": "e", "id": n} for n in range(9)]
    path, seen = write(tmp_path / "prompts.jsonl", json_lines(records)), tmp_path / "seen"
    reward = (
        f"def f(_, record):\n    print(record['id'], file=open({str(seen)!r}, 'a'))\n    return 1"
    )
    keys = [key for key in tiny(*GRPO) if not key.startswith("train.steps")]
    keys += [f"objective.reward={write(tmp_path / 'own.py', reward)}:f", f"data.path={path}"]
    assert main([*keys, "train.epochs=1", "data.split=[1,0,0]", f"run_dir={tmp_path}/run"]) == 0
    ids = list(map(json.loads, seen.read_text().split()))
    assert sorted(ids[::4]) == list(range(9)) and ids == [n for n in ids[::4] for _ in range(4)]


@pytest.mark.parametrize(
    ("name", "fault", "layout"),
    [
        ("raises", "raised KeyError('no such field'), in line", "parallel.dp=2"),
        ("infinite", "returned inf, and not a finite number", "parallel.dp=1"),
        ("silent", "returned None, and not a finite number", "parallel.dp=1"),
    ],
)
def test_a_faulty_reward_is_named_with_its_record(tmp_path, data, capfd, name, fault, layout):
    keys = *GRPO, data, f"objective.reward={OWN}:{name}", layout, f"run_dir={tmp_path}/run"
    message = refusal(capfd, *tiny(*keys))
    assert f"objectives.py:{name} {fault}" in message and "'answer': 'e'" in message


def test_a_users_objective_is_validated_with_its_own_loss(tmp_path):
    keys = "model.layers=1", f"objective.provider={OWN}:Focal", "objective.options.gamma=0"
    focal, plain = train(tmp_path / "focal", *keys), train(tmp_path / "plain", "model.layers=1")
    assert 0 < focal[-1].pop("valid/confidence") < 1
    assert [row["train/loss"] for row in focal] == pytest.approx([r["train/loss"] for r in plain])
    assert focal[-1]["valid/loss"] == pytest.approx(plain[-1]["valid/loss"])
    steep = train(tmp_path / "steep", *keys, "objective.options.gamma=200")
    assert steep[-1]["valid/loss"] < 0.9 * plain[-1]["valid/loss"]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (f"objective.provider={OWN}:Summed", "needs a value for each token, of shape [12, 16]"),
        (f"objective.provider={OWN}:Undeclared", "but returned ['loss', 'more']"),
        (SIMPO, "reads the data of objective=dpo"),
        (f"objective.provider={OWN}:vowels", "must extend api.Objective"),
        (f"objective.provider={OWN}:Focal objective.options.gama=1", "did you mean gamma?"),
        (f"objective.provider={OWN}:Clashing", "logs lr, which the run has already"),
        (f"objective.provider={OWN}:Detached", "has no gradient"),
        (f"objective.provider={OWN}:Unreferenced", "set uses_reference = True"),
        (f"objective.provider={OWN}:Unguarded {' '.join(GRPO)}", "a finite number for each reward"),
        ("objective.beta=0.5", "it needs objective=dpo or grpo"),
        ("objective=dpo objective.beta=0", "without a gradient"),
        ("objective=dpo model.z_loss=0.1", "it needs objective=lm"),
        ("objective=dpo model=t5", "needs a decoder-only model"),
        ("objective=dpo data.packing=stream", "needs whole records"),
        ("objective=dpo task=plan", "task=plan needs objective=lm"),
        ("objective=dpo task=eval checkpoint.load=/no/such/run", "/no/such/run"),
        ("objective=grpo", "doesn't divide into groups of objective.group_size=8"),
        ("objective=grpo objective.group_size=4 generate.top_k=1", "greedy"),
        ("objective=grpo objective.group_size=4 data.skip=[2,8]", "would split a group"),
        ("objective=grpo objective.group_size=4 objective.reward=none.py:f", "no file none.py"),
    ],
)
def test_refusals(tmp_path, capfd, keys, expected):
    assert expected in refusal(capfd, *tiny(f"run_dir={tmp_path}", *keys.split()))


@pytest.mark.parametrize(("opening", "score"), [("A:", 1), ("<think>", 0)])
def test_a_reply_that_ends_inside_its_reasoning_is_wrong(tmp_path, opening, score):
    """The model learns to write "7" after either prompt."""
    pairs = [{"prompt": f"{n}{opening}", "completion": "7", "answer": 7} for n in range(40)]
    path = write(tmp_path / "sevens.jsonl", json_lines(pairs))
    keys = "model.layers=1", f"data.path={path}", "data.split=[1,1,0]"
    learning = "optim.lr=0.02", "train.steps=30", "eval.every=null", f"eval.generate.seven={path}"
    assert train(tmp_path / "run", *keys, *learning)[-1]["eval/seven/exact_match"] == score
    keys = "objective=grpo", f"data.path={path}", "generate.max_tokens=3", "generate.top_k=1"
    (scores,) = api.run(["task=eval", f"checkpoint.load={tmp_path}/run", *keys]).metrics
    assert scores["valid/reward"] == score and scores["valid/completion_length"] == 2


def test_a_subclass_of_grpo_keeps_its_metrics(tmp_path, data):
    keys = *GRPO, data, f"objective.provider={OWN}:Reinforce", "objective.beta=1", "train.steps=2"
    first, second = train(tmp_path / "run", *keys)
    # Each of the four tokens has about the probability 1 / 257.
    assert first["train/loss"] == pytest.approx(first["train/reward"] * 4 * math.log(257), rel=0.1)
    assert first["train/kl"] == 0 < second["train/kl"] and second["train/logprob_gap"] < 1e-5


def test_a_run_without_any_signal_says_so(tmp_path, data, capfd):
    train(tmp_path / "run", *GRPO[:-1], data, "train.steps=21", "eval.every=null")
    output = capfd.readouterr()
    assert "reward 0.000" in output.out and output.err.count("nothing to learn") == 1
