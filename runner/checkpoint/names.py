"""Where checkpoints live. The names are Megatron-LM's."""

import re
from pathlib import Path

from runner.config.parallel import ParallelConfig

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
