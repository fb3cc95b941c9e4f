"""lm-evaluation-harness through our server, against its own `hf` back end. Exits 1 if they differ.

pip install 'lm-eval[api,hf]'
python -m benchmarks.harness [--model ID] [OVERRIDE ...]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tests.support.generation import server

FACTS = {
    "The capital of France is": "Paris",
    "One, two, three, four,": "five",
    "The opposite of hot is": "cold",
    "Monday, Tuesday, Wednesday,": "Thursday",
    "A café in Zürich sells cups of": "coffee",
    "The president of the United": "States",
    "Cows eat": "grass",
    "She locked the door and put away the": "key",
}
# One task for each of the three things that the harness asks of a model.
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": list(FACTS.values()),
        "doc_to_target": "index",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": " {{answer}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "{{question}} {{answer}}.",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("overrides", nargs="*", help="for the server, such as parallel.tp=2")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_tasks(folder := Path(name))
        with server(f"model.pretrained={arguments.model}", *arguments.overrides) as process:
            where = f"base_url={process.url}/v1/completions,model={arguments.model}"
            options = "max_length=1024,add_bos_token=True"
            ours = evaluate(folder, "local-completions", f"{where},{options}")
        theirs = evaluate(folder, "hf", f"pretrained={arguments.model},dtype=float32")
    for key in (key for key in theirs if "/answers" not in key):
        print(f"{key:28} server {ours[key]:.6f}   hf {theirs[key]:.6f}")
    if differing := [key for key in theirs if not agree(ours[key], theirs[key])]:
        sys.exit("\n".join(f"{key}: {ours[key]} against {theirs[key]}" for key in differing))
    print("every score, text and log-likelihood agrees")


def write_tasks(folder: Path) -> None:
    rows = (
        {"question": question, "answer": answer, "index": index}
        for index, (question, answer) in enumerate(FACTS.items())
    )
    (data := folder / "facts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "doc_to_text": "{{question}}",
    }
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **shared, **task}))


def evaluate(folder: Path, back_end: str, model_args: str) -> dict[str, Any]:
    """Each metric, and the model's answers to each task."""
    out = folder / back_end
    command = [sys.executable, "-m", "lm_eval", "--model", back_end, "--model_args", model_args]
    command += ["--tasks", ",".join(TASKS), "--include_path", str(folder), "--batch_size", "8"]
    command += ["--device", "cpu", "--output_path", str(out), "--log_samples"]
    offline = os.environ | {"HF_DATASETS_OFFLINE": "1"}  # or it reports each load to its makers
    done = subprocess.run(command, capture_output=True, text=True, env=offline)
    if done.returncode:
        sys.exit(done.stderr)
    found = {}
    for name, task in TASKS.items():
        results = json.loads(next(out.rglob("results_*.json")).read_text())["results"][name]
        metrics = (entry["metric"] for entry in task["metric_list"])
        found |= {f"{name}/{metric}": results[f"{metric},none"] for metric in metrics}
        lines = next(out.rglob(f"samples_{name}_*.jsonl")).read_text().splitlines()
        found[f"{name}/answers"] = [json.loads(line)["filtered_resps"] for line in lines]
    return found


def agree(ours: Any, theirs: Any) -> bool:
    if isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(agree, ours, theirs))
    try:
        return abs(float(ours) - float(theirs)) < 1e-3
    except ValueError:
        return ours == theirs


if __name__ == "__main__":
    main()
