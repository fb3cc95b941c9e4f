"""Not a family of its own: a model that runs `transformers`' class, as `models/fallback` says."""

import functools
import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from runner.config import keys
from runner.config.family import FALLBACK, Family
from runner.config.model import ModelConfig
from runner.config.schema import Config
from runner.config.task import Purpose
from runner.models.huggingface.architecture import TEXT_CONFIG, Architecture, Fields, Keys, Link

if TYPE_CHECKING:
    from torch import nn

    from runner.distributed.mesh import Mesh

ONE_FORWARD = "its forward is one function, which can't be cut into stages"
WHOLE_SEQUENCES = "its forward needs whole sequences"
NO_DROPOUT = "it runs in evaluation mode, as its dropout masks would depend on the layout"
# For each key that must keep its default: why.
UNSUPPORTED = {
    "parallel.pp": ONE_FORWARD,
    "parallel.virtual_stages": ONE_FORWARD,
    "parallel.cp": WHOLE_SEQUENCES,
    "parallel.sequence_parallel": WHOLE_SEQUENCES,
    "parallel.ep": "its own code routes the tokens",
    "model.dropout": NO_DROPOUT,
    "model.attention_dropout": NO_DROPOUT,
    "model.z_loss": "it trains on its own loss",
    **{f"model.{key}": "its own code builds the layers" for key in ("provider", "block")},
    **{f"model.{key}": "its own code builds the layers" for key in ("attention", "mlp", "norm")},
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
            "tied": bool(getattr(config, "tie_word_embeddings", False)),
        }

    def write(self, model: ModelConfig) -> Fields:
        """A run may have grown the vocabulary, and the files may have shown an untied head."""
        assert model.transformers is not None
        fields: Fields = json.loads(model.transformers)
        stored = self.read(fields)
        if stored["vocab_size"] not in (None, model.vocab_size):
            (fields.get(TEXT_CONFIG) or fields)["vocab_size"] = model.vocab_size
        if model.tied != stored["tied"]:
            fields["tie_word_embeddings"] = model.tied
        return fields

    def prefixes(self, model: ModelConfig) -> Mapping[str, str]:
        from runner.models.fallback.building import module_patterns

        return module_patterns(model)

    def links(self, model: ModelConfig, name: str) -> list[Link]:
        from runner.models.fallback.building import their_names

        return [Link(theirs)] if (theirs := their_names(model).get(name)) else []


def class_name(model: ModelConfig) -> str:
    return str(json.loads(model.transformers or "")["architectures"][0])


def _problems(config: Config) -> Iterator[str]:
    if config.model.transformers is None:
        yield f"model.name={FALLBACK} needs a model to start from; set model.pretrained"
        return
    values, subject = keys.values(config), f"transformers' {class_name(config.model)}"
    for key, reason in UNSUPPORTED.items():
        if values[key] != (default := keys.DECLARED[key].default):
            yield (
                f"{subject} doesn't support {keys.spell(key, values[key])}: {reason}; try "
                f"{keys.spell(key, default)}"
            )
    if config.purpose is Purpose.ESTIMATE:
        yield f"task={config.task} traces each layer without values, which {subject} doesn't allow"
    if config.train.exact and max(config.parallel.tp, config.train.exact_max_tp or 1) > 1:
        yield (
            f"train.exact holds across dp alone for {subject}, whose attention can't be cut into "
            "fixed slices; try parallel.tp=1, and leave train.exact_max_tp out"
        )
    if not config.data.reset_positions:
        yield (
            f"{subject} tells documents apart by their positions, so it doesn't support "
            "data.reset_positions=false"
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
