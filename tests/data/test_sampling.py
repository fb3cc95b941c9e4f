import itertools
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.config.timeline import Progress
from runner.data.blending import Blend, sample_numbers, shuffled_index, skip_problems
from runner.data.iterators import DataIterators, Share, prefetched
from runner.data.preprocessing.corpus import prepare_corpus
from runner.data.token_files import Span, Stream
from runner.errors import InputError
from tests.support import tiny_config
from tests.support.corpora import datasets_of, json_lines, write, write_indexed

pytestmark = pytest.mark.fast

SEEDED = settings(derandomize=True, deadline=None, max_examples=60, database=None)
RANGES = st.lists(
    st.builds(lambda start, size: (start, start + size), st.integers(0, 12), st.integers(1, 5)),
    max_size=3,
)


def counting(tmp_path, start, stop):
    """A corpus whose every token says where it is."""
    return write_indexed(tmp_path / f"from_{start}", [[list(range(start, stop))]])


def config_of(*overrides):
    return tiny_config("model.vocab_size=65000", "data.seq_len=4", *overrides)


def first_tokens(dataset, count=None):
    return [int(dataset[i]["tokens"][0]) for i in range(count or len(dataset))]


@SEEDED
@given(st.integers(1, 200), st.integers(0, 2**70), st.integers(0, 10**9))
def test_each_epoch_is_a_permutation(size, seed, epoch):
    order = [shuffled_index(epoch * size + i, size, seed) for i in range(size)]
    assert sorted(order) == list(range(size))


def test_epochs_seeds_and_neighbours_are_unrelated():
    def order(seed, epoch):
        return np.array([shuffled_index(epoch * 2000 + i, 2000, seed) for i in range(2000)])

    first = order(0, 0)
    for other in (order(0, 1), order(1, 0), np.roll(first, 1), np.arange(2000)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.08  # 3.5 standard deviations


def test_the_order_never_changes_as_saved_runs_depend_on_it(tmp_path):
    paths = f"data.path=[{counting(tmp_path, 0, 401)},{counting(tmp_path, 1000, 1401)}]"
    train = datasets_of(config_of(paths, "data.weights=[2,1]", "data.split=[1,0,0]")).train
    assert first_tokens(train, 6) == [236, 1348, 184, 68, 1140, 136]


@SEEDED
@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=8))
def test_a_blend_keeps_its_proportions_at_every_length_without_gap_or_repeat(weights):
    blend, counts = Blend(weights), np.zeros(len(weights))
    for position in range(300):
        assert blend.counts(position) == counts.tolist()
        source, index = blend.locate(position)
        assert index == counts[source]
        counts[source] += 1
        assert np.abs(counts - (position + 1) * np.array(weights) / sum(weights)).max() <= 1.5


@SEEDED
@given(st.lists(st.integers(0, 9), max_size=5), st.tuples(*[st.integers(0, 9)] * 3).filter(any))
def test_a_split_gives_each_token_to_one_part(sizes, shares):
    parts = Stream(Span(file, 0, size) for file, size in enumerate(sizes)).split(shares)
    found = [(file, i) for part in parts for file, *edges in part.spans for i in range(*edges)]
    assert found == [(file, i) for file, size in enumerate(sizes) for i in range(size)]
    for part, share in zip(parts, shares, strict=True):
        assert abs(len(part) - sum(sizes) * share / sum(shares)) <= (share > 0)


@SEEDED
@given(RANGES, RANGES, st.integers(0, 12))
def test_skipping_agrees_with_crossing_out_of_a_list(saved, now, consumed):
    def left(skip):
        return [n for n in range(60) if not any(start <= n < stop for start, stop in skip)]

    assert sample_numbers(range(20), now) == left(now)[:20]
    changed = left(saved)[:consumed] != left(now)[:consumed]
    assert bool(list(skip_problems(saved, now, consumed))) == changed


def test_samples_are_windows_at_a_stride_and_the_split_cuts_the_stream(tmp_path):
    parts = datasets_of(config_of(f"data.path={counting(tmp_path, 0, 100)}", "data.split=[8,1,1]"))
    epochs = np.reshape(first_tokens(parts.train, 38), (2, 19))
    assert (np.sort(epochs) == np.arange(0, 76, 4)).all() and (epochs[0] != epochs[1]).any()
    assert (first_tokens(parts.valid), first_tokens(parts.test)) == ([80, 84], [90, 94])
    assert parts.valid[1]["labels"].tolist() == [85, 86, 87, 88]


