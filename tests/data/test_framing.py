"""A model sees a document in training as it sees a prompt in generation."""

import json

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from tokenizers import models, pre_tokenizers, processors, trainers

from runner.__main__ import main
from runner.config.data import DataConfig
from runner.data.indexed import IndexedDataset
from runner.data.preprocessing import documents
from runner.data.preprocessing.corpus import prepare_corpus, prepare_prefix
from tests.support.corpora import json_lines, write


@pytest.fixture
def folder(tmp_path):
    """A tokenizer in SentencePiece's style, which puts <s> and a space before each text."""
    backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    backend.train_from_iterator(["Answer: yes the small cat"], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names)
    tokenizer.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def framed(folder, record, **keys):
    """A record's tokens by name, with those that take no part in the loss in brackets."""
    path = write(folder.parent / "a.jsonl", json_lines([record]))
    (source,) = prepare_corpus(DataConfig(path=str(path), tokenizer=str(folder), **keys)).sources
    dataset, size = IndexedDataset(source.parts[0][0]), source.summary.tokens
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    names = map(backend.id_to_token, dataset.tokens.read(0, size))
    pairs = zip(names, dataset.in_prompt(0, size), strict=True)
    return " ".join(f"[{name}]" if in_prompt else name for name, in_prompt in pairs)


def pair(prompt, completion):
    return {"prompt": prompt, "completion": completion}


@pytest.mark.fast
@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ("the cat", "<s> ▁the ▁cat </s>"),
        ("the cat</s>", "<s> ▁the ▁cat </s>"),
        ("<s> the cat", "<s> ▁the ▁cat </s>"),
        (pair("Answer:", " yes"), "[<s>] [▁Answer:] ▁yes </s>"),
        (pair("Answer:", " yes</s>"), "[<s>] [▁Answer:] ▁yes </s>"),
        (pair("Answer: ", "yes"), "[<s>] [▁Answer:] ▁yes </s>"),
        (pair("the sm", "all cat"), "[<s>] [▁the] ▁small ▁cat </s>"),
        (pair("the", ""), "[<s>] [▁the] </s>"),
    ],
)
def test_a_record_is_tokenized_as_its_joined_text_with_one_begin_and_end(folder, record, expected):
    assert framed(folder, record) == expected


@pytest.mark.fast
def test_a_long_record_has_one_begin_token_and_its_boundary_in_any_chunk(folder, monkeypatch):
    monkeypatch.setattr(documents, "CHUNK_CHARACTERS", 128)
    expected = "[<s>] " + "[▁the] " * 101 + "▁small " + "▁cat " * 100 + "</s>"
    assert framed(folder, pair("the " * 101 + "sm", "all" + " cat" * 100)) == expected


def test_a_prefix_that_was_prepared_without_begin_tokens_says_so(folder, tmp_path, console):
    data = DataConfig(path=str(write(tmp_path / "a.txt", "the")), tokenizer=str(folder), bos=False)
    prepare_prefix(data, tmp_path / "old")
    prepare_corpus(DataConfig(path=str(tmp_path / "old"), tokenizer=str(folder)))
    assert "was prepared with data.bos=false" in console()
    keys = "task=samples", f"data.path={tmp_path}/old", f"data.tokenizer={folder}"
    assert main([*keys, "data.bos=true"]) == 2 and "data.bos has no effect" in console()


def test_isolated_documents_score_as_each_does_alone_in_transformers(folder, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32, "initializer_range": 0.5}
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=len(tokenizer), bos_token_id=1, eos_token_id=2, **sizes)
    ).eval()
    model.save_pretrained(folder)
    texts = ["the small cat", "yes", "Answer: the cat"]
    encoded = [[*tokenizer.encode(text), 2] for text in texts]
    labels = torch.tensor(np.concatenate(encoded)[1:])
    logits = torch.cat([model(torch.tensor([ids])).logits[0] for ids in encoded])[:-1]
    path, out = write(tmp_path / "a.jsonl", json_lines(texts)), tmp_path / "score.json"
    keys = ["task=eval", f"model.pretrained={folder}", f"data.path={path}", "data.split=[0,1,0]"]
    keys += [f"data.seq_len={len(labels)}", "data.isolate_documents=true", "device=cpu"]
    assert main([*keys, f"eval.out={out}"]) == 0
    expected = torch.nn.functional.cross_entropy(logits, labels).item()
    assert json.loads(out.read_text())["loss"] == pytest.approx(expected, rel=1e-5)
