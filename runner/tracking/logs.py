"""Where messages go: the console from one process, and a file from each rank."""

import contextlib
import io
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

from runner.errors import CommandError

ROOT = "runner"


class _Console(logging.Handler):
    """Looks the stream up for each message, since the progress bar replaces it while it shows."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # a closed terminal must not end the run
            if record.levelno >= logging.WARNING:
                print(f"warning: {record.getMessage()}", file=sys.stderr, flush=True)
            else:
                print(record.getMessage(), flush=True)


def set_up_console(speaks: bool) -> None:
    """Show this process's messages on the console, or keep them off it."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that lacks "×" must not end the run
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger(ROOT)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    files = [handler for handler in logger.handlers if isinstance(handler, logging.FileHandler)]
    logger.handlers = [*files, _Console(logging.INFO) if speaks else logging.NullHandler()]


def rank_log_path(run_dir: Path, rank: int) -> Path:
    return run_dir / "logs" / f"rank_{rank}.log"


@contextlib.contextmanager
def rank_log(run_dir: Path, rank: int) -> Iterator[None]:
    """Append this rank's messages to its file, and the error that ends it."""
    path = rank_log_path(run_dir, rank)
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logger = logging.getLogger(ROOT)
    logger.addHandler(handler)
    try:
        yield
    except Exception as error:
        logger.debug("ended: %s", error, exc_info=not isinstance(error, CommandError))
        raise
    finally:
        logger.removeHandler(handler)
        handler.close()
