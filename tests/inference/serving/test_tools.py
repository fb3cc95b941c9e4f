"""OpenAI's own client calls tools, on a server whose replies the tests write."""

import contextlib
import json
import threading

import httpx
import openai
import pytest

from runner.config.generate import ServeConfig
from runner.inference.codec import Codec
from runner.inference.serving import server
from runner.inference.serving.protocol import Admission, listen, url_of
from runner.inference.steps import Score
from runner.tokenizers.chat_encoder import ChatEncoder, ChatOptions
from runner.tokenizers.generation_config import DecodingDefaults
from runner.tokenizers.messages import checked_conversation
from runner.tokenizers.tokenizer import load_tokenizer
from tests.support.tool_calls import CALLING_SHAPES, TOOLS, assistant, their_tokenizer, tool

ASKED = [{"role": "user", "content": "Oban?"}]
OBAN, MOON = ("tide", {"port": "Öban 7", "days": 2, "metric": True}), ("moon", {})
TURNS = {
    "tagged-json": assistant("Wait.", OBAN, MOON, reasoning="Two\nthings."),
    "tagged-xml": assistant("Wait.", OBAN, MOON, reasoning="Two\nthings."),
    "bare-json": assistant(None, OBAN),
}


class Scripted:
    """An engine whose completions write `replies`, one each, and a client of its server."""

    def __init__(self, shape, folder):
        self.theirs = their_tokenizer(shape)
        self.theirs.save_pretrained(folder)
        self.tokenizer, self.running = load_tokenizer(folder), {}
        self.ping = self.waiting_s = lambda: 0

    @property
    def load(self):
        return len(self.running)

    def add(self, completions):
        self.prompt = completions[0].prompt
        for completion, reply in zip(completions, self.replies, strict=True):
            self.running[completion] = iter(self.theirs.encode(reply))

    def step(self):
        ran = list(self.running)
        for completion, tokens in self.running.items():
            row = completion.next_row(1, cached=False)
            completion.advance(row, [Score(next(tokens, self.tokenizer.eod), -1.0)])
        self.running = {c: tokens for c, tokens in self.running.items() if not c.over}
        return ran

    def text(self, messages, **options):
        return self.theirs.apply_chat_template(messages, tokenize=False, **options)

    def written(self, turn, **options):
        """What a model that has learned `turn` writes."""
        prompt = self.text(ASKED, add_generation_prompt=True, **options)
        return self.text([*ASKED, turn], **options).removeprefix(prompt)

    def ask(self, *replies, **fields):
        """The choices, which are checked to be the same in a stream."""
        self.replies = replies
        fields = {"model": "any", "messages": ASKED, "tools": TOOLS, "n": len(replies)} | fields
        whole = self.client.chat.completions.create(**fields).choices
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in self.client.chat.completions.create(**fields, stream=True):
            state.handle_chunk(chunk)
        for ours, streamed in zip(whole, state.current_completion_snapshot.choices, strict=True):
            assert (parts(streamed), streamed.logprobs) == (parts(ours), ours.logprobs)
        return whole


def parts(choice):
    message = choice.message
    functions = [call.function for call in message.tool_calls or ()]
    calls = [(function.name, json.loads(function.arguments)) for function in functions]
    return getattr(message, "reasoning", None), message.content, calls, choice.finish_reason


@contextlib.contextmanager
def serving(engine):
    limits, stop = ServeConfig(port=0), threading.Event()
    admission = Admission(Codec(engine.tokenizer, 4096), limits, DecodingDefaults())
    thread = threading.Thread(target=server.serve, args=(engine, admission, "any", stop.is_set))
    listener = listen(limits)
    with httpx.Client(timeout=30, trust_env=False) as web, pytest.MonkeyPatch.context() as patch:
        url = f"{url_of(listener)}/v1"
        engine.client = openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=web)
        patch.setattr(server, "listen", lambda _: listener)
        thread.start()
        try:
            engine.client.models.list()
            patch.undo()
            yield engine
        finally:
            stop.set()
            thread.join()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield {
            shape: stack.enter_context(serving(Scripted(shape, tmp_path_factory.mktemp(shape))))
            for shape in (*CALLING_SHAPES, "plain", "distilled")
        }


