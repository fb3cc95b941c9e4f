"""`train.freeze`: parameters that get no gradient, no optimizer state and no update."""

import fnmatch

from runner.config.request import suggest
from runner.config.schema import Config
from runner.errors import InputError
from runner.models.describe import Layers, ModelTransform, named_tensors


def freeze(layers: Layers, config: Config) -> None:
    if not config.train.freeze:
        return
    tensors = dict(named_tensors(layers))
    for glob in config.train.freeze:
        matches = [path for path in tensors if fnmatch.fnmatchcase(path, glob)]
        if not matches:
            examples = ", ".join(list(tensors)[:4])
            hint = suggest(glob, tensors) or f"; names look like {examples}"
            raise InputError(f"train.freeze: {glob} matches no parameter{hint}")
        for path in matches:
            tensors[path].requires_grad_(False)
    if not any(tensor.requires_grad for tensor in tensors.values()):
        raise InputError("train.freeze matches every parameter, which leaves nothing to train")


TRANSFORM = ModelTransform(freeze, order=10)  # after the transforms that add parameters
