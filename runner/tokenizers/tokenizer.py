"""Text to token ids and back. Every kind is saved as files that `AutoTokenizer` loads."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, pre_tokenizers

from runner.errors import InputError, amended
from runner.files import write_atomically
from runner.tokenizers.files import (
    OUR_SECTION,
    PLAIN_CLASS,
    TokenizerFiles,
    read_foreign_files,
    read_saved_files,
    read_tokenizer_files,
)
from runner.tokenizers.generation_config import GenerationConfig
from runner.tokenizers.repository import (
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    TOKENIZER_JSON,
    Repository,
    open_repository,
    read_json,
)

FORMAT_VERSION = 1
END_OF_DOCUMENT = "<|endoftext|>"
UNKNOWN = "\ufffd"
# Every saved tokenizer_config.json has these, unless the tokenizer came with other values.
SAVED_DEFAULTS = {
    "tokenizer_class": PLAIN_CLASS,
    "model_input_names": ["input_ids", "attention_mask"],
    "clean_up_tokenization_spaces": False,
}
# A fingerprint covers this text's ids, to tell apart tokenizers that share a vocabulary.
PROBE = " It's 12345.6,\tnot  Café\n\n(e\u0301 \ufb01 \u4e16\u754c \U0001f642) "
PLAIN_MODULE = "tokenization_plain"
# Only `trust_remote_code=True` runs this. Otherwise the declared class does the same.
PLAIN_MODULE_TEXT = f'''"""Makes AutoTokenizer use tokenizer.json as it is."""

from transformers import {PLAIN_CLASS}


class PlainTokenizer({PLAIN_CLASS}):
    pass
'''

Ids = NDArray[np.integer[Any]]


def _byte_symbols() -> str:
    """The character that a byte-level vocabulary writes for each of the 256 bytes."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    substitutes = iter(range(0x100, 0x200))
    return "".join(chr(byte if byte in visible else next(substitutes)) for byte in range(256))


BYTE_SYMBOLS = _byte_symbols()


