import numpy as np
import pytest

from runner.config.model import SpansConfig
from runner.data.span_corruption import SpanCorruption
from runner.distributed.mesh import Mesh
from runner.models.describe import describe
from runner.pipeline.partition import partition
from runner.tokenizers.tokenizer import byte_tokenizer, load_tokenizer
from tests.support import tiny_config


def corrupted(length, tokenizer, index=0, **spans):
    text = np.random.default_rng(length).integers(2, 256, size=length)
    return text, SpanCorruption([{"tokens": text}] * 2, SpansConfig(**spans), tokenizer, 4)[index]


@pytest.mark.fast
@pytest.mark.parametrize("spans", [{}, {"share": 0.0}, {"share": 0.9, "mean_length": 0.5}])
@pytest.mark.parametrize("length", [4, 5, 16, 64, 513, 4096])
def test_the_labels_fill_the_inputs_gaps_to_give_back_the_text(length, spans):
    text, sample = corrupted(length, byte_tokenizer(), **spans)
    assert len(sample["tokens"]) == length and len(sample["labels"]) % 4 == 0
    *tokens, end = sample["tokens"][sample["attention_mask"]]
    *labels, other_end = sample["labels"][sample["labels"] != -100]
    assert end == other_end == 256
    hidden = {}
    for token in labels:
        hidden.setdefault(token, []) if token > 256 else hidden[max(hidden)].append(token)
    assert list(hidden) == list(range(257, 257 + len(hidden))) and all(hidden.values())
    assert [part for token in tokens for part in hidden.get(token, [token])] == [*text[:-1]]
    if not spans and length == 513:
        assert (sum(map(len, hidden.values())), len(hidden)) == (77, 26)  # 15%, in threes


@pytest.mark.fast
def test_the_spans_are_a_function_of_the_index():
    first, again, other = (corrupted(64, byte_tokenizer(), index)[1] for index in (0, 0, 1))
    assert (first["labels"] == again["labels"]).all()
    assert first["labels"].shape == other["labels"].shape
    assert (first["labels"] != other["labels"]).any()


def test_t5s_own_tokenizer_gives_its_own_sentinels(from_hub):
    labels = corrupted(64, load_tokenizer(from_hub("google-t5/t5-small")))[1]["labels"]
    assert [*labels[labels > 256]] == [32099, 32098, 32097]


@pytest.mark.fast
@pytest.mark.parametrize("split", [1, 2, 3])
def test_split_rank_is_the_first_decoder_stage(split):
    config = tiny_config("model=t5", "parallel.pp=4", f"parallel.split_rank={split}")
    stages = partition(describe(config, Mesh(config.parallel)), config.parallel)
    assert len(stages) == 4
    assert (stages[split - 1][-1], stages[split][0]) == ("encoder.3", "decoder_embedding")
