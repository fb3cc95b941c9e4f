"""Each task that runs a model gives on GPUs what it gives on the CPU."""

import json
import os
import re
import signal
import subprocess
import sys

import httpx
import pytest
import torch

from runner.__main__ import main
from runner.tracking.metrics import read_metrics
from tests.support import saved_tensors, tiny, train

pytestmark = pytest.mark.gpu

FAMILIES = {"gpt": (), "llama": ("model.kv_heads=2",), "t5": ()}
GREEDY = ("generate.temperature=0", "generate.max_tokens=6", "generate.logprobs=true")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for family, keys in FAMILIES.items():
        train(folder / family, f"model={family}", "model.layers=2", *keys)
    return folder


def succeed(machine, *command, gpus=None):
    status, output = machine.run("precision=fp32", *command, "device=cuda", gpus=gpus)
    assert status == 0, output
    return output


def test_eval(machine, runs, tmp_path):
    command = ("task=eval", f"checkpoint.load={runs}/llama")
    assert main([*command, f"eval.out={tmp_path}/cpu"]) == 0
    succeed(machine, *command, f"eval.out={tmp_path}/gpu", "parallel.pp=2")
    cpu, gpu = (json.loads((tmp_path / name).read_text())["loss"] for name in ("cpu", "gpu"))
    assert gpu == pytest.approx(cpu, rel=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_generate(machine, family, runs, tmp_path):
    (tmp_path / "prompts").write_text("def\nthe end of\n")
    command = ("task=generate", f"checkpoint.load={runs}/{family}", *GREEDY)
    command += ("generate.mode=file", f"generate.input={tmp_path}/prompts")
    assert main([*command, f"generate.output={tmp_path}/cpu"]) == 0
    layout = {"gpt": "parallel.pp=2", "llama": "parallel.dp=1", "t5": "parallel.tp=2"}[family]
    succeed(machine, *command, f"generate.output={tmp_path}/gpu", layout)
    cpu, gpu = ((tmp_path / name).read_text().splitlines() for name in ("cpu", "gpu"))
    for ours, expected in zip(map(json.loads, gpu), map(json.loads, cpu), strict=True):
        assert ours["tokens"] == expected["tokens"]
        assert ours["logprobs"] == pytest.approx(expected["logprobs"], rel=1e-4)


@pytest.mark.parametrize("window", [None, 4])
def test_rows_of_several_lengths_decode_in_bf16_as_each_does_alone(machine, window, tmp_path):
    keys = ("model=llama", "model.kv_heads=2", "model.layers=2", "model.init_std=0.1")
    train(tmp_path / "run", *keys, f"model.window={window or 'null'}", "train.stop_at=1")
    (tmp_path / "prompts").write_text("a\nthe end of\ndef\n")
    command = ("task=generate", f"checkpoint.load={tmp_path}/run", "precision=auto", *GREEDY)
    command += ("generate.mode=file", f"generate.input={tmp_path}/prompts")
    for size in (1, 3):
        output = f"generate.output={tmp_path}/{size}"
        assert "precision=bf16" in succeed(machine, *command, output, f"generate.batch_size={size}")
    alone, together = ((tmp_path / name).read_text().splitlines() for name in "13")
    for ours, expected in zip(map(json.loads, together), map(json.loads, alone), strict=True):
        assert ours["tokens"] == expected["tokens"]
        assert ours["logprobs"] == pytest.approx(expected["logprobs"], rel=2**-6)


def test_verify_checks_a_layout_on_one_gpu(machine, tmp_path):
    layout = ("parallel.tp=2", "parallel.pp=2", "parallel.dp=2", "precision=bf16", "ddp=fsdp")
    command = tiny("task=verify", f"run_dir={tmp_path}/run", "model.layers=2", *layout)
    assert "matches one process" in succeed(machine, *command, gpus=1)


def test_export(machine, runs, tmp_path):
    command = ("task=export", f"checkpoint.load={runs}/gpt", "export.format=release")
    assert main([*command, f"export.out={tmp_path}/cpu"]) == 0
    succeed(machine, *command, f"export.out={tmp_path}/gpu", "parallel.tp=2")
    cpu, gpu = (saved_tensors(tmp_path / name / "release") for name in ("cpu", "gpu"))
    torch.testing.assert_close(gpu, cpu, rtol=0, atol=0)


def ask_a_server(run, device):
    command = [sys.executable, "-m", "runner", "task=serve", "serve.port=0", f"device={device}"]
    command += ["precision=fp32"]
    with subprocess.Popen([*command, f"checkpoint.load={run}"], stdout=subprocess.PIPE) as server:
        try:
            lines = (re.search(r"http://[\d.:]+", line.decode()) for line in server.stdout)
            url = next(filter(None, lines))[0]
            question = {"prompts": ["def"], "tokens_to_generate": 6, "top_k": 1}
            return httpx.put(f"{url}/api", json=question, timeout=60).json()["text"]
        finally:
            os.kill(server.pid, signal.SIGTERM)


def test_serve(machine, runs):
    assert machine.call(ask_a_server, runs / "llama", "cuda") == ask_a_server(runs / "llama", "cpu")


def micro_batch_of(job, mesh):
    from runner.config.batches import micro_batch

    return micro_batch(job.config)


def default_micro_batch():
    from runner.config.request import Request
    from runner.job.prepare import prepare_job
    from tests.support import tiny_config

    config = tiny_config("task=verify", "device=auto", "train.global_batch=256")
    return prepare_job(Request(config)).run(micro_batch_of)


def test_every_task_takes_the_micro_batch_of_its_device(machine):
    assert (machine.call(default_micro_batch), default_micro_batch()) == (256, 64)


def test_communication_in_the_backward_pass_is_timed(machine, tmp_path):
    """At tp=2 the backward pass all-reduces as often as the forward pass."""
    machine.train(tmp_path, "parallel.tp=2", "profile.enabled=true", "profile.ranks=[0]")
    events = json.loads((tmp_path / "profile/rank_0.trace.json").read_text())["traceEvents"]
    ours = [event for event in events if event.get("cat") == "user_annotation"]
    assert len({event["tid"] for event in ours if event["name"] == "wait"}) == 1
    assert all(row["perf/communication_s"] > 0 for row in list(read_metrics(tmp_path))[1:])
