"""Not a family of its own: a model that runs `transformers`' class, as `models/fallback` says."""

import functools
import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from runner.config import keys
from runner.config.family import FALLBACK, Family
from runner.config.model import ModelConfig
from runner.config.schema import Config
from runner.config.section import ARCHITECTURE
from runner.config.task import Purpose
from runner.models.huggingface.architecture import (
    Architecture,
    Fields,
    Keys,
    Link,
    MismatchError,
)
from runner.models.huggingface.conversion import built_in_types, model_from

if TYPE_CHECKING:
    from torch import nn

    from runner.distributed.mesh import Mesh

ONE_FORWARD = "its forward is one function, which can't be cut into stages"
WHOLE_SEQUENCES = "its forward needs whole sequences"
NO_DROPOUT = "it runs in evaluation mode, as its dropout masks would depend on the layout"
FROM_ITS_CONFIG = (
    *("name", "transformers", "layers", "hidden", "heads", "kv_heads", "head_size"),
    *("vocab_size", "max_positions", "tied"),
)
# For each key that must keep its default: why.
UNSUPPORTED = {
    "parallel.pp": ONE_FORWARD,
    "parallel.virtual_stages": ONE_FORWARD,
    "parallel.cp": WHOLE_SEQUENCES,
    "parallel.sequence_parallel": WHOLE_SEQUENCES,
    "parallel.ep": "its own code routes the tokens",
    "data.reset_positions": "it tells documents apart by their positions",
    "model.dropout": NO_DROPOUT,
    "model.attention_dropout": NO_DROPOUT,
    "model.z_loss": "it trains on its own loss",
    **{
        key: "its own config and code build the layers"
        for key in keys.in_scope(ARCHITECTURE)
        if key.removeprefix("model.") not in FROM_ITS_CONFIG
    },
}


def transformers_model(config: ModelConfig, mesh: "Mesh") -> "dict[str, nn.Module]":
    from runner.models.fallback.layers import fallback_layers

    return fallback_layers(config, mesh)


class TheirOwnClass(Architecture):
    """Its config.json is kept whole. The other keys only repeat the sizes that Lockstep reads."""

    def read(self, fields: Fields) -> Keys:
        from runner.models.fallback import configs

        kept = json.dumps(configs.causal_fields(fields), sort_keys=True)
        size = functools.partial(configs.size_in, config := configs.their_config(kept))
        heads, hidden = size("num_attention_heads") or 1, size("hidden_size") or 1
        return {
            "name": FALLBACK,
            "transformers": kept,
            "layers": size("num_hidden_layers") or 1,
            "hidden": hidden,
            "heads": heads,
            "kv_heads": size("num_key_value_heads") or heads,
            "head_size": size("head_dim") or max(1, hidden // heads),
            "vocab_size": size("vocab_size"),
            "max_positions": configs.position_limit(config),
            "tied": configs.is_tied(config),
        }

    def write(self, model: ModelConfig) -> Fields:
        from runner.models.fallback.configs import current_fields

        return current_fields(model)

    def prefixes(self, model: ModelConfig) -> Mapping[str, str]:
        from runner.models.fallback.building import module_patterns

        return module_patterns(model)

    def links(self, model: ModelConfig, name: str) -> list[Link]:
        from runner.models.fallback.building import their_names

        return [Link(theirs)] if (theirs := their_names(model).get(name)) else []


def why_not_built_in(model: ModelConfig) -> str:
    fields, reason = THEIR_OWN_CLASS.write(model), "no family is built in for it"
    try:
        if fields["model_type"] in built_in_types():
            model_from(fields)
    except MismatchError as mismatch:
        reason = f"its {mismatch}"
    return f"the model runs as transformers' {fields['architectures'][0]}, since {reason}"


def _problems(config: Config) -> Iterator[str]:
    if config.model.transformers is None:
        yield f"model.name={FALLBACK} needs a model to start from; set model.pretrained"
        return
    try:
        reason = why_not_built_in(config.model)
    except (KeyError, MismatchError, TypeError, ValueError) as error:  # as under another version
        yield f"model.transformers doesn't describe a model ({error})"
        return
    yield from (f"{reason}. So it {problem}" for problem in _limits(config))


def _limits(config: Config) -> Iterator[str]:
    values = keys.values(config)
    for key, reason in UNSUPPORTED.items():
        if values[key] != (default := keys.DECLARED[key].default):
            given, instead = (keys.spell(key, value) for value in (values[key], default))
            yield f"doesn't support {given}: {reason}; try {instead}"
    if config.purpose is Purpose.ESTIMATE:
        yield f"doesn't support task={config.task}, which traces each layer without values"
    if config.train.exact and max(config.parallel.tp, config.train.exact_max_tp or 1) > 1:
        yield (
            "supports train.exact across dp alone: its attention can't be cut into fixed slices; "
            "try parallel.tp=1, and leave train.exact_max_tp out"
        )


THEIR_OWN_CLASS = TheirOwnClass(
    FALLBACK, "its own class", renamed={}, their_constants={}, our_constants={}, weights={}
)

FAMILY = Family(
    transformers_model,
    problems=_problems,
    huggingface=[THEIR_OWN_CLASS],
    head_groups=lambda model: 1,
    fp32_weights=["*.A_log"],  # of Mamba's and the delta net's decays
    built_of_our_parts=False,
)