@pytest.mark.parametrize("shape", CALLING_SHAPES)
def test_a_turn_comes_back_in_parts_and_goes_back_as_training_has_it(models, shape):
    model, turn = models[shape], TURNS[shape]
    [choice] = model.ask(model.written(turn))
    message, calls = choice.message, [OBAN] if shape == "bare-json" else [OBAN, MOON]
    assert parts(choice) == (turn.get("reasoning_content"), turn["content"], calls, "tool_calls")
    assert getattr(message, "reasoning_content", None) == turn.get("reasoning_content")
    assert len({call.id for call in message.tool_calls}) == len(calls)
    assert {call.type for call in message.tool_calls} == {"function"}

    results = [
        {"role": "tool", "tool_call_id": c.id, "content": "high"} for c in message.tool_calls
    ]
    answer = assistant("High.")
    [choice] = model.ask(model.written(answer), messages=[*ASKED, message, *results])
    assert parts(choice) == (None, "High.", [], "stop")
    history = [*ASKED, turn, *results]
    prompt = model.text(history, tools=TOOLS, add_generation_prompt=True)
    assert model.prompt == model.theirs.encode(prompt)
    encoder = ChatEncoder(model.tokenizer, ChatOptions())
    ids, _ = encoder.encode(checked_conversation([*history, answer], TOOLS))[-1]
    assert ids.tolist()[: len(model.prompt)] == model.prompt


@pytest.mark.parametrize("shape", CALLING_SHAPES)
def test_each_choice_is_read_alone_with_stop_strings_and_logprobs(models, shape):
    model = models[shape]
    turns = assistant(None, MOON), assistant("No. Halt it."), assistant(None, OBAN), assistant("")
    replies = [model.written(turn) for turn in turns]
    called, stopped, cut, empty = model.ask(*replies, stop=[" Halt", "ban 7"], logprobs=True)
    assert parts(called) == (None, None, [MOON], "tool_calls")
    assert parts(stopped) == (None, "No.", [], "stop")
    assert parts(cut) == (None, replies[2].rpartition("\n\n")[2].partition("ban 7")[0], [], "stop")
    assert parts(empty) == (None, "", [], "stop")
    tokens = "".join(entry.token for entry in called.logprobs.content)
    assert tokens == replies[0].partition("<|close|>")[0]


@pytest.mark.parametrize("shape", ["tagged-json", "tagged-xml", "distilled"])
def test_reasoning_needs_no_tools_and_may_be_cut_off(models, shape):
    model, opener = models[shape], "<think>\n" if shape == "tagged-json" else ""
    reply = f"{opener}Let me think.\n</think>\n\nYes."
    assert parts(*model.ask(reply, tools=[])) == ("Let me think.", "Yes.", [], "stop")
    length = len(model.theirs.encode(f"{opener}Let me"))
    assert parts(*model.ask(reply, tools=[], max_tokens=length)) == ("Let me", "", [], "length")


def test_a_reply_is_content_if_the_prompt_closes_the_reasoning_or_the_template_has_none(models):
    direct = {"chat_template_kwargs": {"enable_thinking": False}}
    assert parts(*models["tagged-xml"].ask("Yes.", extra_body=direct)) == (None, "Yes.", [], "stop")
    [choice] = models["plain"].ask("<think>a</think>b", tools=[])
    assert choice.message.to_dict() == {"role": "assistant", "content": "<think>a</think>b"}


