"""The nodes that an elastic job asks for, sizes that can't fit, and which node is blamed."""

import pytest
import torch

from runner.__main__ import main
from runner.config import keys
from runner.config.family import family_names
from runner.config.memory import gpu_gib, least_bytes, least_weights
from runner.config.request import Request
from runner.errors import GpuError, InfrastructureError, suspects_of
from runner.launch.init_distributed import choose_device
from runner.launch.slurm.attempt import Attempt, Failure
from runner.launch.slurm.sizes import ElasticSize, size_warning
from runner.models.describe import declared_tensors
from tests.support import refusal, tiny, tiny_config

DRY = ("launcher=slurm", "launcher.dry_run=true")
PRESET = ("data.tokenizer=byte", "data.builtin_text=true", *DRY)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.fast
@pytest.mark.parametrize(
    ("layout", "fewest", "ranks"),
    [
        ("", 1, [4, 8, 12]),  # the batch has 12 samples
        ("parallel.tp=4 parallel.pp=2 train.micro_batch=4", 2, [8, 8, 16, 16, 24]),
        ("parallel.tp=3 train.micro_batch=6", 1, [3, 6]),  # no tp group is split
        ("model.moe.experts=6 parallel.ep=3 ddp=fsdp ddp.shard_size=2", 2, [6, 12]),
        ("train.rampup=[5,7,100]", 1, [4, 5]),
        ("task=export", 1, [1]),
    ],
)
def test_a_range_has_only_the_sizes_that_the_layout_can_use(layout, fewest, ranks):
    nodes = "launcher.nodes=[1,8]", "launcher.gpus_per_node=4"
    size = ElasticSize.of(tiny_config(*nodes, *layout.split()))
    assert size.fewest == fewest
    assert [size.ranks_on(nodes) for nodes in range(size.fewest, size.most + 1)] == ranks


@pytest.mark.fast
@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        ("", None),
        ("train.exact=true train.global_batch=5", "ends at 1 node(s), as 1 rank(s) are all"),
        ("train.micro_batch=6", "a smaller train.micro_batch would use more"),
        ("train.global_batch=4", "a larger train.global_batch would use more"),
        ("parallel.tp=2 parallel.pp=2", "4 rank(s) are the most that the layout can use"),
        ("from_machine=[] parallel.tp=2", "no effect without parallel.dp=auto"),  # as at a resume
    ],
)
def test_nodes_that_a_job_will_never_take_get_a_warning(overrides, warning):
    elastic = "from_machine=[parallel.dp]", "launcher.nodes=[1,3]", "launcher.tasks_per_node=2"
    found = size_warning(Request(tiny_config(*elastic, *overrides.split())))
    assert warning in found if warning else found is None


def test_gpt2_takes_8_to_64_gpus_in_exact_mode(capfd):
    elastic = "launcher.gpus_per_node=8", "parallel.dp=auto", "launcher.nodes=[1,9]"
    assert (
        main(["+exp=gpt2_124m", *PRESET, *elastic, "train.exact=true", "launcher.cpus_per_task=4"])
        == 0
    )
    script, warnings = capfd.readouterr()
    assert "launcher.nodes=[1,9] ends at 8 node(s)" in warnings
    assert all(f"--{option}\n" in script for option in ("nodes=1-8", "mincpus=32"))
    assert "--gpus-per-node=8" in script and "--ntasks" not in script


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("parallel.dp=2 launcher.nodes=[1,2]", "launcher.nodes=[1,2] has no effect"),
        ("launcher.nodes=[2,1]", "1 <= MIN <= MAX"),
        ("launcher.nodes=[1,2] parallel.tp=4 parallel.pp=2", "too few: parallel.tp × pp × dp is"),
        ("launcher.nodes=7 train.micro_batch=3", "only 4 rank(s); try launcher.nodes=4"),
        ("launcher.tasks_per_node=null", "how many ranks a node holds"),
        ("model.hidden=4096 launcher.mem_gb=16", "may use 8.0 GiB of launcher.mem_gb=16"),
        ("model.hidden=4096 plan.memory_gib=10", "may use 9.0 GiB of plan.memory_gib=10"),
    ],
)
def test_a_size_that_could_not_work_is_refused(capfd, overrides, message):
    auto = "parallel.dp=auto", "launcher.tasks_per_node=2"
    assert message in refusal(capfd, *tiny(*DRY, *auto, *overrides.split()))


