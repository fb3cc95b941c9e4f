"""Composing the config of each point of a sweep."""

import contextlib
import functools
import logging
import re
from collections.abc import Sequence
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from runner.cli.arguments import escape_interpolations
from runner.cli.compose import COMPOSITION_ERRORS, HYDRA_ERRORS, explain
from runner.cli.run_dir import resolve_run_dir, warn_if_outranked
from runner.config import keys
from runner.config.schema import Config
from runner.errors import InputError

log = logging.getLogger(__name__)

# `set_run_dir` overwrites these for each point.
FOLDER_KEYS = ("run_dir", "hydra.sweep.dir", "hydra.sweep.subdir")


class PointConfigs:
    """Composing a config takes Hydra hundreds of times as long as setting a value in one.

    So points that pick the same groups share one config, which is valid until the next `compose`.
    """

    def __init__(self, loader: ConfigLoader, whole: DictConfig) -> None:
        self.loader, self.whole = loader, whole
        self.parse = functools.cache(OverridesParser.create().parse_override)
        self.plain_keys = keys.values(Config()).keys() - set(whole.hydra.runtime.choices)
        self.shared: dict[tuple[str, ...], tuple[DictConfig, dict[str, Any]]] = {}
        self.environment: dict[str, str] = {}
        HydraConfig.instance().cfg = whole  # type: ignore[assignment]
        # Both fail if they depend on a point. Resolving a `${now:}` here fixes it for all points.
        with contextlib.suppress(*HYDRA_ERRORS):
            warn_if_outranked(folder := resolve_run_dir(whole))
            whole.hydra.sweep.dir = escape_interpolations(str(folder))
        with contextlib.suppress(*HYDRA_ERRORS):
            self.environment = dict(whole.hydra.job.env_set)
        if (launcher := whole.hydra.runtime.choices["hydra/launcher"]) != "lockstep":
            log.warning("hydra/launcher=%s has no effect; use launcher=local or slurm", launcher)

    def compose(self, overrides: Sequence[str], number: int) -> DictConfig:
        """The point's config with its `hydra` node, which `${hydra:}` reads from here on."""
        parsed = [self.parse(override) for override in overrides]
        order_matters = any(o.is_delete() or isinstance(o.value(), dict) for o in parsed)
        values = {
            override.key_or_group: override.value()
            for override in parsed
            if self._sets_a_value(override) and not order_matters
        }
        rest = (str(o.input_line) for o in parsed if not (values and self._sets_a_value(o)))
        if (groups := (*values, *rest)) in self.shared:
            config, folders = self.shared[groups]
            for key, value in (folders | values).items():
                OmegaConf.update(config, key, value)
        else:
            config = self._load(overrides)
            written: Any = OmegaConf.to_container(config)
            if values and not re.search(r"\$\{[^}]*override", str(written)):  # as override_dirname
                flat = keys.flatten(written)
                self.shared[groups] = config, {key: flat[key] for key in FOLDER_KEYS}
        config.hydra.job.id = config.hydra.job.num = number
        HydraConfig.instance().cfg = config  # type: ignore[assignment]
        if dict(config.hydra.job.env_set) != self.environment:
            raise InputError("hydra.job.env_set must be the same for all points of a sweep")
        return config

    def _sets_a_value(self, override: Override) -> bool:
        key = override.key_or_group
        is_open = key.rpartition(".")[0] in keys.OPEN_KEYS
        return (is_open or key in self.plain_keys) and not override.is_add()

    def _load(self, overrides: Sequence[str]) -> DictConfig:
        try:
            return self.loader.load_sweep_config(self.whole, list(overrides))
        except COMPOSITION_ERRORS as error:
            raise InputError(explain(error)) from error
