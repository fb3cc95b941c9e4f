"""`train.exact`: its cost, a matrix of layouts, and the picture in the README."""

import argparse
import functools
import math
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.runs import figures_of, in_turns, ratios, rows_of, show

MODES = {
    "ordinary": (),
    "exact_max_tp=1": ("train.exact=true", "train.exact_max_tp=1"),
    "the default exact_max_tp": ("train.exact=true",),
}
# No width is a multiple of a vector, and at this learning rate ordinary runs drift apart.
AWKWARD = (
    *(
        "model.layers=4",
        "wandb.mode=disabled",
        "model.hidden=36",
        "model.heads=4",
        "model.head_size=10",
    ),
    *("model.ffn_hidden=50", "model.dropout=0.1", "data.seq_len=14", "train.global_batch=7"),
    *("train.micro_batch=1", "optim.lr=3e-2", "ema.decay=0.9", "eval.batches=1"),
)
SP = "parallel.tp=2 parallel.sequence_parallel=true"
# A step has 7 micro-batches, so every dp above 1 is uneven.
MODELS = {
    "model=gpt": [f"{SP} parallel.dp=2 train.compile=true", "parallel.dp=3 ddp=fsdp"],
    "model=llama precision=bf16 optim.name=muon": [
        f"{SP} parallel.pp=2 train.recompute=true",
        "train.compile=true",
    ],
    "model=qwen3 precision=bf16 model.moe.experts=4": [
        "parallel.dp=4 parallel.ep=2 optim.zero=true",
        f"{SP} parallel.dp=2 parallel.ep=2 train.compile=true",
    ],
}
DEMO = ("+exp=gpt_tp2_pp2", "precision=bf16", "train.global_batch=8", "parallel.pp=1")


def cost(rounds: int, device: str, overrides: Sequence[str]) -> None:
    for dp in (1, 2):
        common = "+exp=workload_w", f"parallel.dp={dp}", f"device={device}", *overrides
        entrants = {name: functools.partial(figures_of, *common, *MODES[name]) for name in MODES}
        results = in_turns(entrants, rounds)
        for name in list(MODES)[1:]:
            found = ratios(results, "step_s", name, "ordinary")
            show(f"dp={dp}: step time at {name} / ordinary", found)
        for name, runs in results.items():
            show(f"dp={dp}: {name}, MiB a rank", [run["memory_mib"] for run in runs], ",.0f")


def matrix(steps: int, count: int, seed: int, device: str) -> None:
    """Each model on the layouts that it lists, and on `count` random ones, against one process."""
    drawn = _layouts(random.Random(seed))
    for model, listed in MODELS.items():
        run = functools.partial(
            rows_of, *AWKWARD, *model.split(), f"train.steps={steps}", f"device={device}"
        )
        layouts = [*listed, *(next(drawn) for _ in range(count))]
        drift = abs(run()[-1]["train/loss"] - run(*layouts[0].split())[-1]["train/loss"])
        print(f"{model}: without the mode, the last losses differ by {drift:.1e}")
        expected = _without_timings(run("train.exact=true"))
        print(f"  {expected[-1]['train/checksum']:>15}  one process", flush=True)
        for layout in layouts:
            rows = _without_timings(run("train.exact=true", *layout.split()))
            print(f"  {rows[-1]['train/checksum']:>15}  {layout}", flush=True)
            if rows != expected:
                raise SystemExit("its metrics are not those of one process")


def picture(path: Path, steps: int, device: str) -> None:
    """The demo's model in bf16: the loss at tp=2 against that at tp=1, step by step."""
    run = functools.partial(rows_of, *DEMO, f"train.steps={steps}", f"device={device}")
    differences = []
    for mode in ((), ("train.exact=true", "train.exact_max_tp=2", "train.micro_batch=8")):
        one, two = (run(*mode, f"parallel.tp={tp}") for tp in (1, 2))
        differences.append(
            [b["train/loss"] - a["train/loss"] for a, b in zip(one, two, strict=True)]
        )
        print(f"{' '.join(mode) or 'ordinary'}: at most {max(map(abs, differences[-1])):.3g} apart")
    path.write_text(_svg(*differences))


