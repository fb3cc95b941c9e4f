"""Greedy decoding against `transformers`' `generate`, in turns in one process.

python -m benchmarks.decoding [--model ID] [--tokens N] [--rounds N]
"""

import argparse
import functools
import statistics
import time

import torch
import transformers

from runner.cli.validation import validate
from runner.config import keys
from runner.config.schema import Config
from runner.distributed.mesh import Mesh
from runner.inference.codec import Codec
from runner.inference.completion import completions
from runner.inference.engine import Engine
from runner.inference.options import Options
from runner.inference.ranks import with_engine
from runner.job.build import start_model
from runner.job.prepare import Job, prepare_job
from runner.launch.ranks import run_on_ranks

PROMPT_TOKENS = 32
TEXT = (
    "The river rose through the night, and by morning the lower town was under water. People "
    "carried what they could to the school on the hill, where the teachers had made soup and "
    "laid out blankets. Nobody could remember a wetter spring, and the mayor said that the"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    chosen = {"task": "generate", "model.pretrained": arguments.model, "generate.prompt": ""}
    tree = keys.replace(Config(), chosen | {"device": "cpu"}).model_dump(mode="json")
    job = prepare_job(validate(tree, chosen))
    run_on_ranks(functools.partial(on_rank, job, arguments), job.config)


def on_rank(job: Job, arguments: argparse.Namespace, mesh: Mesh) -> None:
    codec = Codec.of(job.config.model, job.tokenizer)
    work = functools.partial(compare, codec=codec, arguments=arguments)
    with_engine(work, start_model(job, mesh), codec, job.config, pack_weights=True)


def compare(engine: Engine, codec: Codec, arguments: argparse.Namespace) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)

    def ours(prompts: list[list[int]]) -> list[list[int]]:
        asked = completions(codec, prompts, Options(arguments.tokens, top_k=1), seed=0)
        return [[score.token for score in done.scores] for done in engine.complete(asked)]

    @torch.inference_mode()
    def theirs(prompts: list[list[int]]) -> list[list[int]]:
        ids = torch.tensor(prompts)
        made = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=arguments.tokens,
            do_sample=False,
            pad_token_id=codec.tokenizer.eod,
        )
        return made[:, PROMPT_TOKENS:].tolist()

    text = codec.encode(TEXT)
    print(f"{arguments.tokens} tokens after {PROMPT_TOKENS}, on {torch.get_num_threads()} threads")
    for batch in (1, 8):
        prompts = [text[start : start + PROMPT_TOKENS] for start in range(batch)]
        seconds: dict[object, list[float]] = {ours: [], theirs: []}
        outputs = []
        for _ in range(arguments.rounds):
            for decode, times in seconds.items():
                started = time.perf_counter()
                outputs.append(decode(prompts))
                times.append(time.perf_counter() - started)
        assert all(output == outputs[0] for output in outputs), "the tokens differ"
        assert all(len(tokens) == arguments.tokens for tokens in outputs[0]), "a text ended early"
        mine, other = (batch * arguments.tokens / statistics.median(t) for t in seconds.values())
        print(
            f"batch {batch}: Lockstep {mine:.0f} tokens/s, transformers {other:.0f}, "
            f"ratio {mine / other:.2f}"
        )


if __name__ == "__main__":
    main()
