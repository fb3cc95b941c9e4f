"""The `data.*`, `prepare.*` and `samples.*` keys."""

import difflib
import glob
import os
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from runner.config.references import reference_problems
from runner.config.section import (
    CODE,
    COMMAND,
    CORPUS,
    FILLED_IN,
    INHERIT,
    LAUNCH,
    LITERAL,
    Count,
    Index,
    Inherits,
    Needs,
    NonNegative,
    PathText,
    Section,
    key,
)
from runner.config.task import needs_task
from runner.files import output_problems


class Phase(Section):
    """An entry of `data.phases`: what changes once the share `at` of the run is done."""

    at: Annotated[float, Field(gt=0, lt=1)]
    weights: list[NonNegative] | None = None
    seq_len: Count | None = None
    global_batch: Count | None = None

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if self.weights is None and self.seq_len is None and self.global_batch is None:
            raise ValueError("a phase should set weights, seq_len or global_batch")
        return self


DocumentFormat = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"]
TokenType = Literal["uint8", "uint16", "uint32", "int32", "int64"]
Holds = Literal["documents", "preferences", "prompts"]
TOKEN_TYPES: tuple[str, ...] = get_args(TokenType)


def _as_ranges(value: object) -> object:
    """One range may be given without the list around it."""
    is_one = isinstance(value, list) and value and not isinstance(value[0], list | tuple)
    return [value] if is_one else value


def _as_date(text: str) -> str:
    return date.fromisoformat(text).isoformat()


class DataConfig(Section):
    path: str | list[str] | None = key(
        None,
        "A file, folder, glob or .bin/.idx prefix, or a list of them. By default a small built-in "
        "text",
        LITERAL,
        CORPUS,
    )
    builtin_text: bool = key(
        True,
        "Without data.path, read the built-in text. Presets that are meant for your data set false",
        COMMAND,
    )
    format: Literal["auto", DocumentFormat, TokenType] = key(
        "auto",
        "How files are read: text, jsonl, json, csv, tsv, parquet, arrow, or the type of bare "
        "token ids, such as uint16. auto goes by a file's extension, or else by its content",
        Needs("data.path or data.valid", lambda c: c.data.paths or c.data.valid),
        CORPUS,
    )
    weights: list[NonNegative] | None = key(
        None,
        "One weight for each path, to blend them. Without weights, each path weighs by its size",
        Needs("several in data.path", lambda c: len(c.data.paths) > 1 or c.data.provider),
        CORPUS,
    )
    bad_records: Literal["error", "skip"] = key(
        "error",
        "What happens to a record that can't be read or rendered. skip counts them, and names the "
        "first few",
        Needs("data.path or data.valid", lambda c: c.data.paths or c.data.valid),
        CORPUS,
    )
    text_field: str = key("text", "The field or column that holds a record's text")
    prompt_field: str = key(
        "prompt", "The field with a fine-tuning record's prompt, which takes no part in the loss"
    )
    completion_field: str = key("completion", "The field with a fine-tuning record's completion")
    messages_field: str | None = key(
        "messages",
        "The field with a conversation, which the chat template renders. ShareGPT's and Alpaca's "
        "fields are recognized too; null reads no conversations",
    )
    chat_template: PathText | None = key(
        None,
        "A Jinja file, or a Hugging Face id or folder, whose chat template replaces the "
        "tokenizer's. Checkpoints and exports keep it",
        LITERAL,
        COMMAND,
    )
    chat_template_kwargs: dict[str, Any] = key(
        {},
        "Variables for the chat template, such as enable_thinking, in training and generation. A "
        "record's or a request's own override them. Checkpoints keep them; null removes one",
    )
    chat_date: Annotated[str, AfterValidator(_as_date)] | None = key(
        None,
        "The date that a chat template prints in the data, as 2026-01-31. By default the day on "
        "which the run starts",
        LITERAL,
        FILLED_IN,
    )
    chat_drop: list[
        Literal["reasoning", "system", "tools", "call_text", "chat_template_kwargs"]
    ] = key(
        [],
        "Parts to remove from every conversation. Otherwise, a part that the chat template has no "
        "place for is refused",
    )
    # Two names may stand for one tokenizer, so the weights' source compares the ids instead.
    tokenizer: PathText = key(
        "byte", "byte, char, or a Hugging Face id or folder", LITERAL, Inherits(INHERIT)
    )
    seq_len: Count = key(
        128, "Tokens in a sample. If it is not given, it grows until whole records fit"
    )
    phases: list[Phase] = key(
        [],
        "A list of {at: SHARE_OF_RUN, ...}, each changing weights, seq_len or global_batch from "
        "there on",
        CORPUS,
    )
    packing: Literal["stream", "records"] | None = key(
        None,
        "stream cuts samples from one stream of tokens. records packs whole records into each, "
        "isolated and padded. By default records for conversations and completions, and "
        "otherwise stream",
        FILLED_IN,
    )
    long_records: Literal["truncate", "drop"] = key(
        "truncate",
        "Under data.packing=records, what happens to a record that is longer than data.seq_len. "
        "If it is not given, losing more than 2% is refused",
    )
    bos: bool = key(
        True,
        "Put the begin token before each document, if the tokenizer puts it before a text",
    )
    isolate_documents: bool = key(
        False,
        "Stop attention at the ends of documents",
        Needs("a decoder-only model", lambda c: not c.model.encoder_decoder),
    )
    reset_positions: bool = key(
        True,
        "Count positions from the start of each isolated document, and not of the sample",
        Needs("data.isolate_documents=true", lambda c: c.data.isolate_documents),
    )
    split: tuple[NonNegative, NonNegative, NonNegative] = key(
        (969, 30, 1), "Shares for training, validation and test; a zero turns that part off", CORPUS
    )
    split_by_name: bool = key(
        True,
        "The validation and test files of a folder or glob, such as val.bin, take the place of "
        "those shares. false trains on them",
        Needs("data.path", lambda c: c.data.paths),
        CORPUS,
    )
    score_tail: bool = key(
        False,
        "Under data.packing=stream, also evaluate the last tokens of a held-out set, which don't "
        "fill a sample. True where task=eval scores a whole data.path",
        CORPUS,
    )
    valid: dict[str, str] = key(
        {},
        "data.valid.NAME=PATH logs valid/NAME/loss. Training leaves out these files and their "
        "copies",
        LITERAL,
        CORPUS,
    )
    skip: Annotated[list[tuple[Index, Index]], BeforeValidator(_as_ranges)] = key(
        [], "Ranges [start, stop] of training samples to leave out; stop itself is kept", CORPUS
    )
    seed: Index | None = key(
        None, "Decides the order of samples. By default the run's seed", CORPUS
    )
    cache_dir: PathText | None = key(
        None,
        "Where tokenized data is kept. By default $LOCKSTEP_CACHE, or else ~/.cache/lockstep",
        LITERAL,
        LAUNCH,
    )
    provider: str | None = key(
        None, "Your own data sets, as file.py:name or module:name", CODE, CORPUS
    )

    # Not a key: `Config` passes it down from the objective.
    _holds: Holds = "documents"

    @property
    def holds(self) -> Holds:
        """What each record is read as."""
        return self._holds

    def holding(self, holds: Holds) -> Self:
        data = self.model_copy()
        data._holds = holds
        return data

    @property
    def paths(self) -> list[str]:
        """`path` as a list, which is empty for the built-in text."""
        return [self.path] if isinstance(self.path, str) else self.path or []

    @property
    def isolates(self) -> bool:
        """Whether attention stops at the ends of documents."""
        return self.isolate_documents or self.packing == "records"

    def problems(self) -> Iterator[str]:
        """What is wrong with these keys, as far as shows without reading any file."""
        if not (self.paths or self.provider or self.builtin_text):
            yield (
                "data.path is missing, and this experiment needs your data; set it, or "
                "data.builtin_text=true to try the experiment on the built-in text"
            )
        for path in self.paths if self.provider is None else []:
            yield from _path_problems("data.path", path)
        for name, path in self.valid.items():
            yield from _path_problems(f"data.valid.{name}", path)
        yield from reference_problems("data.provider", self.provider)
        if self.packing == "records" and self.provider is not None:
            yield "data.packing=records can't pack the samples of a data.provider; use stream"
        if (self.chat_template or "").endswith((".jinja", ".j2", ".txt")):
            yield from _path_problems("data.chat_template", str(self.chat_template))
        if self.cache_dir is not None and not os.path.isdir(self.cache_dir):  # noqa: PTH112
            yield from output_problems("data.cache_dir", self.cache_dir, folder=True)
        if self.weights is not None and len(self.weights) != max(len(self.paths), 1):
            yield (
                f"data.weights has {len(self.weights)} values and data.path has "
                f"{len(self.paths)}; give one weight for each path"
            )
        if self.weights is not None and not any(self.weights):
            yield "data.weights needs a weight above zero"
        if not any(self.split):
            yield "data.split needs a share above zero, as in data.split=[969,30,1]"
        for start, stop in self.skip:
            if start >= stop:
                yield (
                    f"data.skip: [{start},{stop}] is empty, as a range stops before its second "
                    f"number; [{start},{start + 1}] is sample {start} alone"
                )


