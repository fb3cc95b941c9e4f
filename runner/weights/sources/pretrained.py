"""A Hugging Face model, in a folder or on the hub: its architecture, tokenizer and weight files."""

import contextlib
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from runner.config.model import ModelConfig
from runner.config.schema import Config
from runner.errors import InputError
from runner.models.families.transformers import FROM_ITS_CONFIG, why_not_built_in
from runner.models.huggingface.architecture import Fields, MismatchError
from runner.models.huggingface.conversion import (
    built_in_types,
    embedding_names,
    fallback_from,
    model_from,
    plain_name,
)
from runner.tokenizers.generation_config import GenerationConfig
from runner.tokenizers.repository import (
    MODEL_CONFIG,
    WEIGHTS,
    WEIGHTS_INDEX,
    HubRepository,
    Repository,
    open_repository,
    read_json,
)
from runner.weights.source import Weights, WeightSource, gives_other_ids

if TYPE_CHECKING:
    from runner.distributed.groups import Group
    from runner.models.describe import ModelTransform
    from runner.tokenizers.tokenizer import Tokenizer
    from runner.weights.fallback import FallbackWeights
    from runner.weights.huggingface import PretrainedWeights

log = logging.getLogger(__name__)

CHUNK_BYTES = 1 << 24
LENGTH_BYTES = 8  # a safetensors file is the length of its header, the header, and the data


@dataclass(frozen=True)
class Pretrained(WeightSource):
    """`path` is the folder or hub id in `model.pretrained`."""

    files: tuple[Path, ...] = ()  # the safetensors files, once fetched

    def settings(self, config: Config) -> dict[str, Any]:
        """A hub id is pinned to its commit, so that a queued job uses what was submitted."""
        from runner.tokenizers.files import fetch_tokenizer

        will_load = config.purpose.loads_weights and not config.launcher.dry_run
        with self.named_in_errors():
            repository = open_repository(self.path)
            model = _pretrained_model(repository, may_fetch_weights=will_load)
            settings = model.architecture(own_code=False)
            if model.transformers is not None:  # for which the other keys mean nothing
                settings = {f"model.{key}": settings[f"model.{key}"] for key in FROM_ITS_CONFIG}
            if model.moe.experts:
                settings["model.moe.balance_weight"] = model.moe.balance_weight
            if fetch_tokenizer(repository) is not None:
                settings["data.tokenizer"] = repository.name
        return settings | {"model.pretrained": repository.name}

    def tokenizer(self, config: Config) -> "tuple[Tokenizer | None, GenerationConfig]":
        """If `data.tokenizer` names another tokenizer than the model's, the ids must match."""
        from runner.tokenizers.files import UnreadableTokenizerError, fetch_tokenizer
        from runner.tokenizers.tokenizer import tokenizer_of

        name, path = config.data.tokenizer, self.path
        with self.named_in_errors():
            repository = open_repository(path)
            try:
                own = tokenizer_of(repository) if fetch_tokenizer(repository) else None
            except UnreadableTokenizerError:
                if name == path:
                    raise
                own = None  # `data.tokenizer` stands in for it
            generation = GenerationConfig.read(repository)
        if own is not None and gives_other_ids(config, own.fingerprint, path, own.kind):
            raise InputError(
                f"data.tokenizer={name} gives other ids than the tokenizer of "
                f"model.pretrained={path}; leave the key out"
            )
        return own, generation

    def fetched(self, config: Config) -> Self:
        with self.named_in_errors():
            return replace(self, files=tuple(weight_files(open_repository(self.path))))

    def check(self, config: Config, transforms: "Sequence[ModelTransform]") -> None:
        from runner.models.describe import whole_tensors

        shapes = {name: tensor.shape for name, tensor in whole_tensors(config, transforms).items()}
        with self.named_in_errors():
            self._weights(config.model).check(shapes)
        if config.model.transformers is not None:
            log.info("%s", why_not_built_in(config.model))

    def open(self, config: Config, ranks: "Group") -> Weights:
        with self.named_in_errors():
            return self._weights(config.model)

    def locations(self) -> tuple[str, ...]:
        return (self.path,)

    def _weights(self, model: ModelConfig) -> "PretrainedWeights | FallbackWeights":
        if model.transformers is not None:
            from runner.weights.fallback import FallbackWeights

            return FallbackWeights(self.files, model)
        from runner.weights.huggingface import PretrainedWeights

        return PretrainedWeights(self.files, model)


