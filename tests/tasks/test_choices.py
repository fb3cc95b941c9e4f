"""`eval.choices`, against a plain loop over a `transformers` model."""

import csv
import json

import numpy as np
import pyarrow.parquet
import pytest
import tokenizers
import torch
import transformers

from runner import api
from runner.assembly import get_model
from runner.data.choices import read_questions
from runner.pipeline.pipeline import Pipeline
from runner.tokenizers.tokenizer import byte_tokenizer
from runner.train.benchmarks import prepare_benchmarks
from runner.train.objectives.multiple_choice import log_likelihoods
from tests.support import on_ranks, refusal, tiny, tiny_config
from tests.support.corpora import questions, write_records
from tests.support.theirs import save_random

METRICS = ("eval/quiz/accuracy", "eval/quiz/accuracy_norm")


@pytest.fixture(scope="module")
def quiz(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("choices") / "quiz.jsonl", questions())


@torch.no_grad()
def their_scores(model, question):
    context = list(question["context"].rstrip().encode())
    for choice in question["choices"]:
        added = list(f"{question['context']} {choice}".encode())[len(context) :]
        ids = torch.tensor((context or [256]) + added)[-model.config.max_position_embeddings - 1 :]
        scores = model(ids[None, :-1]).logits[0].log_softmax(-1)
        yield scores[torch.arange(len(scores)), ids[1:]][-len(added) :].sum().item()


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_accuracies_equal_those_of_a_plain_loop(kind, tmp_path):
    save_random(kind, tmp_path)
    byte_tokenizer().save(tmp_path)
    model, records = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), questions(60)
    scores = [np.array(list(their_scores(model, question))) for question in records]
    normalized = [s / list(map(len, q["choices"])) for s, q in zip(scores, records, strict=True)]
    best = np.array([[np.argmax(s) for s in each] for each in (scores, normalized)])
    assert (best[0] != best[1]).any()
    command = ["task=eval", f"model.pretrained={tmp_path}", "data.split=[1,0,0]"]
    for name, answers in zip(METRICS, best, strict=True):  # so that every single pick counts
        records = [q | {"answer": int(a)} for q, a in zip(records, answers, strict=True)]
        file, out = write_records(tmp_path / "quiz.jsonl", records), tmp_path / "out.json"
        (row,) = api.run([*command, f"eval.choices.quiz={file}", f"eval.out={out}"]).metrics
        assert row == dict(zip(METRICS, (best == answers).mean(1), strict=True))
        assert json.loads(out.read_text())[name] == 1


def test_a_resume_refuses_changed_questions(tmp_path, capfd):
    records = [{"context": "a", "choices": ["b", "c"], "answer": 0}]
    file = write_records(tmp_path / "quiz.jsonl", records)
    keys = tiny(f"run_dir={tmp_path}/run", f"eval.choices.quiz={file}", "train.steps=2")
    api.run([*keys, "train.stop_at=1"])
    write_records(file, [records[0] | {"answer": 1}])
    assert "the content of eval.choices.quiz is different" in refusal(capfd, *keys)
    write_records(file, records)
    assert METRICS[0] in api.run(keys).metrics[-1]


@pytest.mark.fast
def test_a_text_has_one_begin_token_if_the_tokenizer_adds_it(tmp_path):
    save_random("llama", tmp_path)
    byte_tokenizer().save(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(
        tmp_path, bos_token="<s>", split_special_tokens=False
    )
    theirs.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", theirs.bos_token_id)]
    )
    theirs.save_pretrained(tmp_path)
    texts = {"": ("", " c"), "ab": ("ab", " c"), "ab ": ("ab", "  c"), "<s>ab": ("ab", " c")}
    records = [{"context": context, "choices": ["c", "d"], "answer": 0} for context in texts]
    loaded = api.load(
        tmp_path, [f"eval.choices.quiz={write_records(tmp_path / 'quiz.jsonl', records)}"]
    )
    found = prepare_benchmarks(loaded.config, loaded.tokenizer)[0].choices
    for (row, _), (context, choice) in zip(found.rows, texts.values(), strict=True):
        tokens, scored = found.continuations[row]
        assert tokens.tolist() == [theirs.bos_token_id, *(context + choice).encode()]
        assert scored == len(choice)


