"""What `export.format=safetensors` wrote: weights under Lockstep's names, and their description."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from runner.config import keys
from runner.config.migrations import architecture_in
from runner.config.schema import Config
from runner.config.sharing import EXPORTED_KEYS, OF_BUILT_IN_TEXT, as_tree
from runner.errors import InputError
from runner.files import write_atomically
from runner.tokenizers.generation_config import GenerationConfig
from runner.tokenizers.repository import WEIGHTS, WEIGHTS_INDEX, read_json
from runner.weights.source import WeightSource, check_shapes, gives_other_ids

if TYPE_CHECKING:
    from runner.distributed.groups import Group
    from runner.models.describe import ModelTransform
    from runner.tokenizers.tokenizer import Tokenizer
    from runner.weights.readers import SafetensorsWeights

DESCRIPTION = "lockstep.json"
FORMAT_VERSION = 2  # 1 has all `model` keys, and no others


@dataclass(frozen=True)
class Export(WeightSource):
    @classmethod
    def found_at(cls, key: str, path: str) -> Self | None:
        return cls(key, path) if (Path(path).expanduser() / DESCRIPTION).is_file() else None

    @property
    def folder(self) -> Path:
        return Path(self.path).expanduser()

    def settings(self, config: Config) -> dict[str, Any]:
        description = read_json(self.folder / DESCRIPTION)
        version = description.get("format_version")
        if not isinstance(version, int) or not isinstance(description.get("model"), dict):
            raise self._error(f"its {DESCRIPTION} isn't one that task=export wrote")
        if version > FORMAT_VERSION:
            raise self._error(f"it has format {version}; upgrade lockstep-runner")
        known = EXPORTED_KEYS + OF_BUILT_IN_TEXT
        saved = {key: value for key, value in keys.flatten(description).items() if key in known}
        return architecture_in(saved) | saved | {"data.tokenizer": self.path}

    def tokenizer(self, config: Config) -> "tuple[Tokenizer | None, GenerationConfig]":
        """If `data.tokenizer` names another tokenizer than the export's, the ids must match."""
        from runner.tokenizers.tokenizer import load_saved_tokenizer

        own, name = load_saved_tokenizer(self.folder), config.data.tokenizer
        if gives_other_ids(config, own.fingerprint, self.path, own.kind):
            raise self._error(f"data.tokenizer={name} gives other ids than its own; leave that out")
        return own, own.generation

    def check(self, config: Config, transforms: "Sequence[ModelTransform]") -> None:
        from runner.distributed.groups import Group
        from runner.models.describe import whole_tensors

        shapes = {name: t.shape for name, t in whole_tensors(config, transforms).items()}
        stored = {name: t.get_shape() for name, t in self.open(config, Group()).stored.items()}
        with self.named_in_errors():
            check_shapes(stored, shapes)

    def open(self, config: Config, ranks: "Group") -> "SafetensorsWeights":
        from runner.weights.readers import SafetensorsWeights

        is_sharded = (self.folder / WEIGHTS_INDEX).exists()
        files = self.folder.glob("model-*.safetensors") if is_sharded else [self.folder / WEIGHTS]
        with self.named_in_errors():
            return SafetensorsWeights(files, self.path)

    def _error(self, problem: str) -> InputError:
        return InputError(f"{self.key}={self.path}: {problem}")


SOURCE = Export


def write_description(values: Mapping[str, Any], folder: Path) -> None:
    """The tokenizer lies beside it, so its name is left out."""
    tree = as_tree({key: value for key, value in values.items() if key != "data.tokenizer"})
    description = {"format_version": FORMAT_VERSION, **tree}
    write_atomically(folder / DESCRIPTION, json.dumps(description, indent=2) + "\n")
