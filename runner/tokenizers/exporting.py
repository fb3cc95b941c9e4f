"""Making `AutoTokenizer` give an exported model the ids that it was trained on.

Beside some models, such as a Qwen2, it ignores the class that the folder declares, and replaces the
rules in tokenizer.json by that model's usual ones. It doesn't if the folder has an `auto_map`.
"""

import json
from pathlib import Path

import tokenizers

from runner.errors import InputError
from runner.files import write_atomically
from runner.tokenizers.files import PLAIN_CLASS, read_foreign_files
from runner.tokenizers.repository import (
    TOKENIZER_CONFIG,
    TOKENIZER_JSON,
    Repository,
    read_json,
)
from runner.tokenizers.tokenizer import Tokenizer

MODULE = "tokenization_plain"
# Only `trust_remote_code=True` runs this. Otherwise the declared class does the same.
MODULE_TEXT = f'''"""Makes AutoTokenizer use tokenizer.json as it is."""

from transformers import {PLAIN_CLASS}


class PlainTokenizer({PLAIN_CLASS}):
    pass
'''


def keep_ids_in_transformers(tokenizer: Tokenizer, folder: Path) -> None:
    """`folder` has the model's config.json, and the files that `tokenizer` saved."""
    if _transformers_agrees(tokenizer, folder):
        return
    settings = read_json(folder / TOKENIZER_CONFIG)
    settings["auto_map"] = {"AutoTokenizer": [None, f"{MODULE}.PlainTokenizer"]}
    write_atomically(folder / TOKENIZER_CONFIG, json.dumps(settings, indent=2) + "\n")
    write_atomically(folder / f"{MODULE}.py", MODULE_TEXT)
    if not _transformers_agrees(tokenizer, folder):
        raise InputError(
            "AutoTokenizer would give other ids than this model was trained on; "
            "export.format=safetensors writes the weights and the tokenizer as they are"
        )


def _transformers_agrees(ours: Tokenizer, folder: Path) -> bool:
    files = read_foreign_files(Repository(str(folder), folder), folder / TOKENIZER_JSON)
    theirs = Tokenizer(files.definition, files.settings)
    return theirs.fingerprint == ours.fingerprint and _rules(theirs) == _rules(ours)


def _rules(tokenizer: Tokenizer) -> list[object]:
    """What turns a text into tokens, as this version of the library spells it."""
    parts = json.loads(tokenizers.Tokenizer.from_str(tokenizer.definition).to_str())
    return [parts[name] for name in ("normalizer", "pre_tokenizer", "model")]
