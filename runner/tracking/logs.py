"""Where messages go: the console from one process, and a file from each rank."""

import contextlib
import errno
import io
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from runner.errors import CommandError

ROOT = "runner"


def print_line(text: str, stream: TextIO) -> None:
    """Print `text`. If the terminal or pipe has closed, discard it and all later output."""
    try:
        print(text, file=stream, flush=True)
    except OSError as error:
        if error.errno in (errno.EIO, errno.EPIPE):
            with Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())


class _ConsoleHandler(logging.Handler):
    """Looks the stream up for each message, since the progress bar replaces it while it shows."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            print_line(f"warning: {record.getMessage()}", sys.stderr)
        else:
            print_line(record.getMessage(), sys.stdout)


class _LogFile(logging.FileHandler):
    """Drops messages on a full disk, where `logging` would print a traceback for each."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


def set_up_console(prints: bool) -> None:
    """Show this process's messages on the console, or keep them off it."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that lacks "×" must not end the run
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger(ROOT)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    files = [handler for handler in logger.handlers if isinstance(handler, logging.FileHandler)]
    logger.handlers = [*files, _ConsoleHandler(logging.INFO) if prints else logging.NullHandler()]


def rank_log_path(run_dir: Path, rank: int) -> Path:
    return run_dir / "logs" / f"rank_{rank}.log"


@contextlib.contextmanager
def rank_log(run_dir: Path, rank: int) -> Iterator[None]:
    """Append this rank's messages to its file, and the error that ends it."""
    path = rank_log_path(run_dir, rank)
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = _LogFile(path, encoding="utf-8")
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
