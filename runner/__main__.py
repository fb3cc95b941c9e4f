"""`python -m runner`: compose the config, validate it, and hand over to the task."""

import functools
import os
import secrets
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import hydra
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from runner.cli.arguments import rewrite_arguments
from runner.cli.points import HYDRA_ERRORS, explain
from runner.cli.sweep import Command
from runner.config.schema import Config
from runner.errors import CommandError, InputError, SignalledError
from runner.launch.ranks import agreed, is_rank_0
from runner.tracking.logs import set_up_console

# Under torchrun or srun all ranks mostly find the same fault, and the first to exit ends the rest.
LEADER_FIRST_S = 5


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    set_up_console(speaks=is_rank_0())
    try:
        _compose_and_run(sys.argv[1:] if arguments is None else arguments)
    except CommandError as error:
        if not is_rank_0() and isinstance(error, InputError):
            time.sleep(LEADER_FIRST_S)
        if is_rank_0() or not isinstance(error, SignalledError):
            print(f"error: {error}" if error.status < 128 else error, file=sys.stderr)
        return error.status
    except KeyboardInterrupt:
        print("\nstopped at once", file=sys.stderr)
        return 128 + signal.SIGINT
    except SystemExit as leaving:  # --help, and argparse's own errors
        return leaving.code if isinstance(leaving.code, int) else 1
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def _compose_and_run(arguments: Sequence[str]) -> None:
    ConfigStore.instance().store("schema", Config().model_dump(mode="json"))
    # One name for the whole command, though each point of a sweep asks for it.
    OmegaConf.register_new_resolver("new_run_dir", functools.cache(_new_run_dir), replace=True)
    command = Command()
    # Hydra reads sys.argv. It would also print errors and exit 1, where we owe status 2.
    with (
        mock.patch.object(sys, "argv", ["runner", *rewrite_arguments(arguments)]),
        mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
    ):
        try:
            hydra.main(str(Path(__file__).parent / "conf"), "config", version_base="1.3")(command)()
        except HYDRA_ERRORS as error:
            raise InputError(explain(error)) from error
    command.finish()


def _new_run_dir() -> str:
    return agreed("run_dir", f"outputs/{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}")


if __name__ == "__main__":
    sys.exit(main())
