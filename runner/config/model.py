"""The `model.*` keys, with a section for each part. The defaults are GPT's."""

import functools
import operator
from typing import Annotated, Any, Literal

from pydantic import Field

from runner.config.delta_net import HAS_DELTA_NET, DeltaNetConfig
from runner.config.family import FALLBACK, USERS_OWN, Family, family_named
from runner.config.latent_attention import HAS_LATENT, NO_LATENT, LatentConfig, LatentSizes
from runner.config.lora import UNLESS_BASE_MOVED, LoraConfig
from runner.config.moe import MoeConfig
from runner.config.objective import NEXT_TOKEN_LOSS
from runner.config.rope import WINDOWED, RopeConfig
from runner.config.section import (
    ARCHITECTURE,
    CODE,
    DERIVED,
    FILLED_IN,
    FRAMING,
    FREE,
    INHERIT,
    LITERAL,
    MATCH,
    SOURCE,
    TRAINING,
    UNLESS_FINE_TUNING,
    AskedAndSaved,
    Count,
    Fraction,
    Inherits,
    Needs,
    NonNegative,
    PathText,
    Positive,
    Section,
    declarations,
    key,
)
from runner.config.training import OPTIMIZES

ROTARY = Needs(
    "a family with rotary positions, such as model=llama",
    lambda c: c.model.family.rotary or c.model.block or c.model.attention or c.model.provider,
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


def _grows(both: AskedAndSaved) -> bool:
    asked, saved = (values.get("model.vocab_size") or 0 for values in (both.asked, both.saved))
    return asked > saved and not both.config.purpose.needs_weights


def _changes_code(both: AskedAndSaved) -> bool:
    """Whether a command means to run stored weights in other layers than they were trained in.

    A preset that names other code more likely belongs to another model, unless it says what is new.
    Only a new run may drop or replace code that the weights were trained with.
    """
    swaps = [f"model.{part}" for part in ("block", "attention", "mlp", "norm")]
    says_what_is_new = bool(both.asked["model.new_parameters"])
    if both.config.purpose.needs_weights:
        return says_what_is_new and not any(map(both.saved.get, swaps))
    adds_one = any(both.was_typed(n) and both.asked[n] and not both.saved.get(n) for n in swaps)
    return says_what_is_new or adds_one


# The optimizer's state fixes the model, but weights alone can start another.
UNLESS_CONTINUING = (MATCH, MATCH, INHERIT, INHERIT, INHERIT)
SWAPPABLE = Inherits(UNLESS_CONTINUING, _changes_code)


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
    new_parameters: list[str] = key(
        [],
        "Globs over the parameters that the loaded weights may lack. Those are initialized from "
        "the seed",
        SOURCE,
        # A run with adapters records the names that its base lacked, and takes them from there.
        Inherits(FREE, lambda both: both.saved.get("model.lora.rank")),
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
        NO_LATENT,
        DERIVED,
    )
    head_size: Count | None = key(None, "Features in a head. By default hidden / heads", DERIVED)
    qk_norm: bool | Literal["projection"] = key(
        False,
        "An RMSNorm of queries and keys before RoPE: over each head or, with projection, over all "
        "heads together",
        NO_LATENT,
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
        "By default the tokenizer's. It may be larger, and needn't divide by parallel.tp. A new "
        "run may raise it on trained weights",
        DERIVED,
        Inherits(UNLESS_CONTINUING, _grows),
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
        NEXT_TOKEN_LOSS,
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
    latent: LatentConfig = key(LatentConfig(), "DeepSeek's latent attention", HAS_LATENT)
    delta_net: DeltaNetConfig = key(DeltaNetConfig(), "Qwen3.5's gated delta net", HAS_DELTA_NET)
    relative: RelativeConfig = key(RelativeConfig(), "T5's relative position bias", TWO_STACKS)
    spans: SpansConfig = key(SpansConfig(), "T5's span corruption", TWO_STACKS)
    moe: MoeConfig = key(MoeConfig(), "A mixture of experts in place of each MLP")
    lora: LoraConfig = key(LoraConfig(), "Train low-rank adapters, and freeze the other weights")
    provider: str | None = key(
        None, "Your own function that builds the layers, as file.py:name or module:name", CODE
    )
    block: str | None = key(
        None, "Your own subclass of api.Block, as file.py:name", CODE, SWAPPABLE
    )
    attention: str | None = key(None, "Your own attention class, as file.py:name", CODE, SWAPPABLE)
    mlp: str | None = key(None, "Your own MLP class, as file.py:name", CODE, SWAPPABLE)
    norm: str | None = key(None, "Your own norm class, as file.py:name", CODE, SWAPPABLE)
    loss: str | None = key(
        None,
        "Your own training loss of the logits and the batch, as file.py:name",
        CODE,
        TRAINING,
        NEXT_TOKEN_LOSS,
        OPTIMIZES,
    )
    objective: str | None = key(
        None,
        "For data that isn't tokens: your own function of the last layer's output and the batch, "
        "which gives each sample's loss, as file.py:name",
        CODE,
    )
    transformers: str | None = key(
        None,
        "Set by model.pretrained if no built-in family fits: the model's config.json, from which "
        "transformers builds it",
    )
    options: dict[str, Any] = key({}, "Free keys for your own layers", SWAPPABLE)

    @property
    def own_code(self) -> bool:
        """Whether any of its layers are a user's."""
        return any((self.provider, self.block, self.attention, self.mlp, self.norm))

    @property
    def family(self) -> Family:
        is_users = self.name == FALLBACK and self.provider and self.transformers is None
        return USERS_OWN if is_users else family_named(self.name)

    @property
    def encoder_decoder(self) -> bool:
        return self.family.encoder_decoder

    @property
    def has_latent(self) -> bool:
        """A provider builds what it likes, even if its model has the name of such a family."""
        return self.family.latent and not self.provider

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
        return self.heads if self.has_latent else self.kv_heads or self.heads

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
    def latent_sizes(self) -> LatentSizes:
        """`latent`, with what it leaves to the other sizes."""
        return self.latent.sizes(self.hidden, self.head_width, self.rotary_width)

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
        slides = self.window_pattern[index % len(self.window_pattern)] == "S"
        window = self.window if slides else None
        rope = self.rope.for_layer(index, windowed=window is not None)
        changes: dict[str, Any] = {"index": index, "window": window, "rope": rope}
        if index in self.moe.dense_indices:
            changes["moe"] = self.moe.model_copy(update={"experts": 0})
        return LayerConfig.model_construct(**dict(self) | changes)


class LayerConfig(ModelConfig):
    """One block's keys. It has no `window` if it attends to everything, and no experts if dense."""

    index: int = 0
    parts: Any = Field(None, exclude=True)  # the family's `Parts`, for a `Block`
