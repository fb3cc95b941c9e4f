"""TRL's side of `benchmarks.lora`. It imports none of Lockstep, and prints one line of JSON."""

import argparse
import json
import tempfile
import time
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer


class Steps(TrainerCallback):
    def __init__(self):
        self.tokens = 0

    def on_train_begin(self, *_, **__):
        self.started = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.seconds = time.perf_counter() - self.started


class CountingTrainer(SFTTrainer):
    def training_step(self, model, inputs, *others):
        mask = inputs.get("attention_mask")  # a packed batch has none, and no padding
        self.steps.tokens += inputs["input_ids"].numel() if mask is None else int(mask.sum())
        return super().training_step(model, inputs, *others)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("records")
    parser.add_argument("settings", type=json.loads, help="SFTConfig's, as JSON")
    options = parser.parse_args()
    lines = Path(options.records).read_text().splitlines()
    with tempfile.TemporaryDirectory() as folder:
        trainer = CountingTrainer(
            options.model,
            SFTConfig(folder, use_cpu=True, save_strategy="no", **options.settings),
            train_dataset=Dataset.from_list([json.loads(line) for line in lines]),
            peft_config=LoraConfig(
                task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear"
            ),
            callbacks=[steps := Steps()],
        )
        trainer.steps = steps
        trainer.train()
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    figures = {
        "tokens_per_s": steps.tokens / steps.seconds,
        "memory_mib": int(peak) / 1024,
        "bf16": trainer.args.bf16,
    }
    print("\n" + json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