def scores_on_rank(mesh, config):
    choices = prepare_benchmarks(config, byte_tokenizer())[0].choices
    return log_likelihoods(Pipeline(get_model(config, mesh)), choices.continuations, config)


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("model=gpt", "parallel.tp=2 parallel.sequence_parallel=true parallel.cp=2"),
        ("model=llama model.moe.experts=3", "parallel.dp=3 parallel.ep=3 ddp=fsdp"),
        ("model=llama", "parallel.tp=2 parallel.pp=2 parallel.virtual_stages=2"),
        ("model=gpt train.exact=true", "parallel.tp=2 parallel.dp=2"),
    ],
)
def test_scores_are_the_same_on_any_layout(model, layout, quiz):
    keys = (*model.split(), "model.init_std=0.3", "model.max_positions=20", "train.micro_batch=4")
    keys += (f"eval.choices={{quiz: {quiz}}}",)
    (expected,) = on_ranks(scores_on_rank, tiny_config(*keys))
    for scores in on_ranks(scores_on_rank, tiny_config(*keys, *layout.split())):
        np.testing.assert_allclose(scores, expected, rtol=0 if "exact" in model else 1e-4)


SMOOTHED = """
import torch.nn.functional as F
from runner import api
from runner.models.families.gpt import gpt

class Smoothed(api.Head):
    def forward(self, x, batch):
        logits = super().forward(x, batch.with_fields(labels=None))
        if batch.labels is None:
            return logits
        return F.cross_entropy(logits.mT, batch.labels, label_smoothing=0.5, reduction="sum")

def smoothed(config, mesh):
    layers = gpt(config, mesh)
    layers["head"].__class__ = Smoothed
    return layers
"""


@pytest.mark.fast
def test_a_head_with_another_loss_is_scored_by_its_logits(quiz, tmp_path):
    (tmp_path / "own.py").write_text(SMOOTHED)
    keys = ("model.layers=1", "model.init_std=0.3", f"eval.choices={{quiz: {quiz}}}")
    own = tiny_config(*keys, f"model.provider={tmp_path}/own.py:smoothed")
    expected = on_ranks(scores_on_rank, tiny_config(*keys))
    np.testing.assert_allclose(on_ranks(scores_on_rank, own), expected, rtol=1e-5)


def test_training_logs_what_eval_finds_and_is_not_disturbed(quiz, tmp_path):
    keys, key = tiny("model.layers=1", "model.dropout=0.1"), f"eval.choices.quiz={quiz}"
    plain = api.run([*keys, f"run_dir={tmp_path}/plain"]).metrics
    rows = api.run([*keys, key, f"run_dir={tmp_path}/run"]).metrics
    assert [row["train/loss"] for row in rows] == [row["train/loss"] for row in plain]
    assert [row["step"] for row in rows if METRICS[0] in row] == [3, 6]
    (found,) = api.run(["task=eval", key, f"checkpoint.load={tmp_path}/run"]).metrics
    assert [found[name] for name in METRICS] == [rows[-1][name] for name in METRICS]


@pytest.mark.fast
def test_every_format_gives_the_same_questions(tmp_path):
    records = questions()
    write_records(
        tmp_path / "a.jsonl", [q | {"answer": str(q["answer"]), "id": 7} for q in records]
    )
    (tmp_path / "a.json").write_text(json.dumps(records, indent=2), "utf-16")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = (question.values() for question in records)
        csv.writer(file, delimiter=";").writerows([["Context", "Choices", "Answer"], *rows])
    for path in tmp_path.iterdir():
        found = [question[:3] for question in read_questions("key", str(path))]
        assert found == [tuple(question.values()) for question in records], path.name


@pytest.mark.fast
def test_a_cell_of_choices_may_hold_line_ends(tmp_path):
    (tmp_path / "a.csv").write_text('context,choices,answer\n"a\nb","[""c\nd"", ""e""]",1\n')
    (question,) = read_questions("key", str(tmp_path / "a.csv"))
    assert question[:3] == ("a\nb", ["c\nd", "e"], 1)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"answer": 2}, "from 0 to 1, and is 2"),
        ({"answer": "B"}, "from 0 to 1, and is 'B'"),
        ({"answer": True}, "from 0 to 1, and is True"),
        ({"answer": "1", "choices": ["1", "2"]}, "both an index and another choice"),
        ({"choices": "a, b"}, "a list of two or more strings"),
        ({"context": None}, "context should be a string"),
        ({"choices": ["a", "b" * 16]}, "choice 1 has 17 tokens"),
        (None, 'needs the fields .* has "question"'),
    ],
)
def test_a_bad_record_is_named_before_training(change, words, tmp_path):
    good = {"context": "c", "choices": ["a", "b"], "answer": 0}
    file = write_records(
        tmp_path / "quiz.jsonl", [good, good | change if change else {"question": "q"}]
    )
    with pytest.raises(api.InputError, match=f"quiz.jsonl, line 2: .*{words}"):
        api.run(tiny(f"run_dir={tmp_path}/run", f"eval.choices.quiz={file}"))
    assert not (tmp_path / "run").exists()


def test_an_encoder_decoder_model_and_a_missing_file_are_refused():
    with pytest.raises(api.InputError, match=r"(?s)decoder-only.*there is no file"):
        api.run(tiny("model=t5", "eval.choices.quiz=missing.jsonl"))
