"""What `api.load` returns: a whole model in this process, its tokenizer, and generation."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, overload

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from runner.config import keys
from runner.config.model import ModelConfig
from runner.config.request import Request, suggest
from runner.config.schema import Config
from runner.distributed.mesh import Mesh
from runner.errors import InputError, first_invalid
from runner.inference.codec import Codec
from runner.inference.completion import Completion
from runner.inference.engine import Engine
from runner.inference.prompter import Prompter, completions_of, prompt_in
from runner.inference.ranks import with_engine
from runner.job.build import start_model
from runner.job.prepare import prepare_job
from runner.nn.batch import Batch
from runner.pipeline.model import Model
from runner.pipeline.objective import Objective
from runner.pipeline.pipeline import Pipeline

GENERATE_KEYS = (
    "max_tokens",
    "temperature",
    "top_k",
    "top_p",
    "stop",
    "batch_size",
    "generation_config",
)

JsonObject = dict[str, Any]  # a message, or what a line of `generate.input` holds
One = str | JsonObject | list[JsonObject]
Several = list[str] | list[list[JsonObject]] | list[One]


class Generated(NamedTuple):
    text: str
    tokens: list[int]  # with the end token or the stop string, if one ended it
    logprobs: list[float]  # of `tokens`, before penalties, temperature, top-k and top-p
    finished: bool  # false if it was cut by its length
    prompt_tokens: list[int]


class Loaded:
    def __init__(self, request: Request) -> None:
        job = prepare_job(request)
        self.config, self.tokenizer = job.config, job.tokenizer
        mesh = Mesh(job.config.parallel, device=job.config.device)
        self._stages = start_model(job, mesh)
        self.model = WholeModel(self._stages, job.config.model)

    @overload
    def generate(self, prompt: One, *, logprobs: Literal[False] = False, **keys: Any) -> str: ...
    @overload
    def generate(self, prompt: One, *, logprobs: Literal[True], **keys: Any) -> Generated: ...
    @overload
    def generate(
        self, prompt: Several, *, logprobs: Literal[False] = False, **keys: Any
    ) -> list[str]: ...
    @overload
    def generate(
        self, prompt: Several, *, logprobs: Literal[True], **keys: Any
    ) -> list[Generated]: ...
    def generate(self, prompt: One | Several, *, logprobs: bool = False, **keys: Any) -> object:
        """The text that follows a prompt, or the reply to a conversation; for several, a list.

        With `logprobs`, each result is a `Generated`. `keys` are `generate.*` or `seed`.
        """
        is_one = isinstance(prompt, str | dict) or _is_conversation(prompt)
        given = [prompt] if is_one else prompt
        if not isinstance(given, Sequence) or not all(
            isinstance(each, str | dict) or _is_conversation(each) for each in given
        ):
            raise InputError(
                f"generate takes a string, a conversation or a list of them, and not {prompt!r}"
            )
        if self.config.model.objective is not None:
            raise InputError("a model with model.objective doesn't predict tokens; call `model`")
        config = _with_generate_keys(self.config, keys)
        codec = Codec.of(config.model, self.tokenizer)
        prompter = Prompter(codec, config.generate)
        records = ({"messages": each} if isinstance(each, list) else each for each in given)
        prompts = [prompter.prompt(prompt_in(record, prompter.can_chat)) for record in records]

        def work(engine: Engine) -> list[Generated]:
            return list(
                map(_generated, engine.complete(completions_of(prompts, codec, config.seed)))
            )

        done = with_engine(work, self._stages, codec, config, pack_weights=False) or []
        results = done if logprobs else [each.text for each in done]
        return results[0] if is_one else results


def _is_conversation(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or "from" in first)


def _generated(completion: Completion) -> Generated:
    return Generated(
        completion.text,
        [score.token for score in completion.scores],
        [score.logprob for score in completion.scores],
        completion.ending == "stop",
        completion.prompt,
    )


class WholeModel(nn.Module):
    """All layers as one module, whose parameters have the names that checkpoints give them."""

    def __init__(self, model: Model, config: ModelConfig) -> None:
        super().__init__()
        self._pipeline, self._config, self._device = Pipeline(model), config, model.mesh.device
        for path, layer in model.layers().items():
            *parents, name = path.split(".")
            owner: nn.Module = self
            for parent in parents:
                if parent not in dict(owner.named_children()):
                    owner.add_module(parent, nn.ModuleDict())
                owner = owner.get_submodule(parent)
            owner.add_module(name, layer)
        for module in (self, *model):
            module.eval()

    @torch.no_grad()
    def forward(self, inputs: Any, **fields: Any) -> Tensor:
        """The last layer's output: for token ids [batch, sequence], their logits in fp32.

        `fields` are a sample's further arrays.
        """
        x = torch.as_tensor(inputs, device=self._device)
        tensors = {name: torch.as_tensor(v, device=self._device) for name, v in fields.items()}
        if self._config.objective is None:
            _check_tokens(x, self._config)
            tensors["tokens"] = x.long()
        else:
            tensors["inputs"] = x
        return self._pipeline.run([Batch(tensors)], Objective()).results[0].float()


def _check_tokens(ids: Tensor, config: ModelConfig) -> None:
    if ids.dim() != 2 or ids.is_floating_point() or not ids.numel():
        raise InputError(
            f"the model takes token ids of shape [batch, sequence], and not {ids.dtype} of shape "
            f"{list(ids.shape)}"
        )
    if ids.size(1) > config.positions:
        raise InputError(
            f"a sequence of {ids.size(1)} tokens is longer than "
            f"model.max_positions={config.positions}"
        )
    if int(ids.min()) < 0 or int(ids.max()) >= config.vocabulary:
        raise InputError(f"the model's token ids go from 0 to {config.vocabulary - 1}")


def _with_generate_keys(config: Config, given: Mapping[str, Any]) -> Config:
    known = (*GENERATE_KEYS, "seed")
    for name in (name for name in given if name not in known):
        hint = suggest(name, known) or f"; it takes {', '.join(known)}"
        raise InputError(f"{name} is not a key of generate{hint}")
    changes = {name if name == "seed" else f"generate.{name}": v for name, v in given.items()}
    if isinstance(given.get("stop"), str):
        changes["generate.stop"] = [given["stop"]]
    try:
        return keys.replace(config, changes)
    except ValidationError as error:
        name, value, reason = first_invalid(error)
        raise InputError(f"{name}={value!r}: {reason}") from error
