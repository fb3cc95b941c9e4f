"""Record what a release stores and offers, for `test_release.py` to hold later versions to.

To cut a release:

1. Check that `runner.__version__` is the number of the first entry in CHANGELOG.md, and that the
   entry is complete. The commit on which `.ci/run` then passes is the release.
2. Add a run below for whatever the release is the first to store, and record it, with a clean
   checkout of that commit first on the path:

       PYTHONPATH=CHECKOUT python tests/release/record.py tests/release/COMMIT.tar.xz

3. Commit the archive, name the commit in the release's entry, and start the next entry and number.

The archive has the files that the release wrote, and `expected.json`: the commands that continue
them, the metrics that the release went on to produce, its config keys and its `runner.api`.
Never record an archive again: later code would then be compared with itself.
"""

import contextlib
import inspect
import io
import json
import os
import random
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import yaml
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from runner import api
from runner.__main__ import main

SMALL = (
    "device=cpu wandb.mode=disabled model.layers=2 model.hidden=8 model.heads=2 data.seq_len=16 "
    "data.path=documents.jsonl data.tokenizer=char data.split=[8,1,1] train.global_batch=4 "
    "train.steps=6 schedule.warmup_steps=2 optim.lr=1e-2 eval.every=3 eval.batches=1"
)
# Each run is stored after step 3.
RUNS = {
    "experts": "model=llama model.ffn_hidden=8 model.moe.experts=2 parallel.dp=2 parallel.ep=2",
    "zero_ema": "parallel.dp=2 parallel.pp=2 optim.zero=true ema.decay=0.8 model.dropout=0.1",
    "fp16_fsdp": "parallel.dp=2 ddp=fsdp precision=fp16 precision.loss_scale.window=2",
    "t5": "model=t5 model.layers=1 model.ffn_hidden=8 parallel.tp=2",
    "isolated": "data.isolate_documents=true train.rampup=[2,2,8] schedule.name=wsd",
    "blend": "data.path=[documents.jsonl,prose.txt] data.weights=[3,1] optim.name=own.py:nadam",
    "completions": "data.path=completions.jsonl data.tokenizer=pieces",
    "prepared": "data.path=prepared/corpus data.tokenizer=byte",
    "exact": "train.exact=true train.micro_batch=1 parallel.tp=2 model.dropout=0.1 ema.decay=0.8",
    "muon": (
        "model=gemma3 model.ffn_hidden=8 model.head_size=4 model.kv_heads=1 optim.name=muon "
        "optim.groups=[{match:'*.down.*',lr_scale:0.5}] parallel.dp=2 optim.zero=true "
        "train.skip_spikes=6"
    ),
    # One phase begins before the checkpoint, and one after it.
    "phases": (
        "model=gpt_neox data.path=[documents.jsonl,prose.txt] data.weights=[3,1] data.seq_len=8 "
        "data.phases=[{at:0.3,weights:[1,3]},{at:0.6,seq_len:16,global_batch:2}] parallel.cp=2 "
        "model.rope.fraction=0.5"
    ),
    "balanced": (
        "model=llama model.layers=1 model.ffn_hidden=8 model.moe.experts=3 model.moe.balance=bias "
        "model.moe.shared_experts=1 model.moe.bias_rate=0.1 callbacks=own.py:Losses"
    ),
    "conversations": "data.path=chats/corpus data.tokenizer=chat model=qwen3 model.ffn_hidden=8",
}
# These start from the exports of `isolated`, or from the seed.
LORA_RUNS = {
    "lora": "model.lora.rank=2 model.pretrained=hf parallel.tp=2",
    "lora_exact": (
        "model.lora.rank=2 checkpoint.load=release train.exact=true train.micro_batch=1 "
        "optim.name=muon parallel.dp=2 ddp=fsdp"
    ),
    "lora_chat": "model.lora.rank=2 data.path=chats.jsonl data.tokenizer=chat",
}
# Each export's folder, with its run and format.
EXPORTS = {kind: ("isolated", kind) for kind in ("release", "safetensors", "hf")}
LORA_EXPORTS = {"peft": ("lora", "peft"), "merged": ("lora", "safetensors")}
SCORED = (
    "checkpoint.load=release",
    "model.pretrained=hf",
    "checkpoint.load=lora/checkpoints/iter_0000003 model.lora.base=hf",
    "model.lora.adapter=peft model.pretrained=hf",
)
WORDS = ["the", "small", "cat", "sat", "on", "a", "red", "mat", "and", "saw", "one", "dog"]
TEMPLATE = (
    "{% for m in messages %}{{ 'one' if m.role == 'user' else 'a' }} {{ m.content }}</s>"
    "{% endfor %}{% if add_generation_prompt %}a{% endif %}"
)
OWN_CODE = """import torch

from runner import api


def nadam(groups, config):
    return torch.optim.NAdam(groups, config.lr, config.betas, decoupled_weight_decay=True)


class Losses(api.Callback):
    def __init__(self):
        self.state = {"total": torch.zeros(()), "steps": []}

    def on_step(self, run):
        self.state["total"] += run.metrics["train/loss"]
        self.state["steps"].append(run.step)
        run.log("own/mean_loss", self.state["total"].item() / len(self.state["steps"]))

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state
"""


