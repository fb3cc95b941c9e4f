"""Where checkpoints live, and finding the newest intact one. The names are Megatron-LM's.

    RUN/checkpoints/latest_checkpointed_iteration.txt
    RUN/checkpoints/iter_0000100/{manifest.json, tokenizer/, mp_rank_00/, mp_rank_01/}

Before the ranks start, `peek` finds the checkpoint whose config and tokenizer apply. The ranks then
`open_checkpoint` together, which also checks the sizes of all files. The checksums of tensors are
checked only as those are read, and after damage there the ranks open the next older checkpoint.
"""

import contextlib
import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from runner.checkpoint.manifest import DIVERGED, MANIFEST, TOKENIZER, DamagedError, Manifest
from runner.config.parallel import ParallelConfig
from runner.errors import DivergedError, InputError
from runner.files import write_atomically

if TYPE_CHECKING:
    from runner.distributed.groups import Group

log = logging.getLogger(__name__)

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"
UNFINISHED = ".unfinished"  # the suffix of a checkpoint that is being written or removed


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest
    damaged: dict[Path, str]  # the newer ones that were passed over, and what is wrong with each

    def warn_of_damage(self) -> None:
        for folder, reason in self.damaged.items():
            log.warning("%s is damaged: %s. Falling back to %s", folder, reason, self.folder.name)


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
        manifest = _manifest_of(folder)
        small = {name: file for name, file in manifest.files.items() if name.startswith(TOKENIZER)}
        manifest.model_copy(update={"files": small}).check_files(folder)
        return manifest

    return _latest_valid_checkpoint(key, path, check)


def open_checkpoint(
    key: str, path: str, ranks: "Group", known: Sequence[DamagedError] = ()
) -> Checkpoint:
    """The newest checkpoint without `known` damage in which none of `ranks` finds any more."""

    def check(folder: Path) -> Manifest:
        if len(set(ranks.all_gather_object(folder.name))) > 1:
            raise InputError(f"{key}={path} changed while it was being opened; try again")
        for damage in known:
            if damage.folder.resolve() == folder.resolve():
                raise damage
        with agreeing_on_damage(ranks):
            manifest = _manifest_of(folder)
        if cause := manifest.state.get(DIVERGED):
            raise DivergedError(
                f"{folder} can't be used, as {cause}. Name an earlier checkpoint in "
                "checkpoint.load or checkpoint.branch; to train, also name a new run_dir"
            )
        with agreeing_on_damage(ranks):
            manifest.check_files(folder, ranks.rank, ranks.size)
        return manifest

    return _latest_valid_checkpoint(key, path, check)


@contextlib.contextmanager
def agreeing_on_damage(ranks: "Group") -> Iterator[None]:
    """If any rank finds damage in the block, all raise the same `DamagedError` at its end."""
    damage = None
    try:
        yield
    except DamagedError as error:
        damage = error
    for found in filter(None, ranks.all_gather_object(damage)):
        raise found


def repair(resumed: Checkpoint) -> None:
    """Make `resumed` the newest of its run. Damaged ones are renamed, to be looked at later."""
    checkpoints = resumed.folder.parent
    for folder in resumed.damaged:
        spare = (folder.with_name(f"damaged_{n}_{folder.name}") for n in itertools.count(1))
        target = folder.rename(next(path for path in spare if not path.exists()))
        log.warning("%s is set aside as %s", folder.name, target)
    tracker = checkpoints / TRACKER
    named = tracker.read_text(errors="replace").strip() if tracker.exists() else "nothing"
    if named != str(resumed.manifest.step):
        log.warning(
            "%s names %s, but the newest intact checkpoint is %s, and the run resumes from that; "
            "checkpoint.branch starts from any other",
            tracker,
            named,
            resumed.folder.name,
        )
    point_tracker_at(checkpoints, resumed.manifest.step)


def point_tracker_at(checkpoints: Path, step: int | None) -> None:
    write_atomically(checkpoints / TRACKER, RELEASE if step is None else str(step))


def _latest_valid_checkpoint(key: str, path: str, check: Callable[[Path], Manifest]) -> Checkpoint:
    if not Path(path).expanduser().is_dir():
        raise InputError(f"{key}={path}: there is no such folder")
    damaged: dict[Path, str] = {}
    for folder in candidates(path):
        try:
            return Checkpoint(folder, check(folder), damaged)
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


def _manifest_of(folder: Path) -> Manifest:
    """A process reads it once, unless the file changes. Callers share it, and mustn't change it."""
    try:
        file = (folder / MANIFEST).stat()
    except OSError:
        return Manifest.read(folder)  # which says what is wrong
    return _cached_manifest(folder, (file.st_dev, file.st_ino, file.st_size, file.st_ctime_ns))


@functools.lru_cache(maxsize=8)
def _cached_manifest(folder: Path, version: tuple[int, ...]) -> Manifest:
    return Manifest.read(folder)
