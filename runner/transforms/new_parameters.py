"""Under LoRA, `model.new_parameters` are no part of the frozen base: they train, and are saved."""

from dataclasses import replace

from torch import nn

from runner.config.schema import Config
from runner.distributed.placement import place, placement_of
from runner.models.describe import Layers, ModelTransform, global_names
from runner.weights.extended import is_named_new


def train_new_parameters(layers: Layers, config: Config) -> None:
    if not (config.model.lora.rank and config.model.new_parameters):
        return
    for tensor, name in global_names(layers).items():
        if isinstance(tensor, nn.Parameter) and is_named_new(name, config):
            place(tensor, replace(placement_of(tensor), frozen_base=False))
            tensor.requires_grad_(tensor.is_floating_point())


TRANSFORM = ModelTransform(train_new_parameters, order=5)  # after LoRA, and before `train.freeze`
