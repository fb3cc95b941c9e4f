"""A Hugging Face model."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from runner.config.schema import Config
from runner.config.task import task_named
from runner.errors import InputError
from runner.tokenizers.generation_config import GenerationConfig
from runner.weights.hub import fetch_weights, open_pretrained, pretrained_model
from runner.weights.source import WeightSource

if TYPE_CHECKING:
    from runner.checkpoint.loading import Weights
    from runner.distributed.mesh import Group
    from runner.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pretrained(WeightSource):
    """`path` is the folder or hub id in `model.pretrained`."""

    files: tuple[Path, ...] = ()  # the safetensors files, once fetched

    def settings(self, config: Config) -> dict[str, Any]:
        """A hub id is pinned to its commit, so that a queued job uses what was submitted."""
        from runner.tokenizers.files import fetch_tokenizer

        will_load = task_named(config.task).loads_weights and not config.launcher.dry_run
        with open_pretrained(self.path) as repository:
            model = pretrained_model(repository, may_fetch_weights=will_load)
            settings = model.architecture(own_code=False)
            if model.moe.experts:
                settings["model.moe.balance_weight"] = model.moe.balance_weight
            if fetch_tokenizer(repository) is not None:
                settings["data.tokenizer"] = repository.name
        return settings | {"model.pretrained": repository.name}

    def tokenizer(self, config: Config) -> "tuple[Tokenizer | None, GenerationConfig]":
        """If `data.tokenizer` names another tokenizer than the model's, the ids must match."""
        from runner.data.preprocessing.corpus import choose_tokenizer
        from runner.tokenizers.files import UnreadableTokenizerError, fetch_tokenizer
        from runner.tokenizers.tokenizer import tokenizer_of

        name, path = config.data.tokenizer, self.path
        with open_pretrained(path) as repository:
            try:
                own = tokenizer_of(repository) if fetch_tokenizer(repository) else None
            except UnreadableTokenizerError:
                if name == path:
                    raise
                own = None  # `data.tokenizer` stands in for it
            generation = GenerationConfig.read(repository)
        if (
            own is not None
            and name not in (path, own.kind)
            and choose_tokenizer(config.data).fingerprint != own.fingerprint
        ):
            raise InputError(
                f"data.tokenizer={name} gives other ids than the tokenizer of "
                f"model.pretrained={path}; leave the key out"
            )
        return own, generation

    def fetched(self) -> Self:
        return replace(self, files=tuple(fetch_weights(self.path)))

    def check(self, config: Config) -> None:
        from runner.assembly import whole_tensors
        from runner.weights.pretrained_tensors import PretrainedWeights

        shapes = {name: tensor.shape for name, tensor in whole_tensors(config).items()}
        PretrainedWeights(self.files, config.model).check(shapes)

    def load(self, config: Config, ranks: "Group", use: "Callable[[Weights], None]") -> None:
        from runner.weights.pretrained_tensors import PretrainedWeights

        use(PretrainedWeights(self.files, config.model))
        log.info("loaded the weights of %s", self.path)
