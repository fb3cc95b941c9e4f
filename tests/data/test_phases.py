"""What `data.phases` reads, on corpora in which every token is distinct."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.config import keys
from runner.config.timeline import Progress, Timeline
from runner.data.blending import plan_mixtures
from runner.data.iterators import DataIterators, Share
from runner.data.preprocessing.corpus import prepare_corpus
from tests.support import tiny_config
from tests.support.corpora import write_indexed

pytestmark = pytest.mark.fast

SEEDED = settings(derandomize=True, deadline=None, max_examples=80, database=None)


def counting(tmp_path, start, size):
    return write_indexed(tmp_path / f"from_{start}", [[list(range(start, start + size))]])


def config_of(*overrides):
    base = "model.vocab_size=65000", "data.seq_len=4", "data.split=[1,0,0]", "train.global_batch=6"
    return tiny_config(*base, *overrides)


def read(config, steps, progress=None, earlier=()):
    """The batches of `steps` steps, and what a checkpoint after them would hold."""
    corpus, progress = prepare_corpus(config.data), progress or Progress()
    phases = plan_mixtures(config, corpus, progress, earlier)
    data = DataIterators(config, corpus, progress, Share(), phases)
    batches = [batch["tokens"] for batch in itertools.islice(data.train, steps)]
    return batches, Timeline(config).after(progress, steps), phases


def tokens_of(batches):
    return [token for batch in batches for token in batch.flatten().tolist()]


@SEEDED
@given(
    st.sampled_from(["steps", "samples", "tokens"]),
    st.integers(1, 300),
    st.none() | st.integers(1, 90),
    st.dictionaries(st.integers(1, 9), st.tuples(st.integers(1, 9), st.none() | st.integers(1, 9))),
)
def test_the_timeline_agrees_with_counting_step_by_step(unit, length, ramp, changes):
    phases = [
        {"at": tenths / 10, "seq_len": seq_len, "global_batch": batch}
        for tenths, (seq_len, batch) in sorted(changes.items())
    ]
    train = {"train.steps": None, f"train.{unit}": length, "train.rampup": ramp and (2, 2, ramp)}
    timeline = Timeline(keys.replace(config_of(), train | {"data.phases": phases}))
    done, counted, expected = dict.fromkeys(["steps", "samples", "tokens"], 0), Progress(), []
    while done[unit] < length:
        seq_len, batch = 4, min(6, 2 + 2 * (2 * done["samples"] // ramp)) if ramp else 6
        for tenths, change in sorted(changes.items()):
            if 10 * done[unit] >= tenths * length:
                seq_len, batch = change[0], change[1] or batch
        expected.append(range(done["samples"], done["samples"] + batch))
        for name, more in zip(done, (1, batch, batch * seq_len), strict=True):
            done[name] += more
        counted = timeline.after_step(counted, batch)
        assert timeline.after(Progress(), done["steps"]) == counted
        assert (counted.step, counted.samples, counted.nominal_tokens) == tuple(done.values())
    assert timeline.end(Progress()) == counted == timeline.end(timeline.after(Progress(), 1))
    assert list(itertools.islice(timeline.batch_ranges(Progress()), len(expected))) == expected


@pytest.mark.parametrize("lengths", [(4, 8, 2), (8, 4, 8), (4, 6, 12)])
def test_each_epoch_has_each_token_once_whatever_the_lengths(tmp_path, lengths):
    first, second, third = lengths
    config = config_of(
        *(f"data.path={counting(tmp_path, 0, 2401)}", f"data.seq_len={first}"),
        *("train.steps=null", "train.tokens=4800", "train.global_batch=12"),
        f"data.phases=[{{at: 0.2, seq_len: {second}}}, {{at: 0.7, seq_len: {third}}}]",
    )
    batches, *_ = read(config, Timeline(config).last_step(Progress()))
    assert [length for length, _ in itertools.groupby(b.shape[1] for b in batches)] == [*lengths]
    assert all((np.diff(batch) == 1).all() for batch in batches), "a sample is unbroken text"
    epochs = np.reshape(tokens_of(batches)[:4800], (2, 2400))
    assert (np.sort(epochs) == np.arange(2400)).all()
    assert max(abs(np.corrcoef([*epochs, np.arange(2400)])[np.triu_indices(3, 1)])) < 0.3


def test_a_longer_sample_starts_at_most_one_sample_further_on(tmp_path):
    """Of a block that the short samples had begun, the rest is too short for a long sample."""
    config = config_of(
        *(f"data.path={counting(tmp_path, 0, 330)}", "train.global_batch=1", "train.steps=50"),
        "data.phases=[{at: 0.1, seq_len: 16}]",
    )
    tokens = tokens_of(read(config, 5 + 18)[0])
    left_out = sorted(set(range(320)) - set(tokens))
    assert len(set(tokens)) == len(tokens) and left_out == [tokens[19] + n for n in range(1, 13)]


def test_each_source_continues_through_phases_resumes_and_an_extension(tmp_path):
    paths = f"data.path=[{counting(tmp_path, 0, 4001)},{counting(tmp_path, 10000, 2001)}]"
    phases = "data.phases=[{at: 0.3, weights: [0, 1]}, {at: 0.6, seq_len: 8, weights: [1, 1]}]"
    config = config_of(paths, phases, "train.steps=20")
    unbroken, *_ = read(config, 20)
    from_first = [int((batch[:, 0] < 10000).sum()) for batch in unbroken]
    assert from_first == [4] * 6 + [0] * 6 + [3] * 8, "at first, each path weighs by its size"
    for stop in range(1, 20):
        head, *saved = read(config, stop)
        assert tokens_of(head + read(config, 20 - stop, *saved)[0]) == tokens_of(unbroken)

    head, *saved = read(config, 14)
    longer = config_of(paths, phases, "train.steps=40", "train.global_batch=4")
    tail, *_ = read(longer, 26, *saved)
    assert {batch.shape for batch in tail} == {(4, 8)}, "a phase that has begun goes on"
    for source in (0, 1):
        ours, theirs = (
            [token for token in tokens_of(run) if token // 10000 == source]
            for run in (head + tail, unbroken)
        )
        assert ours[: len(theirs)] == theirs and max(Counter(ours).values()) == 1


def test_skipped_samples_move_no_phase(tmp_path):
    base = f"data.path={counting(tmp_path, 0, 999)}", "data.phases=[{at: 0.5, seq_len: 8}]"
    plain, *_ = read(config_of(*base), 6)
    skipping, *_ = read(config_of(*base, "data.skip=[[16,20]]"), 6)
    assert [batch.shape for batch in skipping] == [batch.shape for batch in plain]
    assert tokens_of(skipping)[64:128] == tokens_of(plain)[80:144]
