"""Our linear layers' names in PEFT, which are those in `transformers`. This imports no torch."""

import itertools
from collections.abc import Collection

from runner.config.family import family_named, family_names
from runner.config.model import ModelConfig
from runner.models.huggingface.architecture import Link, MismatchError
from runner.models.huggingface.conversion import links_of

PREFIX = "base_model.model."  # of every tensor in an adapter's file
EMBEDDING, HEAD = "embedding.tokens.weight", "head.output.weight"
THEIR_HEAD = "lm_head"


def link_of(model: ModelConfig, module: str) -> Link | None:
    """Where `transformers` has the weight of our linear layer `module`, if it has it."""
    try:
        links = links_of(model, f"{module}.weight")
    except MismatchError:
        return None
    return links[0] if len(links) == 1 and links[0].expert is None else None


def their_module(model: ModelConfig, module: str) -> str | None:
    """Several of our modules may be one of theirs, as with GPT-2's query, key and value."""
    link = link_of(model, module)
    return None if link is None else link.name.removesuffix(".weight")


def their_tables(model: ModelConfig) -> dict[str, str]:
    """PEFT's modules for our embedding and head, by the names of our weights."""
    embedding = their_module(model, EMBEDDING.removesuffix(".weight"))
    return {} if embedding is None else {EMBEDDING: embedding, HEAD: THEIR_HEAD}


def our_modules(model: ModelConfig, theirs: Collection[str]) -> dict[str, list[str]]:
    """Our modules in the blocks that make up each of `theirs`, for those that we have."""
    patterns = {
        prefix.removesuffix(".")
        for family in family_names()
        for architecture in family_named(family).huggingface
        for prefix in (*architecture.prefixes(model), *architecture.expert_weights)
        if "#" in prefix
    }
    found: dict[str, list[str]] = {}
    for block, pattern in itertools.product(range(model.blocks), sorted(patterns)):
        module = pattern.replace("#", str(block))
        if (name := their_module(model, module)) is not None and name in theirs:
            found.setdefault(name, []).append(module)
    return found
