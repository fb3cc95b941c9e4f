"""DPO and GRPO on SmolLM2-135M-Instruct on a CPU, against TRL's trainers.

pip install trl
python -m benchmarks.post_training [dpo] [grpo] [--lora] [--bf16] [--micro-batch N] [--stock]

Both make two passes over the same records, with the same batches' sizes, and the second is timed.
Each run is a fresh process, and they take turns. TRL runs at its fastest: without gradient
checkpointing, with fused AdamW, and with our settings for the allocator. `--stock` leaves it as it
comes.
"""

import argparse
import ctypes
import functools
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.runs import Figures, in_turns, output_of, ratios, rows_of, show
from runner.data.preprocessing.builtin import builtin_documents

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 2  # in a pass
BATCH = {"dpo": 4, "grpo": 16}  # pairs, and completions
MICRO_BATCH = {"dpo": 1, "grpo": 8}
GROUP, MAX_TOKENS, RANK, LR = 8, 128, 8, 1e-6
REWARD = f"{__spec__.name}:brevity"


def brevity(completion: str, record: dict) -> float:
    return -len(completion) / 100


def write_records(objective: str, path: Path, seed: int) -> None:
    """Prompts of 20 to 80 words and replies of 20 to 120, cut from the built-in text."""
    rng = random.Random(seed)
    words = [word for word in " ".join(builtin_documents()).split() if word.isalpha()]

    def turn(role: str, most: int, before: str = "") -> list[dict[str, str]]:
        start = rng.randrange(len(words) - most)
        text = " ".join(words[start : start + rng.randint(20, most)])
        return [{"role": role, "content": before + text}]

    count = STEPS * BATCH[objective] // (GROUP if objective == "grpo" else 1)
    sides = ("chosen", "rejected") if objective == "dpo" else ()
    records = (
        {"prompt": turn("user", 80, "Explain this: ")} | {s: turn("assistant", 120) for s in sides}
        for _ in range(count)
    )
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def ours(objective: str, records: Path, options: argparse.Namespace) -> Figures:
    keys = [f"objective={objective}", f"model.pretrained={MODEL}", f"data.path={records}"]
    keys += ["data.split=[1,0,0]", "device=cpu", f"precision={'bf16' if options.bf16 else 'fp32'}"]
    keys += [f"train.global_batch={BATCH[objective]}", f"train.steps={2 * STEPS}", f"optim.lr={LR}"]
    keys += [f"train.micro_batch={options.micro_batch or MICRO_BATCH[objective]}"]
    if options.lora:
        keys += [f"model.lora.rank={RANK}", "model.lora.tokens=[]"]
    if objective == "grpo":
        keys += [f"objective.reward={REWARD}", f"generate.max_tokens={MAX_TOKENS}"]
    rows = rows_of(*keys)[STEPS:]
    return {
        "step_s": statistics.mean(row["perf/step_s"] + row["perf/logging_s"] for row in rows),
        "memory_mib": rows[-1]["perf/peak_memory_mib"],
        "length": statistics.mean(row.get("train/completion_length", 0) for row in rows),
    }


def theirs(objective: str, records: Path) -> Figures:
    command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--trl", objective, str(records)]
    return json.loads(output_of(command, HF_DATASETS_OFFLINE="1").splitlines()[-1])


def run_trl(objective: str, records: str, options: argparse.Namespace) -> Figures:
    if not options.stock:
        ctypes.CDLL(None).mallopt(-4, 0)
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)
    import datasets
    import peft
    import transformers
    import trl

    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())

    micro_batch = options.micro_batch or MICRO_BATCH[objective]
    settings = {
        "output_dir": str(Path(records).parent),
        "use_cpu": True,
        "bf16": options.bf16,
        "model_init_kwargs": {"dtype": "float32"},
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": BATCH[objective] // micro_batch,
        "max_steps": 2 * STEPS,
        "learning_rate": LR,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    if not options.stock:
        settings |= {"gradient_checkpointing": False, "optim": "adamw_torch_fused"}
    lines = Path(records).read_text().splitlines()
    shared = {
        "train_dataset": datasets.Dataset.from_list([*map(json.loads, lines)]),
        "peft_config": peft.LoraConfig(r=RANK, target_modules="all-linear")
        if options.lora
        else None,
        "callbacks": [Clock()],
    }
    if objective == "dpo":
        trainer = trl.DPOTrainer(MODEL, args=trl.DPOConfig(**settings), **shared)
    else:

        def reward(completions: list, **_: object) -> list[float]:
            return [brevity(turns[0]["content"], {}) for turns in completions]

        config = trl.GRPOConfig(**settings, num_generations=GROUP, max_completion_length=MAX_TOKENS)
        trainer = trl.GRPOTrainer(MODEL, reward, config, **shared)
    trainer.train()
    rows = trainer.state.log_history[STEPS : 2 * STEPS]
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return {
        "step_s": (ends[-1] - ends[STEPS - 1]) / STEPS,
        "memory_mib": int(peak) / 1024,
        "length": statistics.mean(row.get("completions/mean_length", 0) for row in rows),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objectives", nargs="*", default=list(BATCH))
    for flag in ("--lora", "--bf16", "--stock"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--micro-batch", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0, help="of the records")
    parser.add_argument("--trl", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.trl:
        print(json.dumps(run_trl(*options.trl, options)))
        return
    for objective in options.objectives:
        with tempfile.TemporaryDirectory() as folder:
            write_records(objective, records := Path(folder, "records.jsonl"), options.seed)
            entrants = {
                "Lockstep": functools.partial(ours, objective, records, options),
                "TRL": functools.partial(theirs, objective, records),
            }
            results = in_turns(entrants, options.rounds)
        show(f"{objective}: our speed over TRL's", ratios(results, "step_s", "TRL", "Lockstep"))
        for name, runs in results.items():
            show(f"  {name}: seconds a step", [run["step_s"] for run in runs])
            show(f"  {name}: peak MiB", [run["memory_mib"] for run in runs], ",.0f")
            if objective == "grpo":
                show(f"  {name}: tokens a completion", [run["length"] for run in runs], ".0f")


if __name__ == "__main__":
    main()
