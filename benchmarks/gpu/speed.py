"""The part `speed`: one rank of Lockstep beside the peer, in interleaved rounds, and profiles."""

import contextlib
import statistics
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from benchmarks.gpu import ours, peer
from benchmarks.gpu.workers import Result, Worker, WorkerError
from benchmarks.gpu.workloads import Workload
from benchmarks.runs import in_turns, ratios

OURS, PEER = "lockstep", "transformers"


class Contests:
    """The peers start to compile at once, as they take longest. Nothing is timed until they end."""

    def __init__(
        self,
        workloads: Mapping[str, Workload],
        overrides: Sequence[str],
        rounds: int,
        patience_s: float,
    ) -> None:
        self._workloads, self._overrides = workloads, overrides
        self._rounds, self._patience_s = rounds, patience_s
        self._peers = {
            name: Worker(partial(peer.take_turns, workload), patience_s)
            for name, workload in workloads.items()
        }

    def close(self) -> None:
        for worker in self._peers.values():
            worker.close()

    def results(self) -> Iterator[tuple[str, Result]]:
        """Each result comes again whenever it has grown, so that a failure loses nothing."""
        for name, workload in self._workloads.items():
            work = partial(ours.take_turns, workload, self._overrides)
            with (
                contextlib.closing(Worker(work, self._patience_s)) as our_worker,
                contextlib.closing(self._peers[name]) as their_worker,
            ):
                for result in self._contest({OURS: our_worker, PEER: their_worker}):
                    yield name, result
            del self._peers[name]

    def _contest(self, entrants: Mapping[str, Worker]) -> Iterator[Result]:
        result: Result = {"ok": True, **{name: {} for name in entrants}}

        @contextlib.contextmanager
        def noting_failure(name: str) -> Iterator[None]:
            try:
                yield
            except WorkerError as error:
                result[name] |= error.as_result()
                result["ok"] = False

        def remaining() -> list[str]:
            return [name for name in entrants if "error" not in result[name]]

        def take_turn(name: str) -> Result | None:
            with noting_failure(name):
                return entrants[name].ask("time")
            return None

        with noting_failure(OURS):
            result[OURS] |= entrants[OURS].receive()
        with noting_failure(PEER):
            entrants[PEER].receive()  # it has compiled
            result[PEER] |= entrants[PEER].ask("warm up")
        for worker in self._peers.values():
            if worker is not entrants[PEER]:
                worker.settle()

        rounds = in_turns({name: partial(take_turn, name) for name in remaining()}, self._rounds)
        peak = result[OURS].pop("tokens_per_s_at_peak", None)
        for name in remaining():
            speed = statistics.median(turn["tokens_per_s"] for turn in rounds[name])
            result[name] |= {"tokens_per_s": speed, **({"mfu": speed / peak} if peak else {})}
            result[name]["rounds"] = rounds[name]
        if result["ok"]:
            result["ratios"] = ratios(rounds, "tokens_per_s", OURS, PEER)
        yield result

        for name in remaining():  # last, as the profiler leaves a process slower
            with noting_failure(name):
                result[name]["profile"] = entrants[name].ask("profile")
        yield result
