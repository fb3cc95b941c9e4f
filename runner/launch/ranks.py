"""The one way to run work on a layout's ranks, whoever starts their processes."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from runner.config.schema import Config
from runner.errors import InputError
from runner.launch import local
from runner.launch.rank_info import Seat, given_seat

if TYPE_CHECKING:
    from runner.parallel.mesh import Mesh

T = TypeVar("T")


def run_on_ranks(work: Callable[["Mesh"], T], config: Config) -> T:
    """Call `work` on each rank and return rank 0's result, or under torchrun or srun this rank's.

    `work` must be picklable. A layout of one rank runs in the calling process.
    """
    from runner.launch.init_distributed import check_device, take_seat

    seat, size = given_seat(), config.parallel.world_size
    if seat is None and size > 1:
        check_device(config)
        return local.run_processes(work, config)
    with take_seat(seat or Seat(), config) as mesh:
        return work(mesh)


def prepare_to_run(config: Config) -> None:
    """Check the number of processes, and let them start while the caller does its own checks."""
    seat, parallel = given_seat(), config.parallel
    if seat is not None and seat.world_size != parallel.world_size:
        raise InputError(
            f"{seat.world_size} processes were started, but parallel.tp × pp × dp is "
            f"{parallel.tp} × {parallel.pp} × {parallel.dp} = {parallel.world_size}; "
            "make them equal"
        )
    if seat is None and parallel.world_size > 1:
        local.warm_up()


def agreed(name: str, choice: str) -> str:
    """The leader's `choice`, where each of the started processes would make its own."""
    if (seat := given_seat()) is None or seat.world_size == 1:
        return choice
    from runner.launch.rendezvous import leaders_choice

    return leaders_choice(seat, name, choice)


def is_leader() -> bool:
    """Whether this is the one process that speaks to the user and guards the run's folder."""
    seat = given_seat()
    return seat is None or seat.rank == 0
