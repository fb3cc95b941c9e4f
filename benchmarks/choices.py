"""`eval.choices` against lm-evaluation-harness on the same file. Exits 1 if they differ.

pip install 'lm-eval[hf]'
python -m benchmarks.choices [--model ID] [OVERRIDE ...]
"""

import argparse
import json
import os
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import FACTS
from runner import api

QUESTIONS = 96
MAX_POSITIONS = 32  # so that long contexts are truncated. The model must have rotary positions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("overrides", nargs="*", help="for Lockstep, such as parallel.pp=2")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, records = Path(name), questions()
        theirs, scores = harness(write(folder / "quiz.jsonl", records), arguments.model)
        # Two more files have the harness's picks as their answers, so that each pick is compared.
        normalized = [
            s / list(map(len, q["choices"])) for s, q in zip(scores, records, strict=True)
        ]
        for set_name, each in {"picks": scores, "norm_picks": normalized}.items():
            picks = [q | {"answer": int(np.argmax(s))} for q, s in zip(records, each, strict=True)]
            write(folder / f"{set_name}.jsonl", picks)
        command = ["task=eval", f"model.pretrained={arguments.model}", "data.split=[1,0,0]"]
        command += [f"eval.choices.{file.stem}={file}" for file in folder.glob("*.jsonl")]
        command += [f"model.max_positions={MAX_POSITIONS}", f"data.seq_len={MAX_POSITIONS}"]
        (ours,) = api.run([*command, *arguments.overrides]).metrics
    pairs = {
        "acc": (ours["eval/quiz/accuracy"], theirs["acc,none"]),
        "acc_norm": (ours["eval/quiz/accuracy_norm"], theirs["acc_norm,none"]),
        "same picks": (ours["eval/picks/accuracy"], 1),
        "same normalized picks": (ours["eval/norm_picks/accuracy_norm"], 1),
    }
    for metric, (found, expected) in pairs.items():
        print(f"{metric:22} Lockstep {found:.6f}   harness {expected:.6f}")
    sys.exit(any(abs(found - expected) > 1e-9 for found, expected in pairs.values()))


def questions() -> list[dict[str, Any]]:
    """Contexts may be empty, too long, or end in white space. Half have no right choice."""
    draw, records = random.Random(0), []
    long = " ".join(f"{context} {answer}." for context, answer in FACTS.items())
    words = [*FACTS.values(), "a naïve guess", "3.14", "New York City", "世界", "the", "..."]
    for number in range(QUESTIONS):
        context, answer = draw.choice(list(FACTS.items()))
        choices = draw.sample([word for word in words if word != answer], draw.randint(2, 5))
        index = draw.randrange(len(choices))
        if number % 2:
            choices[index] = answer
        forms = [context, context, f"{context} ", f"{context}\n", f"{long} {context}", ""]
        records.append({"context": draw.choice(forms), "choices": choices, "answer": index})
    return records


def write(path: Path, records: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def harness(file: Path, model: str) -> tuple[dict[str, float], list[np.ndarray]]:
    """The harness's metrics, and its log-likelihoods of each question's choices."""
    os.environ["HF_DATASETS_OFFLINE"] = "1"  # or it reports each load to its makers
    import lm_eval
    from lm_eval.tasks import TaskManager

    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(file)}, "cache_dir": f"{file}.cache"},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    found = lm_eval.simple_evaluate(
        "hf",
        {"pretrained": model, "dtype": "float32", "max_length": MAX_POSITIONS},
        tasks=[task],
        task_manager=TaskManager(include_defaults=False),
        batch_size=8,
        device="cpu",
        bootstrap_iters=0,
    )
    samples = sorted(found["samples"]["quiz"], key=lambda sample: sample["doc_id"])
    scores = [np.array([score for score, _ in sample["filtered_resps"]]) for sample in samples]
    return found["results"]["quiz"], scores


if __name__ == "__main__":
    main()
