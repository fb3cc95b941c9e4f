"""What Inductor and Triton make of our blocks, and what a compiled step asks of the GPU."""

import pytest

from tests.null_gpu.machine import GPT2_124M, LLAMA_1B, NullGpu

pytestmark = pytest.mark.null_gpu

# Each model with its default micro-batch, and the most launches for one. The host takes about
# 20 µs for each, so those are well within half of an H100's time for the micro-batch.
FULL_SIZE = {"gpt2_124m": (GPT2_124M, 32, 1000), "llama_1b": (LLAMA_1B, 4, 750)}
SMALL = "model.layers=2 model.hidden=256 data.seq_len=256 train.global_batch=8 train.compile=true"


@pytest.fixture(scope="module", params=FULL_SIZE)
def model(request):
    return request.param


@pytest.fixture(scope="module")
def trained(model, cuda_python, tmp_path_factory):
    """The null GPU after two steps of `model`, and their report."""
    null_gpu = NullGpu(cuda_python, tmp_path_factory.mktemp(model))
    ((report,),) = null_gpu.probe("training", FULL_SIZE[model][0])
    return null_gpu, report


def odd_matmuls(calls):
    def is_odd(numbers):
        return not numbers["aligned"] or any(numbers[size] % 8 for size in "mnk")

    return [call for call in calls.of("matmul") if is_odd(call.numbers)]


def test_with_nothing_set_a_run_is_compiled_in_bf16(model, trained):
    _, report = trained
    assert (report["precision"], report["compiled"]) == ("bf16", True)
    assert report["micro_batch"] == FULL_SIZE[model][1]
    assert {call.name for call in report["step"].of("matmul")} == {"bf16"}
    assert report["step"].attention_kernels == {"cudnn"}


def test_all_blocks_are_one_graph_and_the_loss_is_two(trained):
    _, report = trained
    assert (report["graph_breaks"], report["graphs"]) == ([], 3)


def test_no_kernel_loads_activations_two_bytes_at_a_time(trained):
    null_gpu, _ = trained
    assert null_gpu.unaligned_buffers() == []
    widths = null_gpu.load_widths()
    large = [name for name, elements in null_gpu.kernel_sizes().items() if elements >= 1 << 20]
    assert len(large) >= 10
    assert [name for name in large if 2 in widths[name] or max(widths[name]) < 8] == []


def test_no_matmul_has_an_odd_dimension(trained):
    assert odd_matmuls(trained[1]["step"]) == []


def test_a_step_has_few_launches_and_one_host_sync(model, trained):
    _, report = trained
    assert len(report["step"].launches) / report["micro_batches"] <= FULL_SIZE[model][2]
    assert len(report["step"].of("sync")) == 1
    assert report["step"].of("plan") == []


def test_a_second_launch_compiles_nothing(model, trained):
    null_gpu, first = trained
    ((second,),) = null_gpu.probe("training", [*FULL_SIZE[model][0], "seed=2"])
    assert first["compiled_anew"] > 0 and first["cache_hits"] == 0
    assert second["compiled_anew"] == 0 and second["cache_hits"] == second["graphs"]


def test_the_plan_is_within_a_tenth_of_the_allocators_peak(trained):
    _, report = trained
    assert report["planned_bytes"] == pytest.approx(report["peak_bytes"], rel=0.1)


@pytest.mark.parametrize(
    ("keys", "kernel"),
    [
        ("model.dropout=0.1 model.attention_dropout=0.1", "flash"),
        ("model=t5 model.layers=1", "efficient"),
        ("model=t5 model.layers=1 model.attention_dropout=0.1", "efficient"),
        ("model=llama model.window=64 data.isolate_documents=true model.moe.experts=8", "flash"),
    ],
)
def test_other_blocks_compile_whole_and_aligned(null_gpu, keys, kernel):
    ((report,),) = null_gpu.probe("training", f"{SMALL} {keys}".split())
    assert report["graph_breaks"] == [] and null_gpu.unaligned_buffers() == []
    assert report["step"].attention_kernels == {kernel}
    assert len(report["step"].of("sync")) == 1
    routers = [call for call in report["step"].of("matmul") if 8 in map(call.numbers.get, "mnk")]
    assert {call.name for call in routers} == ({"fp32"} if "experts" in keys else set())


def test_blocks_compile_whole_and_aligned_across_ranks(null_gpu):
    layout = "parallel.tp=2 parallel.sequence_parallel=true parallel.cp=2 ddp=fsdp model=llama"
    command = f"{SMALL} {layout} train.recompute=selective".split()
    (ranks,) = null_gpu.probe("training", command, variables={"NULL_GPUS": 4})
    assert [rank["graph_breaks"] for rank in ranks] == [[]] * 4
    assert null_gpu.unaligned_buffers() == []


def test_a_vocabulary_stays_padded_in_eager_mode_too(null_gpu):
    base = ["model.vocab_size=50257", "data.seq_len=128", "train.compile=false"]
    # The head keeps the logits' gradient for few tokens, and the weight's for many.
    commands = [[*base, f"train.global_batch={size}"] for size in (1, 64)]
    for (report,) in null_gpu.probe("training", *commands):
        assert odd_matmuls(report["step"]) == []
        assert any(50304 in call.numbers.values() for call in report["step"].of("matmul"))


def test_an_exact_runs_kernels_round_each_operation_as_eager_mode_does(null_gpu):
    """With `.rn`, ptxas may not contract a product and a sum. None flushes denormals to zero."""
    exact = ("train.exact=true", "train.exact_max_tp=2", "model.dropout=0.1", "precision=bf16")
    ((report,),) = null_gpu.probe("training", [*SMALL.split(), *exact])
    assert report["graph_breaks"] == []
    assert null_gpu.float_instructions() == {"add.rn.f32", "mul.rn.f32"}
