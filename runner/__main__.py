"""`python -m runner`: compose the config, validate it, and hand over to the task."""

import signal
import sys
import time
import traceback
from collections.abc import Sequence

from omegaconf import DictConfig

from runner.cli.compose import run_hydra
from runner.cli.points import single_point
from runner.cli.run_local import run_single
from runner.errors import CommandError, InputError, SignalledError, reporting_shortages
from runner.launch.ranks import is_rank_0
from runner.tracking.logs import print_line, set_up_console

# Under torchrun or srun the first rank to exit ends the rest, so rank 0 gets time to print first.
RANK_0_FIRST_S = 5


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    set_up_console(prints=is_rank_0())
    try:
        with reporting_shortages():
            run_hydra(sys.argv[1:] if arguments is None else arguments, _run)
    except CommandError as error:
        if not is_rank_0() and isinstance(error, InputError):
            time.sleep(RANK_0_FIRST_S)
        if is_rank_0() or not isinstance(error, SignalledError):
            print_line(f"error: {error}" if error.status < 128 else str(error), sys.stderr)
        return error.status
    except KeyboardInterrupt:
        print_line("\nstopped at once", sys.stderr)
        return 128 + signal.SIGINT
    except SystemExit as leaving:  # --help, and argparse's own errors
        return leaving.code if isinstance(leaving.code, int) else 1
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def _run(composed: DictConfig, overrides: Sequence[str]) -> None:
    """A single run. The points of a sweep go through `hydra_plugins` to `cli/sweep.py`."""
    point = single_point(composed, overrides)
    if (config := point.request.config).is_submitted or config.launcher.dry_run:
        from runner.cli.sweep import submit_single  # a local run shouldn't wait for these imports

        submit_single(point)
    else:
        run_single(point)


if __name__ == "__main__":
    sys.exit(main())
