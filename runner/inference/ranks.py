"""The way in: an engine on rank 0, which broadcasts each forward pass for all ranks to run."""

import logging
import pickle
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from runner.config.schema import Config
from runner.distributed.groups import Group
from runner.inference.codec import Codec
from runner.inference.completion import Completion, completions
from runner.inference.engine import Engine, dummy_row
from runner.inference.options import Options
from runner.inference.replica import Replica, cache_is_correct
from runner.inference.steps import Score, Step
from runner.pipeline.model import Model

log = logging.getLogger(__name__)

T = TypeVar("T")

# The other ranks wait for the next step however long a user takes. If rank 0 dies, its connections
# close, and that wakes them.
NO_TIMEOUT = timedelta(days=3650)


def complete_prompts(
    prompts: Iterable[list[int]], options: Options, model: Model, codec: Codec, config: Config
) -> list[Completion]:
    """On rank 0, each prompt's tokens, scores and text under the model's present weights.

    Every rank must call this. It changes no weight and draws from no shared generator, so training
    can go on. Scores that aren't finite only end their completion.
    """

    def work(engine: Engine) -> list[Completion]:
        engine.add(done := list(completions(codec, prompts, options, config.seed)))
        while engine.load:
            engine.step()
        return done

    return with_engine(work, model, codec, config, pack_weights=False) or []


def with_engine(
    work: Callable[[Engine], T],
    model: Model,
    codec: Codec,
    config: Config,
    *,
    pack_weights: bool,
) -> T | None:
    """Call `work` on rank 0, with an engine that runs on all. Every rank must call this."""
    mesh = model.mesh
    replica = Replica(model, codec, pack_weights=pack_weights)

    def run(steps: list[Step]) -> list[list[list[Score]]]:
        answers = mesh.host.all_gather_object(replica.run(steps[mesh.dp.rank]) if steps else None)
        return [answer for answer in answers if answer is not None]

    def run_everywhere(steps: list[Step]) -> list[list[list[Score]]]:
        _broadcast(steps, mesh.host)
        return run(steps)

    # A first pass warms up, and shows whether a user's own layers use the cache.
    replica.run(Step([dummy_row(codec, prefill=True)], 0, [], positions=2))
    cached = any(mesh.host.all_gather_object(replica.cache.used))
    if cached and config.model.own_code:
        cached = cache_is_correct(lambda step: run([step] * mesh.dp.size)[0], replica, codec)
        if not cached and mesh.rank == 0:
            log.warning(
                "a layer of this model needs the whole sequence, so it decodes without the cache, "
                "which is slower; see Your own layers in docs/generation.md"
            )
    if mesh.rank > 0:
        while (steps := _broadcast(None, mesh.host)) is not None:
            run(steps)
        return None
    result = work(Engine(run_everywhere, mesh.dp.size, config.generate, cached))
    _broadcast(None, mesh.host)
    return result


def _broadcast(steps: list[Step] | None, group: Group) -> list[Step] | None:
    """Rank 0's `steps`, on every rank. An empty list is a ping, and None ends the other ranks."""
    if group.size == 1:
        return steps
    message = bytearray(pickle.dumps(steps))
    size, options = torch.tensor([len(message)]), dist.BroadcastOptions()
    options.rootRank = 0
    if group.rank > 0:
        options.timeout = NO_TIMEOUT
    group.process_group.broadcast([size], options).wait()
    message = message if group.rank == 0 else bytearray(int(size))
    dist.broadcast(torch.frombuffer(message, dtype=torch.uint8), 0, group.process_group)
    received: list[Step] | None = pickle.loads(message)
    return received
