"""Multiple-choice files, tokenized and scored as lm-evaluation-harness does it."""

import itertools
import logging
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.config.schema import Config
from runner.data.benchmark_files import benchmark_records
from runner.data.preprocessing.cache import digest
from runner.data.preprocessing.decoding import SURROGATE
from runner.data.preprocessing.fields import Fields, listed_fields, parsed_cell
from runner.errors import InputError
from runner.tokenizers.tokenizer import Tokenizer, leading_ids

log = logging.getLogger(__name__)

NAMES = ("context", "choices", "answer")
DELIMITER = " "  # between a context and a choice: the harness's default `target_delimiter`


class Question(NamedTuple):
    context: str
    choices: list[str]
    answer: int
    place: str  # the file and the line


class Continuation(NamedTuple):
    """A context's tokens followed by a choice's, of which there are `scored`."""

    tokens: NDArray[np.int32]
    scored: int


@dataclass(frozen=True)
class ChoiceSet:
    continuations: list[Continuation]  # all different, and the longest first
    rows: list[list[int]]  # for each question, its choices' indices in `continuations`
    characters: list[list[int]]  # for each question, its choices' lengths
    answers: list[int]
    fingerprint: str  # a digest of the questions, wherever they are and whatever their format

    def accuracies(self, log_likelihoods: NDArray[np.float64]) -> dict[str, float]:
        """`accuracy_norm` divides each log-likelihood by the choice's number of characters."""
        if np.isnan(log_likelihoods).any():
            return {"accuracy": math.nan, "accuracy_norm": math.nan}
        scores = [log_likelihoods[rows] for rows in self.rows]
        with np.errstate(divide="ignore", invalid="ignore"):  # a choice may be empty
            normalized = [s / n for s, n in zip(scores, self.characters, strict=True)]
        return {
            name: float(np.mean(np.equal([np.argmax(s) for s in each], self.answers)))
            for name, each in {"accuracy": scores, "accuracy_norm": normalized}.items()
        }


def read_questions(key: str, path: str) -> Iterator[Question]:
    records = benchmark_records(key, path, _QuestionFields(*NAMES), ", ".join(NAMES))
    return itertools.starmap(_question, records)


class _QuestionFields(Fields):
    """Has the readers of tables look for a question's columns."""

    def among(self, names: Iterable[str]) -> list[str]:
        return list(NAMES) if set(NAMES) <= set(names) else []

    def columns(self, names: Sequence[str]) -> list[str]:
        return self.among(names)

    def missing(self, place: str, names: Iterable[str]) -> InputError:
        return InputError(
            f'{place}: a question needs the fields "context", "choices" and "answer", '
            f"and this has {listed_fields(names)}"
        )


def _question(record: Mapping[str, Any], place: str, all_text: bool) -> Question:
    if not record.keys() >= set(NAMES):
        raise _QuestionFields().missing(place, record)
    context, choices, answer = (record[name] for name in NAMES)
    if not isinstance(context, str):
        raise InputError(f"{place}: context should be a string, and is {context!r:.60}")
    if isinstance(choices, str):
        choices = parsed_cell(choices)
    if not (isinstance(choices, list) and choices[1:] and all(isinstance(c, str) for c in choices)):
        raise InputError(
            f'{place}: choices should be a list of two or more strings, such as ["yes", "no"], '
            f"and is {record['choices']!r:.60}"
        )
    if any(map(SURROGATE.search, (context, *choices))):
        raise InputError(f"{place}: its text has half of a surrogate pair")
    whole = re.fullmatch(r"([0-9]{1,9})(\.0*)?", str(answer).strip())  # HellaSwag's are strings
    if whole is None or (index := int(whole[1])) >= len(choices):
        raise InputError(
            f"{place}: answer should be the index of a choice, from 0 to {len(choices) - 1}, "
            f"and is {answer!r:.60}"
        )
    if not all_text and answer in choices and choices[index] != answer:
        raise InputError(
            f'{place}: answer "{answer}" is both an index and another choice\'s text; '
            "give the index as a number"
        )
    return Question(context, choices, index, place)


def choice_set(
    key: str, questions: Sequence[Question], tokenizer: Tokenizer, config: Config
) -> ChoiceSet:
    limit, truncated, leading = config.model.positions, 0, leading_ids(tokenizer)
    pairs: list[list[tuple[bytes, int]]] = []  # hashable, so that equal choices get equal scores
    for question in questions:
        encoded = list(_encode(question, tokenizer, leading))
        for number, (tokens, scored) in enumerate(encoded):
            _check(f"{question.place}: choice {number}", tokens, scored, config)
        truncated += any(len(tokens) > limit + 1 for tokens, _ in encoded)
        pairs.append([(np.array(t[-limit - 1 :], np.int32).tobytes(), n) for t, n in encoded])
    if truncated:
        log.warning(
            "%s: %d of %d questions are longer than model.max_positions=%d, and lose their start",
            *(key, truncated, len(questions), limit),
        )
    distinct = sorted(dict.fromkeys(itertools.chain(*pairs)), key=lambda pair: -len(pair[0]))
    row_of = {pair: row for row, pair in enumerate(distinct)}
    return ChoiceSet(
        [Continuation(np.frombuffer(tokens, np.int32), scored) for tokens, scored in distinct],
        [[row_of[pair] for pair in choices] for choices in pairs],
        [list(map(len, question.choices)) for question in questions],
        [question.answer for question in questions],
        digest([(q.context, q.choices, q.answer) for q in questions])[:16],
    )


def _encode(
    question: Question, tokenizer: Tokenizer, leading: list[int]
) -> Iterator[tuple[list[int], int]]:
    """For each choice, the context's tokens followed by the choice's, and how many those are.

    A choice's tokens are those that the joined text has beyond the context's count. White space
    at the context's end belongs to the choice, and an empty context is the begin token.
    """
    context = tokenizer.encode(question.context.rstrip())
    before = context if context[: len(leading)] == leading else leading + context
    for choice in question.choices:
        continuation = tokenizer.encode(question.context + DELIMITER + choice)[len(context) :]
        yield (before or [tokenizer.begin]) + continuation, len(continuation)


def _check(name: str, tokens: list[int], scored: int, config: Config) -> None:
    if not scored:
        raise InputError(f"{name} adds no token to the context")
    if scored > config.model.positions:
        raise InputError(
            f"{name} has {scored} tokens, but the model reads at most "
            f"model.max_positions={config.model.positions}"
        )
    if max(tokens) >= config.model.vocabulary:
        raise InputError(
            f"{name} or its context has the token id {max(tokens)}, beyond "
            f"model.vocab_size={config.model.vocabulary}"
        )
