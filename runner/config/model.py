"""The `model.*` keys."""

from typing import Any, Literal

from runner.config.section import Count, Fraction, Index, NonNegative, Positive, Section


class MoeConfig(Section):
    experts: Index = 0
    top_k: Count = 2
    balance_weight: NonNegative = 0.01


class ModelConfig(Section):
    name: str = "gpt"
    provider: str | None = None
    pretrained: str | None = None
    layers: Count = 4
    hidden: Count = 128
    heads: Count = 4
    ffn_hidden: Count | None = None
    vocab_size: Count | None = None
    max_positions: Count | None = None
    activation: Literal["gelu", "gelu_tanh", "relu", "silu"] = "gelu"
    tied: bool = True
    norm_eps: Positive = 1e-5
    init_std: Positive = 0.02
    dropout: Fraction = 0.0
    attention_dropout: Fraction = 0.0
    moe: MoeConfig = MoeConfig()
    options: dict[str, Any] = {}

    @property
    def blocks(self) -> int:
        """How many layers there are to share out between pipeline stages."""
        return self.layers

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
        keys = self.model_dump(
            mode="json", exclude={"pretrained", "init_std", "dropout", "attention_dropout", "moe"}
        )
        keys |= {"moe.experts": self.moe.experts, "moe.top_k": self.moe.top_k}
        return {f"model.{key}": value for key, value in keys.items()}
