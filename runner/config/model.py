"""The `model.*` keys, with a section for each part. The defaults are GPT's."""

import functools
import operator
from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import Field

from runner.config.family import Family, family_named
from runner.config.lora import UNLESS_BASE_MOVED, LoraConfig
from runner.config.section import (
    ARCHITECTURE,
    CODE,
    DERIVED,
    FILLED_IN,
    FRAMING,
    INHERIT,
    LITERAL,
    SOURCE,
    TRAINING,
    UNLESS_FINE_TUNING,
    AskedAndSaved,
    Count,
    Fraction,
    Implies,
    Index,
    Inherits,
    Needs,
    NonNegative,
    PathText,
    Positive,
    Section,
    Values,
    declarations,
    key,
)
from runner.config.training import OPTIMIZES

ROUTED = Needs("model.moe.experts above 0", lambda c: c.model.moe.experts or c.model.provider)
SEVERAL = Needs("model.moe.top_k above 1", lambda c: c.model.moe.top_k > 1)
BY_LOSS = Needs("model.moe.balance=loss or both", lambda c: c.model.moe.balance != "bias")
BY_BIAS = Needs("model.moe.balance=bias or both", lambda c: c.model.moe.balance != "loss")
UNFROZEN = Needs(
    "a router that trains, and model.lora.rank freezes it", lambda c: not c.model.lora.rank
)


class MoeConfig(Section):
    experts: Index = key(0, "Routed experts in each layer; 0 is a dense model")
    top_k: Count = key(2, "Experts that each token is routed to", ROUTED)
    normalize: bool = key(
        True, "Rescale the weights of a token's experts so that they sum to 1", SEVERAL, ROUTED
    )
    shared_experts: Index = key(0, "Further experts that every token passes through", ROUTED)
    ffn_hidden: Count | None = key(
        None, "The width of one expert. By default model.ffn_hidden", ROUTED, DERIVED
    )
    dense_layers: Index | list[Index] = key(
        0, "How many of the first layers keep a plain MLP, or a list of their indices", ROUTED
    )
    balance: Literal["loss", "bias", "both"] = key(
        "loss",
        "What evens out the experts' load: an auxiliary loss, a bias on the router's choice as in "
        "DeepSeek-V3, or both",
        ROUTED,
    )
    # An export writes it into the model's own config, from which it is imported again.
    balance_weight: NonNegative = key(
        0.01, "The weight of the load-balancing loss", TRAINING, BY_LOSS, ROUTED, Inherits(INHERIT)
    )
    bias_rate: NonNegative = key(
        0.001, "By how much each step moves an expert's bias", TRAINING, BY_BIAS, ROUTED, UNFROZEN
    )

    @property
    def dense_indices(self) -> Collection[int]:
        dense = self.dense_layers
        return range(dense) if isinstance(dense, int) else set(dense)

    @property
    def normalizes(self) -> bool:
        """A lone weight would become 1, and the router couldn't learn."""
        return self.normalize and self.top_k > 1


SCALED = Needs("model.rope.factor other than 1", lambda c: c.model.rope.factor != 1)
LLAMA_3 = Needs("model.rope.scaling=llama3", lambda c: c.model.rope.scaling == "llama3")
YARN = Needs("model.rope.scaling=yarn", lambda c: c.model.rope.scaling == "yarn")
NOT_LINEAR = Needs("model.rope.scaling=llama3 or yarn", lambda c: c.model.rope.scaling != "linear")
WINDOWED = Needs("model.window", lambda c: c.model.window)
# Trained weights can be given a longer context, by a command that names the method.
STRETCHES = Inherits(INHERIT, lambda c: c.is_given("model.rope.scaling"))


def _stretched_from(both: AskedAndSaved, values: Values) -> Values:
    """A context that is stretched for the first time starts from the stored model's length."""
    name, saved = "model.rope.original_positions", both.saved
    is_first = saved.get("model.rope.factor") == 1 and values["model.rope.factor"] != 1
    return {name: saved["model.max_positions"]} if is_first and not both.is_given(name) else {}


