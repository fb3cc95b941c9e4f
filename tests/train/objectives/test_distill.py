"""`objective=distill`, against a teacher in `transformers` and a plain student in float64."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from runner import api
from runner.__main__ import main
from runner.distributed.buckets import FsdpBucket
from runner.distributed.mesh import Mesh
from runner.job.build import start_trainer
from runner.nn import head, kl
from runner.pipeline import teacher as teachers
from runner.tokenizers.tokenizer import char_tokenizer
from runner.train.data import TrainingData
from tests.support import (
    assemble,
    last_checkpoint,
    metrics,
    on_ranks,
    pieces,
    refusal,
    theirs,
    tiny,
    train,
)
from tests.support.adapters import save_adapter
from tests.support.exports import export
from tests.support.hub import HANG_UP, NAME, NEW, OLD
from tests.support.jobs import job_of
from tests.support.plain_gpt import gpt_logits

DISTILL = "objective.name=distill"
WIDER = {"hidden_size": 48, "num_hidden_layers": 5, "tie_word_embeddings": True}
TEACHERS = {
    "gemma": ("gemma3_text", theirs.MODELS["gemma3"][1] | WIDER),  # tied, with a cap
    "experts": ("mixtral", theirs.MODELS["mixtral"][1] | {"num_hidden_layers": 4}),
    "granite": ("granite", theirs.LLAMA | {"logits_scaling": 0.5}),  # no family is built in
    "phi": ("phi", theirs.LLAMA),  # nor here, and its head's bias keeps it from being fused
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each teacher's folder. They have 361 rows for 257 ids."""
    folder, found = tmp_path_factory.mktemp("teachers"), {}
    for name, (kind, fields) in TEACHERS.items():
        config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(fields)))
        model = transformers.AutoModelForCausalLM.from_config(config)
        found[name] = theirs.save_randomized(model, folder / name)
    return found


def distilling(teacher, *overrides):
    keys = "model.init_std=0.1", "train.global_batch=6", "train.micro_batch=2", "task=train"
    return job_of(*tiny(*keys, DISTILL, f"objective.teacher={teacher}", *overrides))


def steps(mesh, config, jobs):
    """Each job's first step, in which some tokens have no label, and what the teacher held."""
    found = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(head, "CHUNK_LOGITS", {})
        patch.setattr(head, "MIN_CHUNK_TOKENS", 5)
        patch.setattr(kl, "EAGER_LOGITS", {"cpu": 1200})
        patch.setattr(teachers, "MICRO_BATCHES_AHEAD", 1)
        for job in jobs:
            trainer = start_trainer(job, mesh, [data := TrainingData(job.config, job.data)])
            data.start(trainer.progress, mesh)
            samples = next(data.train)
            samples["labels"][samples["tokens"] % 4 == 0] = -100
            step, model = trainer.backward(samples), trainer.model
            buckets = trainer.objective.teacher.pipeline.model.data_parallel.buckets
            found.append(
                SimpleNamespace(
                    weights=pieces(model.shards),
                    gradients=pieces(model.trainable, lambda s, step=step: s.grad * step.unscale),
                    samples={mesh.dp.rank: samples},
                    figures=(step.loss, step.statistics["train/cross_entropy"]),
                    whole=[
                        not isinstance(b, FsdpBucket) or b.weights.untyped_storage().nbytes() > 0
                        for b in buckets
                    ],
                    learns=any(b.gradients is not None for b in buckets),
                )
            )
    return found


def assert_matches(ranks, teacher, cap=None):
    weights, gradients = (
        {name: x.double() for name, x in assemble(vars(r)[kind] for r in ranks).items()}
        for kind in ("weights", "gradients")
    )
    samples = {dp_rank: s for rank in ranks for dp_rank, s in rank.samples.items()}.values()
    tokens, labels = (
        torch.tensor(np.concatenate([s[name] for s in samples])) for name in ("tokens", "labels")
    )
    logits = gpt_logits({k: w.requires_grad_() for k, w in weights.items()}, tokens, heads=4)
    log_q = (cap * (logits / cap).tanh() if cap else logits).log_softmax(-1)[labels >= 0]
    shared = min(log_q.size(1), theirs.VOCABULARY)
    p = teacher(tokens).logits.detach().double()[labels >= 0][:, :shared].softmax(-1)
    loss = F.kl_div(log_q[:, :shared], p, reduction="batchmean")
    expected = loss.item(), F.nll_loss(log_q, labels[labels >= 0]).item()
    assert loss > 0.1 and all(r.figures == pytest.approx(expected, rel=1e-5) for r in ranks)
    loss.backward()
    for name, weight in weights.items():
        torch.testing.assert_close(gradients[name], weight.grad, rtol=1e-4, atol=1e-6, msg=name)


