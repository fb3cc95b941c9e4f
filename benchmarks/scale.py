"""What a save and a resume of the 175B preset cost one of 1,024 FSDP ranks, on fake process groups.

Rank 0 is real: it holds its shards, writes its file, merges what the others report, and resumes.
The other ranks exist only as their placement tables, their reports and sparse files.
"""

import argparse
import collections
import functools
import math
import os
import pickle
import resource
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import psutil
import torch
import torch.distributed as dist
import yaml
from torch.testing._internal.distributed.fake_pg import FakeStore

from runner.assembly import get_model
from runner.checkpoint import finding
from runner.checkpoint.finding import peek
from runner.checkpoint.manifest import File, Manifest, StoredBox, TensorGroup
from runner.checkpoint.saving import TENSORS, Saver
from runner.config import keys
from runner.config.schema import Config
from runner.distributed.buckets import BucketLayout
from runner.distributed.groups import Group
from runner.distributed.mesh import Mesh
from runner.distributed.shared_memory import SharedMemoryAllReduce
from runner.launch.network import open_files_needed
from runner.launch.ranks import run_on_ranks
from runner.tokenizers.tokenizer import byte_tokenizer
from runner.train.state import Snapshot
from runner.train.trainer import Trainer
from runner.weights.readers import read_shards
from runner.weights.sources.lockstep import LockstepCheckpoint

RANKS = 1024
SLOTS = ("model", "optimizer/exp_avg", "optimizer/exp_avg_sq")


