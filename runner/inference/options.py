"""A request's sampling and stopping parameters: its own, and else the model's."""

from dataclasses import dataclass, replace

from runner.config.generate import DEFAULT_MAX_TOKENS, GenerateConfig
from runner.errors import InputError
from runner.tokenizers.generation_config import DecodingDefaults, GenerationConfig

# A lower temperature is treated as greedy, as dividing the logits by it would overflow.
MIN_TEMPERATURE = 1e-6


@dataclass(frozen=True)
class Options:
    max_tokens: int | None = DEFAULT_MAX_TOKENS  # None runs until the context is full
    temperature: float = 1.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0  # 0 and 1 keep all
    top_p_decay: float = 1.0  # multiplies `top_p` after each token, down to `top_p_bound`
    top_p_bound: float = 0.0
    min_p: float = 0.0  # tokens below this share of the likeliest one's probability are left out
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    banned_sequences: tuple[tuple[int, ...], ...] = ()  # none is ever completed
    banned_first: tuple[int, ...] = ()  # as the first new token
    min_tokens: int = 0  # new tokens before which an end token is banned
    min_length: int = 0  # the same, counting the prompt
    max_length: int | None = None  # as `max_tokens`, counting the prompt
    stop: tuple[str, ...] = ()
    stop_token: int | None = None
    continues_prompt: bool = True  # else the text is decoded on its own, as a chat's reply is
    newline_after_colon: bool = True
    score_prompt: bool = False
    alternatives: int = 0  # how many of the likeliest tokens to report at each position

    @classmethod
    def of(cls, config: GenerateConfig, generation: GenerationConfig | None = None) -> "Options":
        """The `generate.*` keys, with the model's generation config for those that are null."""
        model = model_defaults(config, generation or GenerationConfig())
        options = cls.sampling(model, config.temperature, config.top_k, config.top_p)
        if config.stop:  # a command line has no easy way to hold a real newline
            stop = tuple(text.replace(r"\n", "\n") for text in config.stop)
            options = replace(options, stop=stop)
        if max_tokens := config.max_tokens or model.max_new_tokens:
            return replace(options, max_tokens=max_tokens)
        if model.max_length:
            return replace(options, max_tokens=None, max_length=model.max_length)
        return options

    @classmethod
    def sampling(
        cls,
        model: DecodingDefaults,
        temperature: float | None,
        top_k: int | None,
        top_p: float | None,
    ) -> "Options":
        """The model's settings but for its length, under those of the three that aren't None."""
        if temperature is None:
            stays_greedy = model.do_sample is False and top_k is None and top_p is None
            temperature = 0.0 if stays_greedy else model.temperature
        stop = model.stop_strings
        return cls(
            temperature=temperature,
            top_k=(model.top_k or 0) if top_k is None else top_k,
            top_p=model.top_p if top_p is None else top_p,
            min_p=model.min_p,
            repetition_penalty=model.repetition_penalty,
            no_repeat_ngram_size=model.no_repeat_ngram_size,
            banned_sequences=(*model.bad_words_ids, *((t,) for t in model.suppress_tokens)),
            banned_first=model.begin_suppress_tokens,
            min_tokens=model.min_new_tokens or 0,
            min_length=model.min_length if model.min_new_tokens is None else 0,
            stop=(stop,) if isinstance(stop, str) else stop,
        )

    @property
    def greedy(self) -> bool:
        return self.top_k == 1 or self.temperature < MIN_TEMPERATURE

    def limited_to(self, max_tokens: int | None) -> "Options":
        """With this length in place of any that the model names."""
        return replace(self, max_tokens=max_tokens, max_length=None)

    def max_tokens_after(self, length: int) -> int | None:
        """How many tokens may follow the `length` that the decoder starts with."""
        if self.max_length is None:
            return self.max_tokens
        if length >= self.max_length:
            raise InputError(
                f"the model's generation config has max_length={self.max_length}, which leaves "
                f"no room after a prompt of {length} tokens; set generate.max_tokens"
            )
        return self.max_length - length

    def top_p_after(self, tokens: int) -> float:
        if self.top_p == 0 or self.top_p_decay == 1:
            return self.top_p or 1.0
        return max(self.top_p * self.top_p_decay**tokens, self.top_p_bound if tokens else 0)


def model_defaults(config: GenerateConfig, generation: GenerationConfig) -> DecodingDefaults:
    """Raises an `InputError` if the model asks for a way of decoding that Lockstep lacks."""
    if not config.generation_config:
        return DecodingDefaults()
    fields = dict(generation.fields)
    if isinstance(words := fields.get("bad_words_ids"), list):  # `transformers` spares end tokens
        ends = [[end] for end in generation.end_ids]
        fields["bad_words_ids"] = [word for word in words if word not in ends]
    return DecodingDefaults.of(fields, greedy=config.temperature == 0 or config.top_k == 1)
