"""A request's sampling and stopping parameters."""

from dataclasses import dataclass

from runner.config.generate import GenerateConfig

# A lower temperature is treated as greedy, as dividing the logits by it would overflow.
MIN_TEMPERATURE = 1e-6


@dataclass(frozen=True)
class Options:
    max_tokens: int = 64
    temperature: float = 1.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0  # 0 and 1 keep all
    top_p_decay: float = 1.0  # multiplies `top_p` after each token, down to `top_p_bound`
    top_p_bound: float = 0.0
    stop: tuple[str, ...] = ()
    stop_token: int | None = None
    continues_prompt: bool = True  # else the text is decoded on its own, as a chat's reply is
    newline_after_colon: bool = True
    score_prompt: bool = False
    alternatives: int = 0  # how many of the likeliest tokens to report at each position

    @classmethod
    def of(cls, config: GenerateConfig) -> "Options":
        # A command line has no easy way to hold a real newline.
        stop = tuple(text.replace(r"\n", "\n") for text in config.stop)
        return cls(config.max_tokens, config.temperature, config.top_k, config.top_p, stop=stop)

    @property
    def greedy(self) -> bool:
        return self.top_k == 1 or self.temperature < MIN_TEMPERATURE

    def top_p_after(self, tokens: int) -> float:
        if self.top_p == 0 or self.top_p_decay == 1:
            return self.top_p or 1.0
        return max(self.top_p * self.top_p_decay**tokens, self.top_p_bound if tokens else 0)