class PrepareConfig(Section):
    out: PathText | None = key(
        None,
        "The .bin/.idx prefix to write. Without it, task=prepare fills the cache",
        LITERAL,
        needs_task("prepare"),
        COMMAND,
    )
    workers: Count | None = key(
        None,
        "Threads that tokenize. By default one for each core",
        Needs("task=prepare", lambda c: c.task == "prepare" or c.launcher.name == "slurm"),
    )


class SamplesConfig(Section):
    step: Count = key(1, "The training step whose samples are shown")


def matches(path: str) -> Iterator[Path]:
    """What `path` names: itself, the files of a `.bin`/`.idx` prefix, or a glob's matches."""
    path = os.path.expanduser(path)  # noqa: PTH111
    for names in ([path], [f"{path}.bin", f"{path}.idx"]):
        if found := [Path(name) for name in names if os.path.exists(name)]:  # noqa: PTH110
            return iter(found)
    return map(Path, glob.iglob(path, recursive=True))  # noqa: PTH207


def _path_problems(key: str, path: str) -> Iterator[str]:
    if next(matches(path), None) is None:
        siblings = map(str, matches(str(Path(glob.escape(path)).parent / "*")))
        near = difflib.get_close_matches(os.path.expanduser(path), list(siblings), 1, 0.85)  # noqa: PTH111
        hint = f"; did you mean {near[0]}?" if near else ""
        yield f"{key}: there is no file, folder, glob match or .bin/.idx prefix {path}{hint}"