class RopeConfig(Section):
    theta: Positive = key(10000.0, "The base of the rotary frequencies")
    local_theta: Positive | None = key(
        None, "Another base for the layers with a window, which are then not scaled", WINDOWED
    )
    fraction: Annotated[float, Field(gt=0, le=1)] = key(
        1.0, "The fraction of each head's features that is rotated"
    )
    factor: Positive = key(
        1.0, "By how much the context is stretched; 1 is no scaling. Llama 3.1 has 8", STRETCHES
    )
    scaling: Literal["llama3", "linear", "yarn"] = key(
        "llama3", "How the context is stretched: llama3, linear or yarn", SCALED, STRETCHES
    )
    original_positions: Count = key(
        8192,
        "The context length before scaling",
        NOT_LINEAR,
        SCALED,
        STRETCHES,
        Implies(_stretched_from),
    )
    low_freq_factor: Positive = key(
        1.0,
        "Frequencies that rotate fewer times than this in the original context are fully scaled",
        LLAMA_3,
        SCALED,
        STRETCHES,
    )
    high_freq_factor: Positive = key(
        4.0,
        "Frequencies that rotate more times than this in the original context are not scaled",
        LLAMA_3,
        SCALED,
        STRETCHES,
    )
    beta_slow: Positive = key(1.0, "YaRN's counterpart of low_freq_factor", YARN, SCALED, STRETCHES)
    beta_fast: Positive = key(
        32.0, "YaRN's counterpart of high_freq_factor", YARN, SCALED, STRETCHES
    )
    attention_factor: Positive | None = key(
        None,
        "YaRN multiplies the rotated features by this. By default 1 + ln(factor) / 10",
        YARN,
        SCALED,
        DERIVED,
        STRETCHES,
    )


SCALING_KEYS = tuple(
    key.name for key in declarations(RopeConfig, "model.rope.") if STRETCHES in key.facts
)


ROTARY = Needs(
    "a family with rotary positions, such as model=llama",
    lambda c: c.model.family.rotary or c.model.attention or c.model.provider,
)
TWO_STACKS = Needs("model=t5", lambda c: c.model.encoder_decoder or c.model.provider)
UNBIASED = Needs("model.bias=false", lambda c: not c.model.bias)


class RelativeConfig(Section):
    buckets: Count = key(32, "Buckets of relative distance")
    max_distance: Count = key(128, "The distance from which all keys share the last bucket")


class SpansConfig(Section):
    share: Fraction = key(0.15, "The fraction of tokens that span corruption hides", FRAMING)
    mean_length: Positive = key(3.0, "The mean length of a hidden span", FRAMING)


def _has_no_learned_positions(both: AskedAndSaved) -> bool:
    name = both.saved.get("model.name", both.asked["model.name"])
    return not family_named(name).learns_positions


