"""Each objective's second step, against plain PyTorch on one sequence at a time."""

import re

import pytest
import torch
import torch.nn.functional as F

from tests.support.plain_gpt import gpt_logits
from tests.support.post_training import OWN, REWARD, SIMPO, second_step, write_pairs
from tests.support.user_code.objectives import vowels

MODEL = "model.layers=2", "model.init_std=0.1", "optim.lr=0.01", "schedule.warmup_steps=0"
ONE, TP_PP = "", "parallel.tp=2 parallel.pp=2 parallel.sequence_parallel=true"
# The replicas' shares are uneven, and under GRPO a group spans both.
FSDP, CP = "parallel.dp=2 ddp=fsdp", "parallel.cp=2"
END = 256


def log_probs(weights, prompt, completion, temperature=1.0):
    ids = torch.tensor([*prompt, *completion])
    logits = gpt_logits(weights, ids[None, :-1], heads=4)[0] / temperature
    return -F.cross_entropy(logits, ids[1:], reduction="none")[len(prompt) - 1 :]


def learning(step):
    return {name: weight.requires_grad_() for name, weight in step["weights"].items()}


def merged(weights, scale):
    """With LoRA's adapters added to their base."""
    plain = {name: weight for name, weight in weights.items() if "lora" not in name}
    for layer in {name.rpartition(".")[0] for name in weights.keys() - plain.keys()}:
        first = re.sub("key|value", "query", layer)  # GPT-2's three share their A
        change = weights[f"{layer}.lora_B"] @ weights[f"{first}.lora_A"]
        plain[f"{layer}.weight"] = plain[f"{layer}.weight"] + scale * change
    return plain


def assert_matches(step, figures):
    expected = {name: float(value.detach()) for name, value in figures.items()}
    found = {name: step["figures"][name] for name in expected}
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-6)
    figures["loss"].backward()
    whole = torch.cat([step["weights"][name].grad.flatten() for name in step["gradients"]]).norm()
    assert whole > 1e-3
    for name, gradient in step["gradients"].items():
        expected = step["weights"][name].grad
        assert (gradient - expected).norm() <= 1e-4 * max(expected.norm(), whole / 100), name


def records_of(step, records):
    """The file's records that the step's pairs were made of, found by their text."""
    by_text = {
        tuple((r["prompt"] + r[s]).encode() for s in ("chosen", "rejected")): r for r in records
    }
    return [
        by_text[tuple(bytes(side[: side.index(END)]) for side in pair)]
        for pair in step["samples"]["tokens"].tolist()
    ]


def sides(weights, record):
    completions = ([*record[side].encode(), END] for side in ("chosen", "rejected"))
    return [log_probs(weights, record["prompt"].encode(), ids) for ids in completions]


@pytest.mark.parametrize(
    "layout",
    [ONE, "train.micro_batch=1", TP_PP, FSDP, CP, f"{FSDP} model.lora.rank=2 model.lora.alpha=6"],
)
def test_dpo(layout, tmp_path):
    path, records = write_pairs(tmp_path / "pairs.jsonl")
    keys = "objective=dpo", "objective.beta=0.3", "train.global_batch=6", "train.micro_batch=2"
    step = second_step(*MODEL, *keys, f"data.path={path}", *layout.split())
    policy = merged(learning(step), scale=3)
    base = {name: weight for name, weight in step["start"].items() if "lora" not in name}

    def likelihoods(weights):
        pairs = (sides(weights, record) for record in records_of(step, records))
        return torch.stack([side.sum() for pair in pairs for side in pair]).view(-1, 2)

    chosen, rejected = 0.3 * (likelihoods(policy) - likelihoods(base)).T
    figures = {
        "loss": -F.logsigmoid(chosen - rejected).mean(),
        "reward_margin": (chosen - rejected).mean(),
        "reward_accuracy": (chosen > rejected).double().mean(),
        "chosen_reward": chosen.mean(),
    }
    assert_matches(step, figures)


@pytest.mark.parametrize("layout", [ONE, TP_PP, FSDP])
def test_grpo(layout, tmp_path):
    path, _ = write_pairs(tmp_path / "prompts.jsonl")
    keys = "objective=grpo", "objective.beta=0.5", "objective.group_size=3", REWARD
    keys += "train.global_batch=12", "train.micro_batch=4", "generate.max_tokens=9"
    keys += "generate.temperature=1.5", "data.tokenizer=char", "optim.lr=0.002"
    step = second_step(*MODEL, *keys, f"data.path={path}", *layout.split())
    policy, samples = learning(step), step["samples"]
    letters = sorted("etaoinshr")
    end = step["weights"]["embedding.tokens.weight"].size(0) - 1

    prompts, completions = [], []
    for tokens, labels in zip(samples["tokens"].tolist(), samples["labels"].tolist(), strict=True):
        completions.append(ids := [label for label in labels if label >= 0])
        prompts.append(tokens[: labels.index(ids[0]) + 1])
        assert end not in ids[:-1] and (ids[-1] == end or len(ids) == 9)
    assert prompts[::3] == prompts[1::3] == prompts[2::3] and len(set(map(len, completions))) > 1
    texts = ("".join([*letters, "\ufffd", ""][i] for i in ids) for ids in completions)
    rewards = torch.tensor([vowels(text, {"answer": "e"}) for text in texts]).double().view(-1, 3)
    advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)

    def by_token(weights):
        pairs = zip(prompts, completions, strict=True)
        return torch.cat([log_probs(weights, *pair, temperature=1.5) for pair in pairs])

    now, gap = by_token(policy), by_token(step["start"]) - by_token(policy)
    lengths = torch.tensor([*map(len, completions)])
    weights, kl = advantages.flatten().repeat_interleave(lengths), gap.exp() - gap - 1
    figures = {
        "loss": (-weights * (now - now.detach()).exp() + 0.5 * kl).mean(),
        "kl": kl.mean(),
        "reward": rewards.mean(),
        "completion_length": lengths.double().mean(),
        "logprob_gap": torch.zeros(()),
    }
    assert_matches(step, figures)


def text_log_probs(step):
    tokens, labels = step["samples"]["tokens"], step["samples"]["labels"]
    return -F.cross_entropy(gpt_logits(learning(step), tokens, 4).mT, labels, reduction="none")


@pytest.mark.parametrize("layout", [ONE, TP_PP])
def test_a_users_loss_for_each_token(layout):
    keys = f"objective.provider={OWN}:Focal", "objective.options={gamma: 30}"
    step = second_step(*MODEL, *keys, *layout.split())
    found = text_log_probs(step)
    loss = (-((1 - found.exp()) ** 30) * found).mean()
    assert_matches(step, {"loss": loss, "confidence": found.exp().mean()})


def test_a_users_loss_sees_whole_sequences_under_context_parallelism():
    step = second_step(*MODEL, f"objective.provider={OWN}:WorstToken", CP)
    assert_matches(step, {"loss": -text_log_probs(step).amin(1).mean()})


def test_a_users_loss_for_each_pair(tmp_path):
    path, records = write_pairs(tmp_path / "pairs.jsonl")
    keys = "objective=dpo", SIMPO, "objective.beta=2"
    step = second_step(*MODEL, *keys, f"data.path={path}")
    policy = learning(step)
    pairs = (sides(policy, record) for record in records_of(step, records))
    margins = torch.stack([chosen.mean() - rejected.mean() for chosen, rejected in pairs])
    assert_matches(step, {"loss": -F.logsigmoid(2 * margins - 0.5).mean()})
