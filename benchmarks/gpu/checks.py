"""The part `checks`: which comparisons are made, and on which models."""

from functools import partial

from benchmarks.gpu import kernel_checks
from benchmarks.gpu.comparisons import TOLERANCES, is_exact, like_the_cpu, resumes
from benchmarks.gpu.decoding import decodes_like_the_cpu
from benchmarks.gpu.layouts import layouts_of
from benchmarks.gpu.workers import Work
from runner.config.family import family_named, family_names

COMPILED = ("train.compile=true",)


def models(ranks: int, *, small: bool) -> dict[str, tuple[str, ...]]:
    """The keys of a tiny model of each family, and of two variants with kernels of their own.

    Heads are as wide as real ones, so that they get the same kernels. The length is 64 modulo 128,
    which leaves those kernels a partial tile, and the vocabulary is odd.
    """
    hidden, length = (64, 32) if small else (256, 192)
    common = f"model.layers=2 model.hidden={hidden} model.heads=4 model.vocab_size=357"
    common += f" model.dropout=0.1 data.seq_len={length}"
    common += f" train.micro_batch=2 train.global_batch={2 * max(ranks, 4)}"
    found = {}
    for name in family_names():
        family = family_named(name)
        grouped = ["model.kv_heads=2"] if family.rotary else []
        window = [f"model.window={length // 4}"] if "window" in family.defaults else []
        mixed = ["model.window_pattern=SF"] if "window_pattern" in family.defaults else []
        hybrid = ["model.delta_net.pattern=DF"] if name == "qwen3_5" else []
        found[name] = (f"model={name}", *common.split(), *grouped, *window, *mixed, *hybrid)
    return found | {
        "experts": (*found["llama"], "model.moe.experts=4", f"model.moe.ffn_hidden={hidden}"),
        "isolated documents": (*found["llama"], "data.isolate_documents=true"),
    }


def checks(ranks: int, *, small: bool) -> dict[str, Work]:
    """The slowest come first, so that the cores finish together."""
    keys, found = models(ranks, small=small), dict[str, Work]()
    compiled = [*((name, "bf16") for name in keys), ("gpt", "fp16"), ("llama", "fp32")]
    for name, precision in compiled:
        found[f"{name}, {precision}, compiled"] = partial(
            like_the_cpu, keys[name], precision, COMPILED
        )
    found["resume, llama, bf16, compiled"] = partial(resumes, keys["llama"], "bf16", COMPILED)
    for name, precision, layout in (
        ("llama", "bf16", "parallel.tp=2 parallel.dp=2 optim.zero=true train.compile=true"),
        ("gpt", "fp32", "parallel.tp=2 parallel.pp=2 parallel.sequence_parallel=true"),
        ("experts", "bf16", "parallel.dp=2 parallel.ep=2 ddp=fsdp"),
        ("gpt", "bf16", "parallel.dp=3"),
    ):
        found[f"exact, {name}, {precision}, {layout}"] = partial(
            is_exact, keys[name], precision, layout.split()
        )
    split = [(name, layout) for name in ("gpt", "llama") for layout in layouts_of(ranks)]
    for name, layout in [*split, ("experts", f"parallel.dp={ranks} parallel.ep=2")]:
        found[f"{name}, fp32, {layout}"] = partial(like_the_cpu, keys[name], "fp32", layout.split())
    found["resume, gpt, fp16"] = partial(resumes, keys["gpt"], "fp16", ())
    for name in keys:
        for precision in TOLERANCES:
            found[f"{name}, {precision}, one rank"] = partial(
                like_the_cpu, keys[name], precision, ()
            )
    for name, precision, window in (
        ("gpt", "bf16", ()),
        ("llama", "fp32", ()),
        ("llama", "bf16", ()),
        ("gemma3", "bf16", ("model.window=8",)),  # shorter than the texts
    ):
        found[f"decoding, {name}, {precision}"] = partial(
            decodes_like_the_cpu, (*keys[name], *window), precision
        )
    for precision, masked in (("bf16", False), ("bf16", True), ("fp32", False)):
        found[f"attention dropout, {precision}{', masked' * masked}"] = partial(
            kernel_checks.drops_attention_at_its_rate, precision, masked
        )
    found["experts without a token"] = kernel_checks.idle_experts_get_no_gradient
    return {f"check: {name}": work for name, work in found.items()}