@pytest.mark.parametrize(
    ("layout", "names"),
    [
        ("", "gemma experts granite phi"),
        ("parallel.tp=2 parallel.pp=2", "gemma"),
        (
            "parallel.tp=2 parallel.pp=2 parallel.virtual_stages=2 parallel.sequence_parallel=true",
            "experts",
        ),
        ("parallel.dp=2 ddp.name=fsdp", "gemma granite"),  # with a filler
        ("parallel.cp=2 parallel.dp=2 parallel.ep=2 ddp.name=fsdp train.recompute=true", "experts"),
    ],
)
def test_the_loss_and_the_gradients_match_plain_pytorch(layout, names, saved):
    """The student has fewer rows than its teacher, as many, or more than twice as many."""
    students = (257, None), (361, None), (777, 2.0)
    cases = [(name, *student) for name in names.split() for student in students]
    jobs = [
        distilling(saved[name], f"model.vocab_size={size}", *layout.split())
        if cap is None
        else distilling(
            saved[name], f"model.vocab_size={size}", f"model.logit_cap={cap}", *layout.split()
        )
        for name, size, cap in cases
    ]
    by_rank = on_ranks(steps, jobs[0].config, jobs)
    for (name, _, cap), *ranks in zip(cases, *by_rank, strict=True):
        assert_matches(ranks, theirs.load(saved[name]), cap)
        assert not any(rank.learns for rank in ranks)
        assert "fsdp" not in layout or not any(any(rank.whole) for rank in ranks)


def test_a_teacher_may_be_an_adapter_with_rows_of_its_own(tmp_path):
    base = theirs.save_random("llama", tmp_path / "base")
    options = {"target_modules": ["q_proj"], "trainable_token_indices": [32, 101, 200]}
    model = save_adapter(base, tmp_path / "adapter", **options)
    job = distilling(tmp_path / "adapter")
    assert_matches(steps(Mesh(job.config.parallel), job.config, [job]), model)


