"""What a run chooses on a GPU where the config says `auto`."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.null_gpu.machine import GPT2_124M, LLAMA_1B, NullGpu

pytestmark = pytest.mark.null_gpu


def test_the_first_lines_say_what_was_chosen_and_a_resume_keeps_the_precision(null_gpu):
    command = ["-m", "runner", "run_dir=run", "train.steps=2"]
    output = null_gpu.run(*command, "train.stop_at=1")
    assert "chose precision=bf16, as NVIDIA H100" in output
    assert "chose train.compile=false, as the run is too short" in output
    assert "(cuda, bf16), not compiled, in micro-batches of 24" in output
    saved = yaml.safe_load((null_gpu.folder / "run/config.yaml").read_text())
    assert (saved["precision"]["name"], saved["train"]["compile"]) == ("bf16", False)
    assert "(cpu, bf16)" in null_gpu.run(*command, "device=cpu")


def test_on_an_h100(null_gpu):
    expected = {
        "": ("bf16", True, 32),
        "train.steps=20": ("bf16", False, 32),
        "precision=fp16 train.compile=false train.micro_batch=2": ("fp16", False, 2),
        "train.micro_batch_tokens=4096": ("bf16", True, 4),
        "precision.tf32=true": ("fp32", True, 32),
        "train.deterministic=true": ("bf16", False, 32),
        "train.exact=true": ("bf16", True, 8),
        "model.loss=torch:sum": ("bf16", True, 8),  # which gets all the logits at once
        "device=cpu": ("fp32", False, 1),
    }
    commands = [[*GPT2_124M, *keys.split()] for keys in expected]
    assert null_gpu.probe("choices", *commands) == list(expected.values())


def test_a_gpu_before_ampere_gets_fp32_and_eager_mode(null_gpu):
    t4 = {"NULL_GPU_CAPABILITY": 75, "NULL_GPU_MIB": 15360}
    ((report,),) = null_gpu.probe("training", GPT2_124M, variables=t4)
    assert (report["precision"], report["compiled"]) == ("fp32", False)
    assert report["peak_bytes"] < 0.8 * 15360 * 2**20


def test_a_machine_without_a_c_compiler_trains_in_eager_mode(null_gpu):
    null_gpu.run("-c", "")  # builds the null GPU itself
    assert null_gpu.probe("choices", GPT2_124M, variables={"PATH": ""}) == [("bf16", False, 32)]


def test_ranks_on_unequal_machines_take_rank_0s_choices(cuda_python, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}

    def choices_of(rank, mib):
        (folder := tmp_path / str(rank)).mkdir()
        variables = job | {"RANK": rank, "LOCAL_WORLD_SIZE": 1, "NULL_GPU_MIB": mib}
        command = [*GPT2_124M, "parallel.dp=2"]
        return NullGpu(cuda_python, folder).probe("choices_on_ranks", command, variables=variables)

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(choices_of, (0, 1), (24576, 81559))) == [("bf16", True, 16)] * 2


def test_a_failed_compilation_says_how_to_do_without(null_gpu):
    with pytest.raises(AssertionError, match="compile=false does without") as failure:
        null_gpu.run("-m", "runner", "train.steps=100000", "train.stop_at=1", CC="false")
    assert "Traceback" not in str(failure.value)


@pytest.mark.parametrize(
    ("gib", "commands"),
    [
        (8, [GPT2_124M, [*GPT2_124M, "train.recompute=true"]]),
        (24, [[*GPT2_124M, "model=t5"], [*GPT2_124M, "model.layers=6", "model.moe.experts=16"]]),
        (32, [LLAMA_1B]),
    ],
)
def test_the_default_micro_batch_fits_a_smaller_gpu(null_gpu, gib, commands):
    eager = [[*command, "train.compile=false"] for command in commands]  # which needs the most
    for (report,) in null_gpu.probe("training", *eager, variables={"NULL_GPU_MIB": gib * 1024}):
        assert 0.3 < report["peak_bytes"] / 2**30 / gib < 0.9


def test_a_plan_is_for_bf16(null_gpu):
    assert "parameters, in bf16" in null_gpu.run("-m", "runner", "task=plan")
