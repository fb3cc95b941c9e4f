"""A model of `transformers` without memory for its weights, and where things are in it."""

import copy
import functools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, GradientCheckpointingLayer

from runner.config.model import ModelConfig
from runner.errors import InputError
from runner.models.fallback.configs import (
    class_of,
    current_fields,
    one_line,
    their_config,
    without_hub_kernels,
)

EMBEDDING, HEAD = "embedding.tokens.weight", "head.output.weight"  # as in every family


def bare_model(model: ModelConfig) -> Any:
    """Its parameters are on the meta device. Its buffers, such as RoPE's frequencies, are real."""
    config = their_config(json.dumps(current_fields(model)))
    try:
        with torch.device("meta"), without_hub_kernels():
            network = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
                config, dtype=torch.float32, trust_remote_code=False
            )
        # As `from_pretrained` does, let the model fill the buffers that no file holds.
        for module in network.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        for parameter in network.parameters():
            parameter._is_hf_initialized = True
        network.initialize_weights()
    except Exception as error:  # the library raises many kinds
        raise InputError(
            f"transformers can't build its {class_of(config).__name__} ({one_line(error)})"
        ) from error
    return network.eval()


def base_name(network: nn.Module) -> str:
    """Of the child that holds the blocks: `model`, or in older classes `transformer` and such."""
    children = dict(network.named_children())
    return max(children, key=lambda name: len(list(children[name].modules())))


def tables_of(network: Any) -> tuple[nn.Embedding, nn.Linear]:
    """The embedding and the output projection."""
    embedding, projection = network.get_input_embeddings(), network.get_output_embeddings()
    if not isinstance(embedding, nn.Embedding) or not is_linear(projection):
        raise InputError(
            f"transformers' {type(network).__name__} is refused: it doesn't have one "
            "embedding of tokens and one plain linear layer that gives their logits"
        )
    return embedding, projection


def is_linear(module: nn.Module | None) -> bool:
    """A subclass of `nn.Linear` counts if it computes the same, as Falcon's does."""
    if not isinstance(module, nn.Linear) or type(module) is nn.Linear:
        return isinstance(module, nn.Linear)
    if dict(module.named_parameters()).keys() - {"weight", "bias"}:
        return False
    x, weight = torch.arange(-9.0, 9.0, device="cpu").view(2, 3, 3)
    small = copy.copy(module)
    small._parameters = {"weight": nn.Parameter(weight), "bias": None}
    try:
        return torch.equal(small.forward(x), x @ weight.T)
    except (AttributeError, RuntimeError, TypeError):
        return False


def text_part(network: Any) -> nn.Module:
    """What reads text: all of the network, unless it has towers for images or sound."""
    text = network.config.get_text_config()
    parts = (m for m in network.modules() if getattr(m, "config", None) is text)
    part: nn.Module = next(parts, network)
    return part


def blocks_of(network: Any) -> list[nn.Module]:
    """The layers that the class marks for checkpointing or, in an old one, its longest list."""
    marked = set(network._no_split_modules or ())

    def outermost(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if isinstance(child, GradientCheckpointingLayer) or type(child).__name__ in marked:
                yield child
            else:
                yield from outermost(child)

    part = text_part(network)
    if blocks := list(dict.fromkeys(outermost(part))):
        return blocks
    lists = [m for m in part.modules() if isinstance(m, nn.ModuleList)]
    return list(max(lists, key=lambda each: sum(map(torch.numel, each.parameters())), default=()))


def their_names(model: ModelConfig) -> Mapping[str, str]:
    """For each of our tensors' names, that in the class's `state_dict`."""
    return _their_names(model.model_dump_json())


def module_patterns(model: ModelConfig) -> dict[str, str]:
    """The same for the modules in the blocks, in the form of `Architecture.weights`."""

    def pattern(name: str) -> str:
        return re.sub(r"\.\d+\.", ".#.", name.rpartition(".")[0] + ".", count=1)

    return {pattern(ours): pattern(theirs) for ours, theirs in their_names(model).items()}


@functools.lru_cache(maxsize=4)
def _their_names(model_json: str) -> dict[str, str]:
    """Only the two tables are renamed, and what lies beside the base model moves into it."""
    network = bare_model(ModelConfig.model_validate_json(model_json))
    base, tensors = base_name(network), network.state_dict(keep_vars=True)
    names = {n if n.startswith(f"{base}.") else f"{base}.{n}": n for n in tensors}
    paths = {module: path for path, module in reversed(list(network.named_modules()))}
    embedding, projection = (f"{paths[table]}.weight" for table in tables_of(network))
    return names | {EMBEDDING: embedding, HEAD: projection}
