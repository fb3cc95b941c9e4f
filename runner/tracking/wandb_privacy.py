"""Keeping secrets out of what wandb uploads: the config, the command line and Slurm's variables."""

import json
import os
from collections.abc import Sequence
from typing import Any

from runner.config.schema import Config

# These `launcher` keys hold shell lines, commands and options such as --export=TOKEN=...
PRIVATE_LAUNCHER_KEYS = ("setup", "python", "sbatch", "prepare_sbatch", "srun")
PUBLIC_SLURM_VARIABLES = (
    "SLURM_JOB_ID",
    "SLURM_ARRAY_JOB_ID",
    "SLURM_ARRAY_TASK_ID",
    "SLURM_RESTART_COUNT",
    "SLURM_JOB_PARTITION",
    "SLURM_JOB_NODELIST",
    "SLURM_CLUSTER_NAME",
)


def public_config(config: Config) -> dict[str, Any]:
    """The config as a tree, without the private keys and with the Slurm job's ids."""
    tree: dict[str, Any] = json.loads(config.model_dump_json())
    for name in PRIVATE_LAUNCHER_KEYS:
        del tree["launcher"][name]
    found = [name for name in PUBLIC_SLURM_VARIABLES if name in os.environ]
    if found:
        tree["slurm"] = {name.removeprefix("SLURM_").lower(): os.environ[name] for name in found}
    return tree


def public_command(arguments: Sequence[str]) -> list[str]:
    """A command line with `...` for the value of each override that may hold a secret."""

    def public(argument: str) -> str:
        key, equals, value = argument.partition("=")
        section, _, rest = key.lstrip("+~").partition(".")
        name = rest.partition(".")[0]
        in_launcher = name in PRIVATE_LAUNCHER_KEYS or (not name and "{" in value)
        is_private = section == "hydra" or (section == "launcher" and in_launcher)
        return f"{key}=..." if equals and is_private else argument

    return [public(argument) for argument in arguments]


def public_environment() -> dict[str, str]:
    """wandb uploads every variable that starts with SLURM_, and SLURM_JWT is a credential."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("SLURM_") or name in PUBLIC_SLURM_VARIABLES
    }
