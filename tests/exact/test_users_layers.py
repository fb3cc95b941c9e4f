"""Users' own layers under `train.exact` give the same bits on every layout, or are refused."""

import pytest

from tests.support import USER_CODE, refusal, tiny, train

LAYERS = USER_CODE / "guarded_layers.py"
RUN = (
    *("model.layers=2", "model.hidden=36", "model.head_size=10", "data.seq_len=14"),
    *("optim.lr=3e-2", "model.init_std=0.2", "train.steps=2", "train.global_batch=4"),
)
EXACT = (*RUN, "train.exact=true", "train.exact_max_tp=2")


def test_attention_written_with_matmuls_is_right_and_exact(tmp_path):
    plain = (*EXACT, f"model.attention={LAYERS}:PlainAttention")
    rows = train(tmp_path / "one", *plain)
    assert train(tmp_path / "two", *plain, "parallel.tp=2") == rows
    ordinary = train(tmp_path / "ordinary", *RUN, f"model.attention={LAYERS}:FusedAttention")
    for name in ("train/loss", "train/grad_norm"):
        assert rows[0][name] == pytest.approx(ordinary[0][name], rel=1e-5)


def test_a_pipeline_changes_neither_strides_nor_random_numbers(tmp_path):
    run = (*EXACT, f"model.provider={LAYERS}:noisy")
    layout = ("parallel.pp=2", "parallel.dp=2")
    assert train(tmp_path / "four", *run, *layout) == train(tmp_path / "one", *run)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (f"model.attention={LAYERS}:HeadsInTheBatch", "rather than [batch, heads"),
        (f"model.norm={LAYERS}:BatchNorm", "changes its buffer attention_norm."),
        (f"model.mlp={LAYERS}:InnerMlp +model.options.inner=dropout", "api.Dropout is called"),
        (f"model.mlp={LAYERS}:InnerMlp +model.options.inner=softmax", "calls softmax"),
        (f"model.mlp={LAYERS}:InnerMlp +model.options.inner=layer_norm", "calls layer_norm"),
        (f"model.mlp={LAYERS}:InnerMlp +model.options.inner=max", "calls max"),
        (f"model.mlp={LAYERS}:InnerMlp +model.options.inner=setitem", "calls cumsum"),
    ],
)
def test_what_would_depend_on_the_layout_is_refused(settings, words, tmp_path, capfd):
    assert words in refusal(capfd, *tiny(f"run_dir={tmp_path}", *EXACT, *settings.split()))
