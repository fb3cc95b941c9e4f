"""A checkpoint that Megatron-LM wrote."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.checkpoint.megatron.arguments import model_in
from runner.checkpoint.megatron.formats import MegatronCheckpoint, open_megatron_checkpoint
from runner.checkpoint.megatron.pickles import reading
from runner.config.model import ModelConfig
from runner.config.schema import Config
from runner.data.tokenizers.generation_config import GenerationConfig
from runner.errors import InputError
from runner.job.sources.source import WeightSource

if TYPE_CHECKING:
    from runner.checkpoint.loading import Weights
    from runner.data.tokenizers.tokenizer import Tokenizer
    from runner.parallel.mesh import Group

log = logging.getLogger(__name__)

TOKENIZER_ARGS = ("tokenizer_type", "tokenizer_model", "vocab_file", "merge_file")


@dataclass(frozen=True)
class Megatron(WeightSource):
    folder: Path  # one iteration's, at `path` or in it

    def model(self) -> ModelConfig:
        with self._opened() as checkpoint:
            return model_in(checkpoint)

    def settings(self, config: Config) -> dict[str, Any]:
        """A smaller `model.vocab_size` leaves out rows of Megatron-LM's padding."""
        model = self.model()
        size = min(config.model.vocab_size or model.vocabulary, model.vocabulary)
        return model.architecture(own_code=False) | {"model.vocab_size": size}

    def missing_tokenizer(self) -> str:
        """The message for a command that doesn't set `data.tokenizer`."""
        with self._opened() as checkpoint:
            args = checkpoint.args
        said = ", ".join(f"{name}={args[name]}" for name in TOKENIZER_ARGS if args.get(name))
        return (
            f"{self.folder} is Megatron-LM's, and holds no tokenizer; set data.tokenizer to the "
            "Hugging Face id, folder or tokenizer.json of the one that it was trained with"
            + (f". Its args have {said}" if said else "")
        )

    def locations(self) -> tuple[str, ...]:
        return (str(self.folder.resolve()),)

    def tokenizer(self, config: Config) -> "tuple[Tokenizer | None, GenerationConfig]":
        """The one in `data.tokenizer`. Only its size can be compared with the checkpoint."""
        from runner.data.preprocessing.corpus import choose_tokenizer

        tokenizer, size = choose_tokenizer(config.data), config.model.vocabulary
        has = f"data.tokenizer={config.data.tokenizer} has {tokenizer.vocab_size} ids"
        with self._opened() as checkpoint:
            if tokenizer.vocab_size > size:
                raise InputError(f"its embedding has model.vocab_size={size} rows, but {has}")
            multiple = checkpoint.args.get("make_vocab_size_divisible_by") or 128
            multiple *= checkpoint.args.get("tensor_model_parallel_size") or 1
        if size - tokenizer.vocab_size >= multiple:
            log.warning(
                "%s, which Megatron-LM wouldn't have padded to the %d of %s; is it the tokenizer "
                "that the model was trained with?",
                has,
                size,
                self.folder,
            )
        return tokenizer, GenerationConfig()

    def check(self, config: Config) -> None:
        from runner.assembly import whole_tensors
        from runner.checkpoint.megatron.weights import MegatronWeights

        shapes = {name: tensor.shape for name, tensor in whole_tensors(config).items()}
        with self._opened() as checkpoint:
            MegatronWeights(checkpoint, config.model).check(shapes)

    def load(self, config: Config, ranks: "Group", use: "Callable[[Weights], None]") -> None:
        from runner.checkpoint.megatron.weights import MegatronWeights

        if len(set(ranks.all_gather_object(self.folder.name))) > 1:
            raise InputError(f"{self.key}={self.path} changed while it was being opened; try again")
        with self._opened() as checkpoint:
            weights = MegatronWeights(checkpoint, config.model)
        use(weights)
        log.info("loaded the weights of Megatron-LM's checkpoint %s", self.folder)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[MegatronCheckpoint]:
        """Errors raised in the block get the key and the path as a prefix."""
        try:
            with reading(self.folder):
                yield open_megatron_checkpoint(self.folder)
        except InputError as error:
            raise InputError(f"{self.key}={self.path}: {error}") from error
