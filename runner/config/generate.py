"""The `generate.*` and `serve.*` keys. `docs/generation.md` and `docs/serving.md` explain them."""

from typing import Annotated, Literal

from pydantic import Field

from runner.config.objective import COMPLETION_TOKENS, keeps_objective
from runner.config.section import (
    FREE,
    INHERIT,
    LITERAL,
    MATCH,
    PROMPT,
    Count,
    Index,
    Inherits,
    Needs,
    NonNegative,
    PathText,
    Positive,
    Section,
    key,
)
from runner.config.task import Purpose, needs_task
from runner.config.training import OTHER_BITS, TRAINS, stays_exact

Mode = Literal["prompt", "file", "unconditional", "interactive", "chat", "knowledge", "response"]

DEFAULT_MAX_TOKENS = 64
ANSWER_MAX_TOKENS = 1024  # for `eval.generate`, where it has to hold a worked solution

GENERATE = needs_task("generate")
SAMPLES = Needs(
    "task=generate, objective=grpo or generate.during_training",
    lambda c: (
        c.task == "generate"
        or (c.task == "train" and c.generate.during_training)
        or (c.objective.name == "grpo" and c.purpose.reads_data)
    ),
)
COMPLETES = Needs(
    "task=generate, objective=grpo, generate.during_training or eval.generate",
    lambda c: SAMPLES.is_met(c) or (c.task in ("train", "eval") and c.eval.generate),
)
DECODES = Needs(
    "task=generate or serve, objective=grpo, generate.during_training or eval.generate",
    lambda c: c.purpose is Purpose.GENERATE or COMPLETES.is_met(c),
)
# A branch keeps `eval.generate`, and so also the keys that decide its scores.
DECIDES_ANSWERS = Inherits(
    (INHERIT, INHERIT, FREE, FREE, FREE), lambda both: both.saved.get("eval.generate")
)
# GRPO's sampling is part of its run, and of its validation.
DECIDES_ROLLOUTS = Inherits(
    (INHERIT, INHERIT, FREE, INHERIT, FREE),
    lambda both: both.saved.get("objective.name") == "grpo" and keeps_objective(both),
)
# What is decoded together.
DECIDES_BITS = Inherits(
    (MATCH, INHERIT, FREE, INHERIT, FREE),
    lambda both: DECIDES_ROLLOUTS.when(both) and stays_exact(both),
    OTHER_BITS,
)
NOT_DIALOGUE = Needs(
    "another generate.mode, as dialogue is greedy",
    lambda c: c.generate.mode not in ("knowledge", "response"),
)


def _needs_mode(*modes: Mode) -> Needs:
    return Needs(f"generate.mode={' or '.join(modes)}", lambda c: c.generate.mode in modes)


class GenerateConfig(Section):
    mode: Mode = key(
        "prompt",
        "prompt, file, unconditional, interactive, chat, or the dialogue modes knowledge and "
        "response",
        GENERATE,
    )
    prompt: str | None = key(
        None, "The text to continue, taken literally", PROMPT, _needs_mode("prompt"), GENERATE
    )
    system: str | None = key(
        None, "The system turn of a chat, taken literally", PROMPT, _needs_mode("chat"), GENERATE
    )
    input: PathText | None = key(
        None,
        "The file of prompts: text, or JSON Lines of prompts and conversations",
        LITERAL,
        _needs_mode("file", "knowledge", "response"),
        GENERATE,
    )
    output: PathText | None = key(
        None,
        "The file to write or replace, flushed line by line. By default a new file: the input's "
        "name with .out added, or generated.out in the folder of a sweep's point",
        LITERAL,
        GENERATE,
    )
    examples: PathText | None = key(
        None,
        "The file of few-shot examples for a dialogue mode",
        LITERAL,
        _needs_mode("knowledge", "response"),
        GENERATE,
    )
    num_examples: Index = key(
        10,
        "How many lines of generate.examples the response mode uses",
        _needs_mode("response"),
        GENERATE,
    )
    num_samples: Count = key(
        1, "How many continuations to sample", _needs_mode("prompt", "unconditional"), GENERATE
    )
    max_tokens: Count | None = key(
        None,
        f"The most tokens to add. By default the model's own limit, or else {DEFAULT_MAX_TOKENS}; "
        f"a chat's reply runs to the end of its turn, eval.generate takes {ANSWER_MAX_TOKENS}, and "
        f"GRPO {COMPLETION_TOKENS} or half the model's positions",
        COMPLETES,
        DECIDES_ROLLOUTS,
        DECIDES_ANSWERS,
    )
    temperature: NonNegative | None = key(
        None,
        "The sampling temperature; 0 is greedy. By default the model's, or else 1",
        NOT_DIALOGUE,
        SAMPLES,
        DECIDES_ROLLOUTS,
    )
    top_k: Index | None = key(
        None,
        "Sample from the k likeliest tokens. 1 is greedy, and 0 keeps all. By default the "
        "model's, or else 0",
        NOT_DIALOGUE,
        SAMPLES,
        DECIDES_ROLLOUTS,
    )
    top_p: Annotated[float, Field(ge=0, le=1)] | None = key(
        None,
        "Of those, sample from the fewest that hold this much probability. 0 and 1 keep all. By "
        "default the model's, or else 1",
        NOT_DIALOGUE,
        SAMPLES,
        DECIDES_ROLLOUTS,
    )
    generation_config: bool = key(
        True,
        "Apply the model's generation config, such as its repetition penalty. With false, only "
        "its end tokens count",
        DECODES,
        DECIDES_ANSWERS,
    )
    stop: list[Annotated[str, Field(min_length=1)]] = key(
        [],
        "Strings that end a text and are left out of it. Backslash-n stands for a newline",
        NOT_DIALOGUE,
        COMPLETES,
        DECIDES_ROLLOUTS,
        DECIDES_ANSWERS,
    )
    logprobs: bool = key(
        False, "Add the token ids and their log-probabilities to the output", NOT_DIALOGUE, GENERATE
    )
    batch_size: Count = key(
        32,
        "The most sequences that a data-parallel replica decodes at once",
        DECODES,
        DECIDES_BITS,
        DECIDES_ROLLOUTS,
    )
    cache_tokens: Count = key(
        32768,
        "Bounds the KV cache: the batch's size times its longest sequence is at most this. The "
        "cache rounds the batch's size up to a power of two",
        DECODES,
        DECIDES_BITS,
        DECIDES_ROLLOUTS,
    )
    during_training: list[str] = key([], "Prompts to continue at each validation", TRAINS)


class ServeConfig(Section):
    host: str = key("127.0.0.1", "The address to listen on. Any but loopback needs an access token")
    port: Annotated[int, Field(ge=0, le=65535)] = key(5000, "The port; 0 takes a free one")
    max_body_bytes: Count = key(1 << 20, "The largest request body (413 beyond it)")
    max_prompts: Count = key(128, "The most completions in a request: its prompts × n")
    max_tokens: Count | None = key(
        None, "The most new tokens for a prompt; null allows what the model's positions hold"
    )
    max_request_tokens: Count = key(
        131072, "The most prompt tokens and new ones in a whole request"
    )
    max_queue: Count = key(
        256, "The most completions that are queued or running, over all requests (429 beyond it)"
    )
    health_timeout_s: Positive = key(
        10.0,
        "/health answers 503 once a forward pass or a ping of the ranks has taken this many "
        "seconds",
    )
    grace_s: NonNegative = key(3.0, "Seconds that requests get to finish after a stop signal")