def test_a_refusal_for_memory_names_the_smallest_size_that_passes(capfd):
    llama = "+exp=llama_8b", *PRESET, "launcher.gpus_per_node=4", "parallel.dp=auto"
    small = *llama, "launcher.gpu_type=a100_40gb"
    assert "launcher.nodes=[2,8]" in refusal(capfd, *small, "launcher.nodes=[1,8]")
    assert main([*small, "launcher.nodes=[2,8]"]) == 0
    assert main([*llama, "launcher.gpu_type=unheard_of"]) == 0
    assert "No number of replicas" in refusal(capfd, *llama, "plan.memory_gib=16")
    gpt3 = "+exp=gpt3_175b", *PRESET, "launcher.gpus_per_node=8", "parallel.tp=1", "parallel.pp=2"
    assert "the largest known GPU" in refusal(capfd, *gpt3)


@pytest.mark.fast
def test_a_gpus_memory_is_the_most_that_its_name_allows():
    names = "A100", "a100-sxm4-40gb", "nvidia_a10g", "l40s", "l4", "gh200", "a4000", "gpu"
    assert [gpu_gib(name) for name in names] == [80, 40, 24, 48, 24, 144, None, None]


@pytest.mark.fast
@pytest.mark.parametrize("family", family_names())
@pytest.mark.parametrize("experts", [0, 4])
def test_the_count_of_weights_is_a_close_lower_bound(family, experts):
    moe = f"model.moe.experts={experts}", "model.moe.dense_layers=1", "model.moe.shared_experts=1"
    config = tiny_config(f"model={family}", "model.hidden=256", *moe)
    actual = sum(tensor.numel() for tensor in declared_tensors(config).values())
    assert 0.98 * actual < sum(least_weights(config.model)) <= actual


@pytest.mark.fast
@pytest.mark.parametrize(
    ("changes", "each"),  # as in docs/layouts.md
    [({}, 18), ({"optim.zero": True}, 6 + 12 / 4), ({"ddp.name": "fsdp"}, 18 / 4)],
)
def test_the_bytes_of_a_weight(changes, each):
    config = keys.replace(tiny_config("precision=bf16", "parallel.dp=4"), changes)
    assert least_bytes(config) == each * sum(least_weights(config.model))


@pytest.mark.fast
def test_only_a_fault_of_hardware_has_suspects():
    errors = [
        GpuError("no GPU"),
        torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered"),
        InfrastructureError("it is waiting for rank 5", [5]),
        torch.AcceleratorError("CUDA error: device-side assert triggered"),
        torch.distributed.DistNetworkError("Connection reset by peer"),
    ]
    assert [suspects_of(error, 2) for error in errors] == [[2], [2], [5], [], []]


@pytest.mark.fast
@pytest.mark.parametrize("has_cuda", [True, False])
def test_a_pytorch_without_cuda_is_not_the_fault_of_a_node(monkeypatch, has_cuda):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: has_cuda)
    config = tiny_config("launcher.name=slurm", "launcher.gpus_per_node=1", "device=cuda")
    with pytest.raises(InfrastructureError, match="finds no GPU") as caught:
        choose_device(config)
    assert suspects_of(caught.value, 0) == [0] * has_cuda


@pytest.mark.fast
@pytest.mark.parametrize(
    ("reported", "silent", "blamed"),
    [
        ([], {}, []),
        ([3], {}, ["n1"]),
        ([3, 0, 4], {}, []),  # the same error on most nodes
        ([], {0: [6, 7], 7: [0]}, ["n3"]),  # the last node is cut off, and misses rank 0
        ([], {7: [0]}, ["n0"]),
        ([], {0: range(2, 8)}, []),
    ],
)
def test_a_witness_is_not_blamed(tmp_path, monkeypatch, reported, silent, blamed):
    attempt = Attempt(tmp_path)
    for rank in range(8):
        monkeypatch.setenv("SLURMD_NODENAME", f"n{rank // 2}")
        attempt.check_in(rank)
    for rank in reported:
        attempt.post_failure(rank, Failure("its GPU failed", rank, True, [rank]))
    for watcher, ranks in silent.items():
        attempt.post_silent(watcher, list(ranks))
    assert attempt.faulty_nodes() == blamed