class Tokenizer:
    """A Hugging Face tokenizer. Its subclasses compute the same ids faster."""

    kind = "huggingface"

    def __init__(self, definition: str, settings: Mapping[str, Any]) -> None:
        """From the text of `tokenizer.json`, and the settings of `tokenizer_config.json`."""
        self.definition, self.settings = definition, dict(settings)
        self.vocab_size: int = max(self._backend.get_vocab().values()) + 1
        self.eod: int = self._backend.token_to_id(settings["eos_token"])
        self.bos, self.pad = (
            self.token_id(settings[role]) if settings.get(role) else None
            for role in ("bos_token", "pad_token")
        )
        self.generation = GenerationConfig()  # set when the tokenizer comes with a model

    @property
    def begin(self) -> int:
        """What comes before a text: without a begin token, the end of the document before."""
        return self.eod if self.bos is None else self.bos

    @property
    def end_ids(self) -> set[int]:
        """The ids at which generation stops: `eod`, and any others that the model names."""
        return {self.eod, *self.generation.end_ids}

    @property
    def has_chat_template(self) -> bool:
        return bool(self.settings.get("chat_template"))

    @property
    def control_tokens(self) -> list[str]:
        """The names of the added tokens that are encoded as one id wherever a text has them."""
        splits = self.settings.get("split_special_tokens")
        return [token.content for token in self._added.values() if not (splits and token.special)]

    def encode(self, text: str, special: bool = False) -> list[int]:
        """With `special`, the tokens that the model expects around a text are added."""
        ids: list[int] = self._backend.encode(text, add_special_tokens=special).ids
        return ids

    def encode_batch(self, texts: Sequence[str]) -> list[Ids]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def encode_with_offsets(self, text: str) -> tuple[Ids, NDArray[np.int64]]:
        """The ids, and where in `text` each starts and stops, [tokens, 2]."""
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)
        return np.array(encoding.ids, np.int32), np.array(encoding.offsets).reshape(-1, 2)

    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        """Ids outside the vocabulary are left out, and so are special tokens unless `special`."""
        known = [int(i) for i in ids if 0 <= i < self.vocab_size]
        text: str = self._backend.decode(known, skip_special_tokens=not special)
        return text

    def token_id(self, name: str) -> int | None:
        """The id of a token as the vocabulary spells it, such as `<extra_id_0>`."""
        found: int | None = self._backend.token_to_id(name)
        return found

    def token_text(self, token: int) -> str:
        """What one token stands for, with its leading space; for a special one, its name."""
        return self.token_bytes(token).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        """The UTF-8 that one token stands for, which may be part of a character."""
        name: str | None = self._backend.id_to_token(token) if token >= 0 else None
        if name is None or token in self._added:
            return (name or "").encode()
        if "ByteLevel" in self._decoder and all(symbol in BYTE_SYMBOLS for symbol in name):
            return bytes(map(BYTE_SYMBOLS.index, name))
        if "ByteFallback" in self._decoder and re.fullmatch("<0x[0-9A-F]{2}>", name):
            return bytes.fromhex(name[3:5])
        if "WordPiece" in self._decoder:
            return (name[2:] if name.startswith("##") else f" {name}").encode()
        return (name if self.kind == "char" else name.replace("\u2581", " ")).encode()

    def byte_lengths(self) -> NDArray[np.int64]:
        """How many bytes of text each id stands for."""
        lengths = np.array([len(self.token_bytes(i)) for i in range(self.vocab_size)], np.int64)
        lengths[[self.eod, *(i for i, token in self._added.items() if token.special)]] = 0
        return lengths

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give the same ids, however their files are spelled."""
        names = list(map(self._backend.id_to_token, range(self.vocab_size)))
        facts = names, self.eod, self.encode(PROBE)
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]

    def extends(self, other: "Tokenizer") -> bool:
        """Whether this is `other` with added tokens after its last id. Their roles may differ."""
        if self.vocab_size <= other.vocab_size:
            return False
        definition = json.loads(self.definition)
        added = definition.get("added_tokens") or []
        definition["added_tokens"] = [token for token in added if token["id"] < other.vocab_size]
        return Tokenizer(json.dumps(definition), other.settings).fingerprint == other.fingerprint

    @cached_property
    def digest(self) -> str:
        """A hash of the files, which keys the cache of tokenized data."""
        settings = json.dumps(self.settings, sort_keys=True)
        return hashlib.sha256((self.definition + settings).encode()).hexdigest()

    def save(self, folder: Path) -> None:
        """Write files for `load_saved_tokenizer`, and for `transformers.AutoTokenizer`."""
        ours: dict[str, Any] = {"format": FORMAT_VERSION, "kind": self.kind}
        if self.generation.token_ids:
            ours["token_ids"] = self.generation.token_ids
        settings = SAVED_DEFAULTS | self.settings | {OUR_SECTION: ours}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / TOKENIZER_JSON).write_text(self.definition, "utf-8")
        (folder / TOKENIZER_CONFIG).write_text(json.dumps(settings, indent=2) + "\n", "utf-8")
        if fields := self.generation.fields:
            (folder / GENERATION_CONFIG).write_text(json.dumps(fields, indent=2) + "\n", "utf-8")

    def __getstate__(self) -> dict[str, Any]:
        """Pickle without the backend: most ranks never encode, and it is slow to build."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    @cached_property
    def _backend(self) -> Any:
        backend = tokenizers.Tokenizer.from_str(self.definition)
        backend.no_truncation()
        backend.no_padding()
        if isinstance(backend.model, models.BPE):
            backend.model.dropout = None
        backend.encode_special_tokens = bool(self.settings.get("split_special_tokens"))
        return backend

    @cached_property
    def _added(self) -> dict[int, Any]:
        return dict(self._backend.get_added_tokens_decoder())

    @cached_property
    def _decoder(self) -> str:
        return json.dumps(json.loads(self.definition).get("decoder"))


class ByteTokenizer(Tokenizer):
    """One token for each byte of UTF-8, and one that ends a document."""

    kind = "byte"

    def encode_batch(self, texts: Sequence[str]) -> list[Ids]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]


class CharTokenizer(Tokenizer):
    """One token for each character of a corpus. Any other character becomes U+FFFD."""

    kind = "char"

    def encode_batch(self, texts: Sequence[str]) -> list[Ids]:
        return [self._table[np.frombuffer(text.encode("utf-32-le"), "<u4")] for text in texts]

    @cached_property
    def _table(self) -> NDArray[np.int32]:
        """The id of each code point."""
        vocabulary = self._backend.get_vocab()
        table = np.full(0x110000, vocabulary[UNKNOWN], np.int32)
        for name, token in vocabulary.items():
            if len(name) == 1:
                table[ord(name)] = token
        return table


def byte_tokenizer() -> Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE({s: i for i, s in enumerate(BYTE_SYMBOLS)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return _with_end_token(ByteTokenizer, backend)


def char_tokenizer(characters: Iterable[str]) -> Tokenizer:
    vocabulary = {character: i for i, character in enumerate(sorted({*characters, UNKNOWN}))}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [], unk_token=UNKNOWN))
    backend.decoder = decoders.Fuse()
    return _with_end_token(CharTokenizer, backend)


