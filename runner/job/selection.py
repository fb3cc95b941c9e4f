"""Fitting a job's source of weights to its model."""

from runner.config.schema import Config
from runner.lora.sources import Overlay
from runner.weights.source import WeightSource
from runner.weights.sources.lockstep import origin_of


def source_for_model(source: WeightSource, config: Config) -> WeightSource:
    """A source of all the model's tensors. Weights that don't fit the model are refused."""
    from runner.transforms import all_transforms
    from runner.weights.extended import fitted

    origin = origin_of(source)
    if isinstance(source, Overlay) or (origin and origin.is_continued(config)):
        source.check(config, all_transforms())
        return source
    return fitted(source, config, all_transforms)
