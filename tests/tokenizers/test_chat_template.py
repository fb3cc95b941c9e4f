"""Conversations get `apply_chat_template`'s ids, and only the assistant's turns are learned."""

import json

import pytest
import transformers

from runner.__main__ import main
from runner.errors import InputError
from tests.support import refusal, tiny
from tests.support.chats import (
    TEMPLATES,
    prepared,
    random_chats,
    save_tokenizer,
    their_ids,
    turns,
    write_chats,
)
from tests.support.corpora import json_lines, write

pytestmark = pytest.mark.usefixtures("cache")

CHATS = [
    turns("is it red", "yes"),
    turns("say yes", "yes", "yes", "yes", "trailing question", system="yes <b> & é"),
    turns("assistant\nno", "世界 🙂\n\n  a b", "again", "user"),
]
ANSWERS = [[m["content"] for m in chat if m["role"] == "assistant"] for chat in CHATS]
CALL = {"type": "function", "function": {"name": "paint", "arguments": {"z": "<é>", "a": 0.5}}}
TOOLS = [{"type": "function", "function": {"name": "paint", "description": "Paints"}}]
WITH_CALL = [
    *turns("paint it"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "painted"},
    {"role": "assistant", "content": "done"},
]


@pytest.mark.fast
@pytest.mark.parametrize("style", TEMPLATES)
def test_ids_are_those_of_transformers_and_the_assistants_turns_are_learned(style, tmp_path):
    folder = save_tokenizer(tmp_path / "tokenizer", style)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    records = prepared(write_chats(tmp_path / "chats.jsonl", CHATS), folder)
    # Where a template rewrites the past, each turn ends a record of its own.
    one, moved, last = CHATS
    expected = {
        "qwen": [one, moved[:3], moved[:5], last[:2], last],
        "mistral": [one, moved[:3], moved[:5], last],
    }.get(style, CHATS)
    assert [ids for ids, _ in records] == [their_ids(theirs, chat) for chat in expected]
    learned = [text.removeprefix("<think></think>") for _, texts in records for text in texts]
    assert learned == [f"{answer}<|eot|>" for answers in ANSWERS for answer in answers]


@pytest.mark.hub
def test_smollm2(from_hub, tmp_path):
    name = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    assert prepared(write_chats(tmp_path / "chats.jsonl", CHATS), name) == [
        (their_ids(theirs, chat), [f"{answer}<|im_end|>" for answer in answers])
        for chat, answers in zip(CHATS, ANSWERS, strict=True)
    ]


@pytest.mark.fast
def test_tool_calls_and_reasoning_are_learned_as_the_template_renders_them(tmp_path):
    folder = save_tokenizer(tmp_path / "tokenizer", "qwen")
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    thinking = turns("a", "<think>hm</think>b", "c", "<think>so</think>d")
    records = [{"messages": WITH_CALL, "tools": TOOLS}, {"messages": thinking}]
    call = json.dumps(CALL["function"], ensure_ascii=False)
    assert prepared(write(tmp_path / "chats.json", json.dumps(records)), folder) == [
        (their_ids(theirs, WITH_CALL[:2], tools=TOOLS), [f"<think></think><call>{call}<|eot|>"]),
        (their_ids(theirs, WITH_CALL, tools=TOOLS), ["<think></think>done<|eot|>"]),
        (their_ids(theirs, thinking[:2]), ["<think>hm</think>b<|eot|>"]),
        (their_ids(theirs, thinking), ["<think>so</think>d<|eot|>"]),
    ]


@pytest.mark.fast
@pytest.mark.parametrize("style", ["gemma", "tagged"])
def test_a_turn_of_weight_zero_is_read_but_not_learned(style, tmp_path):
    chat = turns("a", " wrong", "b", " right\n")
    chat[1]["weight"] = 0
    folder = save_tokenizer(tmp_path / "tokenizer", style)
    assert prepared(write_chats(tmp_path / "a.jsonl", [chat]), folder)[0][1] == ["right<|eot|>"]