def load_tokenizer(source: str | Path, key: str = "data.tokenizer") -> Tokenizer:
    """From a folder, a tokenizer.json under any name, or the hub. Errors name the config `key`."""
    with amended(subject=f"{key}={source}"):
        if (file := Path(source).expanduser()).is_file():
            return _build(read_tokenizer_files(Repository(str(source), file.parent), file))
        return tokenizer_of(open_repository(str(source)))


def tokenizer_of(repository: Repository) -> Tokenizer:
    return _build(read_tokenizer_files(repository))


def load_saved_tokenizer(folder: Path) -> Tokenizer:
    """The tokenizer that `Tokenizer.save` wrote to `folder`, with its model's generation config."""
    with amended(subject=f"the saved tokenizer in {folder.absolute()}"):
        tokenizer = _build(files := read_saved_files(folder))
    fields = read_json(Repository(str(folder), folder).find(GENERATION_CONFIG))
    tokenizer.generation = GenerationConfig(fields, files.ours.get("token_ids", {}))
    return tokenizer


def keep_ids_in_transformers(tokenizer: Tokenizer, folder: Path) -> None:
    """Make `AutoTokenizer` read the same ids from `folder`, which has an exported model too.

    Beside some models, such as a Qwen2, it ignores the declared class, and replaces the rules in
    tokenizer.json by that model's usual ones. It doesn't if the folder has an `auto_map`.
    """
    if _transformers_agrees(tokenizer, folder):
        return
    settings = read_json(folder / TOKENIZER_CONFIG)
    settings["auto_map"] = {"AutoTokenizer": [None, f"{PLAIN_MODULE}.PlainTokenizer"]}
    write_atomically(folder / TOKENIZER_CONFIG, json.dumps(settings, indent=2) + "\n")
    write_atomically(folder / f"{PLAIN_MODULE}.py", PLAIN_MODULE_TEXT)
    if not _transformers_agrees(tokenizer, folder):
        raise InputError(
            "AutoTokenizer would give other ids than this model was trained on; "
            "export.format=safetensors writes the weights and the tokenizer as they are"
        )


def leading_ids(tokenizer: Tokenizer) -> list[int]:
    """Usually BOS or nothing. A text that is to be continued gets these, and no trailing ones."""
    plain, framed = tokenizer.encode(PROBE), tokenizer.encode(PROBE, special=True)
    starts = range(len(framed) - len(plain) + 1)
    return next(framed[:start] for start in starts if framed[start:][: len(plain)] == plain)


def _with_end_token(kind: type[Tokenizer], backend: Any) -> Tokenizer:
    """Add the end token. Its name in a text is encoded as plain text, not as that token."""
    backend.add_special_tokens([END_OF_DOCUMENT])
    return kind(backend.to_str(), {"eos_token": END_OF_DOCUMENT, "split_special_tokens": True})


def _build(files: TokenizerFiles) -> Tokenizer:
    if files.ours.get("format", FORMAT_VERSION) != FORMAT_VERSION:
        raise InputError(f"it has format {files.ours['format']}; upgrade Lockstep to read it")
    if not files.settings.get("eos_token"):
        raise InputError(f"its {TOKENIZER_CONFIG} has no eos_token")
    settings = {k: v for k, v in files.settings.items() if (k, v) not in SAVED_DEFAULTS.items()}
    kinds = {kind.kind: kind for kind in (ByteTokenizer, CharTokenizer)}
    kind = kinds.get(files.ours.get("kind", ""))
    # The fast subclasses would miss tokens that a user has added since the files were saved.
    if kind is None or len(json.loads(files.definition)["added_tokens"]) > 1:
        return Tokenizer(files.definition, settings)
    return kind(files.definition, settings)


def _transformers_agrees(ours: Tokenizer, folder: Path) -> bool:
    files = read_foreign_files(Repository(str(folder), folder), folder / TOKENIZER_JSON)
    theirs = Tokenizer(files.definition, files.settings)
    return theirs.fingerprint == ours.fingerprint and _rules(theirs) == _rules(ours)


def _rules(tokenizer: Tokenizer) -> list[object]:
    """What turns a text into tokens, as this version of the library spells it."""
    parts = json.loads(tokenizers.Tokenizer.from_str(tokenizer.definition).to_str())
    return [parts[name] for name in ("normalizer", "pre_tokenizer", "model")]
