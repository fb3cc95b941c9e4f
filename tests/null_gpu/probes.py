"""Functions that run on the null GPU and report what happened there. `machine.py` calls them.

Each takes a command's overrides. They may run in a Python that has only Lockstep's dependencies,
and their results are plain values and `Calls`.
"""

import dataclasses
import functools
import gc
import pickle
import time
from pathlib import Path

import numpy as np
import torch
from torch._dynamo.utils import counters

from runner.assembly import flops_per_token, get_model
from runner.cli.compose import run_hydra
from runner.cli.points import single_point
from runner.config import batches
from runner.data.choices import Continuation
from runner.data.iterators import DataIterators, Share
from runner.distributed.spans import Stopwatch
from runner.inference.codec import Codec
from runner.inference.completion import Completion
from runner.inference.options import Options
from runner.inference.ranks import with_engine
from runner.job.build import start_model
from runner.job.prepare import prepare_job
from runner.kernels.attention import attend
from runner.pipeline.pipeline import Pipeline
from runner.tools.plan.estimate import estimates
from runner.tools.plan.state import OptimizerUsage
from runner.train.objectives.multiple_choice import log_likelihoods
from runner.train.trainer import Trainer
from tests.null_gpu.recording import recording


def job_of(overrides):
    requests = []
    run_hydra(list(overrides), lambda *point: requests.append(single_point(*point).request))
    return prepare_job(requests[0])


def choices(*commands):
    """For each command: its precision, whether it compiles, and its micro-batch."""
    return [_chosen(job_of(command)) for command in commands]


def choices_on_ranks(command):
    """Those of this rank, once it has joined the others."""
    return job_of(command).run(_chosen)


def _chosen(job, mesh=None):
    return job.config.precision.name, job.config.train.compile, batches.micro_batch(job.config)


def training(*commands, timed_steps=0):
    """For each command, what each rank's second step did, and what the compiler did before it."""
    return [job_of(c).run(functools.partial(_two_steps, timed_steps)) for c in commands]


def _two_steps(timed_steps, job, mesh):
    counters.clear()
    gc.collect()  # an earlier command's model
    config = job.config
    model = get_model(config, mesh, initialize=False)
    model.mesh.numerics.check_optimizer = lambda *_: None  # it compares values
    trainer = Trainer(config, model)
    share = Share(mesh.dp.rank, mesh.dp.size)
    data = DataIterators(config, job.data, trainer.progress, share).train
    stopwatch = Stopwatch(mesh.device)

    def step():
        """Returns the host's seconds for the micro-batches."""
        samples, started = next(data), time.thread_time()
        with stopwatch.running():
            gradients = trainer.backward(samples)
            seconds = time.thread_time() - started
            trainer.update(dataclasses.replace(gradients, labelled=1))  # NCCL gave a count of 0
        stopwatch.reset()
        return seconds

    started = time.perf_counter()
    with recording() as first:
        step()
    first_s = time.perf_counter() - started
    torch.cuda.reset_peak_memory_stats()  # the autotuner has a buffer to flush the L2 cache
    with recording() as second:
        step()
    peak_bytes = torch.cuda.max_memory_allocated()
    (plan,) = estimates([config], job.tokenizer, OptimizerUsage.of(config.optim))
    size = batches.micro_batch(config)
    report = {
        "precision": config.precision.name,
        "compiled": config.train.compile,
        "micro_batch": size,
        "micro_batches": config.train.global_batch // (size * mesh.dp.size),
        "micro_batch_flops": size * config.data.seq_len * flops_per_token(config),
        "first_step": first,
        "first_step_s": first_s,
        "step": second,
        "peak_bytes": peak_bytes,
        "planned_bytes": sum(plan.memory),
        "graph_breaks": list(counters["graph_break"]),
        "graphs": counters["stats"]["unique_graphs"],
        "cache_hits": counters["aot_autograd"]["autograd_cache_hit"],
        "compiled_anew": counters["inductor"]["fxgraph_cache_miss"],
        "host_s": [step() for _ in range(timed_steps)],
    }
    trainer.model.data_parallel.wait_for_weights()
    return mesh.host.all_gather_object(report)


def attention_kernels(*cases):
    """For each (dtype, whether there is a mask, dropout), the kernels of forward and backward."""
    found = []
    for dtype, masked, dropout in cases:
        query = torch.empty(2, 4, 192, 64, dtype=getattr(torch, dtype), device="cuda")
        mask = query.new_empty(2, 1, 192, 192, dtype=torch.bool) if masked else None
        inputs = [x.requires_grad_() for x in (query, query[:, :2].clone(), query[:, :2].clone())]
        with recording() as calls:
            mixed = attend(*inputs, mask, dropout, causal=not masked, scale=0.1)
            mixed.backward(torch.empty_like(mixed))
        found.append(calls.attention_kernels)
    return found


def decoding(overrides, *requests):
    """For each list of (prompt length, `Options`' fields), the calls of one decode step."""

    def third_token(codec, rows, engine):
        prompts = [([1] * length, Options(max_tokens=4, **fields)) for length, fields in rows]
        engine.add(Completion(codec, prompt, options, seed=0) for prompt, options in prompts)
        engine.step()
        with recording() as calls:
            assert len(engine.step()) == len(rows)
        return calls

    def work(job, mesh):
        codec, model = Codec.of(job.config.model, job.tokenizer), start_model(job, mesh)
        steps = (functools.partial(third_token, codec, rows) for rows in requests)
        return [with_engine(s, model, codec, job.config, pack_weights=True) for s in steps]

    return job_of(overrides).run(work)


def choice_scoring(overrides, lengths):
    """The calls for scoring continuations of these `lengths`, which are descending."""

    def work(job, mesh):
        pipeline = Pipeline(start_model(job, mesh))
        continuations = [Continuation(np.ones(length, np.int32), 2) for length in lengths]
        with recording() as calls:
            log_likelihoods(pipeline, continuations, job.config)
        return calls

    return job_of(overrides).run(work)


def main(path):
    """`path` has the probe's name and arguments, and gets its result."""
    name, arguments, options = pickle.loads(Path(path).read_bytes())
    Path(path).write_bytes(pickle.dumps(globals()[name](*arguments, **options)))
