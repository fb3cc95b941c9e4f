"""`python -m runner`: compose the config, validate it, and hand over to the task."""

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
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.arguments import mend_arguments
from runner.config.errors import CommandError, InputError
from runner.config.schema import Config
from runner.launch.ranks import is_leader
from runner.tasks.catalog import run, validate_composed
from runner.tracking.logs import set_up_console


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    set_up_console(speaks=is_leader())
    try:
        _compose_and_run(sys.argv[1:] if arguments is None else arguments)
    except CommandError as error:
        if is_leader() or not isinstance(error, InputError):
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
    OmegaConf.register_new_resolver("new_run_dir", _new_run_dir, replace=True, use_cache=True)
    taken: list[tuple[DictConfig, list[str]]] = []

    def take(composed: DictConfig) -> None:
        taken.append((composed, list(HydraConfig.get().overrides.task)))

    # Hydra reads sys.argv. It would also print errors and exit 1, where we owe status 2.
    with (
        mock.patch.object(sys, "argv", ["runner", *mend_arguments(arguments)]),
        mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
    ):
        try:
            hydra.main(str(Path(__file__).parent / "conf"), "config", version_base="1.3")(take)()
        except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
            raise InputError(_explain(error)) from error
    # Outside Hydra, which would add a line of its own to any error.
    for composed, overrides in taken:
        run(validate_composed(composed, overrides))


def _new_run_dir() -> str:
    return f"outputs/{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}"


def _explain(error: Exception) -> str:
    """Hydra's message and its cause, less the search path and the details of nodes."""
    parts = (str(part).split("Config search path:")[0] for part in (error, error.__cause__) if part)
    lines = (line for part in parts for line in part.splitlines() if line.strip())
    details = ("object_type=", "reference_type=")
    return "\n".join(dict.fromkeys(line for line in lines if not line.strip().startswith(details)))


if __name__ == "__main__":
    sys.exit(main())