def weight_files(repository: Repository) -> list[Path]:
    """The safetensors files, downloaded if they aren't on this machine yet."""
    is_sharded = repository.on_disk(WEIGHTS_INDEX) and not repository.on_disk(WEIGHTS)
    if not is_sharded and (whole := repository.find(WEIGHTS, expected=True)):
        return [whole.absolute()]
    if (index := repository.find(WEIGHTS_INDEX, expected=True)) is None:
        raise InputError(
            f"it has no {WEIGHTS}. Pickled weights can run code, so they aren't read; "
            "`save_pretrained` of transformers converts them"
        )
    if not isinstance(weight_map := read_json(index).get("weight_map"), dict):
        raise InputError(f"{index} has no weight_map")
    return [_shard(repository, name) for name in sorted(set(map(str, weight_map.values())))]


def _pretrained_model(repository: Repository, *, may_fetch_weights: bool) -> ModelConfig:
    """The model's architecture, and what its config says about its training.

    Its weights may show that its head isn't tied after all. They are consulted if they are on this
    machine, or if they may be fetched and have a head.
    """
    if (file := repository.find(MODEL_CONFIG, expected=True)) is None:
        raise InputError(
            f"it has no {MODEL_CONFIG}; name a folder that transformers or task=export wrote, or "
            "use checkpoint.load for a run or a checkpoint"
        )
    try:
        model = _built_in_or_fallback(read_json(file))
    except MismatchError as error:
        raise InputError(f"in its {MODEL_CONFIG}, {error}") from error
    # T5's tied head also scales its input, so there a head of its own is refused on loading.
    if model.tied and not model.encoder_decoder:
        files = _weights_at_hand(repository)
        if not files and may_fetch_weights and isinstance(repository, HubRepository):
            has_head = _stores_both(repository.tensor_names(), model)
            files = weight_files(repository) if has_head else []
        return model.model_copy(update={"tied": not _has_own_head(files, model)})
    return model


def _built_in_or_fallback(fields: Fields) -> ModelConfig:
    """If neither fits a type that a family knows, the family gives the reason.

    Code of its own beside such a type means another network than `transformers` would build.
    """
    if str(fields.get("model_type")) not in built_in_types():
        return fallback_from(fields)
    try:
        return model_from(fields)
    except MismatchError:
        with contextlib.suppress(MismatchError):
            if not fields.get("auto_map"):
                return fallback_from(fields)
        raise


def _weights_at_hand(repository: Repository) -> list[Path]:
    """The safetensors files, if none of them needs a download."""
    try:
        return weight_files(Repository(repository.name, repository.folder))
    except InputError:
        return []


def _shard(repository: Repository, name: str) -> Path:
    if Path(name).name != name or (file := repository.find(name, expected=True)) is None:
        raise InputError(f"it lacks {name}, which its {WEIGHTS_INDEX} lists")
    return file.absolute()


def _stores_both(names: Iterable[str], model: ModelConfig) -> bool:
    """Whether tensors with these `names` include both the embedding and the tied head."""
    return set(map(plain_name, embedding_names(model))) <= set(map(plain_name, names))


def _has_own_head(files: Iterable[Path], model: ModelConfig) -> bool:
    """Whether the head differs from the embedding, though the config says that they are tied.

    Some tools save such models, and `transformers` then doesn't tie them. It is part of the
    architecture, so this reads the files without torch. A damaged file is left for `check`.
    """
    try:
        places = {plain_name(n): (f, entry) for f in files for n, entry in _header(f).items()}
        if not _stores_both(places, model):
            return False
        embedding, head = (_chunks(*places[plain_name(name)]) for name in embedding_names(model))
        return any(ours != theirs for ours, theirs in zip_longest(embedding, head))
    except (KeyError, OSError, TypeError, ValueError):
        return False


def _header(file: Path) -> dict[str, Any]:
    with file.open("rb") as opened:
        length = int.from_bytes(opened.read(LENGTH_BYTES), "little")
        return dict(json.loads(opened.read(length))) if length < CHUNK_BYTES else {}


def _chunks(file: Path, entry: dict[str, Any]) -> Iterator[bytes]:
    start, stop = entry["data_offsets"]
    with file.open("rb") as opened:
        opened.seek(LENGTH_BYTES + int.from_bytes(opened.read(LENGTH_BYTES), "little") + start)
        for offset in range(start, stop, CHUNK_BYTES):
            yield opened.read(min(CHUNK_BYTES, stop - offset))
