"""Whether a model's sizes fit each other and the layout."""

from collections.abc import Iterator

from runner.config.declarations import keys_with
from runner.config.family import family_names
from runner.config.keys import spell
from runner.config.model import ModelConfig
from runner.config.nearest import nearest_divisors, nearest_multiples
from runner.config.parallel import ParallelConfig
from runner.config.references import reference_problems
from runner.config.schema import Config
from runner.config.section import CODE


def model_problems(config: Config) -> Iterator[str]:
    model, parallel, seq_len = config.model, config.parallel, config.data.seq_len
    for key in keys_with(CODE, ModelConfig):
        yield from reference_problems(f"model.{key}", getattr(model, key))
    if model.family.provider is None and model.provider is None:
        yield (
            f"model.name={model.name} is not built in; pick model={' or '.join(family_names())}, "
            "or name your own function in model.provider"
        )
    yield from _head_problems(model, parallel.tp)
    yield from _position_problems(model, seq_len)
    yield from _stage_problems(model, parallel)
    yield from _expert_problems(model, parallel.ep)
    yield from model.family.problems(config)


def _head_problems(model: ModelConfig, tp: int) -> Iterator[str]:
    if model.head_size is None and model.hidden % model.heads:
        yield (
            f"model.hidden={model.hidden} doesn't divide into model.heads={model.heads}; try "
            f"{nearest_multiples('model.hidden', model.hidden, model.heads)}, or "
            f"{nearest_divisors('model.heads', model.heads, model.hidden)}"
        )
    elif model.family.rotary and model.family.provider:
        yield from _rotary_problems(model)
    if model.heads % model.key_heads:
        yield (
            f"model.kv_heads={model.kv_heads} must divide model.heads={model.heads}; try "
            f"{nearest_divisors('model.kv_heads', model.key_heads, model.heads)}"
        )
    elif model.heads % tp or (model.key_heads % tp and tp % model.key_heads):
        key, count = ("heads", model.heads) if model.heads % tp else ("kv_heads", model.key_heads)
        yield (
            f"model.{key}={count} doesn't divide by parallel.tp={tp}; try "
            f"{nearest_divisors('parallel.tp', tp, model.key_heads)}"
            + ("" if model.pretrained else f", or {nearest_multiples(f'model.{key}', count, tp)}")
        )


def _rotary_problems(model: ModelConfig) -> Iterator[str]:
    head, rotated = model.head_width, model.rotary_width
    if rotated == head and head % 2:
        yield (
            f"model.hidden={model.hidden} and model.heads={model.heads} give heads of {head} "
            f"features, but RoPE rotates them in pairs; try model.head_size={head + 1}"
        )
    elif rotated % 2 or not rotated:
        yield (
            f"model.rope.fraction={model.rope.fraction:g} is {rotated} of a head's {head} "
            "features, but RoPE rotates them in pairs; change it, or model.head_size"
        )


def _position_problems(model: ModelConfig, seq_len: int) -> Iterator[str]:
    if model.max_positions is not None and seq_len > model.max_positions:
        yield (
            f"data.seq_len={seq_len} is more than the model has positions for "
            f"(model.max_positions={model.max_positions}); try data.seq_len={model.max_positions}"
            + ("" if model.learns_positions else f", or model.max_positions={seq_len}")
        )
    rope = dict(model.rope)
    for low, high in (("low_freq_factor", "high_freq_factor"), ("beta_slow", "beta_fast")):
        if rope[low] >= rope[high]:
            yield f"model.rope.{low}={rope[low]:g} must be below model.rope.{high}={rope[high]:g}"
    if rope["scaling"] == "yarn" and rope["theta"] <= 1:
        yield "model.rope.scaling=yarn needs model.rope.theta above 1"
    if model.window is not None and "S" not in model.window_pattern[: model.layers]:
        yield (
            f"model.window_pattern={model.window_pattern} gives model.window={model.window} to "
            f"none of the {model.layers} layers; try model.window_pattern=S or model.window=null"
        )


def _stage_problems(model: ModelConfig, parallel: ParallelConfig) -> Iterator[str]:
    virtual, stages, split = parallel.virtual_stages, parallel.stages, parallel.split_rank
    interleaved = f" × parallel.virtual_stages={virtual}" if virtual > 1 else ""
    if model.blocks < stages:
        yield (
            f"model.layers={model.layers} is too few for parallel.pp={parallel.pp}{interleaved}: "
            f"each stage needs a layer; try parallel.pp={max(1, model.blocks // virtual)}, or "
            f"model.layers={stages}"
        )
    elif model.encoder_decoder and split is not None and stages > 1:
        least, most = max(1, stages - model.decoder_blocks), min(stages - 1, model.layers)
        if not least <= split <= most:
            yield (
                f"parallel.split_rank={split} doesn't share parallel.pp={parallel.pp}{interleaved} "
                f"between {model.layers} encoder and {model.decoder_blocks} decoder layers; "
                f"try parallel.split_rank={min(max(split, least), most)}"
            )


def _expert_problems(model: ModelConfig, ep: int) -> Iterator[str]:
    experts, top_k = model.moe.experts, model.moe.top_k
    if not experts:
        return
    if model.mlp is not None:
        yield f"model.mlp and model.moe.experts={experts} both replace the MLP; set only one"
    if top_k > experts:
        yield (
            f"model.moe.top_k={top_k} is more than model.moe.experts={experts}; "
            f"try model.moe.top_k={experts}"
        )
    dense = model.moe.dense_indices
    if len(dense) >= model.layers or max(dense, default=0) >= model.layers:
        yield (
            f"{spell('model.moe.dense_layers', model.moe.dense_layers)} must name some of the "
            f"{model.layers} layers, counted from 0, and leave one for the experts"
        )
    if experts % ep:
        yield (
            f"model.moe.experts={experts} doesn't divide by parallel.ep={ep}; try "
            f"{nearest_divisors('parallel.ep', ep, experts)}, or "
            f"{nearest_multiples('model.moe.experts', experts, ep)}"
        )
