"""`eval.generate`, against `transformers`' greedy `generate` and a comparison of strings."""

import json
import shutil

import pytest
import torch
import transformers

from runner import api
from runner.assembly import get_model
from runner.pipeline.pipeline import Pipeline
from runner.tokenizers.tokenizer import byte_tokenizer
from runner.train.benchmarks import prepare_benchmarks
from tests.support import on_ranks, refusal, theirs, tiny, tiny_config
from tests.support.chats import save_tokenizer, their_ids, turns
from tests.support.corpora import write_records

pytestmark = pytest.mark.usefixtures("cache")

METRIC = "eval/quiz/exact_match"
TEXTS = ["a", "the small cat", "is it red", "12+7=", "the cat is red", "sleeps"]


def evaluate(tmp_path, records, *keys):
    """The metric, and what was generated."""
    file, out = write_records(tmp_path / "quiz.jsonl", records), tmp_path / "out.json"
    keys += ("launcher.threads=1",)
    (row,) = api.run(["task=eval", f"eval.generate.quiz={file}", f"eval.out={out}", *keys]).metrics
    result = json.loads(out.read_text())
    assert result[METRIC] == row[METRIC]
    return row[METRIC], result["generated"]["quiz"]


def their_text(model, tokenizer, ids, **options):
    beyond = list(range(len(tokenizer), model.config.vocab_size)) or None
    options |= {"do_sample": False, "max_new_tokens": 6, "suppress_tokens": beyond}
    ends = [tokenizer.eos_token_id, model.config.eos_token_id]
    output = model.generate(torch.tensor([ids]), eos_token_id=ends, **options)[0].tolist()
    new = output[1:] if model.config.is_encoder_decoder else output[len(ids) :]
    return tokenizer.decode(new[:-1] if new[-1] in ends else new)


def test_the_score_is_that_of_greedy_generate_whatever_the_model_asks_for(chat_model, tmp_path):
    folder = shutil.copytree(chat_model, tmp_path / "model")
    sampling = {"do_sample": True, "temperature": 5.0, "typical_p": 0.5, "max_length": 3}
    (folder / "generation_config.json").write_text(json.dumps(sampling))
    model, tokenizer = theirs.load(chat_model), transformers.AutoTokenizer.from_pretrained(folder)
    records = [{"prompt": text} for text in TEXTS] + [{"messages": turns(text)} for text in TEXTS]
    ids = [tokenizer.encode(text) for text in TEXTS]
    ids += [their_ids(tokenizer, turns(text), add_generation_prompt=True) for text in TEXTS]
    texts = [their_text(model, tokenizer, i) for i in ids]
    answers = [text + "!" * (number % 3 == 0) for number, text in enumerate(texts)]
    records = [record | {"answer": answer} for record, answer in zip(records, answers, strict=True)]
    keys = f"model.pretrained={folder}", "generate.max_tokens=6", "generate.temperature=2"
    score, rows = evaluate(tmp_path, records, *keys)
    assert [row["text"] for row in rows] == texts
    assert [row["exact_match"] for row in rows] == [0, 1, 1] * 4
    assert score == pytest.approx(2 / 3)
    assert (rows[0]["prompt"], rows[-1]["messages"]) == (TEXTS[0], turns(TEXTS[-1]))


def test_an_encoder_decoder_model_answers_plain_prompts(tmp_path):
    folder = theirs.save_random("flan", tmp_path / "model")
    model, tokenizer = theirs.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    model.lm_head.weight.data[len(tokenizer) :] = 0  # sentinels, which only Lockstep spells
    model.save_pretrained(folder)
    ids = ([*text.encode(), 256] for text in TEXTS)
    texts = [their_text(model, tokenizer, each, use_cache=False) for each in ids]
    records = [{"prompt": text, "answer": "a"} for text in TEXTS]
    keys = f"model.pretrained={folder}", "generate.max_tokens=6", "data.split=[1,0,0]"
    assert [row["text"] for row in evaluate(tmp_path, records, *keys)[1]] == texts
    with pytest.raises(api.InputError, match="line 1: chat needs a decoder-only model"):
        evaluate(tmp_path, [{"messages": turns("a"), "answer": "a"}], *keys)


SOLUTION = " " + "and so on, " * 7 + "so 7"  # longer than the other default, of 64 tokens


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    """A run that has learned to give `SOLUTION`, and then to make up another question."""
    folder = tmp_path_factory.mktemp("parrot")
    record = {"prompt": "Question: a\nAnswer:", "completion": f"{SOLUTION}\nQuestion: 9"}
    data = write_records(folder / "data.jsonl", [record] * 8)
    quiz = write_records(folder / "quiz.jsonl", [{"question": "a", "answer": "3+4\n#### 7"}])
    keys = tiny(
        *("model.layers=1", "data.seq_len=128", "train.global_batch=1", "optim.lr=0.02"),
        "launcher.threads=1",
        *("train.steps=80", "eval.every=40", "data.split=[1,0,0]", f"data.path={data}"),
    )
    return api.run([*keys, f"eval.generate.quiz={quiz}", f"run_dir={folder}/run"])


