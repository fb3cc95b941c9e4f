"""What can't be done with a model that isn't a decoder of tokens."""

from collections.abc import Iterator

from runner.config.schema import Config
from runner.config.task import task_named


def objective_problems(config: Config) -> Iterator[str]:
    model, data, task = config.model, config.data, task_named(config.task)
    if model.encoder_decoder and config.eval.choices and config.task in ("train", "eval"):
        yield f"eval.choices needs a decoder-only model, but model={model.name} has an encoder"
    if model.objective is None:
        return
    if model.provider is None:
        yield "model.objective needs your own layers in model.provider: built-in ones read tokens"
    if data.provider is None and (task.reads_data or config.task == "plan"):
        yield "model.objective needs your own samples in data.provider: data.path gives tokens"
    for_tokens = {
        f"task={config.task}": task.decodes,
        "model.loss": model.loss,
        "model.z_loss": model.z_loss,
        "data.valid": data.valid,
        "eval.choices": config.eval.choices,
        "generate.during_training": config.generate.during_training,
    }
    for name in (name for name, is_set in for_tokens.items() if is_set):
        yield f"{name} is for models that predict tokens, and so not for one with model.objective"