class ModelConfig(Section):
    name: str = key(
        "gpt", "The family, set by model=NAME. With model.provider, a name of your choice"
    )
    pretrained: PathText | None = key(
        None,
        "A Hugging Face folder, id or ID@REVISION to start from. An id is recorded with its commit",
        LITERAL,
        SOURCE,
        UNLESS_BASE_MOVED,
    )
    layers: Count = key(4, "Transformer blocks; for T5, the encoder's")
    decoder_layers: Count | None = key(
        None, "T5's decoder blocks. By default model.layers", TWO_STACKS, DERIVED
    )
    hidden: Count = key(128, "The width of the residual stream")
    heads: Count = key(4, "Attention heads")
    kv_heads: Count | None = key(
        None,
        "Key-value heads. Fewer than model.heads gives grouped-query attention. If parallel.tp is "
        "a multiple of it, they are replicated",
        DERIVED,
    )
    head_size: Count | None = key(None, "Features in a head. By default hidden / heads", DERIVED)
    qk_norm: bool | Literal["projection"] = key(
        False,
        "An RMSNorm of queries and keys before RoPE: over each head or, with projection, over all "
        "heads together",
    )
    attention_scale: Positive | None = key(
        None, "What the attention scores are multiplied by. By default 1 / sqrt(head_size)", DERIVED
    )
    window: Count | None = key(
        None, "Sliding-window attention: a token sees itself and the window - 1 tokens before it"
    )
    window_pattern: Annotated[str, Field(pattern="^[SF]+$")] = key(
        "S",
        "A letter a layer, repeated: S has the sliding window, and F attends to everything. "
        "Gemma 3 has SSSSSF",
        WINDOWED,
    )
    ffn_hidden: Count | None = key(
        None,
        "The width of the MLP, or of one expert. By default 4 × hidden or, gated, 8/3 × hidden "
        "rounded up to a multiple of 64",
        DERIVED,
    )
    vocab_size: Count | None = key(
        None,
        "By default the tokenizer's. It may be larger, and needn't divide by parallel.tp",
        DERIVED,
        FILLED_IN,
    )
    max_positions: Count | None = key(
        None,
        "The longest sequence, in generation too. By default data.seq_len. Without learned "
        "positions it may be raised on trained weights",
        DERIVED,
        Inherits(INHERIT, _has_no_learned_positions),
        FILLED_IN,
    )
    activation: Literal["gelu", "gelu_tanh", "relu", "silu"] = key(
        "gelu", "gelu, gelu_tanh (GPT-2's own), relu or silu"
    )
    gated: bool = key(False, "Gate the MLP with a third matrix: SwiGLU, with silu")
    bias: bool = key(True, "Biases in linear layers and LayerNorm")
    qkv_bias: bool = key(False, "Biases in the query, key and value projections alone", UNBIASED)
    parallel_residual: bool = key(
        False, "Attention and the MLP both read the block's input, as in GPT-NeoX"
    )
    zero_centered_norms: bool = key(False, "Norms scale by 1 + weight, which starts at 0")
    tied: bool = key(True, "The head uses the embedding's weight")
    logit_cap: Positive | None = key(None, "Soft-cap the logits as cap × tanh(logits / cap)")
    z_loss: NonNegative = key(
        0.0,
        "The weight of the z-loss, the mean square of the logits' log-sum-exp. PaLM has 1e-4",
        TRAINING,
        Needs("the built-in loss, not model.loss", lambda c: c.model.loss is None),
        OPTIMIZES,
    )
    norm_eps: Positive = key(1e-5, "The norms' epsilon")
    init_std: Positive = key(
        0.02,
        "The standard deviation of initial weights. Layers that write to the residual stream "
        "divide it by sqrt(2 × layers)",
        TRAINING,
    )
    # An export writes both dropouts into the model's own config.
    dropout: Fraction = key(
        0.0,
        "Dropout after the embedding and on each residual branch. Its masks are the same on any "
        "layout",
        TRAINING,
        Inherits(UNLESS_FINE_TUNING),
    )
    attention_dropout: Fraction = key(
        0.0,
        "Dropout of attention weights. The kernel draws its masks, so they depend on the layout "
        "and the micro-batch",
        TRAINING,
        Inherits(UNLESS_FINE_TUNING),
    )
    rope: RopeConfig = key(RopeConfig(), "Rotary positions", ROTARY)
    relative: RelativeConfig = key(RelativeConfig(), "T5's relative position bias", TWO_STACKS)
    spans: SpansConfig = key(SpansConfig(), "T5's span corruption", TWO_STACKS)
    moe: MoeConfig = key(MoeConfig(), "A mixture of experts in place of each MLP")
    lora: LoraConfig = key(LoraConfig(), "Train low-rank adapters, and freeze the other weights")
    provider: str | None = key(
        None, "Your own function that builds the layers, as file.py:name or module:name", CODE
    )
    attention: str | None = key(None, "Your own attention class, as file.py:name", CODE)
    mlp: str | None = key(None, "Your own MLP class, as file.py:name", CODE)
    norm: str | None = key(None, "Your own norm class, as file.py:name", CODE)
    loss: str | None = key(
        None,
        "Your own training loss of the logits and the batch, as file.py:name",
        CODE,
        TRAINING,
        OPTIMIZES,
    )
    objective: str | None = key(
        None,
        "For data that isn't tokens: your own function of the last layer's output and the batch, "
        "which gives each sample's loss, as file.py:name",
        CODE,
    )
    options: dict[str, Any] = key({}, "Free keys for your own layers")

    @property
    def own_code(self) -> bool:
        """Whether any of its layers are a user's."""
        return any((self.provider, self.attention, self.mlp, self.norm))

    @property
    def family(self) -> Family:
        return family_named(self.name)

    @property
    def encoder_decoder(self) -> bool:
        return self.family.encoder_decoder

    @property
    def learns_positions(self) -> bool:
        """Whether `max_positions` may be the size of a weight, and so can't be raised later."""
        return self.family.learns_positions

    @property
    def decoder_blocks(self) -> int:
        return (self.decoder_layers or self.layers) if self.encoder_decoder else self.layers

    @property
    def blocks(self) -> int:
        """How many layers there are to divide between pipeline stages."""
        return self.decoder_blocks + (self.layers if self.encoder_decoder else 0)

    @property
    def key_heads(self) -> int:
        """`kv_heads`, or else one for each head."""
        return self.kv_heads or self.heads

    @property
    def head_width(self) -> int:
        """`head_size`, or else an equal part of `hidden`."""
        return self.head_size or self.hidden // self.heads

    @property
    def mlp_width(self) -> int:
        """`ffn_hidden`, or else what gives an MLP about 8 × hidden² weights, gated or not."""
        return self.ffn_hidden or (-(-self.hidden // 24) * 64 if self.gated else 4 * self.hidden)

    @property
    def expert_width(self) -> int:
        """`moe.ffn_hidden`, or else the width of the MLP."""
        return self.moe.ffn_hidden or self.mlp_width

    @property
    def rotary_width(self) -> int:
        """How many of a head's features RoPE rotates."""
        return int(self.head_width * self.rope.fraction)

    @property
    def score_scale(self) -> float:
        """`attention_scale`, or else the usual one. An encoder-decoder model has none."""
        return self.attention_scale or (1.0 if self.encoder_decoder else self.head_width**-0.5)

    @property
    def vocabulary(self) -> int:
        """`vocab_size`, which is filled in from the tokenizer before a model is built."""
        assert self.vocab_size is not None
        return self.vocab_size

    @property
    def positions(self) -> int:
        """`max_positions`, which is filled in from `data.seq_len` before a model is built."""
        assert self.max_positions is not None
        return self.max_positions

    def architecture(self, *, own_code: bool = True) -> dict[str, Any]:
        """The keys that stored weights depend on, by their dotted names.

        Without `own_code`, those for a user's layers are left out: other libraries have none.
        """
        values = self.model_dump(mode="json")
        return {
            f"model.{key.name}": functools.reduce(operator.getitem, key.name.split("."), values)
            for key in declarations(ModelConfig, scope=ARCHITECTURE)
            if key.scope is ARCHITECTURE
            and (own_code or not (CODE in key.traits or key.name == "options"))
        }

    def for_layer(self, index: int) -> "LayerConfig":
        """What block number `index` is built from: these keys, as they apply to that block."""
        changes: dict[str, Any] = {"index": index}
        if self.window is None or self.window_pattern[index % len(self.window_pattern)] == "F":
            changes["window"] = None
        elif (theta := self.rope.local_theta) is not None:
            changes["rope"] = self.rope.model_copy(update={"theta": theta, "factor": 1.0})
        if index in self.moe.dense_indices:
            changes["moe"] = self.moe.model_copy(update={"experts": 0})
        return LayerConfig.model_construct(**dict(self) | changes)


class LayerConfig(ModelConfig):
    """One block's keys. It has no `window` if it attends to everything, and no experts if dense."""

    index: int = 0
