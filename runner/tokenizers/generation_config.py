"""What a pretrained model's own configs say about special tokens and generation."""

from dataclasses import dataclass, field
from typing import Any

from runner.errors import InputError
from runner.tokenizers.decoding_defaults import decoding_fields_in
from runner.tokenizers.repository import GENERATION_CONFIG, MODEL_CONFIG, Repository, read_json

TOKEN_ID_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id")


@dataclass(frozen=True)
class GenerationConfig:
    """It travels with the model's tokenizer, through checkpoints to an export."""

    fields: dict[str, Any] = field(default_factory=dict)  # all of generation_config.json
    token_ids: dict[str, Any] = field(default_factory=dict)  # config.json's `TOKEN_ID_FIELDS`

    @classmethod
    def read(cls, repository: Repository) -> "GenerationConfig":
        model_config = read_json(repository.find(MODEL_CONFIG))
        token_ids = {name: model_config[name] for name in TOKEN_ID_FIELDS if name in model_config}
        fields = read_json(repository.find(GENERATION_CONFIG))
        if not fields and (decoding := decoding_fields_in(model_config)):
            fields = token_ids | decoding
        for file, content in ((MODEL_CONFIG, token_ids), (GENERATION_CONFIG, fields)):
            if not all(isinstance(token, int) for token in _end_ids(content)):
                raise InputError(f"in its {file}, eos_token_id must be an id or a list of ids")
        return cls(fields, token_ids)

    @property
    def end_ids(self) -> list[int]:
        """The ids that end a generated text."""
        return _end_ids(self.fields) or _end_ids(self.token_ids)

    def also_ending_at(self, token: int) -> "GenerationConfig":
        """A copy with which `transformers` stops at `token` too."""
        if token in self.end_ids:
            return self
        ends = {"eos_token_id": [*self.end_ids, token] if self.end_ids else token}
        if self.fields:
            return GenerationConfig(self.fields | ends, self.token_ids)
        return GenerationConfig({}, self.token_ids | ends)


def _end_ids(fields: dict[str, Any]) -> list[int]:
    ids = fields.get("eos_token_id")
    return [] if ids is None else ids if isinstance(ids, list) else [ids]