def test_neither_logits_nor_the_hidden_states_of_a_step_are_whole(saved, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", {})
    monkeypatch.setattr(head, "MIN_CHUNK_TOKENS", 8)
    job = distilling(saved["gemma"], "train.global_batch=12", "train.micro_batch=4")
    trainer = start_trainer(job, mesh := Mesh(job.config.parallel))
    (data := TrainingData(job.config, job.data)).start(trainer.progress, mesh)
    rows, waiting = {257: set(), 361: set()}, set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.dim() > 1 and result.size(-1) in rows:
                rows[result.size(-1)].add(result.numel() // result.size(-1))
            waiting.add(len(trainer.objective.teacher.waiting))
            return result

    with Watch():
        trainer.backward(next(data.train))
    assert rows[257] - {32} == rows[361] - {48} == {8}  # besides the transposed weights
    assert waiting == {0, 1}


def test_under_train_exact_no_layout_changes_a_bit(saved, tmp_path):
    keys = "objective=distill", f"objective.teacher={saved['gemma']}", "train.exact=true"
    keys += "precision=bf16", "train.steps=2", "model.layers=2", "train.micro_batch=4"
    one = train(tmp_path / "one", *keys)
    split = "parallel.tp=2", "parallel.sequence_parallel=true", "parallel.dp=2", "ddp=fsdp"
    assert train(tmp_path / "split", *keys, *split) == one


def test_a_run_keeps_its_teacher_and_only_its_loss_needs_one(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    teacher = "model=llama", "model.layers=1", "optim.lr=0.01", "checkpoint.keep=null"
    train("teacher", *teacher, "train.stop_at=3")
    keys = "objective=distill", "objective.teacher=teacher", "model.layers=1", "model.hidden=16"
    whole = train("whole", *keys)
    assert whole[-1]["valid/loss"] < whole[2]["valid/loss"]

    train("run", *keys, "train.stop_at=2")
    train("teacher", *teacher)  # which saves a newer checkpoint
    train("run", *keys, "train.stop_at=4")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    resume = "run_dir=../run", "train.stop_at=null"
    other = "objective.teacher=../teacher/checkpoints/iter_0000006"
    assert "isn't the teacher that this run has learned from" in refusal(capfd, *resume, other)
    assert main(resume) == 0
    for name in ("train/loss", "train/cross_entropy"):
        assert [row[name] for row in metrics("../run")] == [row[name] for row in whole]

    def scored(path, *overrides):
        command = ["task=eval", f"checkpoint.load={path}", "eval.batches=1", *overrides]
        return api.run(command).metrics[0]

    scores = scored("../run")
    assert scores.keys() == {"valid/loss", "valid/cross_entropy", "valid/tokens"}
    assert scores["valid/loss"] == pytest.approx(whole[-1]["valid/loss"])

    shutil.rmtree(tmp_path / "teacher")
    assert "objective.teacher=" in refusal(capfd, "task=eval", "checkpoint.load=../run")
    plain = scored("../run", "objective=lm")
    assert plain["valid/loss"] == pytest.approx(scores["valid/cross_entropy"])
    assert main(["task=generate", "checkpoint.load=../run", "generate.prompt=a"]) == 0
    assert api.load("../run").model(torch.ones(1, 3, dtype=torch.int64)).shape == (1, 3, 257)
    for format in ("safetensors", "release"):
        export(format, "checkpoint.load=../run", f"export.format={format}")
        assert scored(format)["valid/loss"] == pytest.approx(plain["valid/loss"])


def test_a_hub_id_is_pinned_to_its_commit(hub, commits, tmp_path):
    keys = "objective=distill", f"objective.teacher={NAME}", f"data.tokenizer={commits[OLD]}"
    train(tmp_path / "run", *keys, "model.layers=1", "train.stop_at=1")
    hub.refs["main"] = NEW
    train(tmp_path / "run", *keys, "model.layers=1", "train.stop_at=2")
    assert f"teacher: {NAME}@{OLD}" in (tmp_path / "run/config.yaml").read_text()


def test_a_submission_downloads_and_checks_the_teacher(hub, commits, tmp_path, monkeypatch, capfd):
    (sbatch := tmp_path / "sbatch").write_text("#!/bin/sh\nexit 1\n")
    sbatch.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    keys = tiny("objective=distill", f"objective.teacher={NAME}", f"run_dir={tmp_path}/run")
    message = refusal(capfd, *keys, "launcher=slurm")
    assert f"objective.teacher={NAME}@{OLD}: the id 0 stands for" in message

    keys.append(f"data.tokenizer={commits[OLD]}")
    assert main([*keys, "launcher=slurm"]) != 0  # as sbatch fails, after the downloads
    hub.failures["*"] = HANG_UP
    assert main([*keys, "launcher=local", "train.stop_at=1"]) == 0


def test_a_teachers_code_runs_only_if_the_student_is_given_it(tmp_path, capfd):
    (file := tmp_path / "own.py").write_text("from runner.api import Block as Own\n")
    code = f"model.block={file}:Own", "model.layers=1", "train.steps=1"
    train(tmp_path / "teacher", *code)
    keys = "objective=distill", f"objective.teacher={tmp_path}/teacher"
    message = refusal(capfd, *tiny(*keys, f"run_dir={tmp_path}/run"))
    assert "objective.teacher=" in message and "never run" in message
    (row,) = train(tmp_path / "run", *keys, *code, "seed=5")
    assert row["train/loss"] > 0


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ("objective.teacher=null", "objective=distill needs objective.teacher"),
        ("objective.teacher=./absent", "objective.teacher=./absent: there is no such folder"),
        ("objective.teacher=.", "objective.teacher=. holds no checkpoint"),
        ("objective.teacher=chars", "objective.teacher=chars: the id 0 stands for"),
        ("data.seq_len=128", "objective.teacher=llama has 64 positions"),
        ("parallel.pp=4", "student's layout: model.layers=2 is too few for parallel.pp=4"),
        ("model=t5", "objective.teacher=llama is a decoder-only model"),
        ("task=plan", "as it counts no teacher"),
        ("model.hidden=4", "of objective.teacher need at least"),
    ],
)
def test_what_cannot_teach_is_refused(overrides, said, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    char_tokenizer("abc").save(
        shutil.copytree(theirs.save_random("llama", tmp_path / "llama"), tmp_path / "chars")
    )
    for memory in ("virtual_memory", "swap_memory"):  # enough for the smallest student alone
        monkeypatch.setattr(psutil, memory, lambda: SimpleNamespace(total=30_000))
    keys = tiny("objective=distill", "objective.teacher=llama", "run_dir=run", overrides)
    assert said in refusal(capfd, *keys)
    assert not (tmp_path / "run/checkpoints").exists()


def test_a_teacher_may_be_an_average_and_its_pruning_is_explained(tmp_path, capfd):
    one, other = tmp_path / "one", tmp_path / "other"
    for seed, run in enumerate((one, other)):
        train(run, "model.layers=1", "train.steps=1", f"seed={seed}", "model.init_std=0.2")
    keys = "model.layers=1", "objective=distill", f"objective.teacher=[{one},{other}]"
    (row,) = train(tmp_path / "same", *keys, f"checkpoint.load=[{one},{other}]", "train.stop_at=1")
    assert row["train/loss"] == pytest.approx(0, abs=1e-6)
    shutil.rmtree(last_checkpoint(one))
    assert "has been moved or pruned" in refusal(capfd, f"run_dir={tmp_path}/same")
