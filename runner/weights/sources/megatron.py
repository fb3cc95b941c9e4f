"""A checkpoint that Megatron-LM wrote. `weights/megatron/` reads its files."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from runner.config.schema import Config
from runner.errors import InputError
from runner.tokenizers.generation_config import GenerationConfig
from runner.weights.megatron.arguments import absent_biases, framing_in, model_in
from runner.weights.megatron.formats import (
    MegatronCheckpoint,
    find_megatron_checkpoint,
    open_megatron_checkpoint,
)
from runner.weights.megatron.pickles import reading
from runner.weights.source import Weights, WeightSource

if TYPE_CHECKING:
    from runner.distributed.groups import Group
    from runner.models.describe import ModelTransform
    from runner.tokenizers.tokenizer import Tokenizer

TOKENIZER_ARGS = ("tokenizer_type", "tokenizer_model", "vocab_file", "merge_file")


@dataclass(frozen=True)
class Megatron(WeightSource):
    folder: Path  # one iteration's, at `path` or in it

    @classmethod
    def found_at(cls, key: str, path: str) -> Self | None:
        folder = find_megatron_checkpoint(path)
        return cls(key, path, folder) if folder else None

    def settings(self, config: Config) -> dict[str, Any]:
        """A smaller `model.vocab_size` leaves out rows of Megatron-LM's padding."""
        with self._opened() as checkpoint:
            model, args = model_in(checkpoint), checkpoint.args
        size = min(config.model.vocab_size or model.vocabulary, model.vocabulary)
        settings = model.architecture(own_code=False) | {"model.vocab_size": size}
        if frozen := absent_biases(args, model):
            settings["train.freeze"] = frozen
        return settings | framing_in(args)

    def missing_tokenizer(self) -> str:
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
        stored = self.vocab_size(config) or size  # fewer, if the vocabulary grows
        has = f"data.tokenizer={config.data.tokenizer} has {tokenizer.vocab_size} ids"
        with self._opened() as checkpoint:
            if tokenizer.vocab_size > size:
                raise InputError(
                    f"its embedding has model.vocab_size={size} rows, but {has}. If that only adds "
                    f"tokens to the model's own, set model.vocab_size={tokenizer.vocab_size}"
                )
            multiple = checkpoint.args.get("make_vocab_size_divisible_by") or 128
            multiple *= checkpoint.args.get("tensor_model_parallel_size") or 1
            used = tokenizer.vocab_size + (checkpoint.args.get("vocab_extra_ids") or 0)
            if stored - used >= multiple:
                raise InputError(
                    f"{has}, which Megatron-LM wouldn't have padded to its {stored} rows. If the "
                    f"model was trained with it, set model.vocab_size={tokenizer.vocab_size}"
                )
        return tokenizer, GenerationConfig()

    def check(self, config: Config, transforms: "Sequence[ModelTransform]") -> None:
        from runner.models.describe import declared_tensors
        from runner.weights.megatron.weights import MegatronWeights

        tensors = declared_tensors(config, transforms).items()
        with self._opened() as checkpoint:
            MegatronWeights(checkpoint, config.model).check({n: t.shape for n, t in tensors})
            _check_positions(config, checkpoint)
            if config.purpose.optimizes:
                _check_frozen(config, checkpoint, [n for n, t in tensors if t.requires_grad])

    def open(self, config: Config, ranks: "Group") -> Weights:
        from runner.weights.megatron.weights import MegatronWeights

        if len(set(ranks.all_gather_object(self.folder.name))) > 1:
            raise InputError(f"{self.key}={self.path} changed while it was being opened; try again")
        with self._opened() as checkpoint:
            return MegatronWeights(checkpoint, config.model)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[MegatronCheckpoint]:
        with self.named_in_errors(), reading(self.folder):
            yield open_megatron_checkpoint(self.folder)


SOURCE = Megatron


def _check_positions(config: Config, checkpoint: MegatronCheckpoint) -> None:
    """We reset positions only in isolated documents. Megatron's RoPE ignores the reset."""
    if (
        checkpoint.args.get("reset_position_ids")
        and not checkpoint.args.get("reset_attention_mask")
        and config.model.learns_positions
        and config.purpose.reads_data
        and not config.data.isolates
    ):
        raise InputError(
            "it was trained with reset_position_ids but without reset_attention_mask, which "
            "Lockstep can't reproduce; data.isolate_documents=true resets both"
        )


def _check_frozen(config: Config, checkpoint: MegatronCheckpoint, trained: list[str]) -> None:
    """A `train.freeze` of the user's replaces the one in `settings`."""
    absent = absent_biases(checkpoint.args, config.model)
    if any(fnmatchcase(name, glob) for name in trained for glob in absent):
        raise InputError(
            "it was trained with add_bias_linear=False, so its linear biases must stay zero; add "
            f"{','.join(absent)} to train.freeze"
        )
