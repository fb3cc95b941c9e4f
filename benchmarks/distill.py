"""`objective=distill` against a plain `transformers` loop with whole logits, on a CPU.

SmolLM2-135M-Instruct teaches SmolLM2-135M, in fp32. Each run takes two steps, and times the second.

python -m benchmarks.distill [--rounds N] [--batch B] [--length L]
"""

import argparse
import json
import resource
import sys
import time

from benchmarks.runs import Figures, in_turns, output_of, ratios, rows_of, show

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 2


def ours(batch: int, length: int) -> Figures:
    *_, row = rows_of(
        *("objective=distill", f"objective.teacher={TEACHER}", f"model.pretrained={STUDENT}"),
        *(f"train.global_batch={batch}", f"train.micro_batch={batch}", f"data.seq_len={length}"),
        *(f"train.steps={STEPS}", "data.split=[1,0,0]", "device=cpu"),
    )
    return {"step_s": row["perf/step_s"], "memory_mib": row["perf/peak_memory_mib"]}


def plain(batch: int, length: int) -> Figures:
    import torch
    import torch.nn.functional as F
    from transformers import AutoModelForCausalLM

    student, teacher = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
        for name in (STUDENT, TEACHER)
    )
    optimizer = torch.optim.AdamW(student.train().parameters(), fused=True)
    for tokens in torch.randint(student.config.vocab_size, (STEPS, batch, length)):
        started = time.perf_counter()
        with torch.no_grad():
            log_p = teacher(tokens).logits.flatten(0, 1).log_softmax(-1)
        log_q = student(tokens).logits.flatten(0, 1).log_softmax(-1)
        F.kl_div(log_q, log_p, reduction="batchmean", log_target=True).backward()
        del log_p, log_q
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"step_s": time.perf_counter() - started, "memory_mib": peak_kib / 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--plain", action="store_true", help="run the plain loop once, in here")
    options = parser.parse_args()
    if options.plain:
        print(json.dumps(plain(options.batch, options.length)))
        return
    command = [sys.executable, "-m", "benchmarks.distill", *sys.argv[1:], "--plain"]
    entrants = {
        "Lockstep": lambda: ours(options.batch, options.length),
        "transformers": lambda: json.loads(output_of(command).splitlines()[-1]),
    }
    results = in_turns(entrants, options.rounds)
    for name, runs in results.items():
        show(f"{name}: seconds a step", [run["step_s"] for run in runs])
        show(f"{name}: peak MiB", [run["memory_mib"] for run in runs], ",.0f")
    show("times as fast", ratios(results, "step_s", "transformers", "Lockstep"))


if __name__ == "__main__":
    main()
