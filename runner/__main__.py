"""`python -m runner`: compose the config, validate it, and hand over to the task."""

import signal
import sys
import time
import traceback
from collections.abc import Sequence

from runner.cli.compose import compose
from runner.cli.points import is_submitted, single_point
from runner.cli.run_local import run_single
from runner.errors import CommandError, InputError, SignalledError
from runner.launch.ranks import is_rank_0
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
    if (composed := compose(arguments)) is None:
        return
    point = single_point(*composed)
    if is_submitted(config := point.request.config) or config.launcher.dry_run:
        from runner.cli.sweep import submit_single  # a local run shouldn't wait for these imports

        submit_single(point)
    else:
        run_single(point)


if __name__ == "__main__":
    sys.exit(main())
