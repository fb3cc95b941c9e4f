"""Where Lockstep keeps what it can compute again."""

import os
from pathlib import Path


def cache_folder(chosen: str | None = None) -> Path:
    """The `chosen` folder, or else $LOCKSTEP_CACHE, or else ~/.cache/lockstep."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lockstep")
    return Path(chosen or os.environ.get("LOCKSTEP_CACHE") or default).expanduser().absolute()
