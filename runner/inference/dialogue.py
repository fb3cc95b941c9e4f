"""Multi-stage dialogue prompting: first knowledge for a turn, then a response that uses it."""

import logging
from collections.abc import Callable, Iterable

from runner.errors import InputError
from runner.inference.lines import Lines, json_of

log = logging.getLogger(__name__)

TURN_SEPARATOR = " [SEP] "
# A period after one of these doesn't end a sentence. They stand in for NLTK's English model.
ABBREVIATIONS = (
    "mr mrs ms dr prof st jr sr gen sen rep col lt maj inc corp co ltd bros vs ft ave ok "
    "jan feb aug sept oct nov dec a.m p.m u.s u.k u.n u.s.a d.c n.y l.a ph.d"
)


def knowledge_prompter(examples: Lines) -> Callable[[str], str]:
    """From an input line to its prompt, which begins with the examples listed for it."""
    by_key = dict(reversed(examples.parse(_keyed_examples)))  # the first line with a key wins

    def prompt(line: str) -> str:
        topic, last_turn = _columns(line, "topic", "turns")
        if (key := f"{topic} {last_turn}") not in by_key:
            raise InputError(f"{examples.name} has no line with the key {key!r}; add one")
        return f"{_joined(by_key[key])}( {last_turn} ) {topic} =>"

    return prompt


def response_prompter(examples: Lines, count: int) -> Callable[[str], str]:
    """From an input line to its prompt, which begins with the first `count` examples."""
    shown, spaced = _joined(examples.texts[:count]), word_spacer()

    def prompt(line: str) -> str:
        topic, last_turn, knowledge = _columns(line, "topic", "turns", "knowledge")
        return (
            f"{shown}Topic: {topic}. User says: {spaced(last_turn)} "
            f"We know that: {spaced(knowledge)} System replies:"
        )

    return prompt


def first_line(text: str) -> str:
    return next(iter(text.splitlines()), "").strip()


def word_spacer() -> Callable[[str], str]:
    """Puts spaces between words and punctuation, as NLTK's `word_tokenize` splits them."""
    from nltk.tokenize import NLTKWordTokenizer, punkt

    try:
        sentences = punkt.PunktTokenizer()
    except LookupError:
        log.info(
            "NLTK's sentence model isn't installed, so a rare abbreviation may lose its period; "
            "`python -m nltk.downloader punkt_tab` fetches it"
        )
        parameters = punkt.PunktParameters()
        parameters.abbrev_types = set(ABBREVIATIONS.split())
        sentences = punkt.PunktSentenceTokenizer(parameters)
    words = NLTKWordTokenizer()
    return lambda text: " ".join(
        word for sentence in sentences.tokenize(text) for word in words.tokenize(sentence)
    )


def _joined(examples: Iterable[str]) -> str:
    return "".join(f"{example.strip()} \n" for example in examples)


def _columns(line: str, *names: str) -> list[str]:
    """The first columns of an input line, with the last turn in place of all the turns."""
    columns = line.strip(" ").split("\t")[: len(names)]
    if len(columns) < len(names):
        raise InputError(
            f"it has {len(columns)} column(s); write {', '.join(names)}, with tabs between them"
        )
    columns[1] = columns[1].split(TURN_SEPARATOR)[-1]
    return columns


def _keyed_examples(line: str) -> tuple[str, list[str]]:
    value = json_of(line)
    if isinstance(value, dict) and len(value) == 1:
        [(key, examples)] = value.items()
        if isinstance(examples, list) and all(isinstance(example, str) for example in examples):
            return key, examples
    raise InputError('write it as {"TOPIC LAST_TURN": ["an example", "another"]}')
