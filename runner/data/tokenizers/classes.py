"""What the tokenizer classes of `transformers` 5 change: default tokens, and pre-tokenization.

These classes take the vocabulary from tokenizer.json, but replace its pre-tokenizer by their own.
"""

import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers

log = logging.getLogger(__name__)

CLASS_OF_MODEL_TYPE = {"gpt2": "GPT2Tokenizer", "t5": "T5Tokenizer"}
DEFAULT_TOKENS = {
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "T5Tokenizer": {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"},
}
# For these, `AutoTokenizer` ignores the declared class and uses tokenizer.json as it is.
CLASSLESS_MODEL_TYPES = ("mistral", "mixtral", "olmo2")
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PROBE = "It'S  12345 (cafe\u0301)!\n\n\tx "  # on which normalizers and pre-tokenizers differ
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
    applies = model_type not in CLASSLESS_MODEL_TYPES
    is_sentencepiece = backend.token_to_id(SPACE) is not None and applies
    is_byte_level = isinstance(backend.decoder, decoders.ByteLevel) and applies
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
    elif _may_split_differently(backend, name):
        log.warning(
            "tokenizer.json is used as it is. In transformers, %s may replace its normalizer or "
            "pre-tokenizer, and then gives other ids for some text",
            name,
        )
    return defaults | dict(settings)


def warn_of_forced_class(file: Path, model_type: str) -> None:
    """Beside a Qwen2, `AutoTokenizer` reads the tokenizer.json `file` with Qwen's class."""
    if model_type == "qwen2" and _may_split_differently(
        Tokenizer.from_file(str(file)), "Qwen2Tokenizer"
    ):
        log.warning(
            "for a Qwen2, AutoTokenizer applies Qwen's pre-tokenizer, which may give other ids "
            "than this model was trained on; load its tokenizer with PreTrainedTokenizerFast"
        )


def _may_split_differently(backend: Any, name: str) -> bool:
    """Whether class `name`, which we don't apply, may cut a text otherwise than `backend` does."""
    byte_level = functools.partial(pre_tokenizers.ByteLevel, add_prefix_space=False)
    qwen = [pre_tokenizers.Split(Regex(QWEN_WORDS), "isolated"), byte_level(use_regex=False)]
    known = {
        "GPTNeoXTokenizer": (normalizers.NFC(), byte_level()),
        "Qwen2Tokenizer": (normalizers.NFC(), pre_tokenizers.Sequence(qwen)),
        "GemmaTokenizer": (normalizers.Replace(" ", SPACE), None),
    }
    if name not in known:
        return name not in (*DEFAULT_TOKENS, "", "PreTrainedTokenizer", "TokenizersBackend")
    return _words(*known[name]) != _words(backend.normalizer, backend.pre_tokenizer)


def _words(normalizer: Any, pre_tokenizer: Any) -> list[str]:
    text = PROBE if normalizer is None else normalizer.normalize_str(PROBE)
    return [text] if pre_tokenizer is None else [w for w, _ in pre_tokenizer.pre_tokenize_str(text)]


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
