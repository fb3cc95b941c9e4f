"""A small DeepSeek-V3 beside `transformers`: a training step and decoding, in turns in one process.

Both run on one thread, and are timed by its CPU time.

python -m benchmarks.latent_attention [--length N] [--rounds N]
"""

import argparse
import functools
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.runs import show
from runner.inference.codec import Codec
from runner.inference.completion import completions
from runner.inference.options import Options
from runner.inference.ranks import with_engine
from runner.job.build import load_model, start_model
from runner.launch.ranks import run_on_ranks
from runner.tokenizers.tokenizer import byte_tokenizer
from runner.train.trainer import Trainer
from tests.support.jobs import pretrained_job

ROWS, NEW_TOKENS, VOCABULARY = 2, 32, 257
# DeepSeek-V3's proportions within a head, at half the width.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 512,
    "intermediate_size": 1280,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "q_lora_rank": 192,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 128,
    "n_routed_experts": 32,
    "num_experts_per_tok": 4,
    "n_group": 4,
    "topk_group": 2,
    "eos_token_id": None,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        config = transformers.DeepseekV3Config(**SIZES)
        transformers.DeepseekV3ForCausalLM(config).save_pretrained(folder)
        byte_tokenizer().save(Path(folder))
        keys = f"data.seq_len={arguments.length}", f"train.global_batch={ROWS}"
        job = pretrained_job(folder, *keys, f"train.micro_batch={ROWS}", "launcher.threads=1")
        run_on_ranks(functools.partial(on_rank, job, arguments), job.config)


def on_rank(job, arguments, mesh) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(job.config.model.pretrained)
    tokens = np.random.default_rng(0).integers(256, size=(8, arguments.length + 1))
    codec = Codec.of(job.config.model, job.tokenizer)
    print(f"On {torch.get_num_threads()} thread, our speed over that of transformers:")

    def decode(engine) -> None:
        for rows, length in ((1, 32), (8, 32), (ROWS, arguments.length)):
            pair = decoders(engine, codec, model, tokens[:rows, :length])
            compare(f"{rows} × {NEW_TOKENS} tokens after {length}", *pair, arguments.rounds)

    with_engine(decode, start_model(job, mesh), codec, job.config, pack_weights=True)
    trainer = Trainer(job.config, load_model(job, mesh, wrap_with_ddp=True)[0])
    pair = steps(trainer, model.train(), tokens[:ROWS])
    compare(f"a step of {ROWS} × {arguments.length} tokens", *pair, arguments.rounds)


def decoders(engine, codec, model, prompts):
    def ours():
        options = Options(NEW_TOKENS, top_k=1, min_tokens=NEW_TOKENS)
        done = engine.complete(completions(codec, prompts.tolist(), options, seed=0))
        assert [len(completion.scores) for completion in done] == [NEW_TOKENS] * len(prompts)

    def theirs():
        ids = torch.tensor(prompts)
        mask = torch.ones_like(ids)
        made = model.generate(ids, attention_mask=mask, max_new_tokens=NEW_TOKENS, do_sample=False)
        assert made.size(1) == ids.size(1) + NEW_TOKENS

    return ours, torch.inference_mode()(theirs)


def steps(trainer, model, tokens):
    samples = {"tokens": tokens[:, :-1].copy(), "labels": tokens[:, 1:].copy()}
    samples["sample_ids"] = np.arange(len(tokens))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def theirs():
        ids = torch.tensor(samples["tokens"])
        model(ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return lambda: trainer.update(trainer.backward(samples)), theirs


def compare(name, ours, theirs, rounds) -> None:
    def seconds(work) -> float:
        started = time.process_time()
        work()
        return time.process_time() - started

    _, *ratios = (seconds(theirs) / seconds(ours) for _ in range(1 + rounds))
    show(name, ratios)


if __name__ == "__main__":
    main()
