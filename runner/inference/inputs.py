"""The prompts of `task=generate`, all read and checked before any work is done."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from runner.config.generate import GenerateConfig
from runner.data.preprocessing.fields import Fields
from runner.data.preprocessing.formats import named_format, structure_of
from runner.errors import InputError
from runner.inference.chat import Chat, History
from runner.inference.codec import Codec
from runner.inference.dialogue import knowledge_prompter, response_prompter
from runner.inference.lines import Lines, json_of
from runner.inference.options import Options

Encode = Callable[[str], list[int]]


@dataclass(frozen=True)
class Prompt:
    text: str | None  # None for an unconditional sample
    ids: list[int]


def read_prompts(config: GenerateConfig, codec: Codec) -> list[Prompt]:
    encode = prompt_encoder(config, codec)
    match config.mode:
        case "interactive":
            return []
        case "chat":
            try:
                History(Chat(codec), config.system, config.max_tokens).ask("")
            except InputError as error:
                raise InputError(f"generate.mode=chat: {error}") from error
            return []
        case "unconditional":
            return [Prompt(None, encode(""))] * config.num_samples
        case "prompt":
            prompts = named_prompts("generate.prompt", [config.prompt or ""], encode)
            return prompts * config.num_samples
    assert config.input is not None
    lines, text_of = Lines("generate.input", config.input), _prompter(config)
    if config.mode == "file" and _is_json_lines(lines):
        lines, text_of = lines.without_blanks(), _json_prompt
    elif config.mode == "file":
        _check_is_plain_text(lines)
    return lines.parse(lambda line: Prompt(text := text_of(line), encode(text)))


def prompt_encoder(config: GenerateConfig, codec: Codec) -> Encode:
    """Like `codec.encode`, but it also refuses a prompt that fills the model's `max_length`."""
    options = Options.of(config, codec.tokenizer.generation)

    def encode(text: str) -> list[int]:
        ids = codec.encode(text)
        options.max_tokens_after(1 if codec.has_encoder else len(ids))
        return ids

    return encode


def named_prompts(key: str, texts: Iterable[str], encode: Encode) -> list[Prompt]:
    try:
        return [Prompt(text, encode(text)) for text in texts]
    except InputError as error:
        raise InputError(f"{key}: {error}") from error


def input_problems(config: GenerateConfig) -> Iterator[str]:
    """Keys that the mode needs and lacks."""
    if config.mode == "prompt" and config.prompt is None:
        other = "generate.mode=file" if config.input else "generate.mode=interactive"
        yield f'generate.mode=prompt needs generate.prompt="some text"; or use {other}'
    needed = {
        "file": ["input"],
        "knowledge": ["input", "examples"],
        "response": ["input", "examples"],
    }
    out = None if config.output is None else Path(config.output).expanduser()
    for key in needed.get(config.mode, []):
        if (path := getattr(config, key)) is None:
            yield f"generate.mode={config.mode} needs a file in generate.{key}"
        elif not (file := Path(path).expanduser()).exists() or file.is_dir():
            yield f"generate.{key}={path}: there is no such file"
        elif out and out.exists() and out.samefile(file):
            yield f"generate.output={out} would overwrite generate.{key}; name another file"


def _prompter(config: GenerateConfig) -> Callable[[str], str]:
    if config.mode == "file":
        return str
    assert config.examples is not None
    examples = Lines("generate.examples", config.examples).without_blanks()
    if config.mode == "knowledge":
        return knowledge_prompter(examples)
    return response_prompter(examples, config.num_examples)


def _is_json_lines(lines: Lines) -> bool:
    """Whether the file's name or its first line says that it is JSON Lines."""
    try:
        first = next(text for text in lines.texts if text.strip())
        by_content = first.lstrip().startswith("{") and _json_prompt(first) is not None
    except InputError:
        by_content = False
    return by_content or named_format(Path(lines.path)) in ("json", "jsonl")


def _check_is_plain_text(lines: Lines) -> None:
    """A table's rows, with their header and commas, are not the prompts that were meant."""
    named = named_format(Path(lines.path))
    structure = "a table" if named else structure_of(lines.head, Fields("prompt"))
    if structure and named != "text":
        raise InputError(
            f'{lines.name} looks like {structure}; write {{"prompt": "some text"}} on each line '
            "or, if each line is a prompt as it stands, end the file's name in .txt"
        )


def _json_prompt(line: str) -> str:
    value = json_of(line)
    prompt = value.get("prompt", value.get("text")) if isinstance(value, dict) else value
    if not isinstance(prompt, str):
        raise InputError('it has no prompt; write it as {"prompt": "some text"}')
    return prompt
