"""What the tokenizer classes of `transformers` 5 change: default tokens, and pre-tokenization.

These classes take the vocabulary from tokenizer.json, but replace its pre-tokenizer by their own.
"""

import logging
from collections.abc import Mapping
from typing import Any

from tokenizers import decoders, pre_tokenizers

log = logging.getLogger(__name__)

CLASS_OF_MODEL_TYPE = {"gpt2": "GPT2Tokenizer", "t5": "T5Tokenizer"}
DEFAULT_TOKENS = {
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "T5Tokenizer": {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"},
}
SPACE = "\u2581"  # how SentencePiece writes it


def apply_tokenizer_class(
    backend: Any, settings: Mapping[str, Any], model_config: Mapping[str, Any]
) -> dict[str, Any]:
    """Change `backend` as its class would, and return `settings` with the class's defaults."""
    model_type = model_config.get("model_type", "")
    declared = settings.get("tokenizer_class") or model_config.get("tokenizer_class")
    name = (declared or CLASS_OF_MODEL_TYPE.get(model_type, "")).removesuffix("Fast")
    defaults = {
        role: token
        for role, token in DEFAULT_TOKENS.get(name, {}).items()
        if backend.token_to_id(token) is not None
    }
    # For a Mixtral, `AutoTokenizer` ignores the class and uses tokenizer.json as it is.
    is_sentencepiece = backend.token_to_id(SPACE) is not None and model_type != "mixtral"
    is_byte_level = isinstance(backend.decoder, decoders.ByteLevel) and model_type != "mixtral"
    if name == "GPT2Tokenizer" and is_byte_level:
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(
            add_prefix_space=bool(settings.get("add_prefix_space"))
        )
    elif name == "LlamaTokenizer" and is_sentencepiece:
        _space_as_llama_does(backend, settings)
        defaults["padding_side"] = "left"
    elif name == "T5Tokenizer" and is_sentencepiece:
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(SPACE)]
        )
    elif name not in (*DEFAULT_TOKENS, "", "PreTrainedTokenizer", "TokenizersBackend"):
        log.warning(
            "tokenizer.json is used as it is. In transformers, %s may replace its normalizer or "
            "pre-tokenizer, and then gives other ids for some text",
            name,
        )
    return defaults | dict(settings)


def _space_as_llama_does(backend: Any, settings: Mapping[str, Any]) -> None:
    """A space goes before the text or, with `legacy`, after each special token too."""
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    scheme = "never"
    if settings.get("add_prefix_space") is not False:
        scheme = "always" if settings.get("legacy") else "first"
        steps.append(decoders.Strip(" ", left=1))
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
    backend.decoder = decoders.Sequence(steps)
