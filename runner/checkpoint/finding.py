"""Finding the newest intact checkpoint.

Where checkpoints live. The names are Megatron-LM's.
"""

import itertools
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from runner.checkpoint.manifest import MANIFEST, TOKENIZER, DamagedError, Manifest
from runner.config.parallel import ParallelConfig
from runner.errors import InputError

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"
UNFINISHED = ".unfinished"  # the suffix of a checkpoint that is being written or removed


def checkpoints_of(run_dir: str | Path) -> Path:
    return Path(run_dir).expanduser() / "checkpoints"


def get_checkpoint_name(
    checkpoints: Path, step: int | None, layout: ParallelConfig | None = None, rank: int = 0
) -> Path:
    """The checkpoint of `step` (None for a release) or, given a `layout`, `rank`'s folder in it."""
    folder = checkpoints / (RELEASE if step is None else f"iter_{step:07d}")
    if layout is None:
        return folder
    tp_rank, dp_rank, pp_rank = (layout.coordinate(rank, axis) for axis in ("tp", "dp", "pp"))
    stage = f"_{pp_rank:03d}" if layout.pp > 1 else ""
    replica = f"_dp_rank_{dp_rank:04d}" if dp_rank else ""
    context = f"_cp_rank_{cp_rank:04d}" if (cp_rank := layout.coordinate(rank, "cp")) else ""
    return folder / f"mp_rank_{tp_rank:02d}{stage}{replica}{context}"


def saved_steps(checkpoints: Path) -> list[int]:
    """The steps that have a checkpoint, newest first."""
    names = (re.fullmatch(r"iter_(\d{7,})", path.name) for path in checkpoints.glob("iter_*"))
    return sorted((int(name[1]) for name in names if name), reverse=True)


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest


def has_checkpoints(run_dir: str) -> bool:
    """Whether the run ever saved. If so it must never start over, even if nothing is left."""
    checkpoints = checkpoints_of(run_dir)
    return bool(saved_steps(checkpoints)) or (checkpoints / TRACKER).exists()


def candidates(path: str | Path) -> list[Path]:
    """The checkpoints at `path`, newest first. It is a checkpoint, a folder of them or a run."""
    path = Path(path).expanduser()
    if (path / MANIFEST).exists() or (
        path.name.startswith("iter_") and any(path.glob("mp_rank_*"))
    ):
        return [path]
    if checkpoints_of(path).is_dir():
        path = checkpoints_of(path)
    folders = [get_checkpoint_name(path, step) for step in saved_steps(path)]
    return folders + list(path.glob(RELEASE))


def is_megatrons(folder: Path) -> bool:
    """Whether `folder` is one checkpoint that Megatron-LM wrote, in any of its formats."""
    signs = ("mp_rank_*/model_optim_rng.pt", "common.pt", "*.distcp")
    return not (folder / MANIFEST).exists() and any(any(folder.glob(sign)) for sign in signs)


def peek(key: str, path: str) -> Checkpoint:
    """The newest checkpoint whose manifest and tokenizer are intact. Tensors aren't checked."""

    def check(folder: Path) -> Manifest:
        manifest = Manifest.read(folder)
        small = {name: file for name, file in manifest.files.items() if name.startswith(TOKENIZER)}
        manifest.model_copy(update={"files": small}).check_files(folder)
        return manifest

    return latest_valid_checkpoint(key, path, check)[0]


def latest_valid_checkpoint(
    key: str, path: str, check: Callable[[Path], Manifest]
) -> tuple[Checkpoint, dict[Path, str]]:
    """The first checkpoint of `path` to pass `check`, and what is wrong with those before it."""
    if not Path(path).expanduser().is_dir():
        raise InputError(f"{key}={path}: there is no such folder")
    damaged: dict[Path, str] = {}
    for folder in candidates(path):
        try:
            return Checkpoint(folder, check(folder)), damaged
        except DamagedError as error:
            damaged[folder] = str(error)
    if any(map(is_megatrons, [Path(path).expanduser(), *damaged])):
        raise InputError(
            f"{key}={path} holds Megatron-LM's own checkpoints, of which only the weights can be "
            "loaded: by checkpoint.load with this one path, and another run_dir"
        )
    fix = "restore one from a copy, or start again in a new run_dir"
    if not damaged:
        fix = fix if key == "run_dir" else "give a run's folder, or one checkpoint's"
        raise InputError(f"{key}={path} holds no checkpoint; {fix}")
    reasons = "".join(f"\n  {folder.name}: {reason}" for folder, reason in damaged.items())
    raise InputError(f"{key}={path} holds no usable checkpoint; {fix}{reasons}")


def set_aside(folder: Path) -> None:
    """Rename a damaged checkpoint, so that it is out of the way but can still be looked at."""
    spare = (folder.with_name(f"damaged_{n}_{folder.name}") for n in itertools.count(1))
    target = next(path for path in spare if not path.exists())
    folder.rename(target)
    log.warning("%s is set aside as %s", folder.name, target)
