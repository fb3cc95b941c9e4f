"""What a mix is made of. A new feature joins with a line in `FEATURES` or `LAYOUT_OPTIONS`."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

Settings = dict[str, str]

STEPS = 4
MACHINE = "device=cpu wandb.mode=disabled launcher.threads=1"
# AdamW's default epsilon would make whole steps of gradients that are zero but for rounding.
BASE = f"""
    {MACHINE} model.hidden=32 model.heads=4
    data.seq_len=16 train.global_batch=12 train.steps={STEPS} optim.lr=5e-3 optim.eps=1e-4
    schedule.warmup_steps=2 clip.max_norm=null eval.every=2 eval.batches=1
"""


@dataclass(frozen=True)
class Feature:
    """Something that changes what is learned, so the single process has it too.

    In `overrides`, ` | ` separates variants, of which a mix draws one. `KEY=` removes a key of
    `BASE`. `INPUTS` is the folder that `write_inputs` fills, and `EARLIER` a run of one step.
    """

    overrides: str
    slot: str | None = None  # a mix has at most one feature of a slot
    excludes: tuple[str, ...] = ()  # features, slots and layout options that it doesn't go with
    weight: float = 1.0  # how often it is drawn


BLOCKS = Path(__file__).parents[2] / "examples" / "blocks"
EXPERTS = "model.moe.experts=4"
DOCUMENTS = "data.path=INPUTS/documents.jsonl data.split=[8,2,0]"
HALF = "precision=bf16 | precision=fp16 precision.loss_scale.initial=256"
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma3", "olmo2", "olmo3", "smollm3", "gpt_neox")
GRPO = (
    "objective=grpo objective.group_size=4 objective.reward=INPUTS/own.py:reward"
    " generate.max_tokens=4 data.path=INPUTS/pairs.jsonl data.split=[8,2,0]"
)
OF_TEXT = ("t5", "z_loss", "own_loss", "distill", "held_out", "length_phases")

FEATURES = {
    "family": Feature(" | ".join(f"model={name}" for name in FAMILIES), "model", weight=5),
    "delta_net": Feature("model=qwen3_5 model.delta_net.pattern=FDD", "model", excludes=("cp",)),
    "t5": Feature(
        "model=t5 data.seq_len=32 model.activation=gelu",  # rounding can flip a ReLU's gradient
        "model",
        excludes=("cp", "experts", "window", "grouped_queries", "data", "own_mlp"),
    ),
    "deepseek": Feature(
        "model=deepseek_v3 | model=deepseek_v3 model.latent.query_rank=6 model.moe.groups=2",
        "model",
        excludes=("grouped_queries", "own_mlp", "half_precision"),
    ),
    "experts": Feature(
        f"{EXPERTS} | {EXPERTS} model.moe.shared_experts=1 | {EXPERTS} model.moe.balance=both"
        f" | {EXPERTS} model.moe.dense_layers=1 model.moe.top_k=1",
        "mlp",
        weight=4,
    ),
    "own_mlp": Feature("model.mlp=INPUTS/own.py:ScaledMlp", "mlp"),
    "skips": Feature(
        f"model.block={BLOCKS}/unet.py:UNetBlock"
        f" | model.block={BLOCKS}/value_residual.py:ValueResidualBlock",
        excludes=("t5", "delta_net"),
    ),
    "grouped_queries": Feature("model.kv_heads=2 | model.kv_heads=1"),
    "window": Feature("model.window=5 | model.window=3 model.window_pattern=SF"),
    "untied": Feature("model.tied=false"),
    "z_loss": Feature("model.z_loss=0.01 | model.z_loss=0.01 model.logit_cap=2"),
    "own_loss": Feature("model.loss=INPUTS/own.py:smoothed", excludes=("z_loss", "exact")),
    "dropout": Feature("model.dropout=0.1"),
    "lora": Feature(
        "model.lora.rank=3 | model.lora.rank=2 model.lora.targets=['*.query','*.out']"
        " | model.lora.rank=3 model.lora.dropout=0.1"
        " | model.lora.rank=2 model.lora.tokens=[3,101,256]",
        excludes=("freeze", "groups"),
        weight=2,
    ),
    "freeze": Feature("train.freeze=[embedding.*] | train.freeze=['*.0.*']"),
    "muon": Feature("optim.name=muon", "optimizer", weight=3),
    "sgd": Feature("optim.name=sgd optim.momentum=0.9 optim.lr=0.02 optim.eps=", "optimizer"),
    "groups": Feature("optim.groups=[{match:'*.1.*',lr_scale:0.5,weight_decay:0}]"),
    "clipping": Feature("clip.max_norm=0.05 | clip.max_norm=0.002 clip.norm_type=inf"),
    "ema": Feature("ema.decay=0.8 | ema.decay=0.9 ema.warmup=true"),
    "schedule": Feature("schedule.name=wsd schedule.decay_share=0.5 | schedule.name=linear"),
    "diagnostics": Feature("diagnostics.every=1"),
    "ramp_up": Feature("train.global_batch=24 train.rampup=[12,12,24]", "batch"),
    # Few dp sizes divide these.
    "uneven_batch": Feature(
        "train.global_batch=15 train.micro_batch=3"
        " | train.global_batch=15 train.micro_batch=1 train.rampup=[9,3,18]",
        "batch",
        excludes=("micro_batch",),
        weight=3,
    ),
    "any_micro_batch": Feature("train.global_batch=14", "batch", excludes=("micro_batch", "exact")),
    "batch_phases": Feature("data.phases=[{at:0.4,global_batch:24}]", "batch"),
    "length_phases": Feature(
        "data.phases=[{at:0.5,seq_len:32}]", "batch", excludes=("t5", "packing", "conversations")
    ),
    "blend": Feature(
        "data.path=[INPUTS/documents.jsonl,INPUTS/more.jsonl] data.weights=[1,2]"
        " data.split=[8,2,0]",
        "data",
    ),
    "isolation": Feature(f"{DOCUMENTS} data.isolate_documents=true", "data"),
    "packing": Feature(f"{DOCUMENTS} data.packing=records", "data"),
    "conversations": Feature(
        "data.path=INPUTS/chats.jsonl data.chat_template=INPUTS/chat.jinja data.split=[8,2,0]"
        " data.seq_len=32",
        "data",
    ),
    "held_out": Feature("data.valid.other=INPUTS/other.jsonl", excludes=("conversations",)),
    "choices": Feature(
        "eval.choices.quiz=INPUTS/questions.jsonl", excludes=("t5", "half_precision")
    ),
    "dpo": Feature(
        "objective=dpo data.path=INPUTS/pairs.jsonl data.split=[8,2,0] objective.beta=0.5",
        "data",
        excludes=(*OF_TEXT, "half_precision"),
        weight=2,
    ),
    # In half precision a layout would draw other tokens.
    "grpo": Feature(
        f"{GRPO} | {GRPO} objective.beta=0.1 generate.temperature=0.8",
        "data",
        excludes=(*OF_TEXT, "half_precision", "batch", "skipping"),
        weight=2,
    ),
    "warm_start": Feature("checkpoint.load=EARLIER", weight=2),
    "distill": Feature(
        "objective=distill objective.teacher=EARLIER", excludes=("z_loss", "own_loss", "warm_start")
    ),
    "skipping": Feature("data.skip=[[5,17]]"),
    # Half precision flips routers' choices, and Muon magnifies its rounding. `exact` covers both.
    "half_precision": Feature(HALF, "arithmetic", excludes=("experts", "muon")),
    "exact": Feature(
        " | ".join(f"train.exact=true {half}" for half in ("", *HALF.split(" | "))),
        "arithmetic",
        excludes=("cp", "micro_batch", "grouped_queries"),
        weight=2,
    ),
}


@dataclass(frozen=True)
class Grid:
    """The sizes of a layout's axes, and its data-parallel engine."""

    tp: int
    cp: int
    pp: int
    dp: int
    ddp: str