def command(*parts):
    """One override for each key, the last given."""
    return list({item.partition("=")[0]: item for item in " ".join(parts).split()}.values())


def run(*arguments):
    assert main(list(arguments)) == 0, arguments


def metrics(run_dir):
    rows = map(json.loads, Path(run_dir, "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in row.items() if not k.startswith("perf/")} for row in rows]


def write_inputs():
    choose = random.Random(0)

    def sentence():
        return " ".join(choose.choices(WORDS, k=choose.randint(2, 5)))

    def json_lines(name, records):
        Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))

    json_lines("documents.jsonl", [{"text": sentence()} for _ in range(120)])
    pairs = [{"prompt": sentence(), "completion": f" {sentence()}"} for _ in range(120)]
    json_lines("completions.jsonl", pairs)
    Path("prose.txt").write_text(" ".join(sentence() for _ in range(120)))
    Path("own.py").write_text(OWN_CODE)
    turns = ([{"role": r, "content": sentence()} for r in ("user", "assistant")] for _ in pairs)
    json_lines("chats.jsonl", [{"messages": messages} for messages in turns])

    # In SentencePiece's style: a word begins with "▁", and a text with <s>.
    pieces = ["<unk>", "<s>", "</s>", "▁", *(f"▁{word}" for word in WORDS)]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    Path("pieces").mkdir()
    tokenizer.save("pieces/tokenizer.json")
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    Path("pieces/tokenizer_config.json").write_text(json.dumps(special))
    shutil.copytree("pieces", "chat")
    Path("chat/chat_template.jinja").write_text(TEMPLATE)


def composed(*overrides):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        run(*overrides, "--cfg", "job")
    return yaml.safe_load(text.getvalue())


def offered_names():
    """Each name of `runner.api`, with its arguments and the public attributes that we define."""
    names = {}
    for name in api.__all__:
        value = getattr(api, name)
        ours = [c for c in getattr(value, "__mro__", ()) if c.__module__.startswith("runner")]
        has_signature = callable(value) and Exception not in getattr(value, "__mro__", ())
        names[name] = {
            "arguments": list(inspect.signature(value).parameters) if has_signature else [],
            "attributes": sorted({a for c in ours for a in vars(c) if not a.startswith("_")}),
        }
    return names


def record(archive):
    write_inputs()
    run("task=prepare", "data.path=documents.jsonl", "prepare.out=prepared/corpus")
    run("task=prepare", "data.path=chats.jsonl", "data.tokenizer=chat", "prepare.out=chats/corpus")
    commands = {}
    for runs, exports in ((RUNS, EXPORTS), (LORA_RUNS, LORA_EXPORTS)):
        for name, keys in runs.items():
            commands[name] = command(SMALL, f"run_dir={name}", keys)
            run(*commands[name], "train.stop_at=3")
        for out, (name, kind) in exports.items():
            run(
                "task=export",
                f"checkpoint.load={name}",
                f"export.format={kind}",
                f"export.out={out}",
            )
    commands["lora_exact"].append("model.lora.base=release")  # it has moved when tests resume it
    sweep = ["-m", *command(SMALL, "run_dir=sweep model.layers=1 seed=1,2")]
    run(*sweep, "train.stop_at=3")
    shutil.copytree(".", "../stored", ignore=shutil.ignore_patterns("__pycache__", "logs", ".lock"))

    scores = {}
    for source in SCORED:
        scores[source] = [
            *("task=eval", *source.split(), "device=cpu", "data.path=prose.txt", "data.seq_len=16"),
            *("data.split=[0,1,0]", "eval.batches=null", "eval.out=score.json"),
        ]
        run(*scores[source])
        scores[source] = [scores[source], json.loads(Path("score.json").read_text())["loss"]]
    for arguments in (*commands.values(), sweep):
        run(*arguments)
    presets = sorted(p.stem for p in (Path(api.__file__).parent / "conf/exp").glob("*.yaml"))
    expected = {
        "runs": {name: [arguments, metrics(name)] for name, arguments in commands.items()},
        "sweep": [sweep, {str(point): metrics(point) for point in Path("sweep").glob("seed*")}],
        "scores": scores,
        "defaults": composed(),
        "presets": {name: composed(f"+exp={name}") for name in presets},
        "api": offered_names(),
    }
    Path("../stored/expected.json").write_text(json.dumps(expected, indent=1))
    with tarfile.open(archive, "w:xz") as tar:
        tar.add("../stored", ".")


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LOCKSTEP_CACHE"] = f"{scratch}/cache"
        Path(scratch, "work").mkdir()
        with contextlib.chdir(Path(scratch, "work")):
            record(target)