@pytest.mark.fast
@pytest.mark.parametrize(
    ("record", "said"),
    [
        ({"messages": WITH_CALL[:2]}, "drops the tool_calls of message 2"),
        ({"messages": CHATS[0], "tools": TOOLS}, "drops the conversation's tools"),
        ({"messages": CHATS[0][::-1]}, "the chat template fails: roles must alternate"),
        ({"messages": turns("anyone?")}, "no assistant's turn"),
    ],
)
def test_what_the_template_cant_render_is_named_by_its_line(record, said, chat_model, tmp_path):
    path = write(tmp_path / "chats.jsonl", json_lines([{"messages": CHATS[0]}, record]))
    with pytest.raises(InputError, match=f"chats.jsonl, line 2: .*{said}"):
        prepared(path, chat_model)


@pytest.mark.fast
@pytest.mark.parametrize(
    ("template", "said"),
    [
        (None, "the tokenizer has none; set data.chat_template"),
        ("{% for m in messages %}{{ m.content }}<|end|>{% endfor %}", "is no special token"),
        ("{{ messages[-1].content }}</s>", "drops the text of message"),
        ("\n{% for m in messages %}", "line 2 of the chat template"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% generation %}</s>{% endgeneration %}", "leaves out the assistant's text"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_that_cant_be_trained_with_is_refused(template, said, tmp_path):
    folder = save_tokenizer(tmp_path / "tokenizer", "none")
    named = template and str(write(tmp_path / "mine.jinja", template))
    with pytest.raises(InputError, match=said):
        prepared(write_chats(tmp_path / "a.jsonl", CHATS[1:2]), folder, chat_template=named)


def test_a_named_template_and_its_end_token_travel_to_the_export(tmp_path):
    base = save_tokenizer(tmp_path / "base", "none")
    template = write(tmp_path / "mine.jinja", TEMPLATES["gemma"])
    data = f"data.path={write_chats(tmp_path / 'a.jsonl', random_chats(40))}", "data.seq_len=64"
    run = tiny(*data, f"data.tokenizer={base}", "train.steps=2", f"run_dir={tmp_path}/run")
    assert main([*run, f"data.chat_template={template}"]) == 0
    template.unlink()
    load = f"checkpoint.load={tmp_path}/run"
    assert main(["task=eval", load, "data.split=[0,1,0]"]) == 0
    assert main(["task=export", load, "export.format=hf", f"export.out={tmp_path}/hf"]) == 0
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert exported.chat_template == TEMPLATES["gemma"]
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    ends = exported.convert_ids_to_tokens(model.generation_config.eos_token_id)
    assert ends == ["</s>", "<|eot|>"]


@pytest.mark.fast
def test_the_byte_tokenizer_takes_a_template_that_ends_turns_with_its_end_token(tmp_path):
    text = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    text += "{{ 'assistant: ' if add_generation_prompt }}"
    template = str(write(tmp_path / "mine.jinja", text))
    path = write_chats(tmp_path / "a.jsonl", [turns("a", "b")])
    assert prepared(path, "byte", chat_template=template) == [
        ([*b"user: a", 256, *b"assistant: b", 256], ["b<|endoftext|>"])
    ]


def test_a_prefix_is_packed_by_default_and_needs_the_template_that_made_it(tmp_path, capfd):
    base, other = (save_tokenizer(tmp_path / style, style) for style in ("none", "gemma"))
    path, named = write_chats(tmp_path / "a.jsonl", CHATS), f"data.chat_template={other}"
    prepare = "task=prepare", f"data.path={path}", f"prepare.out={tmp_path}/ready"
    assert main([*prepare, f"data.tokenizer={base}", named]) == 0
    show = tiny("task=samples", f"data.path={tmp_path}/ready", f"data.tokenizer={base}")
    assert "another chat template" in refusal(capfd, *show)
    assert main([*show, named, "data.seq_len=200"]) == 0
    assert "--- record of" in capfd.readouterr().out
