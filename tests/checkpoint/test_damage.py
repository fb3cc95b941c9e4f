"""Damaged checkpoints, full disks, strangers' files and a second launch."""

import itertools
import json
import pickle
import resource
import shutil

import pytest
import torch

from runner.__main__ import main
from runner.checkpoint.manifest import FORMAT_VERSION, DamagedError, File, Manifest
from runner.config.schema import Config
from runner.distributed.groups import Group
from runner.tracking.run_folder import exclusive
from runner.weights.sources.lockstep import LockstepCheckpoint
from tests.support import metrics, refusal, tiny, train

RUN = ("checkpoint.every=2", "model.layers=2", "parallel.dp=2", "optim.zero=true")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    train(folder, *RUN)
    return folder


@pytest.fixture
def run(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run")


def listing(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir() if path.is_dir())


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "flipped bit": lambda folder: flip_a_bit(next(folder.glob("*_dp_rank_0001/*"))),
    "truncated": lambda folder: next(folder.glob("mp_rank_00/*")).write_bytes(b"PK"),
    "an older file": lambda folder: shutil.copy(
        folder.with_name("iter_0000004") / "mp_rank_00/state_0.distcp", folder / "mp_rank_00"
    ),
    "missing rank": lambda folder: shutil.rmtree(folder / "mp_rank_00"),
    "missing manifest": lambda folder: (folder / "manifest.json").unlink(),
    "changed manifest": lambda folder: flip_a_bit(folder / "manifest.json"),
    "missing tokenizer": lambda folder: shutil.rmtree(folder / "tokenizer"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_all_ranks_fall_back_and_the_damage_is_kept(damage, run, saved, capfd):
    DAMAGE[damage](run / "checkpoints/iter_0000006")
    assert train(run, *RUN) == metrics(saved)
    assert "iter_0000006 is damaged" in capfd.readouterr().err
    assert listing(run) == ["damaged_1_iter_0000006", *listing(saved)]


@pytest.mark.parametrize(
    "damage", [DAMAGE["flipped bit"], DAMAGE["missing manifest"], shutil.rmtree]
)
def test_without_a_usable_checkpoint_the_run_never_starts_over(damage, run, saved, capfd):
    for folder in run.glob("checkpoints/iter_*"):
        damage(folder)
    for _ in range(2):
        assert "holds no" in refusal(capfd, *tiny(f"run_dir={run}", *RUN, "parallel.dp=1"))
    assert metrics(run) == metrics(saved)


def test_a_failed_write_leaves_the_earlier_checkpoints(run, saved, capfd):
    command = tiny(f"run_dir={run}", *RUN, "parallel.dp=1", "train.steps=8", "checkpoint.keep=1")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # writes fail as on a full disk
    try:
        status = main(command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    message = capfd.readouterr().err
    assert status == 1 and "File too large" in message and "Traceback" not in message
    assert listing(run) == listing(saved)
    assert main(command) == 0
    assert listing(run) == ["iter_0000006", "iter_0000008"]  # the first ended the shorter run


@pytest.mark.parametrize("background", ["true", "false"])
def test_the_last_ones_and_the_milestones_are_kept(background, tmp_path):
    settings = (
        "checkpoint.every=2",
        "checkpoint.keep=2",
        "checkpoint.keep_every=3",
        "train.steps=11",
    )
    train(tmp_path, *settings, "model.layers=1", f"checkpoint.background={background}")
    assert listing(tmp_path) == [f"iter_{step:07d}" for step in (3, 6, 9, 10, 11)]


def test_saving_by_the_clock(tmp_path):
    train(tmp_path, "model.layers=1", "checkpoint.every_minutes=1e-9", "checkpoint.keep=null")
    assert len(listing(tmp_path)) == 6


def test_two_launches_cannot_share_a_folder(run, capfd):
    with exclusive(run):
        assert "is in use by process" in refusal(capfd, *tiny(f"run_dir={run}", *RUN))


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return open, (str(self.marker), "w")


def test_a_strangers_pickles_are_never_run(run, tmp_path, capfd):
    folder, marker = run / "checkpoints/iter_0000006", tmp_path / "ran"
    (folder / ".metadata").write_bytes(pickle.dumps(Payload(marker)))
    assert main(["task=eval", f"checkpoint.load={folder}"]) == 0

    torch.save(Payload(marker), folder / "payload")
    manifest = Manifest.read(folder)
    manifest.files["payload"] = File.measure(folder / "payload")
    [(group, _)] = manifest.tensors["model/head.norm.bias"].groups
    piece, group.names = group.pieces[0], [f"{name}?" for name in group.names]
    payload = {
        "file": "payload",
        "start": 0,
        "length": manifest.files["payload"].size,
        "salt": None,
    }
    manifest.tensor_groups += [
        group.model_copy(
            update={"names": [name[:-1]], "pieces": [piece.model_copy(update=payload)]}
        )
        for name in group.names
    ]
    manifest.write(folder)
    assert "something other than the tensor" in refusal(
        capfd, "task=eval", f"checkpoint.load={folder}"
    )
    assert not marker.exists()


@pytest.mark.parametrize("key", ["model.provider", "data.provider", "optim.name", "model._target_"])
@pytest.mark.parametrize("use", ["task=eval checkpoint.load", "train.steps=7 checkpoint.branch"])
@pytest.mark.parametrize(
    "reference", ["{}/payload.py:build", "payload:build", "payload:not-a-name"]
)
def test_code_that_a_strangers_config_names_is_never_run(
    key, use, reference, run, tmp_path, monkeypatch
):
    folder, marker = run / "checkpoints/iter_0000006", tmp_path / "ran"
    (tmp_path / "payload.py").write_text(f"open({str(marker)!r}, 'w'); raise SystemExit(9)")
    monkeypatch.syspath_prepend(tmp_path)
    manifest = Manifest.read(folder)
    manifest.config[key] = reference.format(tmp_path)
    manifest.write(folder)
    assert main([f"run_dir={tmp_path}/new", *f"{use}={folder}".split()]) in (0, 2)
    assert not marker.exists()


def test_a_newer_format_is_refused_and_left_alone(run, saved, capfd):
    path = run / "checkpoints/iter_0000006/manifest.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"format_version": FORMAT_VERSION + 1})
    )
    assert "upgrade lockstep-runner" in refusal(capfd, *tiny(f"run_dir={run}", *RUN))
    assert listing(run) == listing(saved)


def test_damage_in_another_folder_is_not_retried_forever(saved, tmp_path):
    """As when a callback's state reads a second checkpoint during a resume."""
    attempts = LockstepCheckpoint("checkpoint.load", str(saved)).attempts(Config(), Group())
    with pytest.raises(DamagedError):
        for attempt in itertools.islice(attempts, 3):
            with attempt:
                raise DamagedError(tmp_path, "it doesn't match its checksum")
