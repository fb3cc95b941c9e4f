"""T5: an encoder and a decoder with relative position biases, trained by span corruption."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from runner.config.family import Family
from runner.config.keys import spell
from runner.config.model import ModelConfig
from runner.config.parallel import ParallelConfig
from runner.config.schema import Config
from runner.config.task import Purpose
from runner.models.huggingface.architecture import (
    Architecture,
    Fields,
    Keys,
    our_activation,
    their_activation,
)

if TYPE_CHECKING:
    from torch import nn

    from runner.data.sample_format import SampleFormat
    from runner.distributed.mesh import Mesh


def t5(config: ModelConfig, mesh: "Mesh") -> "dict[str, nn.Module]":
    from runner.models.encoder_decoder import encoder_decoder

    return encoder_decoder(config, mesh)


def span_format(config: Config) -> "SampleFormat":
    from runner.data.span_corruption import SpanFormat

    return SpanFormat(config)


def problems(config: Config) -> Iterator[str]:
    model, seq_len = config.model, config.data.seq_len
    relative = model.relative
    if not 4 <= relative.buckets < 2 * relative.max_distance:
        yield (
            f"model.relative.buckets={relative.buckets} must be at least 4, and less than twice "
            f"model.relative.max_distance={relative.max_distance}"
        )
    if seq_len < 4:
        yield f"data.seq_len={seq_len} leaves no room for a span to hide; try data.seq_len=4"
    if experts := model.moe.experts:
        yield f"model.moe.experts={experts} needs a decoder-only family; T5 is dense"
    for key in ("window", "qk_norm", "parallel_residual", "block"):
        if value := getattr(model, key):
            yield f"{spell(f'model.{key}', value)} needs a decoder-only family, not model=t5"
    if config.eval.choices and config.purpose in (Purpose.TRAIN, Purpose.EVALUATE):
        yield f"eval.choices needs a decoder-only model, but model={model.name} has an encoder"
    yield from _layout_problems(model, config.parallel)


def _layout_problems(model: ModelConfig, parallel: ParallelConfig) -> Iterator[str]:
    if parallel.cp > 1:
        yield (
            f"parallel.cp={parallel.cp} needs a decoder-only model: model={model.name} has "
            "a bias for each pair of positions, and attends to a second sequence; try parallel.cp=1"
        )
    virtual, stages, split = parallel.virtual_stages, parallel.stages, parallel.split_rank
    least, most = max(1, stages - model.decoder_blocks), min(stages - 1, model.layers)
    if split is not None and 1 < stages <= model.blocks and not least <= split <= most:
        interleaved = f" × parallel.virtual_stages={virtual}" if virtual > 1 else ""
        yield (
            f"parallel.split_rank={split} doesn't share parallel.pp={parallel.pp}{interleaved} "
            f"between {model.layers} encoder and {model.decoder_blocks} decoder layers; "
            f"try parallel.split_rank={min(max(split, least), most)}"
        )


class T5Architecture(Architecture):
    """The original T5 ties its head and scales the head's input. T5 1.1 and Flan-T5 do neither."""

    def read(self, fields: Fields) -> Keys:
        mlp = str(fields.get("feed_forward_proj", "relu"))
        name = "gelu_new" if mlp == "gated-gelu" else mlp.removeprefix("gated-")
        return super().read(fields) | {
            "activation": our_activation("feed_forward_proj", fields.get("dense_act_fn", name)),
            "gated": fields.get("is_gated_act", mlp.startswith("gated-")),
            "tied": fields.get("scale_decoder_outputs", fields.get("tie_word_embeddings", True)),
        }

    def write(self, model: ModelConfig) -> Fields:
        activation = their_activation(model)
        mlp = f"gated-{activation.replace('gelu_new', 'gelu')}" if model.gated else activation
        return super().write(model) | {
            "feed_forward_proj": mlp,
            "dense_act_fn": activation,
            "tie_word_embeddings": model.tied,
            "dropout_rate": model.dropout,
            "is_encoder_decoder": True,
            "decoder_start_token_id": 0,
            "pad_token_id": 0,
        }

    def prefixes(self, model: ModelConfig) -> Mapping[str, str]:
        """`transformers` numbers a block's sublayers, and names the MLP's weights by its gate."""
        names = dict(self.weights)
        attention = {"query": "q", "key": "k", "value": "v", "out": "o"}
        mlp = {"gate": "wi_0", "up": "wi_1" if model.gated else "wi", "down": "wo"}
        kinds = {
            "attention": ("SelfAttention", attention),
            "cross_attention": ("EncDecAttention", attention),
            "mlp": ("DenseReluDense", mlp),
        }
        for stack, sublayers in (("encoder", ["attention", "mlp"]), ("decoder", list(kinds))):
            ours, theirs = f"{stack}.#", f"{stack}.block.#.layer"
            names[f"{ours}.position_bias."] = f"{theirs}.0.SelfAttention.relative_attention_bias."
            for index, sublayer in enumerate(sublayers):
                module, linears = kinds[sublayer]
                names[f"{ours}.{sublayer}_norm."] = f"{theirs}.{index}.layer_norm."
                for our_name, their_name in linears.items():
                    names[f"{ours}.{sublayer}.{our_name}."] = (
                        f"{theirs}.{index}.{module}.{their_name}."
                    )
        return names


T5 = T5Architecture(
    model_type="t5",
    class_name="T5ForConditionalGeneration",
    renamed={
        "num_layers": ("layers", 6),
        "num_decoder_layers": ("decoder_layers", None),
        "d_model": ("hidden", 512),
        "num_heads": ("heads", 8),
        "d_kv": ("head_size", 64),
        "d_ff": ("ffn_hidden", 2048),
        "vocab_size": ("vocab_size", 32128),
        "n_positions": ("max_positions", 512),
        "layer_norm_epsilon": ("norm_eps", 1e-6),
        "relative_attention_num_buckets": ("relative.buckets", 32),
        "relative_attention_max_distance": ("relative.max_distance", 128),
    },
    their_constants={"decoder_start_token_id": 0, "is_encoder_decoder": True},
    our_constants={"name": "t5", "bias": False},
    weights={
        "embedding.tokens.": "shared.",
        "decoder_embedding.encoder_norm.": "encoder.final_layer_norm.",
        "head.norm.": "decoder.final_layer_norm.",
        "head.output.": "lm_head.",
    },
    embedding_copies=("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"),
)

FAMILY = Family(
    t5,
    defaults={"activation": "relu", "bias": False, "norm_eps": 1e-6},
    problems=problems,
    huggingface=[T5],
    sample_format=span_format,
    biased_scores=True,
    encoder_decoder=True,
)
