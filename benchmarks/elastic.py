"""An elastic run on the private Slurm cluster, against an unbroken one, and the README's picture.

The user submits once. This script then plays the cluster's admin and its other users, and checks
the size of each start and every step's checksum. `tests/launch/slurm/` plays a shorter story.
"""

import argparse
import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.cluster import private_cluster
from benchmarks.runs import rows_of
from runner.tracking.metrics import read_metrics

Rows = Sequence[Mapping[str, Any]]

ROOT = Path(__file__).parents[1]
PATIENCE_S = 400
RUN = (
    *("model.layers=2", "model.hidden=64", "model.dropout=0.1", "data.seq_len=32", "device=cpu"),
    *("train.exact=true", "train.micro_batch=1", "optim.lr=3e-3", "schedule.warmup_steps=5"),
    *("eval.batches=1", "wandb.mode=disabled", "launcher.threads=1"),
)
PREEMPTED, LOST, TIME_LIMIT, REQUEUED = "preempted", "node lost", "time limit", "requeued"


class Event(NamedTuple):
    kind: str
    nodes: tuple[str, ...]  # those that it takes away or, if it takes none, that are free again
    left: int  # how many nodes the job should start on next


@dataclass(frozen=True)
class Story:
    nodes: tuple[str, ...]
    ranks_per_node: int
    micro_batches: int  # in a step
    steps_per_start: int
    events: tuple[Event, ...]

    @property
    def site(self) -> dict[str, str]:
        return {"NODE_NAMES": " ".join(self.nodes)}

    @property
    def sizes(self) -> list[int]:
        """The ranks that each start should have."""
        return [n * self.ranks_per_node for n in (len(self.nodes), *(e.left for e in self.events))]

    @property
    def run(self) -> tuple[str, ...]:
        steps = self.steps_per_start * len(self.sizes)
        return *RUN, f"train.steps={steps}", f"train.global_batch={self.micro_batches}"


TEN_RESIZES = Story(
    nodes=("n1", "n2", "n3", "n4"),
    ranks_per_node=2,
    micro_batches=10,
    steps_per_start=40,
    events=(
        Event(PREEMPTED, ("n4",), left=3),
        Event(LOST, ("n2",), left=2),
        Event(PREEMPTED, ("n3",), left=1),
        Event(TIME_LIMIT, ("n2", "n3", "n4"), left=4),
        Event(LOST, ("n1",), left=3),  # which runs the batch script and rank 0
        Event(PREEMPTED, ("n2", "n3"), left=1),
        Event(REQUEUED, ("n2", "n3"), left=3),
        Event(PREEMPTED, ("n4",), left=2),
        Event(TIME_LIMIT, ("n1", "n4"), left=4),
        Event(LOST, ("n3",), left=3),
    ),
)


