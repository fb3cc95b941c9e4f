"""The ways a command ends early. Each is shown as one message, without a traceback."""

import signal
import sys


class CommandError(Exception):
    """An expected end, with the exit status that goes with it."""

    status = 1


class InputError(CommandError):
    """Bad config or input. The message names the key or file, and the mend."""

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


class DivergedError(RunError):
    """Training can't go on, as all ranks found at the same step."""


class SignalledError(CommandError):
    """A signal stopped the work. The status is 128 plus its number, as in a shell."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.signal = signal.Signals(number)
        self.status = 128 + number

    def __str__(self) -> str:
        return f"stopped by {self.signal.name}"


def is_infrastructure_fault(error: BaseException) -> bool:
    """Whether `error` comes from a GPU or from communication, so that a restart may cure it."""
    torch = sys.modules.get("torch")  # if it was never imported, the error isn't one of its
    of_torch = (torch.AcceleratorError, torch.distributed.DistError) if torch else ()
    # cuBLAS and cuDNN fail with a plain RuntimeError, so only its text can tell.
    in_library = isinstance(error, RuntimeError) and "_STATUS_EXECUTION_FAILED" in str(error)
    return in_library or isinstance(error, (InfrastructureError, *of_torch))
