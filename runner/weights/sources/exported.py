"""What `export.format=safetensors` wrote: weights under Lockstep's names, and their description."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.config import keys
from runner.config.model import ModelConfig
from runner.config.schema import Config
from runner.config.sharing import EXPORTED_KEYS, OF_BUILT_IN_TEXT, as_tree
from runner.errors import InputError
from runner.files import write_atomically
from runner.tokenizers.generation_config import GenerationConfig
from runner.tokenizers.repository import WEIGHTS, WEIGHTS_INDEX, read_json
from runner.weights.source import WeightSource

if TYPE_CHECKING:
    from runner.checkpoint.loading import Weights
    from runner.distributed.mesh import Group
    from runner.tokenizers.tokenizer import Tokenizer
    from runner.weights.exporting import ExportedWeights

log = logging.getLogger(__name__)

DESCRIPTION = "lockstep.json"
FORMAT_VERSION = 2  # 1 has all `model` keys, and no others


def is_export(path: str) -> bool:
    return (Path(path).expanduser() / DESCRIPTION).is_file()


def write_description(values: Mapping[str, Any], folder: Path) -> None:
    """The tokenizer lies beside it, so its name is left out."""
    tree = as_tree({key: value for key, value in values.items() if key != "data.tokenizer"})
    description = {"format_version": FORMAT_VERSION, **tree}
    write_atomically(folder / DESCRIPTION, json.dumps(description, indent=2) + "\n")


@dataclass(frozen=True)
class Export(WeightSource):
    @property
    def folder(self) -> Path:
        return Path(self.path).expanduser()

    def settings(self, config: Config) -> dict[str, Any]:
        """A key of the architecture that is newer than the export has its default."""
        description = read_json(self.folder / DESCRIPTION)
        version = description.get("format_version")
        if not isinstance(version, int) or not isinstance(description.get("model"), dict):
            raise self._error(f"its {DESCRIPTION} isn't one that task=export wrote")
        if version > FORMAT_VERSION:
            raise self._error(f"it has format {version}; upgrade lockstep-runner")
        known = EXPORTED_KEYS + OF_BUILT_IN_TEXT
        saved = {key: value for key, value in keys.flatten(description).items() if key in known}
        return ModelConfig().architecture() | saved | {"data.tokenizer": self.path}

    def locations(self) -> tuple[str, ...]:
        return (str(self.folder.resolve()),)

    def tokenizer(self, config: Config) -> "tuple[Tokenizer | None, GenerationConfig]":
        """If `data.tokenizer` names another tokenizer than the export's, the ids must match."""
        from runner.data.preprocessing.corpus import choose_tokenizer
        from runner.tokenizers.tokenizer import load_saved_tokenizer

        own, name = load_saved_tokenizer(self.folder), config.data.tokenizer
        is_other = name not in (self.path, own.kind)
        if is_other and choose_tokenizer(config.data).fingerprint != own.fingerprint:
            raise self._error(f"data.tokenizer={name} gives other ids than its own; leave that out")
        return own, own.generation

    def check(self, config: Config) -> None:
        from runner.assembly import whole_tensors

        shapes = {name: tuple(tensor.shape) for name, tensor in whole_tensors(config).items()}
        stored = self._weights().shapes
        for name in shapes | stored:
            if stored.get(name) != shapes.get(name):
                raise self._error(
                    f"its {name} is {stored.get(name, 'missing')}, but the model's is "
                    f"{shapes.get(name, 'missing')}"
                )

    def load(self, config: Config, ranks: "Group", use: "Callable[[Weights], None]") -> None:
        use(self._weights())
        log.info("loaded the weights of %s", self.path)

    def _weights(self) -> "ExportedWeights":
        from runner.weights.exporting import ExportedWeights

        is_sharded = (self.folder / WEIGHTS_INDEX).exists()
        files = self.folder.glob("model-*.safetensors") if is_sharded else [self.folder / WEIGHTS]
        try:
            return ExportedWeights(files)
        except InputError as error:
            raise self._error(str(error)) from error

    def _error(self, problem: str) -> InputError:
        return InputError(f"{self.key}={self.path}: {problem}")