def _layouts(generator: random.Random) -> Iterator[str]:
    while True:
        tp, pp, dp = (generator.choice(sizes) for sizes in ((1, 2), (1, 2), (1, 2, 3, 4)))
        engine = generator.choice(["ddp=torch", "ddp=local", "ddp=fsdp", "optim.zero=true"])
        recompute = generator.choice(["false", "true", "selective"])
        compiles = generator.choice(["false", "true"])
        virtual = generator.choice([1, 2]) if pp > 1 else 1
        if 1 < tp * pp * dp <= 4:
            sizes = {"tp": tp, "pp": pp, "dp": dp, "virtual_stages": virtual}
            parallel = (f"parallel.{axis}={size}" for axis, size in sizes.items() if size > 1)
            options = [f"train.recompute={recompute}", f"train.compile={compiles}"]
            options += (
                ["parallel.sequence_parallel=true"] if tp > 1 and generator.random() < 0.5 else []
            )
            yield " ".join([*parallel, engine, *options])


def _without_timings(rows: list[dict[str, float]]) -> list[dict[str, float]]:
    return [{k: v for k, v in row.items() if not k.startswith("perf/")} for row in rows]


def _svg(ordinary: Sequence[float], exact: Sequence[float]) -> str:
    """Both differences on one axis, which is linear near zero and logarithmic beyond."""
    left, right, middle, decade, linear = 70, 740, 150, 24, 1e-4

    def y(difference: float) -> float:
        return middle - decade * math.asinh(difference / linear / 2) / math.log(10)

    def x(step: float) -> float:
        return left + (right - left) * step / len(ordinary)

    def line(values: Sequence[float], color: str, width: float) -> str:
        points = " ".join(f"{x(step):.1f},{y(v):.1f}" for step, v in enumerate(values, 1))
        return f'<polyline points="{points}" fill="none" stroke="{color}" stroke-width="{width}"/>'

    ticks = [sign * size for size in (1e-3, 1e-2, 1e-1, 1) for sign in (1, -1)]
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 300" font-family="sans-serif" '
        'font-size="13" fill="#333"><rect width="760" height="300" fill="white"/>',
        f'<text x="{left}" y="24" font-weight="bold">Loss at tp=2 minus loss at tp=1</text>',
        '<text x="430" y="24" fill="#c2571a">train.exact=false</text>',
        '<text x="570" y="24" fill="#1558b0">train.exact=true</text>',
        *(
            f'<path d="M{left} {y(tick):.1f}H{right}" stroke="#e4e4e4"/>'
            f'<text x="{left - 8}" y="{y(tick) + 4:.1f}" text-anchor="end">{tick:g}</text>'
            for tick in (0, *ticks)
        ),
        *(
            f'<text x="{x(step):.1f}" y="268" text-anchor="middle">{step:,}</text>'
            for step in range(0, len(ordinary) + 1, len(ordinary) // 5)
        ),
        f'<text x="{(left + right) // 2}" y="290" text-anchor="middle">step</text>',
        line(ordinary, "#c2571a", 0.7),
        line(exact, "#1558b0", 3),
        "</svg>\n",
    ]
    return "\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["cost", "matrix", "picture"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3, help="for cost")
    parser.add_argument("--layouts", type=int, default=1, help="random ones for each model")
    parser.add_argument("--seed", type=int, default=0, help="for the matrix")
    parser.add_argument("overrides", nargs="*", help="for cost, such as model=llama")
    options = parser.parse_intermixed_args()
    if options.what == "cost":
        cost(options.rounds, options.device, options.overrides)
    elif options.what == "matrix":
        matrix(200, options.layouts, options.seed, options.device)
    else:
        picture(Path("docs/exact.svg"), 1000, options.device)


if __name__ == "__main__":
    main()
