"""The prompts of `task=generate`, all read and checked before the weights are loaded.

They come from a key, or from a file with one a line. The two dialogue modes build each from a line
and few-shot examples: `knowledge` asks for facts about a turn, and `response` for a reply to it.
"""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from runner.config.generate import GenerateConfig
from runner.data.preprocessing.decoding import TextFile, opened
from runner.data.preprocessing.fields import Fields
from runner.data.preprocessing.formats import check_is_text, named_format, structure_of
from runner.errors import InputError, amended
from runner.inference.chat import History
from runner.inference.codec import Codec
from runner.inference.prompter import Prompt, Prompter, prompt_in

log = logging.getLogger(__name__)

T = TypeVar("T")

DIALOGUE_MODES = ("knowledge", "response")
MAX_FAULTS = 10
LONGEST_LINE = 4_000_000
TURN_SEPARATOR = " [SEP] "
# A period after one of these doesn't end a sentence. They stand in for NLTK's English model.
ABBREVIATIONS = (
    "mr mrs ms dr prof st jr sr gen sen rep col lt maj inc corp co ltd bros vs ft ave ok "
    "jan feb aug sept oct nov dec a.m p.m u.s u.k u.n u.s.a d.c n.y l.a ph.d"
)


def input_problems(config: GenerateConfig) -> Iterator[str]:
    """Keys that the mode needs and lacks."""
    if config.mode == "prompt" and config.prompt is None:
        other = "generate.mode=file" if config.input else "generate.mode=interactive"
        yield f'generate.mode=prompt needs generate.prompt="some text"; or use {other}'
    needed = {"file": ["input"]} | {mode: ["input", "examples"] for mode in DIALOGUE_MODES}
    out = None if config.output is None else Path(config.output).expanduser()
    for key in needed.get(config.mode, []):
        if (path := getattr(config, key)) is None:
            yield f"generate.mode={config.mode} needs a file in generate.{key}"
        elif not (file := Path(path).expanduser()).exists() or file.is_dir():
            yield f"generate.{key}={path}: there is no such file"
        elif out and out.exists() and out.samefile(file):
            yield f"generate.output={out} would overwrite generate.{key}; name another file"


def read_prompts(config: GenerateConfig, codec: Codec) -> list[Prompt]:
    prompter = Prompter(codec, config)
    match config.mode:
        case "interactive":
            return []
        case "chat":
            with amended(subject="generate.mode=chat"):
                History(prompter.chat, config.system, config.max_tokens).ask("")
            return []
        case "unconditional":
            return [replace(prompter.prompt(""), given=None)] * config.num_samples
        case "prompt":
            with amended(subject="generate.prompt"):
                return [prompter.prompt(config.prompt or "")] * config.num_samples
    assert config.input is not None
    lines = _Lines("generate.input", config.input)
    if config.mode in DIALOGUE_MODES:
        assert config.examples is not None
        examples = _Lines("generate.examples", config.examples)
        if config.mode == "knowledge":
            text_of = _knowledge_prompter(examples)
        else:
            text_of = _response_prompter(examples, config.num_examples)
        first_line = replace(prompter.options, top_k=1, stop=("\n",))
        return lines.parse(lambda line: replace(prompter.prompt(text_of(line)), options=first_line))
    if _is_json_lines(lines):
        return lines.parse(
            lambda line: prompter.prompt(prompt_in(_json_of(line), prompter.can_chat)),
            skip_blanks=True,
        )
    _check_is_plain_text(lines)
    return lines.parse(prompter.prompt)


class _Lines:
    """A file of one item a line, whose errors are reported by line number."""

    def __init__(self, key: str, path: str) -> None:
        self.path, self.name = path, f"{key}={path}"
        with opened(Path(path).expanduser()) as file:
            text = TextFile(file, Path(path))
            check_is_text(text)
            self.head = text.head
            self._numbered = [self._whole(text.line, line) for line in text.lines(LONGEST_LINE + 2)]
        while self._numbered and not self._numbered[-1][1].strip():
            self._numbered.pop()
        if not self._numbered:
            raise InputError(f"{self.name} is empty")
        self.not_blank = [text for _, text in self._numbered if text.strip()]

    def parse(self, read: Callable[[str], T], *, skip_blanks: bool = False) -> list[T]:
        """Apply `read` to each line. One error lists the first lines on which it fails."""
        items, faults = [], []
        for number, text in self._numbered:
            try:
                if text.strip() or not skip_blanks:
                    items.append(read(text))
            except InputError as error:
                faults.append(f"{self.name}, line {number}: {error}")
                if len(faults) == MAX_FAULTS:
                    break
        if faults:
            raise InputError.listing(faults)
        return items

    def _whole(self, number: int, line: str) -> tuple[int, str]:
        if len(text := line.removesuffix("\n")) > LONGEST_LINE:
            raise InputError(
                f"{self.name}, line {number}: it is too long, with over {LONGEST_LINE:,} characters"
            )
        return number, text


def _is_json_lines(lines: _Lines) -> bool:
    """Whether the file's name or its first line says that it is JSON Lines."""
    first = lines.not_blank[0]
    try:
        by_content = first.lstrip().startswith("{") and prompt_in(_json_of(first), True) is not None
    except InputError:
        by_content = False
    return by_content or named_format(Path(lines.path)) in ("json", "jsonl")


def _json_of(line: str) -> object:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(
            f"it isn't JSON ({error.msg}, at column {error.colno}); write one whole value a line"
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError("its JSON is too deep, or has too long a number") from error


def _check_is_plain_text(lines: _Lines) -> None:
    """A table's rows, with their header and commas, are not the prompts that were meant."""
    named = named_format(Path(lines.path))
    structure = "a table" if named else structure_of(lines.head, Fields("prompt"))
    if structure and named != "text":
        raise InputError(
            f'{lines.name} looks like {structure}; write {{"prompt": "some text"}} on each line '
            "or, if each line is a prompt as it stands, end the file's name in .txt"
        )


def _knowledge_prompter(examples: _Lines) -> Callable[[str], str]:
    """From an input line to its prompt, which begins with the examples listed for it."""
    keyed = examples.parse(_keyed_examples, skip_blanks=True)
    by_key = dict(reversed(keyed))  # the first line with a key wins

    def prompt(line: str) -> str:
        topic, last_turn = _columns(line, "topic", "turns")
        if (key := f"{topic} {last_turn}") not in by_key:
            raise InputError(f"{examples.name} has no line with the key {key!r}; add one")
        return f"{_joined(by_key[key])}( {last_turn} ) {topic} =>"

    return prompt


def _response_prompter(examples: _Lines, count: int) -> Callable[[str], str]:
    """From an input line to its prompt, which begins with the first `count` examples."""
    shown, spaced = _joined(examples.not_blank[:count]), word_spacer()

    def prompt(line: str) -> str:
        topic, last_turn, knowledge = _columns(line, "topic", "turns", "knowledge")
        return (
            f"{shown}Topic: {topic}. User says: {spaced(last_turn)} "
            f"We know that: {spaced(knowledge)} System replies:"
        )

    return prompt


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
    value = _json_of(line)
    if isinstance(value, dict) and len(value) == 1:
        [(key, examples)] = value.items()
        if isinstance(examples, list) and all(isinstance(example, str) for example in examples):
            return key, examples
    raise InputError('write it as {"TOPIC LAST_TURN": ["an example", "another"]}')
