"""What the ranks ask of NCCL."""

import pytest

from tests.null_gpu import nccl_order
from tests.null_gpu.machine import NullGpu
from tests.null_gpu.recording import Call, Calls

# No dp here divides the batch, so some replicas take fewer passes, or fill up with one.
SMALL = "model.layers=4 data.seq_len=64 train.global_batch=7 train.micro_batch=1 train.steps=2"
LAYOUTS = [
    "parallel.tp=2 parallel.pp=2 parallel.sequence_parallel=true",
    "parallel.dp=2 parallel.pp=2 parallel.virtual_stages=2 optim.zero=true",
    "parallel.dp=2 parallel.pp=2 ddp=torch model=t5",
    "parallel.dp=2 parallel.pp=2 parallel.virtual_stages=2 ddp=fsdp",
    "parallel.dp=4 ddp=fsdp ddp.shard_size=2 train.recompute=true",
    "parallel.tp=2 parallel.dp=2 ddp=local optim.zero=true optim.name=muon model=llama",
    "parallel.cp=2 parallel.dp=2 ddp=fsdp model=llama data.isolate_documents=true",
]


@pytest.fixture(scope="module")
def reports(cuda_python, tmp_path_factory):
    null_gpu = NullGpu(cuda_python, tmp_path_factory.mktemp("nccl"))
    commands = [f"{SMALL} {layout}".split() for layout in LAYOUTS]
    found = null_gpu.probe("training", *commands, variables={"NULL_GPUS": 4})
    return dict(zip(LAYOUTS, found, strict=True))


@pytest.mark.null_gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_ranks_calls_match_even_if_each_blocks(reports, layout):
    calls = [Calls(rank["first_step"] + rank["step"]) for rank in reports[layout]]
    assert len(calls) == 4 and all(rank.of("nccl") for rank in calls)
    assert nccl_order.problem(calls) is None


@pytest.mark.null_gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_step_has_one_host_sync_on_every_rank(reports, layout):
    assert [len(rank["step"].of("sync")) for rank in reports[layout]] == [1] * 4


@pytest.mark.null_gpu
def test_tensor_parallel_collectives_record_no_timing_events(reports):
    for rank in reports[LAYOUTS[0]]:
        timing = [event for event in rank["step"].of("event") if event.name == "timing"]
        assert 0 < len(timing) < len(rank["step"].of("nccl"))


def log(rank, *lines):
    """Each line is `start`, `end`, or a call's name, communicator, count and peer."""
    template = "nccl {} communicator={} count={} peer={} type=7 size=2 rank=" + str(rank)
    texts = [template.format(*line.split()) if " " in line else f"group {line}" for line in lines]
    return Calls(map(Call.parse, texts))


A, B = "all_reduce 1 8 -1", "all_reduce 2 8 -1"


@pytest.mark.fast
@pytest.mark.parametrize(
    ("first", "second", "problem"),
    [
        ([A, B], [A, B], None),
        ([A, B], [B, A], "stuck"),
        ([A, A], [A], "stuck"),
        ([A], ["all_reduce 1 9 -1"], "differ"),
        ([A], ["all_gather 1 8 -1"], "differ"),
        (["send 1 8 1"], ["receive 1 4 0"], "differ"),
        (["send 1 8 1", "receive 1 8 1"], ["send 1 8 0", "receive 1 8 0"], "stuck"),
        (["start", "send 1 8 1", "receive 1 8 1", "end"], ["send 1 8 0", "receive 1 8 0"], None),
    ],
)
def test_the_replay_finds_deadlocks_and_mismatches(first, second, problem):
    found = nccl_order.problem([log(0, *first), log(1, *second)])
    assert found is None if problem is None else problem in found
