"""A LoRA run trains the rows of its chat template's tokens."""

import json

import peft
import pytest
import torch
import transformers

from runner import api
from runner.__main__ import main
from runner.lora.layers import template_tokens
from runner.tokenizers.tokenizer import Tokenizer, byte_tokenizer
from tests.support import last_checkpoint, refusal, saved_tensors, theirs
from tests.support.adapters import RUN, TOKENS, assert_close, export, logits, our_logits, save_base

TEMPLATE = (
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)
ADDED = ["<|spare0|>", "<|open|>", "<|close|>", "<|spare1|>", "<|user|>", "<think>"]  # from 257
CHAT = [{"role": "user", "content": "Ready?"}, {"role": "assistant", "content": "Yes"}]


def tokenizer_with(template):
    definition = json.loads(byte_tokenizer().definition)
    (end,) = definition["added_tokens"]
    definition["added_tokens"] += [end | {"id": i, "content": t} for i, t in enumerate(ADDED, 257)]
    settings = {"eos_token": end["content"], "chat_template": template}
    return Tokenizer(json.dumps(definition), settings)


def test_a_base_that_never_saw_the_end_of_a_turn_learns_to_stop(tmp_path):
    model = theirs.load(theirs.save_random("llama", tmp_path / "random"))
    rows = model.get_input_embeddings().weight.data
    rows[257:] = rows[257]  # no adapter can tell these tokens apart
    model.save_pretrained(base := tmp_path / "base")
    tokenizer_with(TEMPLATE).save(base)
    (chats := tmp_path / "chats.jsonl").write_text((json.dumps({"messages": CHAT}) + "\n") * 8)
    run = ["+exp=chat_lora", f"model.pretrained={base}", f"data.path={chats}", "device=cpu"]
    run += ["data.seq_len=32", "data.split=[1,0,0]", "optim.lr=3e-2", "train.epochs=10"]
    assert main([*run, f"run_dir={tmp_path}/run", "train.recompute=false"]) == 0

    adapter = export(tmp_path / "adapter", f"checkpoint.load={tmp_path}/run", "export.format=peft")
    fields = json.loads((adapter / "adapter_config.json").read_text())
    assert fields["trainable_token_indices"] == [258, 259]
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, tokenize=False)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    in_peft = peft.PeftModel.from_pretrained(theirs.load(base), adapter)
    reply = in_peft.generate(input_ids=ids, max_new_tokens=4, do_sample=False)[0, ids.size(1) :]
    assert tokenizer.decode(reply) == "Yes<|close|>"
    assert api.load(tmp_path / "run", ["device=cpu"]).generate(prompt, temperature=0) == "Yes"


@pytest.mark.parametrize("before", [[], [101, 300]])
def test_a_new_run_on_conversations_adds_their_tokens_to_its_adapters(before, tmp_path):
    tokenizer_with(TEMPLATE).save(base := save_base("llama", tmp_path / "base"))
    (chats := tmp_path / "chats.jsonl").write_text((json.dumps({"messages": CHAT}) + "\n") * 8)
    text = ("model.lora.rank=2", f"model.lora.tokens={before}", f"model.pretrained={base}")
    assert main([*RUN, *text, "train.steps=2", "optim.lr=0.5", f"run_dir={tmp_path}/text"]) == 0
    chat = (f"checkpoint.load={tmp_path}/text", f"data.path={chats}", "data.split=[1,0,0]")
    chat += ("data.seq_len=32", "train.steps=1", "optim.lr=1e-9", "device=cpu")
    assert main([*chat, f"run_dir={tmp_path}/chat"]) == 0
    loaded = api.load(tmp_path / "chat", ["device=cpu"])
    assert loaded.config.model.lora.tokens == sorted([*before, 258, 259])
    assert_close(loaded.model(TOKENS), our_logits(tmp_path / "text"))


@pytest.mark.fast
def test_tokens_that_a_template_composes_or_rarely_writes_are_found():
    template = (
        "{% for m in messages %}{{ '<|' + m.role + '|>' }}{% if m.thought %}<think>{% endif %}"
        "{{ m.content + eos_token }}{% endfor %}"
    )
    assert template_tokens(tokenizer_with(template)) == [256, 261, 262]


@pytest.mark.parametrize("kind", ["llama", "gpt_neox"])  # tied, and not
def test_trained_rows_survive_each_export_and_come_back_from_peft(kind, tmp_path, capfd):
    base, run = save_base(kind, tmp_path / "base"), tmp_path / "run"
    lora = ("model.lora.rank=2", "model.lora.tokens=[101,3,32,33]", "optim.lr=0.05")
    assert main([*RUN, *lora, "train.steps=3", f"model.pretrained={base}", f"run_dir={run}"]) == 0
    tensors = saved_tensors(last_checkpoint(run))
    rows = [t for name, t in tensors.items() if name.startswith("model/") and "tokens" in name]
    assert len(rows) == (1 if kind == "llama" else 2) and all(t[1].any() for t in rows)
    assert json.loads((last_checkpoint(run) / "manifest.json").read_text())["format_version"] == 4

    expected, load = our_logits(run), f"checkpoint.load={run}"
    adapter = export(tmp_path / "adapter", load, "export.format=peft")
    assert_close(logits(peft.PeftModel.from_pretrained(theirs.load(base), adapter)), expected)
    assert_close(our_logits(adapter), expected)
    merged = theirs.load(export(tmp_path / "merged", load))
    assert_close(logits(merged), expected)
    before, after = (m.get_input_embeddings().weight for m in (theirs.load(base), merged))
    assert set((before != after).any(1).nonzero().flatten().tolist()) <= {3, 32, 33, 101}
    assert not torch.equal(before, after)

    for source in (load, f"model.lora.adapter={adapter}"):
        assert "model.lora.tokens" in refusal(capfd, "task=eval", source, "model.lora.tokens=[3]")
