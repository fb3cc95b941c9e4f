"""Refusing a user's layers that would be another model on this layout than in one process."""

from torch import nn

from runner.config.schema import Config
from runner.job.cp_check import check_cp_split
from runner.job.tp_check import check_tp_split
from runner.nn.batch import Batch
from runner.pipeline.model import Model


def check_split_before_first_pass(model: Model, config: Config) -> None:
    """The checks wait for a real micro-batch, since layers may read any of the samples' fields."""

    def check_cp(_: nn.Module, inputs: tuple[object, Batch]) -> None:
        if inputs[1].part is not None:  # decoding doesn't split sequences
            cp_hook.remove()
            check_cp_split(config, inputs[1])

    def check_tp(_: nn.Module, inputs: tuple[object, Batch]) -> None:
        tp_hook.remove()
        check_tp_split(config, inputs[1], model.mesh)

    first_stage = model.stages()[0]
    if config.parallel.cp > 1 and (config.model.own_code or config.model.loss):
        cp_hook = first_stage.register_forward_pre_hook(check_cp)
    if config.parallel.tp > 1 and config.model.own_code:
        tp_hook = first_stage.register_forward_pre_hook(check_tp)
