"""A LoRA run's own copy of a base that another run may prune.

It lies beside the run's checkpoints, and so moves with them. A checkpoint is never changed in
place, so hard links will do for one, and take no space while the original exists.
"""

import os
import shutil
from collections.abc import Collection
from pathlib import Path

from runner.checkpoint.names import UNFINISHED
from runner.errors import RunError
from runner.files import sync

KEPT = "lora_base"


def kept_folder(checkpoints: Path, slot: str, place: str) -> Path:
    """Where the folder at `place` is kept. `slot` tells apart the several folders of one base."""
    return checkpoints / KEPT / slot / Path(place).name


def keep(source: Path, target: Path, only: Collection[str] | None = None) -> None:
    """Link the folder `source` to `target`, or copy `only` some of its files, atomically."""
    if source.resolve() == target.resolve():
        return
    slot = target.parent
    unfinished = slot.with_name(f".{slot.name}{UNFINISHED}")
    try:
        shutil.rmtree(unfinished, ignore_errors=True)
        if only is None:
            shutil.copytree(source, unfinished / target.name, copy_function=_link_or_copy)
        else:
            (unfinished / target.name).mkdir(parents=True)
            for name in only:
                shutil.copyfile(source / name, unfinished / target.name / name)
        for path in (*unfinished.rglob("*"), unfinished):
            sync(path)
        shutil.rmtree(slot, ignore_errors=True)  # what an earlier start kept
        unfinished.rename(slot)
        sync(slot.parent)
    except OSError as error:
        shutil.rmtree(unfinished, ignore_errors=True)
        raise RunError(f"LoRA's base {source} can't be kept in {target}: {error}") from error


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(os.path.realpath(source), target)
    except OSError:  # another file system, or one without links
        shutil.copyfile(source, target)
