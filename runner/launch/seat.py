"""A process's place among the ranks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Seat:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1  # the ranks that share this machine
    rendezvous: str = "env://"  # where they all meet, as `init_process_group` takes it
