"""The mesh, which every layer is built with: where it runs, and how it adds up its results."""

import copy
import functools
from collections.abc import Callable
from typing import Self

from runner.distributed.groups import Group, ProcessGroups
from runner.distributed.numerics import Numerics


class Mesh(ProcessGroups):
    """One rank's process groups, and the `numerics` that a model computes with on them."""

    @functools.cached_property
    def numerics(self) -> Numerics:
        return Numerics(self)

    def with_numerics(self, numerics: Callable[[ProcessGroups], Numerics]) -> Self:
        """A mesh for one model. It shares this one's communicators, and leaves it as it is."""
        mesh = copy.copy(self)
        mesh._take_name()
        vars(mesh).pop("without_tp", None)
        mesh.numerics = numerics(mesh)
        return mesh

    @functools.cached_property
    def without_tp(self) -> Self:
        """The mesh of a layer that each tp rank computes whole, on whatever tokens it has."""
        mesh = copy.copy(self)
        mesh.tp, mesh.sequence_parallel = Group((self.rank,)), False
        mesh._take_name()
        mesh.numerics = self.numerics.unsliced(mesh)
        return mesh