def test_a_worked_solution_has_room_and_ends_before_the_next_question(parrot, tmp_path, capfd):
    assert [row["step"] for row in parrot.metrics if METRIC in row] == [40, 80]
    assert parrot.metrics[-1][METRIC] == 1
    records = [{"question": "a", "answer": f"#### {result}"} for result in (7, 9)]
    score, rows = evaluate(tmp_path, records, f"checkpoint.load={parrot.run_dir}")
    assert (score, rows[0]["text"], rows[0]["finished"]) == (0.5, f"{SOLUTION}\n", True)
    keys = f"checkpoint.load={parrot.run_dir}", 'generate.stop=[","]'
    assert evaluate(tmp_path, records, *keys)[1][0]["text"] == " and so on"
    assert "didn't end" not in capfd.readouterr().err
    assert evaluate(tmp_path, records, keys[0], "generate.max_tokens=5")[0] == 0
    assert "2 of 2 replies are wrong and didn't end" in capfd.readouterr().err


def test_a_conversation_has_the_runs_date_and_variables_and_ends_with_its_turn(tmp_path):
    folder = save_tokenizer(theirs.save_random("llama", tmp_path / "model"), "llama3")
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text().replace("Year", "{{ label }}"))
    file = write_records(tmp_path / "quiz.jsonl", [{"question": "it", "answer": "a"}])
    keys = "data.chat_date=1999-01-31", "+data.chat_template_kwargs.label=no"
    loaded = api.load(folder, [*keys, f"eval.generate.quiz={file}"])
    ((prompt,),) = (each.prompts for each in prepare_benchmarks(loaded.config, loaded.tokenizer))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = tokenizer.chat_template.replace('strftime_now("%Y")', "1999")
    assert prompt.ids == their_ids(tokenizer, turns("it"), add_generation_prompt=True, label="no")
    assert prompt.options.stop_token == tokenizer.convert_tokens_to_ids("<|eot|>")


def texts_on_rank(mesh, config):
    (benchmark,) = prepare_benchmarks(config, byte_tokenizer())
    result = benchmark.score(Pipeline(get_model(config, mesh)), config)
    return [row["text"] for row in result.generated]


@pytest.mark.parametrize("layout", ["parallel.tp=2 parallel.pp=2", "parallel.dp=3 ddp=fsdp"])
def test_all_ranks_of_any_layout_get_the_same_answers(layout, tmp_path):
    file = write_records(tmp_path / "a.jsonl", [{"prompt": t, "answer": "a"} for t in TEXTS[:4]])
    keys = "model=llama", "model.init_std=0.3", f"eval.generate={{quiz: {file}}}"
    (expected,) = on_ranks(texts_on_rank, tiny_config(*keys))
    assert len(set(expected)) == 4
    for texts in on_ranks(texts_on_rank, tiny_config(*keys, *layout.split())):
        assert texts == expected


def test_training_is_not_disturbed_and_continues_on_the_same_problems(tmp_path, monkeypatch, capfd):
    keys = tiny("model.layers=1", "model.dropout=0.1", "eval.every=1", "train.steps=3")
    plain = api.run([*keys, f"run_dir={tmp_path}/plain"]).metrics
    monkeypatch.chdir(tmp_path)
    file = write_records(tmp_path / "quiz.jsonl", [{"prompt": "a", "answer": "b"}])
    run_dir, scoring = tmp_path / "run", ["eval.generate.quiz=quiz.jsonl", "generate.max_tokens=2"]
    api.run([*keys, *scoring, f"run_dir={run_dir}", "train.stop_at=1"])
    monkeypatch.chdir(tmp_path / "plain")
    write_records(file, [{"prompt": "a", "answer": "c"}])
    assert "content of eval.generate.quiz is different" in refusal(capfd, f"run_dir={run_dir}")
    write_records(file, [{"prompt": "a", "answer": "b"}])
    branch = api.run([f"checkpoint.branch={run_dir}", f"run_dir={tmp_path}/branch"])
    assert "max_tokens: 2\n" in (branch.run_dir / "config.yaml").read_text()
    rows = api.run([f"run_dir={run_dir}"]).metrics
    assert [row["train/loss"] for row in rows] == [row["train/loss"] for row in plain]
    assert all(METRIC in row for row in rows)


GOOD = '{"prompt": "a", "answer": "b"}\n'


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.jsonl", GOOD + '{"prompt": "a"}', 'a.jsonl, line 2: it has no "answer"'),
        ("a.jsonl", GOOD + '{"text": "a", "answer": 1}', 'line 2: .*no prompt.*"text"'),
        ("a.jsonl", GOOD + GOOD.replace('"a"', f'"{"a" * 17}"'), "line 2: the prompt has 17"),
        ("a.jsonl", GOOD + json.dumps({"prompt": turns("a"), "answer": 1}), "line 2: .*template"),
        ("a.jsonl", GOOD + "{broken", "line 2: bad JSON"),
        ("a.jsonl", "", "a.jsonl holds no question"),
        ("a.csv", "prompt,answer\na,b\nc,\n", 'a.csv, line 3: it has no "answer"'),
        ("a.txt", "Some words.", "a.txt is plain text"),
        ("missing.jsonl", None, "eval.generate.quiz: there is no file"),
    ],
)
def test_a_bad_file_is_refused_before_training(name, text, words, tmp_path):
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(api.InputError, match=words):
        api.run(tiny(f"run_dir={tmp_path}/run", f"eval.generate.quiz={tmp_path / name}"))
    assert not (tmp_path / "run").exists()
