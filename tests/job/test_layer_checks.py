"""A user's layers are the same model on every layout, or else the run ends with the reason."""

import pytest
import torch

from runner import api
from runner.__main__ import main
from runner.errors import InputError
from runner.job.layer_checks import check_tp_split
from tests.support import USER_CODE, assert_same_run, on_ranks, refusal, tiny, tiny_config, train

LAYERS = USER_CODE / "faulty_layers.py"
SHORT = "model.layers=2", "train.steps=3", "optim.lr=0.01"


@pytest.mark.parametrize(
    ("mlp", "said"),
    [("DriftingMlp", "get different gradients"), ("LateDriftingMlp", "have drifted apart")],
)
def test_copies_that_differ_end_the_run_before_one_is_saved(mlp, said, tmp_path, capfd):
    run = *SHORT, f"model.mlp={LAYERS}:{mlp}", "parallel.tp=2", f"run_dir={tmp_path}"
    assert main(tiny(*run)) == 1
    message = capfd.readouterr().err
    assert f"copies of blocks.0.mlp.scale {said}" in message and "partial=True" in message
    assert not list(tmp_path.glob("checkpoints/iter_*"))


def test_chunking_a_ranks_own_features_is_refused_before_the_first_step(tmp_path, capfd):
    run = *SHORT, f"model.mlp={LAYERS}:ChunkingMlp", "parallel.tp=2", f"run_dir={tmp_path}"
    message = refusal(capfd, *tiny(*run))
    assert "blocks.0 gives other results at parallel.tp=2" in message
    assert not any(path.read_text() for path in tmp_path.glob("metrics.jsonl"))


def verdicts(mesh, config, names):
    found = {}
    for name in names:
        mlp = config.model.model_copy(update={"mlp": f"{LAYERS}:{name}"})
        batch = api.Batch({"tokens": torch.zeros(2, 16, dtype=torch.long)})
        try:
            check_tp_split(config.model_copy(update={"model": mlp}), batch, mesh)
        except InputError as error:
            found[name] = str(error)
    return found


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_only_layers_that_the_split_changes_are_refused(sequence_parallel):
    layout = "parallel.tp=2", f"parallel.sequence_parallel={sequence_parallel}"
    config = tiny_config(*SHORT, "model=llama", "model.kv_heads=1", *layout)
    wrong = {"ChunkingMlp", "SoftmaxMlp", "LocalNormMlp"}
    names = sorted({"ScaledMlp", "InterleavedMlp", "NoisyMlp", "ShiftingMlp"} | wrong)
    first, second = on_ranks(verdicts, config, names)
    assert first == second
    assert first.keys() == wrong | ({"ShiftingMlp"} if sequence_parallel else set())
    assert "blocks.0.mlp.norm.weight is [32] at parallel.tp=2 but [64]" in first["LocalNormMlp"]


def test_a_tuple_of_one_tensor_crosses_a_pipeline_cut_as_a_tuple(tmp_path):
    run = "train.steps=2", f"model.provider={LAYERS}:passing_tuples"
    layout = "parallel.pp=2", "parallel.virtual_stages=2"
    assert_same_run(train(tmp_path / "cut", *run, *layout), train(tmp_path / "one", *run))