def test_each_path_of_a_list_is_split_and_weighs_by_its_size_unless_told(tmp_path):
    keys = [f"data.path=[{counting(tmp_path, 0, 100)},{counting(tmp_path, 1000, 1300)}]"]
    keys += ["data.split=[80,20,0]", "train.steps=100"]
    parts = datasets_of(config_of(*keys))
    assert sorted(first_tokens(parts.train, 79)) == [*range(0, 80, 4), *range(1000, 1236, 4)]
    assert first_tokens(parts.valid) == [*range(80, 100, 4), *range(1240, 1296, 4)]
    blended = datasets_of(config_of(*keys, "data.weights=[3,1]")).train
    assert sum(token < 1000 for token in first_tokens(blended, 400)) == 300


def test_any_ranks_batch_sizes_and_resumes_read_the_same_samples(tmp_path):
    keys = f"data.path={counting(tmp_path, 0, 90)}", "data.skip=[[5,9],[30,31]]"

    def read(consumed, steps, batch, dp):
        config = config_of(*keys, f"train.global_batch={batch}", "train.steps=50")
        corpus, progress = prepare_corpus(config.data), Progress(samples=consumed)
        ranks = [
            DataIterators(config, corpus, progress, Share(rank, dp)).train for rank in range(dp)
        ]
        shares = [next(rank) for _ in range(steps) for rank in ranks]
        return [
            pair for s in shares for pair in zip(s["sample_ids"], s["tokens"][:, 0], strict=True)
        ]

    whole = read(0, 5, 12, 1)
    assert read(0, 2, 6, 3) + read(12, 1, 8, 2) + read(20, 10, 4, 4) == whole
    numbers = [*range(5), *range(9, 30), *range(31, 65)]
    unskipped = first_tokens(datasets_of(config_of(keys[0])).train, 65)
    assert whole == [(number, unskipped[number]) for number in numbers]


def test_only_completions_are_learned_and_documents_are_numbered(tmp_path):
    records = [
        {"prompt": "2+2=", "completion": "4"},
        "plain",
        {"prompt": "p" * 9, "completion": ""},
    ]
    path = write(tmp_path / "a.jsonl", json_lines(records * 3))
    keys = f"data.path={path}", "data.split=[0,1,0]", "data.isolate_documents=true"
    keys += ("data.packing=stream",)
    valid = datasets_of(config_of(*keys, "data.seq_len=5")).valid
    samples = [valid[i] for i in range(len(valid))]
    labels = [{-100: "_", 256: "$"}.get(i) or chr(i) for s in samples for i in s["labels"]]
    assert "".join(labels) == ("____4$plain$_________$" * 3)[1:]
    for sample in samples:
        ends_before = np.cumsum(sample["tokens"] == 256) - (sample["tokens"] == 256)
        assert sample["documents"].tolist() == ends_before.tolist()
        expected = [ends_before[:i].tolist().count(n) for i, n in enumerate(ends_before)]
        assert sample["positions"].tolist() == expected
    assert "positions" not in datasets_of(config_of(*keys, "data.reset_positions=false")).valid[0]
    with pytest.raises(InputError, match="use a decoder"):
        datasets_of(config_of(*keys, "model=t5"))


@pytest.mark.parametrize("key", ["data.path={}", "data.valid.tiny={}"])
def test_a_corpus_shorter_than_one_sample_is_refused(tmp_path, key):
    config = tiny_config(key.format(write(tmp_path / "a.txt", "too short\n")))
    with pytest.raises(InputError, match=r"a\.txt is shorter than one sample: it has 11 tokens"):
        datasets_of(config)


def test_prefetching_runs_one_ahead_and_leaves_no_thread():
    second_made = threading.Event()

    def items():
        yield 0
        second_made.set()
        yield 1
        raise InputError("in its turn")

    ahead = prefetched(items())
    assert next(ahead) == 0 and second_made.wait(60)
    assert next(ahead) == 1
    with pytest.raises(InputError, match="in its turn"):
        next(ahead)
    next(abandoned := prefetched(itertools.count()))
    for thread in (thread for thread in threading.enumerate() if thread.name == "prefetch"):
        thread.join(60)
        assert not thread.is_alive()
    assert next(abandoned) == 1


def test_a_providers_floats_stay_floats(tmp_path):
    code = """
import numpy as np
def floats(config, tokenizer, counts):
    return [{"tokens": np.float32([0.9, -300]), "labels": [0.5, 1e6]}], None, None
"""
    file = write(tmp_path / "floats.py", code)
    sample = datasets_of(config_of(f"data.provider={file}:floats")).train[0]
    assert sample["tokens"].tolist() == pytest.approx([0.9, -300])
    assert sample["labels"].tolist() == [0.5, 1e6] and sample["labels"].dtype == np.float32