def preset(tp: int, pp: int) -> Config:
    tree = yaml.safe_load((Path(__file__).parent.parent / "conf/exp/gpt3_175b.yaml").read_text())
    del tree["defaults"]
    layout = {"parallel.tp": tp, "parallel.pp": pp, "parallel.dp": RANKS // tp // pp}
    changes = {"ddp.name": "fsdp", "optim.zero": False, "model.max_positions": 2048}
    changes |= {
        "precision.name": "fp32",
        "train.compile": False,
        "train.rampup": None,
        "train.global_batch": 2048,
        "checkpoint.background": False,
    }
    return keys.replace(Config(), keys.flatten(tree) | layout | changes)


@functools.cache
def bucket_layouts(config_json: str, rank: int) -> list[tuple[BucketLayout, list[str | None]]]:
    """The buckets of a rank and its replicas, with the names of the members that they save."""
    config = Config.model_validate_json(config_json)
    model = get_model(config, Mesh(config.parallel, rank, "meta"))
    saved = {shard.tensor: shard.name for shard in model.shards if shard.first_copy}
    layouts = [bucket.layout for bucket in model.data_parallel.buckets]
    return [(layout, [saved.get(m.tensor) for m in layout.members]) for layout in layouts]


def report_of(config: Config, rank: int, checkpoints: Path) -> tuple[list[TensorGroup], dict]:
    """What `rank` would tell rank 0 that it wrote."""
    parallel, alike = config.parallel, collections.defaultdict(list)
    replica = parallel.coordinate(rank, "dp")
    first = rank - parallel.rank_at(dp=replica)
    for layout, saved in bucket_layouts(config.model_dump_json(), first):
        for index, name in enumerate(saved):
            if name is not None and all(box := layout.box(index, replica)):
                alike[layout.members[index].placement.shape, box].append(name)
    file = f"{finding.get_checkpoint_name(checkpoints, 1, parallel, rank).name}/{TENSORS}"
    groups, start = [], 0
    for (shape, box), members in alike.items():
        origin, size = tuple(r.start for r in box), tuple(map(len, box))
        held = sorted(f"{slot}/{name}" for slot in SLOTS for name in members)
        length = 4 * math.prod(size)
        piece = StoredBox(origin=origin, size=size, file=file, start=start, length=length, salt=0)
        groups.append(TensorGroup(names=held, shape=shape, dtype="float32", pieces=[piece]))
        start = piece.start_of(len(held))
    return groups, {file: File(size=start)}


@dataclass(frozen=True)
class OtherRanks(Group):
    """They send their pickled reports, and agree with everything."""

    reports: list[bytes] = field(default_factory=list)

    def gather_object(self, value):
        return [value, *map(pickle.loads, self.reports)]

    def all_gather_object(self, value):
        return [pickle.loads(pickle.dumps(value)) for _ in self.ranks]


def cpu_seconds(work) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def save_and_resume(config: Config, folder: Path) -> None:
    reports = [report_of(config, rank, folder) for rank in range(1, RANKS)]
    everyone = OtherRanks(tuple(range(RANKS)), reports=list(map(pickle.dumps, reports)))
    with mock.patch.object(
        SharedMemoryAllReduce, "connect", return_value=None
    ):  # it needs real peers
        mesh = Mesh(config.parallel, 0, connected=True)
    mesh.new_host_group = lambda: everyone
    trainer = Trainer(config, get_model(config, mesh, initialize=False))
    mesh.host = everyone
    saver = Saver(folder, config.checkpoint, byte_tokenizer(), mesh)
    for _, files in reports:
        for name, file in files.items():
            (path := folder / f".iter_0000001{finding.UNFINISHED}" / name).parent.mkdir(
                parents=True
            )
            path.touch()
            os.truncate(path, file.size)
    manifest = Manifest(step=1, config=keys.values(config), tokenizer="", data="")
    tensors = Snapshot.of(trainer.states, trainer.progress).tensors
    saving = cpu_seconds(lambda: saver.save(tensors, manifest))

    def resume() -> None:
        for _ in range(3):  # as the checks before the ranks start do
            peek("run_dir", str(folder))
        source = LockstepCheckpoint("checkpoint.branch", str(folder))
        for attempt in source.attempts(config, everyone):
            with attempt as weights:
                read_shards(trainer.model.shards, weights)
                for state in trainer.states:
                    state.read(weights.checkpoint, trainer.model)

    before = psutil.Process().io_counters().read_chars
    resuming = cpu_seconds(resume)
    read = psutil.Process().io_counters().read_chars - before

    own = sum(part.values.nbytes for part in tensors.values())
    stored = peek("run_dir", str(folder)).manifest
    pieces = sum(len(group.names) * len(group.pieces) for group in stored.tensor_groups)
    size = (folder / "iter_0000001/manifest.json").stat().st_size
    print(f"  {pieces:,} pieces, in a manifest of {size / 1e6:.1f} MB")
    print(f"  rank 0's CPU time, its {own / 1e9:.1f} GB of state included:")
    print(f"    save {saving:.1f} s, resume {resuming:.1f} s")
    print(f"  bytes that it reads / bytes that it saved: {read / own:.3f}")
    print(f"  reads of each weight by all ranks: {reads_per_weight(stored, reports):.4f}")


def reads_per_weight(manifest: Manifest, reports) -> float:
    """A rank reads the pieces that overlap the boxes it saved. Rank 0's own were measured."""
    read = wanted = 0
    for group in (group for groups, _ in reports for group in groups):
        [piece], stored = group.pieces, manifest.tensors[group.names[0]]
        wanted += len(group.names) * math.prod(piece.size)
        read += len(group.names) * sum(math.prod(p.size) for p, _ in stored.overlapping(piece.box))
    return read / wanted


def count_open_files(mesh: Mesh) -> int:
    channel = mesh.new_host_group()  # the saver's
    return max(channel.all_gather_object(psutil.Process().num_fds()))


def open_files() -> None:
    """Real gloo ranks, with every axis a communicator of its own. NCCL needs fewer sockets."""
    counts = {}
    for dp in (2, 4):
        layout = {"parallel.tp": 2, "parallel.pp": 2, "parallel.dp": dp, "parallel.ep": 2}
        config = keys.replace(Config(), layout | {"device": "cpu", "launcher.threads": 1})
        counts[4 * dp] = run_on_ranks(count_open_files, config)
    # Rank 0 also has a socket for each rank at its TCP store, which local ranks don't use.
    estimate = counts[16] + (RANKS - 16) * (counts[16] - counts[8]) / 8 + RANKS
    print(f"Open files of a rank: {counts[8]} at 8 ranks and {counts[16]} at 16.")
    print(f"  Extrapolated to {RANKS:,}: {estimate:,.0f}, of {open_files_needed(RANKS):,} allowed")
    print(f"  The hard limit here is {resource.getrlimit(resource.RLIMIT_NOFILE)[1]:,}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=["1x1", "8x16"], help="each as TPxPP")
    options = parser.parse_args()
    open_files()
    torch.set_num_threads(1)
    for layout in options.layouts:
        config = preset(*map(int, layout.split("x")))
        print(f"tp × pp = {layout}, dp={config.parallel.dp}:")
        dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
        with tempfile.TemporaryDirectory() as folder:
            save_and_resume(config, Path(folder))
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
