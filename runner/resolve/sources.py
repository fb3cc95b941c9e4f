"""A job's source of weights: the one that its keys name, overlaid by LoRA's adapters if any."""

from runner.config.request import Request
from runner.config.schema import Config
from runner.config.task import Purpose
from runner.lora.sources import with_adapter_keys, with_adapters, with_moved_base
from runner.weights.selection import named_source
from runner.weights.source import WeightSource
from runner.weights.sources.lockstep import origin_of


def source_of(config: Config) -> WeightSource | None:
    """Without one, the job starts from initial weights."""
    return with_adapters(named_source(config), config)


def with_one_start(request: Request) -> Request:
    """The request as it is meant, where several keys say where its weights come from."""
    request = with_adapter_keys(request)
    if _takes_the_runs_weights(request):
        request = request.without("model.pretrained")
    return with_moved_base(request)


def _takes_the_runs_weights(request: Request) -> bool:
    """Whether a typed `run_dir` names the weights, and so beats a preset's `model.pretrained`.

    In training the preset's is the run's start, which must match, unless an adapter named that.
    """
    origin = origin_of(named_source(request.config))
    if origin is None or origin.key != "run_dir" or request.was_typed("model.pretrained"):
        return False
    return request.config.purpose is not Purpose.TRAIN or request.was_typed("model.lora.adapter")
