"""What rank 0 does with the engine in each `generate.mode`, and where the text goes."""

import contextlib
import io
import itertools
import json
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from runner.config.generate import GenerateConfig
from runner.errors import InputError, RunError
from runner.inference.chat import History
from runner.inference.codec import Codec
from runner.inference.completion import Completion
from runner.inference.engine import Engine, checked_finite
from runner.inference.prompter import Prompt, Prompter, completions_of
from runner.inference.prompts import DIALOGUE_MODES
from runner.progress import ProgressDisplay

log = logging.getLogger(__name__)

SWEEP_POINT_OUTPUT = "generated.out"


@dataclass(frozen=True)
class OutputFile:
    """Only a path that the user gave is ever replaced."""

    path: Path
    is_given: bool

    @classmethod
    def of(cls, config: GenerateConfig, point_folder: Path | None) -> "OutputFile | None":
        """`point_folder` is the run's folder, if the run is a point of a sweep."""
        if config.output is not None:
            return cls(Path(config.output).expanduser(), is_given=True)
        if point_folder is not None:
            return cls(point_folder / SWEEP_POINT_OUTPUT, is_given=False)
        if config.mode in ("file", *DIALOGUE_MODES):
            return cls(Path(f"{config.input}.out").expanduser(), is_given=False)
        return None

    @contextlib.contextmanager
    def opened(self) -> Iterator[TextIO]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._create() as file:
                yield file
        except OSError as error:
            raise RunError(f"can't write the output: {error.strerror}") from error

    def _create(self) -> TextIO:
        """If the default name is taken, NAME.out becomes NAME.2.out, NAME.3.out and so on."""
        path, numbers = self.path, itertools.count(2)
        while True:
            with contextlib.suppress(FileExistsError):
                return path.open("w" if self.is_given else "x", encoding="utf-8", newline="\n")
            path = self.path.with_suffix(f".{next(numbers)}.out")


def run_mode(
    prompts: list[Prompt],
    output: OutputFile | None,
    codec: Codec,
    config: GenerateConfig,
    seed: int,
    engine: Engine,
) -> None:
    prompter, history = Prompter(codec, config), None
    if config.mode == "chat":
        history = History(prompter.chat, config.system, config.max_tokens)

    def prompt_of(line: str) -> Prompt:
        if history is None:
            return prompter.prompt(line)
        return Prompt(line, history.ask(line), prompter.reply_options)

    skipped: list[int] = []
    asked, answered = itertools.tee(prompts or _typed_prompts(prompt_of, skipped))
    pending = completions_of(asked, codec, seed)
    lead_in = config.prompt if config.mode == "prompt" and codec.format.continues_prompt else None
    done: Iterator[Completion]
    if history is not None:
        done = (history.answered(_streamed(engine, completion, "")) for completion in pending)
    elif config.mode == "interactive" or (config.mode == "prompt" and len(prompts) == 1):
        done = (_streamed(engine, completion, lead_in or "") for completion in pending)
    elif config.mode == "prompt" or output is None:
        done = _printed(engine.complete(pending), lead_in or "")
    else:
        done = _with_progress(engine.complete(pending), len(prompts))
    with output.opened() if output else contextlib.nullcontext() as file:
        for completion, prompt in zip(_noting_context_limit(done), answered, strict=True):
            if file is not None:
                print(_output_line(prompt, completion, config), file=file, flush=True)
    if file is not None:
        print(f"wrote {file.name}", file=sys.stderr)
    if skipped and not sys.stdin.isatty():
        raise InputError(
            f"{len(skipped)} line(s) of the input got no answer, the first being line {skipped[0]}"
        )


def _output_line(prompt: Prompt, completion: Completion, config: GenerateConfig) -> str:
    if config.mode in DIALOGUE_MODES:
        return next(iter(completion.text.splitlines()), "").strip()
    row = prompt.as_json() | {
        "text": completion.text,
        "length": len(completion.scores),
        "finished": completion.ending == "stop",
    }
    if config.logprobs:
        row["tokens"] = [score.token for score in completion.scores]
        row["logprobs"] = [score.logprob for score in completion.scores]
    # JSON allows these in a string, but some readers would end the line there.
    escapes = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
    return json.dumps(row, ensure_ascii=False).translate(escapes)


def _typed_prompts(prompt_of: Callable[[str], Prompt], skipped: list[int]) -> Iterator[Prompt]:
    """The number of each line that can't be used is added to `skipped`."""
    if at_terminal := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` line editing and a history)
        print("Type a prompt. Ctrl-D or `stop` ends.")
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    for number in itertools.count(1):
        try:
            text = input("> " if at_terminal else "")
            if text == "stop":
                return
            yield prompt_of(text)
        except EOFError:
            print(end="\n" if at_terminal else "")
            return
        except (InputError, UnicodeDecodeError) as error:
            log.warning("line %d is skipped: %s", number, error)
            skipped.append(number)


def _streamed(engine: Engine, completion: Completion, lead_in: str) -> Completion:
    _show(lead_in)
    engine.add([completion])
    while not completion.over:
        engine.step()
        _show(completion.take().text)
    _show("\n")
    return checked_finite(completion)


def _printed(done: Iterable[Completion], lead_in: str) -> Iterator[Completion]:
    for number, completion in enumerate(done, 1):
        _show(f"--- sample {number}\n{lead_in}{completion.text}\n")
        yield completion


def _show(text: str) -> None:
    print(text, end="", flush=True)


def _with_progress(done: Iterable[Completion], total: int) -> Iterator[Completion]:
    display, tokens = ProgressDisplay("completed", total, always=True, stderr=True), 0
    with contextlib.closing(display):
        for completion in done:
            yield completion
            tokens += len(completion.scores)
            display.advance(1, f"{tokens / (time.monotonic() - display.started):,.0f} tokens/s")


def _noting_context_limit(done: Iterable[Completion]) -> Iterator[Completion]:
    """Say once that the model's context ended a text, since `max_tokens` doesn't explain that."""
    noted = False
    for completion in done:
        if completion.is_cut_by_context and completion.ending == "length" and not noted:
            noted, context = True, completion.codec.context
            print(f"(a text ends when it fills the model's {context} positions)", file=sys.stderr)
        yield completion
