"""`model.lora.tokens`: the tokens whose rows a LoRA run trains.

A base model may never have seen the tokens of a chat template. Their rows are then much alike, and
no adapter can make it end a turn.
"""

import contextlib
import json
import logging
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from runner.config import keys
from runner.config.schema import Config
from runner.config.task import task_named
from runner.errors import InputError
from runner.lora.adapters import PeftAdapter
from runner.lora.peft_folder import PeftFolder
from runner.weights.saved import LockstepCheckpoint
from runner.weights.source import WeightSource

if TYPE_CHECKING:
    from runner.checkpoint.loading import Weights
    from runner.checkpoint.tensors import TensorSlice
    from runner.data.preprocessing.corpus import Corpus
    from runner.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)

KEY = "model.lora.tokens"


def with_trained_tokens(
    config: Config, source: WeightSource | None, tokenizer: "Tokenizer", corpus: "Corpus | None"
) -> Config:
    """Replace `auto` by ids. Those of loaded adapters stay, and a new run may add to them."""
    lora = config.model.lora
    if not lora.rank:
        return config
    ids = stored = _stored_tokens(config, source)
    is_continued = isinstance(source, LockstepCheckpoint) and source.whole_state
    if not isinstance(source, LockstepCheckpoint) or (
        task_named(config.task).optimizes and not is_continued
    ):
        added = _automatic(config, tokenizer, corpus) if lora.tokens == "auto" else lora.tokens
        ids = sorted({*stored, *added})
    if lora.tokens != "auto" and lora.token_ids != ids:
        assert source is not None
        raise InputError(
            f"{keys.spell(KEY, lora.tokens)}, but the adapters in {source.path} have "
            f"{keys.spell(KEY, stored)}, to which only a new run can add; leave the key out"
        )
    return keys.replace(config, {KEY: ids})


def with_added_tokens(
    weights: "Weights", config: Config, origin: LockstepCheckpoint | None
) -> "Weights":
    """The `weights` of `origin`, and zeros for the rows of the tokens that `config` adds."""
    ids = config.model.lora.token_ids
    if origin is None or (stored := _stored_tokens(config, origin)) == ids:
        return weights
    return _MoreRows(weights, [ids.index(token) for token in stored])


@dataclass(frozen=True)
class _MoreRows:
    weights: "Weights"
    places: list[int]  # of the stored rows among all

    def read(self, name: str, part: "TensorSlice") -> None:
        import torch

        from runner.checkpoint.tensors import TensorSlice
        from runner.distributed.placement import whole, within

        if not name.endswith(".lora_tokens"):
            self.weights.read(name, part)
            return
        rows, shape = torch.zeros(part.shape), (len(self.places), part.shape[1])
        if self.places:
            self.weights.read(name, TensorSlice(stored := torch.empty(shape), whole(shape), shape))
            rows[self.places] = stored
        part.values.copy_(rows[within(part.box, whole(part.shape))])


def _stored_tokens(config: Config, source: WeightSource | None) -> list[int]:
    """A checkpoint of format 3 has none."""
    if isinstance(source, PeftAdapter):
        return PeftFolder(source.path).token_ids(config.model)
    saved = (
        source.peek().manifest.config.get(KEY) if isinstance(source, LockstepCheckpoint) else None
    )
    return saved if isinstance(saved, list) else []


def _automatic(config: Config, tokenizer: "Tokenizer", corpus: "Corpus | None") -> list[int]:
    from runner.assembly import describe
    from runner.distributed.mesh import Mesh
    from runner.lora.layers import token_tables

    if not (task_named(config.task).optimizes and corpus and corpus.has_conversations):
        return []
    size = config.model.vocabulary
    if not token_tables(describe(config, Mesh(config.parallel, device="meta")).values(), size):
        return []
    ids = [token for token in template_tokens(tokenizer) if token < size]
    log.info("LoRA also trains the rows of %s", " ".join(map(tokenizer.token_text, ids)))
    return ids


def template_tokens(tokenizer: "Tokenizer") -> list[int]:
    """The added tokens that the chat template spells out, or writes in a short conversation."""
    from runner.tokenizers.chat_template import ChatTemplate
    from runner.tokenizers.messages import Conversation

    template = ChatTemplate(tokenizer)
    source = json.dumps(tokenizer.settings["chat_template"], ensure_ascii=False)
    names = {name for name in tokenizer.control_tokens if re.search(r"\w", name)}
    added = {token: name for name in names if (token := tokenizer.token_id(name)) is not None}
    written = {token for token, name in added.items() if name in source}
    turns = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]
    for messages in (turns, turns[1:]):
        with contextlib.suppress(InputError):  # some templates refuse a system turn
            written |= added.keys() & template.prompt(Conversation(messages))
    return sorted(written | {template.end_of_turn})
