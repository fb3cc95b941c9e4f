"""Rank 0 leads and the others follow, so that only one of them needs to know about prompts."""

import logging
import pickle
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from runner.config.generate import GenerateConfig
from runner.generation.codec import Codec
from runner.generation.engine import Engine, blank_step
from runner.generation.probe import cache_is_faithful
from runner.generation.replica import Replica
from runner.generation.steps import Score, Step
from runner.parallel.mesh import Group
from runner.parallel.model import Model

log = logging.getLogger(__name__)

T = TypeVar("T")

# Followers sleep until the next step, however long a user takes. If rank 0 dies, its connections
# close, and that wakes them.
PATIENCE = timedelta(days=3650)


def with_engine(
    work: Callable[[Engine], T],
    model: Model,
    codec: Codec,
    config: GenerateConfig,
    *,
    pack_weights: bool,
    own_code: bool = False,
) -> T | None:
    """Call `work` on rank 0, with an engine that runs on all. Every rank must call this."""
    mesh = model.mesh
    replica = Replica(model, codec.vocab_size, pack_weights=pack_weights)

    def run(steps: list[Step]) -> list[list[list[Score]]]:
        answers = mesh.host.all_gather_object(replica.run(steps[mesh.dp.rank]))
        return [answer for answer in answers if answer is not None]

    # A first pass warms up, and shows whether a user's own attention takes the cache.
    replica.run(blank_step(0, codec.has_encoder, prefill=True))
    cached = any(mesh.host.all_gather_object(replica.cache.used))
    if cached and own_code:
        cached = cache_is_faithful(lambda step: run([step] * mesh.dp.size)[0], codec, replica.dtype)
        if not cached and mesh.rank == 0:
            log.warning(
                "this model scores tokens otherwise one at a time than all at once, so it decodes "
                "without the cache, which is slower; see Limits in docs/generation.md"
            )
    if mesh.rank > 0:
        while steps := _broadcast([], mesh.host):
            run(steps)
        return None
    result = work(
        Engine(lambda steps: run(_broadcast(steps, mesh.host)), mesh.dp.size, config, cached)
    )
    _broadcast([], mesh.host)
    return result


def _broadcast(steps: list[Step], group: Group) -> list[Step]:
    """Rank 0's `steps`, on every rank."""
    if group.size == 1:
        return steps
    message = bytearray(pickle.dumps(steps))
    size, patiently = torch.tensor([len(message)]), dist.BroadcastOptions()
    patiently.rootRank = 0
    if group.rank > 0:
        patiently.timeout = PATIENCE
    group.process_group.broadcast([size], patiently).wait()
    message = message if group.rank == 0 else bytearray(int(size))
    dist.broadcast(torch.frombuffer(message, dtype=torch.uint8), 0, group.process_group)
    received: list[Step] = pickle.loads(message)
    return received
