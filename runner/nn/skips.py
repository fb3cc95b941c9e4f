"""Skip connections: named tensors that a layer passes to later ones, on any pipeline stage.

A layer, or a module inside it, holds a `Send` or a `Receive` for each name:

    self.send = Send("early")         self.send(x, batch)
    self.receive = Receive("early")   x = x + self.receive(batch)

So who needs what is known before any pass, and `add_routes` gives each layer its `Route`. A tensor
travels beside the activations from layer to layer, as far as the last one that receives it:

    layer       blocks.0    blocks.1    blocks.2    blocks.3
    holds       Send                    Receive
    leaving     (early,)    (early,)    ()          ()

Its gradient returns the same way, and so is summed in the same order wherever the stages are cut.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from runner.config.request import suggest
from runner.distributed.numerics import Numerics
from runner.errors import InputError
from runner.nn.batch import Batch, Mailbox

T = TypeVar("T")
Skips = tuple[Tensor, ...]


class _SkipEnd(nn.Module):
    __call__: Callable[..., Tensor]

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        # Its place in the layer's `Mailbox`. Unlike names, equal layers have equal slots, and so
        # share a compiled graph.
        self.slot: int | None = None

    def extra_repr(self) -> str:
        return repr(self.name)


class Send(_SkipEnd):
    """Passes a tensor to the later layers that receive `name`. Call it once in each pass.

    `split` says that each tp rank sends its own heads or features, as inside attention.
    """

    def __init__(self, name: str, *, split: bool = False) -> None:
        super().__init__(name)
        self.split = split

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        """Returns `x`. What is sent is a copy, which no later change of `x` reaches."""
        if not isinstance(x, Tensor):
            raise InputError(f"{self!r} takes one tensor, and not a {type(x).__name__}")
        sent = None if batch.mailbox is None else batch.mailbox.sent
        if sent is not None and self.slot is not None:
            if self.slot in sent:
                raise InputError(f"a layer calls {self!r} twice in one pass; use two names")
            sent[self.slot] = x.clone(memory_format=torch.contiguous_format)
        return x


class Receive(_SkipEnd):
    """Gives the tensor of the nearest earlier layer that sends `name`."""

    def forward(self, batch: Batch) -> Tensor:
        if batch.mailbox is None or self.slot is None:
            raise InputError(
                f"{self!r} has nothing to give. Build it in a layer's __init__, keep it as an "
                "attribute, and call it with that layer's batch"
            )
        return batch.mailbox.received[self.slot]


@dataclass(frozen=True)
class Route:
    """The names of the skips at one layer."""

    arriving: tuple[str, ...]  # from the layer before
    received: tuple[str, ...]  # by slot
    sent: tuple[str, ...]  # by slot
    leaving: tuple[str, ...]  # for the layer after
    split: frozenset[str]

    def call(
        self, name: str, layer: Callable[[Batch], T], batch: Batch, skips: Skips, numerics: Numerics
    ) -> tuple[T, Skips]:
        """The result of the `layer` called `name`, and what leaves it, given what arrives."""
        known = dict(zip(self.arriving, skips, strict=True))
        received = [
            numerics.own_arithmetic(_same, known[skip], returns_split=skip in self.split)
            for skip in self.received
        ]
        sent: dict[int, Tensor] = {}
        mailbox = Mailbox(received, sent)
        result = layer(batch.with_mailbox(mailbox))
        mailbox.sent = None
        for slot, skip in enumerate(self.sent):
            if slot not in sent:
                raise InputError(
                    f"the layer {name} didn't call its Send({skip!r}) in this pass, though a later "
                    "layer receives that. Call it in every pass, or give it to another layer"
                )
            if skip not in self.split:
                numerics.require_replicated(sent[slot], f"Send({skip!r}) without split=True")
            known[skip] = sent[slot]
        return result, tuple(known[skip] for skip in self.leaving)


def add_routes(layers: Mapping[str, nn.Module]) -> None:
    """Give a `Route` to each of a model's `layers` that a skip starts at, passes or ends at."""
    ends = {
        name: [module for module in layer.modules() if isinstance(module, _SkipEnd)]
        for name, layer in layers.items()
    }
    _refuse_loose_ends(ends)
    sends = (end for own in ends.values() for end in own if isinstance(end, Send))
    split = frozenset(send.name for send in sends if send.split)
    leaving: tuple[str, ...] = ()
    for name in reversed(list(layers)):
        sent = _number([e for e in ends[name] if isinstance(e, Send) and e.name in leaving])
        received = _number([end for end in ends[name] if isinstance(end, Receive)])
        arriving = tuple(sorted({*leaving}.difference(sent).union(received)))
        if arriving or leaving:
            vars(layers[name])["_skip_route"] = Route(arriving, received, sent, leaving, split)
        leaving = arriving


def route_of(layer: nn.Module) -> Route | None:
    route: Route | None = vars(layer).get("_skip_route")
    return route


def _refuse_loose_ends(ends: Mapping[str, list[_SkipEnd]]) -> None:
    sent: set[str] = set()
    holders: dict[_SkipEnd, str] = {}
    for name, own in ends.items():
        for end in own:
            if holders.setdefault(end, name) != name:
                raise InputError(f"{holders[end]} and {name} share one {end!r}; give each its own")
            if isinstance(end, Receive) and end.name not in sent:
                raise InputError(
                    f"the layer {name} has a {end!r}, but no earlier layer has a "
                    f"Send({end.name!r}){suggest(end.name, sorted(sent))}"
                )
        sent |= {end.name for end in own if isinstance(end, Send)}


def _number(ends: list[Send] | list[Receive]) -> tuple[str, ...]:
    """Give each of `ends` the slot of its name, and return the names by slot."""
    names = tuple(dict.fromkeys(end.name for end in ends))
    for end in ends:
        end.slot = names.index(end.name)
    return names


def _same(x: Tensor) -> Tensor:
    return x