@pytest.mark.parametrize("fields", [{"tools": []}, {"tool_choice": "none"}])
def test_without_tools_to_call_the_model_sees_none_and_nothing_is_a_call(models, fields):
    model = models["bare-json"]
    reply = '{"name": "moon", "parameters": {}}'
    assert parts(*model.ask(reply, **fields)) == (None, reply, [], "stop")
    assert model.prompt == model.theirs.encode(model.text(ASKED, add_generation_prompt=True))


@pytest.mark.parametrize(
    ("tag", "end", "variables"),
    [("<|python_tag|>", "<|eom_id|>", {}), ("", "<|call|>", {"awaits_result": True})],
)
def test_a_bare_call_may_have_a_tag_and_another_end_token(models, tag, end, variables):
    call = tag + '{"name": "moon", "parameters": {}}'
    fields = {"extra_body": {"chat_template_kwargs": variables}, "logprobs": True}
    [choice] = models["bare-json"].ask(f"{call}{end}Never read.", **fields)
    assert parts(choice) == (None, None, [MOON], "tool_calls")
    assert "".join(entry.token for entry in choice.logprobs.content) == call


@pytest.mark.parametrize("shape", CALLING_SHAPES)
@pytest.mark.parametrize("is_named", [False, True])
def test_a_required_call_is_begun_in_the_prompt(models, shape, is_named):
    model, named = models[shape], {"type": "function", "function": {"name": "tide"}}
    text = model.text([*ASKED, assistant(None, OBAN)], tools=TOOLS)
    before, name, after = text.rpartition("tide")
    if is_named:
        prompt = before + name + after[: 2 if shape == "tagged-xml" else after.index(" {")]
    else:
        prompt = before.removesuffix("=")
    [choice] = model.ask(text.removeprefix(prompt), tool_choice=named if is_named else "required")
    assert model.prompt == model.theirs.encode(prompt)
    assert parts(choice) == (None, None, [OBAN], "tool_calls")


def test_a_reply_may_be_limited_to_one_call_or_cut_after_it(models):
    model = models["tagged-json"]
    reply = model.written(assistant(None, MOON, OBAN))
    assert parts(*model.ask(reply, parallel_tool_calls=False)) == (None, None, [MOON], "tool_calls")
    length = len(model.theirs.encode(reply.partition('"name": "tide')[0]))
    assert parts(*model.ask(reply, max_tokens=length)) == (None, "<tool_call>\n{", [MOON], "length")


STRICT = {"type": "function", "function": {"name": "moon", "strict": True}}
BEGUN = {"messages": [*ASKED, assistant("Well")], "continue_final_message": True}


@pytest.mark.parametrize(
    ("shape", "fields", "param", "cause"),
    [
        ("distilled", {}, "tools", "drops the conversation's tools"),
        ("plain", {}, "tools", 'writes a call as "<call>'),
        ("bare-json", {"tools": [STRICT]}, "tools", "tool 1 is strict"),
        ("bare-json", {"tools": [{"type": "web_search"}]}, "tools", "tool 1 is {"),
        ("bare-json", {"tools": TOOLS * 2}, "tools", "tool 3 has the name"),
        ("bare-json", {"tools": [tool("a>b")]}, "tools", "no call can hold"),
        ("bare-json", {"tool_choice": "any"}, "tool_choice", '"required"'),
        ("bare-json", {"tool_choice": tool("wind")}, "tool_choice", "no tool has"),
        ("bare-json", {"tool_choice": "required", "tools": []}, "tool_choice", "no tools"),
        ("bare-json", {"tool_choice": "required"} | BEGUN, "tool_choice", "new turn"),
        ("bare-json", {"functions": [{"name": "moon"}]}, "functions", "as tools"),
    ],
)
def test_what_cannot_take_effect_is_refused(models, shape, fields, param, cause):
    with pytest.raises(openai.BadRequestError) as raised:
        models[shape].ask("", extra_body=fields)
    assert raised.value.param == param and cause in raised.value.body["message"]
