"""One module for each `ModelTransform`, which it declares as `TRANSFORM`."""

import functools
import importlib
import pkgutil

from runner.models.describe import ModelTransform


@functools.cache
def all_transforms() -> tuple[ModelTransform, ...]:
    """In the order in which `get_model` applies them."""
    names = (module.name for module in pkgutil.iter_modules(__path__, f"{__name__}."))
    transforms = (importlib.import_module(name).TRANSFORM for name in names)
    return tuple(sorted(transforms, key=lambda transform: transform.order))
