"""`python auto_script.py SOURCE OUT HUB_ID`: have `AutoTokenizer` read a folder, and save it again.

This file imports nothing of Lockstep's, so it runs however Lockstep itself was found.
"""

import sys
from pathlib import Path
from typing import Any


def resave(source: Path, out: Path, hub_id: str) -> None:
    """Write a tokenizer.json that alone decides the ids, and a tokenizer_config.json, to `out`."""
    from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, TokenizersBackend

    # `AutoTokenizer` would load the config in this way itself. But it chooses the class of some
    # models by their name on the hub, which it takes from the config.
    config: Any
    try:
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError):
        config = PreTrainedConfig.from_pretrained(source)
    config.name_or_path = hub_id
    tokenizer: Any = AutoTokenizer.from_pretrained(source, config=config, trust_remote_code=False)

    name = type(tokenizer).__name__
    if not isinstance(tokenizer, TokenizersBackend):
        raise TypeError(f"{name} is not built on the tokenizers library")
    if tokenizer.get_vocab().keys() <= set(tokenizer.all_special_tokens):
        raise ValueError(f"{name} finds no vocabulary in these files")
    for side in ("padding_side", "truncation_side"):  # a class's own default isn't saved
        if getattr(tokenizer, side) != getattr(TokenizersBackend, side):
            tokenizer.init_kwargs[side] = getattr(tokenizer, side)
    tokenizer.save_pretrained(out, save_jinja_files=False)


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


if __name__ == "__main__":
    # `transformers` does without torch if that can't be imported, and then starts much sooner.
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        resave(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
    except Exception as error:  # the library raises many kinds
        sys.exit(describe(error))
