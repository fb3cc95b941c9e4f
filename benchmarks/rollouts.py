"""GRPO's rollouts from a model in training, against `transformers`' `generate`, in turns.

python -m benchmarks.rollouts [--model ID] [--groups N] [--tokens N] [--rounds N] [KEY=VALUE ...]
"""

import argparse
import functools
import time

import peft
import torch
import transformers
import yaml

from runner.cli.validation import validate
from runner.config import keys
from runner.config.schema import Config
from runner.distributed.mesh import Mesh
from runner.inference.codec import Codec
from runner.inference.options import Options
from runner.inference.replicas import Ask, Decoder
from runner.job.build import load_model
from runner.job.prepare import Job, prepare_job
from runner.kernels.matmul import DTYPES
from runner.launch.ranks import run_on_ranks

GROUP_SIZE, SHORTEST_PROMPT, LONGEST_PROMPT = 8, 60, 150


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--groups", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("overrides", nargs="*", help="such as precision.name=bf16")
    arguments = parser.parse_args()
    job = job_of(arguments.model, arguments.overrides)
    run_on_ranks(functools.partial(compare, job, arguments), job.config)


def job_of(model: str, overrides: list[str]) -> Job:
    chosen = {key: yaml.safe_load(value) for key, value in (o.split("=", 1) for o in overrides)}
    chosen |= {"model.pretrained": model, "device": "cpu"}
    return prepare_job(validate(keys.replace(Config(), chosen).model_dump(mode="json"), chosen))


def asks_of(groups: int, tokens: int) -> list[Ask]:
    """No completion ends early, as `generate` would compute its padding."""
    lengths = torch.linspace(LONGEST_PROMPT, SHORTEST_PROMPT, groups).int().tolist()
    prompts = [list(range(1000 + n, 1000 + 2 * n)) for n in lengths for _ in range(GROUP_SIZE)]
    options = Options(tokens, min_tokens=tokens)
    return [Ask(prompt, options, seed) for seed, prompt in enumerate(prompts)]


def compare(job: Job, arguments: argparse.Namespace, mesh: Mesh) -> None:
    model, _ = load_model(job, mesh, wrap_with_ddp=True)
    decoder = Decoder(model, Codec.of(job.config.model, job.tokenizer), job.config)
    dtype = DTYPES[job.config.precision.name]
    peer = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
    if rank := job.config.model.lora.rank:
        peer = peft.get_peft_model(peer, peft.LoraConfig(r=rank, target_modules="all-linear"))

    def theirs(asks: list[Ask]) -> None:
        prompts = [torch.tensor(ask.prompt) for ask in asks]
        ids = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side="left")
        lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), asks[0].options.max_tokens)
        peer.generate(input_ids=ids, attention_mask=ids > 0, do_sample=True, top_k=0, **lengths)

    sides, asks = (
        (functools.partial(decoder.answer, drops_gradients=True), theirs),
        asks_of(arguments.groups, arguments.tokens),
    )
    for decode in sides:
        decode(asks_of(1, 2))
    print(f"{len(asks)} × {arguments.tokens} tokens, on {torch.get_num_threads()} threads")
    for _ in range(arguments.rounds):
        seconds = []
        for decode in sides:
            started = time.perf_counter()
            decode(asks)
            seconds.append(time.perf_counter() - started)
        mine, other = seconds
        print(f"Lockstep {mine:.2f} s, transformers {other:.2f} s, ratio {other / mine:.2f}")


if __name__ == "__main__":
    main()
