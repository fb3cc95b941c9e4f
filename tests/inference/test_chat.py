"""The chat route and `generate.mode=chat` reply as `transformers` does."""

import io

import httpx
import openai
import pytest
import torch
import transformers

from runner.__main__ import main
from tests.support import refusal, theirs, train
from tests.support.chats import save_tokenizer, their_ids, turns, write_chats
from tests.support.generation import rows_of, server

pytestmark = pytest.mark.usefixtures("cache")

ASKED = {"model": "any", "messages": turns("is it red", "yes", "no", system="the cat")}


def their_reply(folder, messages, max_tokens):
    """The greedy text, and the number of tokens in the prompt."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = their_ids(tokenizer, messages, add_generation_prompt=True)
    model = theirs.load(folder)
    output = model.generate(
        torch.tensor([ids]),
        do_sample=False,
        max_new_tokens=max_tokens,
        suppress_tokens=list(range(len(tokenizer), model.config.vocab_size)) or None,
    )
    return tokenizer.decode(output[0, len(ids) :]), len(ids)


def chat(monkeypatch, tmp_path, lines, *keys, status=0):
    monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
    keys += "generate.mode=chat", "generate.top_k=1", f"generate.output={tmp_path}/out"
    assert main(["task=generate", *keys]) == status
    return rows_of(tmp_path / "out")


@pytest.fixture(scope="module")
def client(chat_model):
    with (
        server(f"model.pretrained={chat_model}") as process,
        httpx.Client(timeout=120, trust_env=False) as web,
    ):
        url = f"{process.url}/v1"
        yield openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=web)


def test_the_openai_client_gets_the_greedy_reply(client, chat_model):
    text, prompt_tokens = their_reply(chat_model, ASKED["messages"], 8)
    reply = client.chat.completions.create(**ASKED, temperature=0, max_completion_tokens=8)
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", text)
    assert (reply.object, choice.finish_reason) == ("chat.completion", "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (prompt_tokens, 8)
    assert client.chat.completions.create(**ASKED, temperature=0).usage.total_tokens == 65


def test_a_stream_adds_up_to_the_whole_reply(client):
    asked = ASKED | {"n": 2, "seed": 3, "max_tokens": 12, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**asked)
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert streamed.usage == whole.usage
    for choice, other in zip(whole.choices, streamed.choices, strict=True):
        assert (other.message.role, other.message.content) == ("assistant", choice.message.content)
        assert other.finish_reason == choice.finish_reason
        spelled = bytes(byte for token in choice.logprobs.content for byte in token.bytes)
        assert spelled.decode(errors="replace") == choice.message.content
        assert {len(token.top_logprobs) for token in choice.logprobs.content} == {2}
        assert [t.bytes for t in other.logprobs.content] == [
            t.bytes for t in choice.logprobs.content
        ]


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"tools": [{"type": "function"}]}, "tool 1 is"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"presence_penalty": 1}, "presence_penalty"),
        ({"max_tokens": 60}, "max_tokens may be"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        ({"top_logprobs": 1}, "needs logprobs"),
        ({"messages": []}, "not a list of messages"),
        ({"messages": turns([{"type": "image_url"}])}, "only text"),
        ({"messages": turns("a") * 2}, "roles must alternate"),
        ({"messages": turns("x" * 99)}, "too long"),
    ],
)
def test_what_isnt_supported_is_refused(client, fields, said):
    with pytest.raises(openai.BadRequestError, match=said):
        client.chat.completions.create(**ASKED | fields)


def test_the_terminal_keeps_the_turns_that_fit(chat_model, tmp_path, monkeypatch, capfd):
    keys = f"model.pretrained={chat_model}", "generate.max_tokens=3", "generate.system=it"
    long = "x" * 42
    first, second, third = chat(
        monkeypatch, tmp_path, ["is red", "x" * 99, "no", long], *keys, status=2
    )
    for row, texts in (
        (first, ["is red"]),
        (second, ["is red", first["text"], "no"]),
        (third, [long]),
    ):
        assert row["text"] == their_reply(chat_model, turns(*texts, system="it"), 3)[0]
    said = capfd.readouterr().err
    assert "line 2 is skipped" in said and "the oldest 4 turns are left out" in said


def test_a_model_without_a_template_cant_chat(tmp_path, capfd):
    folder = save_tokenizer(theirs.save_random("llama", tmp_path), "none")
    command = "task=generate", "generate.mode=chat", f"model.pretrained={folder}"
    assert "set data.chat_template" in refusal(capfd, *command)


def test_a_trained_model_replies_and_stops_at_the_end_of_its_turn(tmp_path, monkeypatch):
    tokenizer = save_tokenizer(tmp_path / "tokenizer", "mistral")
    path = write_chats(tmp_path / "a.jsonl", [turns("is it red", "no", "the cat", "sleeps")])
    keys = "model.layers=1", "data.seq_len=32", "train.steps=40", "train.global_batch=1"
    train(
        tmp_path / "run", *keys, "optim.lr=0.02", f"data.path={path}", f"data.tokenizer={tokenizer}"
    )
    rows = chat(monkeypatch, tmp_path, ["is it red", "the cat"], f"checkpoint.load={tmp_path}/run")
    assert [(row["text"], row["finished"]) for row in rows] == [("no", True), ("sleeps", True)]