@dataclass(frozen=True)
class LayoutOption:
    """Something that must change nothing but rounding, so the single process lacks it."""

    overrides: str
    applies: Callable[[Grid, Settings], bool] = lambda grid, features: True
    chance: float = 0.5


def _shards(grid: Grid) -> bool:
    return grid.ddp == "fsdp" and grid.dp * grid.cp > 1


LAYOUT_OPTIONS = {
    "sequence_parallel": LayoutOption("parallel.sequence_parallel=true", lambda g, _: g.tp > 1),
    "virtual_stages": LayoutOption("parallel.virtual_stages=2", lambda g, _: g.pp == 2),
    "ep": LayoutOption(
        "parallel.ep=2", lambda g, features: g.dp % 2 == 0 and "model.moe.experts" in features, 0.8
    ),
    "zero": LayoutOption("optim.zero=true", lambda g, _: g.ddp != "fsdp" and g.dp * g.cp > 1),
    "hsdp": LayoutOption("ddp.shard_size=2", lambda g, _: _shards(g) and g.dp * g.cp in (4, 6, 8)),
    "keep_gathered": LayoutOption("ddp.keep_gathered=true", lambda g, _: _shards(g), 0.3),
    "small_buckets": LayoutOption("ddp.bucket_mib=0.01", lambda g, _: g.ddp != "fsdp"),
    "micro_batch": LayoutOption("train.micro_batch=3"),
    "recompute": LayoutOption("train.recompute=true | train.recompute=selective", chance=0.3),
}

CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
OWN_CODE = """
import torch.nn.functional as F

from runner import api


def smoothed(logits, batch):
    pair = logits.flatten(0, 1), batch.labels.flatten()
    return F.cross_entropy(*pair, ignore_index=api.IGNORE, reduction="sum", label_smoothing=0.1)


def reward(completion, record):
    return sum(map(ord, completion + record["chosen"])) % 5


class ScaledMlp(api.Mlp):
    def __init__(self, config, mesh):
        super().__init__(config, mesh)
        self.scale = api.parameter(1, initial=api.Initial(mean=1.0), partial=True)

    def forward(self, x, batch):
        hidden = self.up(x) if self.gate is None else self.up(x) * self.gate(x).sigmoid()
        return self.down(hidden.tanh() * self.scale)
"""


def write_inputs(folder: Path) -> None:
    """The files that features name. Records are short, so that several share a sample."""
    rng = random.Random(0)

    def text(longest: int) -> str:
        return "".join(rng.choices("etaoinshr", k=rng.randint(2, longest)))

    def chat() -> dict[str, object]:
        roles = ("user", "assistant") * rng.randint(1, 2)
        return {"messages": [{"role": role, "content": text(4)} for role in roles]}

    folder.mkdir(parents=True, exist_ok=True)
    for name, records in {
        "documents": [{"text": text(12)} for _ in range(400)],
        "more": [{"text": text(40).upper()} for _ in range(200)],
        "other": [{"text": text(12) + "."} for _ in range(40)],
        "questions": [
            {"context": text(5), "choices": [f" {c}{text(4)}" for c in "abc"], "answer": index % 3}
            for index in range(7)
        ],
        "chats": [chat() for _ in range(400)],
        "pairs": [{n: text(7) for n in ("prompt", "chosen", "rejected")} for _ in range(200)],
    }.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    (folder / "chat.jinja").write_text(CHAT_TEMPLATE)
    (folder / "own.py").write_text(OWN_CODE)
