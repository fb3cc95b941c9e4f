"""What a pretrained model's own configs say about special tokens and generation.

`GenerationConfig` keeps those fields as they came. `DecodingDefaults` is the checked part of them
by which `transformers`' `generate` chooses tokens.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from runner.config.section import Count, Index, NonNegative, Positive
from runner.errors import InputError, first_invalid
from runner.tokenizers.repository import GENERATION_CONFIG, MODEL_CONFIG, Repository, read_json

Probability = Annotated[float, Field(ge=0, le=1)]
StopString = Annotated[str, Field(min_length=1)]

TOKEN_ID_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id")
IMPLIED_TOP_K = 50  # what `transformers` samples from, if a config doesn't say
# Fields that Lockstep can't apply, each with the value at which it has no effect.
UNSUPPORTED_IN_SAMPLING = {"typical_p": 1, "top_h": None, "epsilon_cutoff": 0, "eta_cutoff": 0}
UNSUPPORTED: dict[str, object] = {
    "num_beams": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "token_healing": False,
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids")),
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "constraints")),
    **dict.fromkeys(("dola_layers", "watermarking_config")),
}
# Older versions of `transformers` wrote these defaults into every config.json.
WRITTEN_DEFAULTS = {
    **{"do_sample": False, "temperature": 1, "top_k": IMPLIED_TOP_K, "top_p": 1},
    **{"repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_length": 0, "max_length": 20},
}
WAY_OUT = "generate.generation_config=false decodes without its generation config"


@dataclass(frozen=True)
class GenerationConfig:
    """It travels with the model's tokenizer, through checkpoints to an export."""

    fields: dict[str, Any] = field(default_factory=dict)  # all of generation_config.json
    token_ids: dict[str, Any] = field(default_factory=dict)  # config.json's `TOKEN_ID_FIELDS`

    @classmethod
    def read(cls, repository: Repository) -> "GenerationConfig":
        model_config = read_json(repository.find(MODEL_CONFIG))
        token_ids = _token_ids_in(model_config)
        fields = read_json(repository.find(GENERATION_CONFIG))
        if not fields and (decoding := _decoding_fields_in(model_config)):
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


class DecodingDefaults(BaseModel):
    """The fields that Lockstep applies, under the names that `transformers` gives them."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    do_sample: bool | None = None
    temperature: NonNegative = 1.0
    top_k: Index | None = None
    top_p: Probability = 1.0
    min_p: Probability = 0.0
    repetition_penalty: Positive = 1.0
    no_repeat_ngram_size: Index = 0
    bad_words_ids: tuple[Annotated[tuple[Index, ...], Field(min_length=1)], ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    min_new_tokens: Index | None = None
    min_length: Index = 0
    max_new_tokens: Count | None = None
    max_length: Count | None = None
    stop_strings: tuple[StopString, ...] | StopString = ()

    @classmethod
    def of(cls, fields: Mapping[str, Any], *, greedy: bool) -> "DecodingDefaults":
        """Refuses a field that would give `transformers` other tokens than Lockstep."""
        given = {name: value for name, value in fields.items() if value not in (None, [], {})}
        for name, neutral in (UNSUPPORTED | ({} if greedy else UNSUPPORTED_IN_SAMPLING)).items():
            if given.get(name, neutral) != neutral:
                raise InputError(
                    f"the model asks for {name}={json.dumps(given[name]):.60}, which Lockstep "
                    f"can't apply; {WAY_OUT}"
                )
        if given.get("do_sample"):
            given.setdefault("top_k", IMPLIED_TOP_K)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            name, _, reason = first_invalid(error, depth=1)
            raise InputError(f"the model's {name} is malformed ({reason}); {WAY_OUT}") from error


def _token_ids_in(model_config: Mapping[str, Any]) -> dict[str, Any]:
    """A multimodal model may leave them to the config of its text part."""
    text = model_config.get("text_config")
    ids = _token_ids_in(text) if isinstance(text, dict) else {}
    for name in TOKEN_ID_FIELDS:
        if name in model_config and (model_config[name] is not None or name not in ids):
            ids[name] = model_config[name]
    return ids


def _decoding_fields_in(model_config: Mapping[str, Any]) -> dict[str, Any]:
    """What a config.json says about decoding. It counts if there is no generation config."""
    neutral = UNSUPPORTED | UNSUPPORTED_IN_SAMPLING | WRITTEN_DEFAULTS
    return {
        name: model_config[name]
        for name in (*DecodingDefaults.model_fields, *UNSUPPORTED, *UNSUPPORTED_IN_SAMPLING)
        if model_config.get(name) not in (None, neutral.get(name))
    }


def _end_ids(fields: dict[str, Any]) -> list[int]:
    ids = fields.get("eos_token_id")
    return [] if ids is None else ids if isinstance(ids, list) else [ids]
