"""A job's size: the nodes to ask for, the ranks to start on those it gets, and whether it fits.

Under `parallel.dp=auto`, Slurm chooses the number of nodes at each start, and the supervisor then
tells srun how many ranks to start. For tp=4, pp=2 and a batch of three micro-batches, on nodes of
four GPUs, `launcher.nodes=[1,8]` becomes `--nodes=2-6`:

    nodes    1     2     3     4     5     6     7     8
    dp       -     1     1     2     2     3     3     3
"""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass

from runner.config import keys
from runner.config.batches import largest_dp
from runner.config.launcher import LauncherConfig
from runner.config.memory import GIB, LARGEST_GPU_GIB, gpu_gib, least_bytes
from runner.config.parallel import DP, ParallelConfig
from runner.config.plan import USABLE_MEMORY
from runner.config.replicas import dp_unit, legal_dps, with_dp
from runner.config.request import Request
from runner.config.schema import Config

MOST_RANKS = 1 << 17  # how far to look for a size that fits


def nodes_and_tasks(parallel: ParallelConfig, launcher: LauncherConfig) -> tuple[int, int]:
    """The fewest equal nodes and the tasks on each, with no tp group split if they can hold one."""
    size = parallel.world_size
    room = launcher.tasks_per_node or launcher.gpus_per_node or size
    even = [tasks for tasks in range(1, min(room, size) + 1) if size % tasks == 0]
    tasks = max(even, key=lambda tasks: (tasks % parallel.tp == 0, tasks))
    return size // tasks, tasks


