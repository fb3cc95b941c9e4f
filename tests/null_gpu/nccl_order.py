"""Replaying the ranks' NCCL calls as if each one blocked, to find a deadlock or a mismatch.

That is stricter than NCCL, whose calls on different communicators may overtake each other. A run
that relies on that hangs once the GPU can't hold both kernels.
"""

from collections import deque


def problem(calls_by_rank):
    """What keeps the ranks from getting through their `Calls`, or None."""
    queues = [deque(_batches(calls)) for calls in calls_by_rank]
    while any(queues):
        waiting = [(queue[0], call) for queue in queues if queue for call in queue[0]]
        meeting = next(filter(None, (_meeting(call, waiting) for _, call in waiting)), None)
        if meeting is None:
            return f"the ranks are stuck at {[queue[0] if queue else None for queue in queues]}"
        if len({_signature(call) for _, call in meeting}) > 1:
            return f"these calls meet, but differ: {[call for _, call in meeting]}"
        for batch, call in meeting:
            batch.remove(call)
        for queue in queues:
            if queue and not queue[0]:
                queue.popleft()
    return None


def _batches(calls):
    """The calls that start together: those of a group, or one alone."""
    depth, batch = 0, []
    for call in calls.of("nccl", "group"):
        if call.kind == "group":
            depth += 1 if call.name == "start" else -1
        else:
            batch.append(call)
        if batch and not depth:
            yield batch
            batch = []


def _is_p2p(call):
    return call.name in ("send", "receive")


def _channel(call):
    """Calls on one channel meet in the order in which each rank makes them."""
    n = call.numbers
    ends = (n["rank"], n["peer"]) if call.name == "send" else (n["peer"], n["rank"])
    return n["communicator"], ends if _is_p2p(call) else None


def _meeting(call, waiting):
    """Each party's first waiting call on the channel of `call`, if all parties are there."""
    parties = {}
    for batch, other in waiting:
        if _channel(other) == _channel(call):
            party = other.name if _is_p2p(other) else other.numbers["rank"]
            parties.setdefault(party, (batch, other))
    needed = 2 if _is_p2p(call) else call.numbers["size"]
    return list(parties.values()) if len(parties) == needed else None


def _signature(call):
    what = () if _is_p2p(call) else (call.name, call.numbers["peer"])
    return *what, call.numbers["count"], call.numbers["type"]
