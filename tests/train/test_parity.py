"""Any layout gives the same run."""

import pytest

from tests.support import assert_same_run, train

RUN = ("train.steps=20", "model.dropout=0.1", "train.micro_batch=2", "eval.every=10")


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    return train(tmp_path_factory.mktemp("one"), *RUN)


@pytest.mark.parametrize(
    "layout",
    [
        "parallel.tp=2",
        "parallel.pp=2",
        "parallel.dp=2",
        "parallel.tp=2 parallel.pp=2 train.micro_batch=4",
        "parallel.tp=2 parallel.pp=2 parallel.dp=2 train.micro_batch=3",
        "parallel.pp=3 train.micro_batch=12",
        "train.micro_batch=1",
    ],
)
def test_twenty_steps_with_dropout_match_one_process(layout, one_process, tmp_path):
    assert_same_run(train(tmp_path, *RUN, *layout.split()), one_process)


def test_dropout_and_the_seed_do_change_the_run(one_process, tmp_path):
    for change in ("model.dropout=0", "seed=1"):
        rows = train(tmp_path / change.replace("=", "_"), *RUN, change)
        assert rows[0]["train/grad_norm"] != pytest.approx(
            one_process[0]["train/grad_norm"], rel=1e-3
        )