class Cluster:
    """What happens around one job, which is the first on the cluster that `variables` point at."""

    def __init__(self, variables: Mapping[str, str], folder: Path) -> None:
        self.env, self.folder = {**os.environ, **variables, "PYTHONPATH": str(ROOT)}, folder
        self.job, self.taken = "1", dict[str, str]()  # another user's job, by its node

    def command(self, *words: str, **variables: str) -> str:
        env = self.env | variables
        done = subprocess.run(words, cwd=self.folder, env=env, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{' '.join(words)} failed:\n{done.stdout}{done.stderr}")
        return done.stdout.strip()

    def field(self, name: str) -> str:
        return self.command("squeue", "-h", "-t", "all", "-j", self.job, "-O", name)

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while True:
            state = self.field("State")
            if condition():
                return
            if state in ("COMPLETED", "FAILED", "CANCELLED") or time.monotonic() > deadline:
                log = (self.folder / "run" / "slurm" / f"{self.job}.log").read_text()
                raise RuntimeError(f"waited in vain for {what}; the job is {state}:\n{log[-4000:]}")
            time.sleep(0.5)

    def play(self, event: Event) -> None:
        """Returns once the job has been requeued."""
        restarts, job = self.field("RestartCnt"), f"JobId={self.job}"
        for node in event.nodes:
            {PREEMPTED: self._take, LOST: self._lose}.get(event.kind, self._free)(node)
        if event.kind == REQUEUED:
            self.command("scontrol", "requeue", self.job)
        if event.kind == TIME_LIMIT:  # of which the warning is then due
            self.command("scontrol", "update", job, "TimeLimit=5")
        self.wait_until(lambda: self.field("RestartCnt") != restarts, "the requeue")
        if event.kind == TIME_LIMIT:
            self.command("scontrol", "update", job, "TimeLimit=60")

    def _take(self, node: str) -> None:
        """A job in `main` preempts those in `scavenge`."""
        options = "--parsable", "--partition=main", f"--nodelist={node}", "--gpus-per-node=2"
        self.taken[node] = self.command("sbatch", *options, "--wrap=sleep 3600")

    def _lose(self, node: str) -> None:
        """The job's processes there go silent, Slurm learns of it, and they never run again."""
        ours = {"SLURM_CONF": self.env["SLURM_CONF"], "SLURM_JOB_ID": self.job}
        ours["SLURMD_NODENAME"] = node
        processes = [
            process
            for process in psutil.process_iter(["environ"])
            if ours.items() <= (process.info["environ"] or {}).items()
        ]
        try:
            _each(processes, psutil.Process.suspend)
            for state in ("DRAIN", "DOWN"):  # drained, it doesn't return when its slurmd answers
                self.command("scontrol", "update", f"NodeName={node}", f"State={state}", "Reason=-")
        finally:
            _each(processes, psutil.Process.kill)

    def _free(self, node: str) -> None:
        if node in self.taken:
            self.command("scancel", self.taken.pop(node))
        else:
            self.command("scontrol", "update", f"NodeName={node}", "State=RESUME")
        states = "sinfo", "-h", "-N", "-o", "%N=%t"  # asked about one node, it may be out of date
        self.wait_until(lambda: f"{node}=idle" in self.command(*states).split(), f"an idle {node}")


def _each(processes: Sequence[psutil.Process], act: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            act(process)


def play(story: Story, cluster: Cluster) -> Rows:
    """Submit the run, put it through the story's events, and return its metrics."""
    run_dir, share = cluster.folder / "run", story.steps_per_start
    cluster.command(
        *(sys.executable, "-m", "runner", *story.run, "run_dir=run", "parallel.dp=auto"),
        *(
            "launcher=slurm",
            "launcher.partition=scavenge",
            f"launcher.nodes=[1,{len(story.nodes)}]",
        ),
        f"launcher.gpus_per_node={story.ranks_per_node}",
        *(f"checkpoint.every={share * 3 // 8}", "checkpoint.background=false"),
        f"callbacks=[{ROOT}/benchmarks/elastic_pace.py:Pace]",
        STEPS_PER_START=str(share),
    )

    def reach(step: int, ranks: int) -> None:
        def is_there() -> bool:
            last = list(read_metrics(run_dir))[-1:]
            return any(row["step"] >= step and row["perf/ranks"] == ranks for row in last)

        cluster.wait_until(is_there, f"step {step} on {ranks} ranks")

    for start, event in enumerate(story.events, 1):
        reach(start * share, story.sizes[start - 1])
        print(f"{story.sizes[start - 1]} ranks, then {event.kind}: {' '.join(event.nodes)}")
        cluster.play(event)
    cluster.wait_until(lambda: cluster.field("State") == "COMPLETED", "the end")
    return list(read_metrics(run_dir))


def differences(story: Story, rows: Rows, unbroken: Rows) -> list[str]:
    """What is not as it should be: the sizes in turn, and each step's checksum and loss."""
    found = []
    if (sizes := [ranks for ranks, _ in _stretches(rows)]) != story.sizes:
        found.append(f"the run had {sizes} ranks, and not {story.sizes}")
    for row, other in itertools.zip_longest(rows, unbroken, fillvalue=dict[str, Any]()):
        for key in ("step", "train/checksum", "train/loss"):
            if key not in row or row[key] != other.get(key):
                found.append(
                    f"step {row.get('step')} has {key} {row.get(key)}, not {other.get(key)}"
                )
    return found


def _stretches(rows: Rows) -> list[tuple[int, range]]:
    """Each size in turn, with its steps."""
    groups = itertools.groupby(rows, lambda row: int(row["perf/ranks"]))
    steps = ((ranks, [row["step"] for row in group]) for ranks, group in groups)
    return [(ranks, range(each[0], each[-1] + 1)) for ranks, each in steps]


def svg(story: Story, rows: Rows, unbroken: Rows) -> str:
    """The number of ranks above both losses. It has its own background, to suit any page."""
    left, right, blue, orange = 56, 744, "#1558b0", "#f2b27a"
    losses = [row["train/loss"] for row in unbroken]
    low, high = min(losses) - 0.1, max(losses)

    def x(step: float) -> float:
        return left + (right - left) * step / len(rows)

    def y_ranks(ranks: float) -> float:
        return 150 - 96 * ranks / max(story.sizes)

    def y_loss(loss: float) -> float:
        return 330 - 136 * (loss - low) / (high - low)

    def text(at_x: float, at_y: float, words: object, style: str = "") -> str:
        return f'<text x="{at_x:.0f}" y="{at_y:.0f}" {style}>{words}</text>'

    def tick(at_y: float, value: int) -> str:
        rule = f'<path d="M{left} {at_y:.1f}H{right}" stroke="#e4e4e4"/>'
        return rule + text(left - 8, at_y + 4, value, 'text-anchor="end"')

    def curve(of: Rows, color: str, width: float) -> str:
        points = " ".join(f"{x(r['step']):.1f},{y_loss(r['train/loss']):.1f}" for r in of)
        style = f'fill="none" stroke="{color}" stroke-width="{width}" stroke-linejoin="round"'
        return f'<polyline points="{points}" {style}/>'

    stretches, bold = _stretches(rows), 'font-weight="bold"'
    outline = "".join(f"V{y_ranks(ranks):.0f}H{x(steps[-1]):.1f}" for ranks, steps in stretches)
    causes = zip(story.events, stretches[1:], strict=True)
    same = f"the same checksum in all {len(rows)} steps"
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 374" font-family="sans-serif" '
        'font-size="13" fill="#333"><rect width="760" height="374" rx="6" fill="white"/>',
        text(left, 26, f"Ranks of one Slurm job, resized {len(story.events)} times", bold),
        *(tick(y_ranks(n), n) for n in range(0, max(story.sizes) + 1, story.ranks_per_node)),
        f'<path d="M{left} 150{outline}V150" fill="{blue}" fill-opacity="0.15" stroke="{blue}" '
        'stroke-width="1.5"/>',
        *(
            text(x(steps[0]) + 3, y_ranks(ranks) - 5, event.kind, 'font-size="10"')
            for event, (ranks, steps) in causes
        ),
        text(left, 182, "Training loss", bold),
        *(tick(y_loss(loss), loss) for loss in range(int(low) + 1, int(high) + 1)),
        curve(unbroken, orange, 6),
        curve(rows, blue, 1.2),
        f'<path d="M200 178h24" stroke="{orange}" stroke-width="6"/>',
        text(230, 182, "one process, unbroken"),
        f'<path d="M400 178h24" stroke="{blue}" stroke-width="1.5"/>',
        text(430, 182, f"the job: {same}"),
        *(text(x(n), 348, n, 'text-anchor="middle"') for n in range(0, len(rows) + 1, 100)),
        text((left + right) / 2, 366, "step", 'text-anchor="middle"'),
        "</svg>\n",
    ]
    return "\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path, default=ROOT / "docs" / "elastic.svg")
    picture, story, started = parser.parse_args().picture, TEN_RESIZES, time.monotonic()
    with tempfile.TemporaryDirectory() as folder, private_cluster(**story.site) as variables:
        rows = play(story, Cluster(variables, Path(folder)))
    print(f"it took {time.monotonic() - started:.0f} s")
    for ranks, steps in _stretches(rows):
        print(f"  steps {steps[0]} to {steps[-1]} on {ranks} ranks")
    if found := differences(story, rows, unbroken := rows_of(*story.run)):
        raise SystemExit("\n".join(found[:10]))
    print(f"all {len(rows)} checksums are the unbroken run's, up to {rows[-1]['train/checksum']}")
    picture.write_text(svg(story, rows, unbroken))


if __name__ == "__main__":
    main()
