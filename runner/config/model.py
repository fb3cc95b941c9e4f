"""The `model.*` keys. The defaults are GPT's; `conf/model/` has the other families'."""

from typing import Any, Literal

from runner.config.section import Count, Fraction, Index, NonNegative, Place, Positive, Section

FAMILIES = ("gpt", "llama", "t5")
CODE_KEYS = ("provider", "attention", "mlp", "norm", "loss")  # each names a user's own code
# These say how a model is trained, and may change while its weights keep their meaning.
TRAINING_KEYS = (
    *("pretrained", "loss", "init_std", "dropout", "attention_dropout"),
    *("moe.balance_weight", "spans.share", "spans.mean_length"),
)


class MoeConfig(Section):
    experts: Index = 0
    top_k: Count = 2
    balance_weight: NonNegative = 0.01


class RopeConfig(Section):
    theta: Positive = 10000
    factor: Positive = 1  # this and the rest are Llama 3's scaling, which 1 turns off
    low_freq_factor: Positive = 1
    high_freq_factor: Positive = 4
    original_positions: Count = 8192


class RelativeConfig(Section):
    buckets: Count = 32
    max_distance: Count = 128


class SpansConfig(Section):
    share: Fraction = 0.15
    mean_length: Positive = 3


class ModelConfig(Section):
    name: str = "gpt"
    pretrained: Place | None = None
    layers: Count = 4
    decoder_layers: Count | None = None
    hidden: Count = 128
    heads: Count = 4
    kv_heads: Count | None = None
    head_size: Count | None = None
    ffn_hidden: Count | None = None
    vocab_size: Count | None = None
    max_positions: Count | None = None
    activation: Literal["gelu", "gelu_tanh", "relu", "silu"] = "gelu"
    gated: bool = False
    bias: bool = True
    tied: bool = True
    norm_eps: Positive = 1e-5
    init_std: Positive = 0.02
    dropout: Fraction = 0.0
    attention_dropout: Fraction = 0.0
    rope: RopeConfig = RopeConfig()
    relative: RelativeConfig = RelativeConfig()
    spans: SpansConfig = SpansConfig()
    moe: MoeConfig = MoeConfig()
    provider: str | None = None
    attention: str | None = None
    mlp: str | None = None
    norm: str | None = None
    loss: str | None = None
    options: dict[str, Any] = {}

    @property
    def own_code(self) -> bool:
        """Whether any of its layers are a user's."""
        return any((self.provider, self.attention, self.mlp, self.norm))

    @property
    def encoder_decoder(self) -> bool:
        return self.name == "t5"

    @property
    def learns_positions(self) -> bool:
        """Whether `max_positions` may be the size of a weight, and so can't be raised later."""
        return self.name not in ("llama", "t5")

    @property
    def decoder_blocks(self) -> int:
        return (self.decoder_layers or self.layers) if self.encoder_decoder else self.layers

    @property
    def blocks(self) -> int:
        """How many layers there are to share out between pipeline stages."""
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
    def vocabulary(self) -> int:
        """`vocab_size`, which is filled in from the tokenizer before a model is built."""
        assert self.vocab_size is not None
        return self.vocab_size

    @property
    def positions(self) -> int:
        """`max_positions`, which is filled in from `data.seq_len` before a model is built."""
        assert self.max_positions is not None
        return self.max_positions

    def architecture(self) -> dict[str, Any]:
        """The keys that give stored weights their meaning, by their dotted names."""
        keys = self.model_dump(mode="json")
        for section in ("rope", "relative", "spans", "moe"):
            keys |= {f"{section}.{key}": value for key, value in keys.pop(section).items()}
        return {f"model.{key}": value for key, value in keys.items() if key not in TRAINING_KEYS}
