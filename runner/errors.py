"""The ways a command ends early. Each is shown as one message, without a traceback."""

import contextlib
import errno
import re
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic import ValidationError

# A full disk, a quota, a limit on the size of a file, and a disk that has turned read-only.
CANT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
# CUDA errors that a kernel's bug or a bad index causes on any GPU.
PROGRAMS_FAULT = re.compile(
    r"device-side assert|illegal|misaligned|invalid|out of memory|no kernel image|not supported"
)


class CommandError(Exception):
    """A foreseen failure or stop, with its exit status."""

    status = 1


class InputError(CommandError):
    """Bad config or input. The message names the key or file, and the fix."""

    status = 2

    @classmethod
    def listing(cls, problems: list[str]) -> "InputError":
        """One error for all of `problems`."""
        if len(problems) == 1:
            return cls(problems[0])
        return cls("\n  - ".join([f"{len(problems)} problems:", *problems]))


class RunError(CommandError):
    """A failure while running."""


class InfrastructureError(RunError):
    """A GPU, a node or a connection between ranks failed. A submitted job is requeued."""

    def __init__(self, message: str, suspects: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.suspects = suspects  # the ranks that are known to have failed


class GpuError(InfrastructureError):
    """The GPU of the rank that raises it is missing, or has failed."""


class DivergedError(RunError):
    """Training has diverged. All ranks raise it at the same step."""


class FolderLostError(RunError):
    """The run's folder was deleted or moved. Another run may be there now, so write nothing."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} was deleted, moved or replaced while the run was using it, so the "
            "run has stopped without saving"
        )


class SignalledError(CommandError):
    """A signal stopped the work. The status is 128 plus its number, as in a shell."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.signal = signal.Signals(number)
        self.status = 128 + number

    def __str__(self) -> str:
        return f"stopped by {self.signal.name}"


def details_of(error: BaseException) -> str:
    """What to print: a foreseen error's message, or any other's traceback."""
    is_foreseen = isinstance(error, CommandError)
    return str(error) if is_foreseen else "".join(traceback.format_exception(error))


def first_invalid(error: "ValidationError", depth: int | None = None) -> tuple[str, Any, str]:
    """The first bad field's dotted name (up to `depth` parts), its value, and the reason."""
    detail = error.errors()[0]
    return ".".join(map(str, detail["loc"][:depth])), detail["input"], detail["msg"]


@contextlib.contextmanager
def amended(*, subject: str = "", advice: str = "") -> Iterator[None]:
    """Reword an `InputError` in the block as "SUBJECT: MESSAGE. ADVICE"."""
    try:
        yield
    except InputError as error:
        if not (subject or advice):
            raise
        message = f"{subject}: {error}" if subject else str(error)
        raise InputError(f"{message}. {advice}" if advice else message) from error


@contextlib.contextmanager
def reporting_shortages() -> Iterator[None]:
    """Turn running out of disk space or memory into a `RunError`, which needs no traceback."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno in CANT_WRITE:
            raise RunError(
                f"writing {error.filename or 'a file'} failed: {error.strerror}; "
                "make room, and repeat the command"
            ) from error
        if _is_out_of_memory(error):
            detail = str(error).partition("\n")[0] or type(error).__name__
            raise RunError(
                "out of memory. Try a smaller model or train.micro_batch, train.recompute=true, "
                f"or a layout that shards more; task=plan estimates each layout's memory. {detail}"
            ) from error
        raise


@contextlib.contextmanager
def reporting_exits() -> Iterator[None]:
    """Turn a `sys.exit` in a user's code into a failure, as the work is unfinished."""
    try:
        yield
    except SystemExit as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise RunError(
            f"{place.filename}:{place.lineno} called sys.exit({error.code!r}) before the work was "
            "done. A callback can end a run, and have it saved, with run.stop()"
        ) from error


def _is_out_of_memory(error: Exception) -> bool:
    torch = sys.modules.get("torch")
    # The CPU allocator fails with a plain RuntimeError, so only its text can tell.
    on_cpu = type(error) is RuntimeError and "DefaultCPUAllocator" in str(error)
    return on_cpu or isinstance(error, (MemoryError, torch.OutOfMemoryError if torch else ()))


def is_infrastructure_fault(error: BaseException) -> bool:
    """Whether `error` comes from a GPU or from communication, so that a restart may cure it."""
    torch = sys.modules.get("torch")  # if it was never imported, the error isn't torch's
    of_torch = (torch.distributed.DistError,) if torch else ()
    return _is_from_a_gpu(error) or isinstance(error, (InfrastructureError, *of_torch))


def suspects_of(error: BaseException, rank: int) -> list[int]:
    """The ranks whose hardware is at fault, by `rank`'s error. A broken connection names none."""
    if isinstance(error, GpuError) or (
        _is_from_a_gpu(error) and not PROGRAMS_FAULT.search(str(error).partition("\n")[0])
    ):
        return [rank]
    return list(error.suspects) if isinstance(error, InfrastructureError) else []


def _is_from_a_gpu(error: BaseException) -> bool:
    torch = sys.modules.get("torch")
    # cuBLAS and cuDNN fail with a plain RuntimeError, so only its text can tell.
    in_library = isinstance(error, RuntimeError) and "_STATUS_EXECUTION_FAILED" in str(error)
    return in_library or isinstance(error, torch.AcceleratorError if torch else ())
