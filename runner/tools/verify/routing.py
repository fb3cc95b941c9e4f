"""Distinguishing MoE routing flips caused by rounding from real bugs.

Where two experts nearly tie for a token, rounding picks one, and everything after it differs by
far more than rounding. So the layout under test notes each such flip, and follows the reference
process's choice. Where groups of experts are chosen first, that is a choice of its own: two groups
may nearly tie though their experts don't.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runner.models.describe import named_modules
from runner.nn.batch import Batch
from runner.nn.experts import GroupRouter, Router
from runner.pipeline.model import Model

Chooser = Router | GroupRouter
# A router's name, whether its pass trains, a sample's id, and which of the sample's rows it is.
Place = tuple[str, bool, int, int]
Choices = dict[Place, NDArray[np.int32]]  # [sequence, top_k]
Given = tuple[Tensor, Batch]  # a router's arguments
Routed = tuple[Tensor, Tensor]  # its probabilities, and the experts that it chose


class Flips(NamedTuple):
    tokens: int  # each counts once for each router
    flipped: int
    widest: float  # the most probability by which a flipped token preferred its own choice
    router: str  # where that was


class Follower:
    """Makes a model's routers choose as in `choices`."""

    def __init__(self, model: Model, choices: Choices) -> None:
        self.mesh, self.choices = model.mesh, choices
        self.seen: dict[Place, Flips] = {}  # by place, so that a recomputation adds nothing
        _after_each_router(model, self._follow)

    def flips(self) -> Flips | None:
        """Over all ranks, which call it together. None for a dense model."""
        ranks = self.mesh.host.all_gather_object((self.mesh.cp.rank, self.seen))
        seen = {(cp, place): flips for cp, own in ranks for place, flips in own.items()}.values()
        if not seen:
            return None
        tokens, flipped = sum(f.tokens for f in seen), sum(f.flipped for f in seen)
        return max(seen, key=lambda flips: flips.widest)._replace(tokens=tokens, flipped=flipped)

    def _follow(self, name: str, router: Chooser, args: Given, routed: Routed) -> Routed:
        batch, scores, chosen = args[1], router.scores(routed[0]), routed[1].clone()
        for row, place in enumerate(_places(name, router, batch)):
            if place in self.choices:
                known = torch.from_numpy(self.choices[place]).to(chosen)
                own, indices = chosen[row], batch.indices_of(chosen)
                is_known = (indices < len(known))[:, None]  # a layout may pad its rows further
                given = known[indices.clamp(max=len(known) - 1)].where(is_known, own)
                flipped = (own.sort().values != given.sort().values).any(-1)
                lead = scores[row].gather(1, own) - scores[row].gather(1, given)
                widest = (lead.sum(1) * flipped).nan_to_num().max().item()
                self.seen[place] = Flips(len(own), int(flipped.sum()), widest, name)
                chosen[row] = given
        return routed[0], chosen


def record_choices(model: Model, choices: Choices) -> None:
    """From now on, note in `choices` what the model's routers choose."""

    def record(name: str, router: Chooser, args: Given, routed: Routed) -> None:
        places = _places(name, router, args[1])
        choices.update(zip(places, routed[1].int().cpu().numpy(), strict=False))

    _after_each_router(model, record)


def _places(name: str, router: Chooser, batch: Batch) -> list[Place]:
    """Of each row. Decoding has none: its tokens are followed instead (`rollouts.py`)."""
    ids = [] if batch.cache is not None else batch.fields["sample_ids"].tolist()
    return [
        (name, router.training, sample, row - ids.index(sample)) for row, sample in enumerate(ids)
    ]


def _after_each_router(model: Model, hook: Callable[[str, Chooser, Given, Routed], object]) -> None:
    for name, module in named_modules(model.layers()):
        if isinstance(module, Chooser):
            module.register_forward_hook(functools.partial(hook, name))