@dataclass(frozen=True)
class ElasticSize:
    """The sizes of a job with `parallel.dp=auto`."""

    config: Config
    tasks: int  # the most ranks on a node
    fewest: int  # nodes
    most: int

    @classmethod
    def of(cls, config: Config) -> "ElasticSize":
        """`launcher.nodes`, without the sizes at either end that the layout has no use for."""
        config, launcher, tp = _on_its_device(config), config.launcher, config.parallel.tp
        smallest = dp_unit(config) * config.parallel.replica_size
        room = launcher.tasks_per_node or launcher.gpus_per_node or smallest
        group = tp if tp <= room else 1  # a tp group stays within a node if it can
        tasks = room - room % group
        needed = -(-smallest // tasks)
        low, high = launcher.node_range or (needed, needed)
        fewest = max(low, needed)
        largest = max(smallest, _ranks_among(config, high * tasks))
        tasks = min(tasks, -(-largest // (fewest * group)) * group)
        return cls(config, tasks, fewest, -(-largest // tasks))

    def ranks_on(self, nodes: int) -> int:
        return _ranks_among(self.config, nodes * self.tasks)

    def dp_on(self, nodes: int) -> int:
        return self.ranks_on(nodes) // self.config.parallel.replica_size

    def srun_options(self, nodes: int) -> list[str]:
        """They fill one node after another, from the one that runs the batch script."""
        ranks = self.ranks_on(nodes)
        return [
            *(f"--ntasks={ranks}", f"--nodes={-(-ranks // self.tasks)}"),
            *("--relative=0", f"--distribution=plane={self.tasks}"),
        ]


def size_problems(request: Request) -> Iterator[str]:
    config, launcher = request.config, request.config.launcher
    if not config.has_auto_dp:
        # A typed dp switches off the range of a preset, or of the run that is resumed.
        is_overruled = request.was_typed(DP) and not request.was_typed("launcher.nodes")
        if launcher.nodes and request.is_singled_out("launcher.nodes") and not is_overruled:
            yield (
                f"{keys.spell('launcher.nodes', launcher.nodes)} has no effect: the nodes follow "
                f"from parallel.dp={config.parallel.dp}. Set parallel.dp=auto, or leave it out"
            )
        else:
            yield from _memory_problems(request)
    elif problems := list(_range_problems(config)):
        yield from problems
    else:
        yield from _memory_problems(request)


def size_warning(request: Request) -> str | None:
    """Why a job that passed `size_problems` will never have the most nodes of `launcher.nodes`."""
    config, nodes = request.config, request.config.launcher.node_range
    if nodes is None or not config.purpose.loads_weights:
        return None
    asked = keys.spell("launcher.nodes", config.launcher.nodes)
    if not config.has_auto_dp:
        return None if request.was_typed(DP) else f"{asked} has no effect without parallel.dp=auto"
    if (size := ElasticSize.of(config)).most == nodes[1]:
        return None
    text = f"{asked} ends at {size.most} node(s), as {size.ranks_on(size.most)} rank(s) are"
    if not config.purpose.reads_data or size.dp_on(size.most) < largest_dp(size.config):
        return f"{text} the most that the layout can use there"
    finer = keys.replace(size.config, {"train.micro_batch": 1})
    key = "smaller train.micro_batch"
    if largest_dp(finer) == largest_dp(size.config):
        key = "larger train.global_batch"
    return f"{text} all that a step has micro-batches for; a {key} would use more"


def _on_its_device(config: Config) -> Config:
    """The micro-batch of `train.exact`, and so the largest dp, depends on the device."""
    on_gpus = config.device == "auto" and config.launcher.asks_for_gpus
    return keys.replace(config, {"device": "cuda"}) if on_gpus else config


def _ranks_among(config: Config, room: int) -> int:
    """The most ranks that a layout has, of up to `room`. An export gains nothing from replicas."""
    legal = legal_dps(config, room)[: None if config.purpose.runs_model else 1]
    return legal[-1] * config.parallel.replica_size if legal else 0


def _range_problems(config: Config) -> Iterator[str]:
    launcher = config.launcher
    if not (launcher.tasks_per_node or launcher.gpus_per_node) and (
        launcher.asks_for_gpus or not launcher.nodes
    ):
        yield (
            "parallel.dp=auto needs to know how many ranks a node holds; set "
            "launcher.gpus_per_node or launcher.tasks_per_node"
        )
    elif nodes := launcher.node_range:
        size, asked = ElasticSize.of(config), keys.spell("launcher.nodes", launcher.nodes)
        if size.fewest > nodes[1]:
            yield (
                f"{asked} is too few: {config.parallel.product} in the smallest layout, and a node "
                f"holds {size.tasks} of those ranks; try launcher.nodes={size.fewest}"
            )
        elif size.most < size.fewest:
            usable = size.ranks_on(size.most)
            limit = "the batch" if config.purpose.reads_data else "the layout"
            yield (
                f"{asked} is too many: with {limit} as it is, task={config.task} has a use for "
                f"only {usable} rank(s); try launcher.nodes={size.most}"
            )


def _memory_problems(request: Request) -> Iterator[str]:
    """Refuse a size, or the low end of a range, at which the model is sure not to fit."""
    config = request.config
    size = ElasticSize.of(config) if config.has_auto_dp else None
    if size:
        config = with_dp(config, size.dp_on(size.fewest))
    tasks = size.tasks if size else nodes_and_tasks(config.parallel, config.launcher)[1]
    memory, whose = _memory_of_a_rank(request, min(tasks, config.parallel.world_size))
    if (needed := least_bytes(config)) <= memory:
        return
    what = "weights, gradients and optimizer state" if config.purpose.optimizes else "weights"
    where = f"on {size.fewest} node(s)" if size else f"at parallel.dp={config.parallel.dp}"
    if (dp := _smallest_fitting_dp(config, memory)) is None:
        fix = (
            "No number of replicas changes that; shard more with optim.zero=true, ddp=fsdp, "
            "parallel.tp or parallel.pp"
        )
    elif size:
        nodes = -(-dp * config.parallel.replica_size // size.tasks)
        high = max(nodes, *config.launcher.node_range or [nodes])
        fix = f"The smallest size that they fit is {nodes} nodes: launcher.nodes=[{nodes},{high}]"
    else:
        fix = f"The smallest size that they fit is parallel.dp={dp}"
    yield (
        f"the model can't fit {where}: its {what} take at least {needed / GIB:,.1f} GiB a rank, "
        f"which may use {memory / GIB:,.1f} GiB of {whose}. {fix}. task=plan counts the "
        "activations too"
    )


def _memory_of_a_rank(request: Request, tasks: int) -> tuple[float, str]:
    """The most bytes that a rank may have, and where that figure comes from."""
    config, launcher = request.config, request.config.launcher
    if not config.purpose.runs_model:
        return float("inf"), ""
    if request.is_singled_out("plan.memory_gib"):
        gib, whose = config.plan.memory_gib, f"plan.memory_gib={config.plan.memory_gib:g}"
    elif config.device == "cpu" and launcher.mem_gb:
        return launcher.mem_gb * GIB / tasks, f"launcher.mem_gb={launcher.mem_gb:g}"
    elif _on_its_device(config).device != "cuda":
        return float("inf"), ""
    elif known := gpu_gib(launcher.gpu_type or ""):
        gib, whose = known, f"launcher.gpu_type={launcher.gpu_type} (or set plan.memory_gib)"
    else:
        gib, whose = LARGEST_GPU_GIB, "the largest known GPU (or set plan.memory_gib)"
    return gib * GIB * (USABLE_MEMORY if config.purpose.optimizes else 1), whose


def _smallest_fitting_dp(config: Config, memory: float) -> int | None:
    legal = legal_dps(_on_its_device(config), MOST_RANKS)
    first = bisect.bisect(legal, False, key=lambda dp: least_bytes(with_dp(config, dp)) <= memory)
    return legal[first] if first < len(legal) else None
