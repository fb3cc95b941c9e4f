import itertools
import json
import random

import pytest

from runner.inference.serving.call_formats import JsonCalls, XmlCalls
from runner.inference.serving.reply_parser import ReplyFormat, ReplyParser
from runner.inference.serving.tools import checked_schemas, typed_argument
from tests.support.tool_calls import TOOLS

pytestmark = pytest.mark.fast

FORMATS = {
    "json": JsonCalls("<tool_call>", "</tool_call>", "", ()),
    "xml": XmlCalls("<tool_call>", "</tool_call>", "", ()),
    "bare": JsonCalls("<|python_tag|>", "", "", ()),
    "no tools": None,
}
OBAN, MOON = ("tide", {"port": "Oban"}), ("moon", {})
BARE = '{"name": "tide", "parameters": {"port": "Oban"}}'


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def xml(name, **arguments):
    values = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return tagged(f"<function={name}>\n{values}</function>")


JSON, XML = tagged('{"name": "tide", "arguments": {"port": "Oban"}}'), xml("tide", port="Oban")
CALLS = {"json": JSON, "xml": XML, "bare": BARE}


def parser(kind, **fields):
    fields = {"has_reasoning": True, "schemas": checked_schemas(TOOLS)} | fields
    return ReplyParser(ReplyFormat(calls=FORMATS[kind], **fields))


def parsed(kind, *pieces, **fields):
    reader, last = parser(kind, **fields), len(pieces) - 1
    parts = [reader.add(piece, is_last=i == last) for i, piece in enumerate(pieces)]
    calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
    return "".join(p.reasoning for p in parts), "".join(p.content for p in parts), calls


TAGS = 'a</tool_call></parameter> "}{\\\n</think>é\n'
REPLIES = [
    ("json", f"<think>\nHm.\n\nSo.\n</think>\n\nWait.\n{JSON}", ("Hm.\n\nSo.", "Wait.", [OBAN])),
    ("json", f"{JSON}\n" + tagged('{"name":"moon"}') + "\n", ("", "", [OBAN, MOON])),
    ("json", f"One\n{JSON}\n\ntwo ", ("", "One\n\ntwo ", [OBAN])),
    ("json", f"{JSON}\nDone.", ("", "Done.", [OBAN])),
    ("json", f"<think>{JSON}</think>No.", (JSON, "No.", [])),
    ("json", tagged('{"arguments": "{}", "name": "moon"}'), ("", "", [MOON])),
    ("json", tagged('{"name": "moon"') + JSON, ("", tagged('{"name": "moon"'), [OBAN])),
    (
        "json",
        tagged(json.dumps({"name": "tide", "arguments": {"port": TAGS}})),
        ("", "", [("tide", {"port": TAGS})]),
    ),
    ("xml", f"Wait.\n\n{XML}\n{xml('moon')}", ("", "Wait.", [OBAN, MOON])),
    ("xml", xml("tide", port=TAGS), ("", "", [("tide", {"port": TAGS})])),
    (
        "xml",
        xml("tide", port=7, days=7, metric=True),
        ("", "", [("tide", {"port": "7", "days": 7, "metric": True})]),
    ),
    ("bare", BARE, ("", "", [OBAN])),
    ("bare", f"<|python_tag|>{BARE}; {BARE}", ("", "", [OBAN, OBAN])),
    ("bare", f"Wait. <|python_tag|>{BARE}", ("", "Wait.", [OBAN])),
    ("bare", '\n{"type": "function", "name": "moon", "parameters": {}}', ("", "", [MOON])),
    ("no tools", "<think>\n\n</think>\n\n  Yes.\n", ("", "  Yes.\n", [])),
    ("no tools", "<think>\nCut off </thi", ("Cut off </thi", "", [])),
]
NO_CALLS = [
    ("json", "Write <tool_call> and </tool_call> around it. "),
    ("json", JSON.replace("tide", "wind")),
    ("json", JSON.replace('"Oban"', "Oban")),
    ("json", JSON.replace('"Oban"', "NaN")),
    ("json", JSON.replace("Oban", r"\ud800")),
    ("json", JSON.replace('{"port": "Oban"}', "[1]")),
    ("json", JSON.replace('"Oban"', "[" * 2000 + "]" * 2000)),
    ("json", tagged('{"arguments": {}, "name": ["tide"]}')),
    ("json", JSON.replace("arguments", "args")),
    ("json", BARE),
    ("xml", xml("wind", port="Oban")),
    ("xml", xml("tide", port="Oban", days=1).replace("</parameter>", "", 1)),
    ("xml", XML.replace("</function>", "") + XML),
    ("bare", '{"name": "Ada", "parameters": {}}'),
    ("bare", '{"name": "tide", "age": 3}'),
    ("bare", f'{{"example": {BARE}}}'),
    ("bare", f"You could send {BARE}"),
    ("bare", "<|python_tag|>print(1)"),
    ("no tools", f" \n{JSON} <think>a</think>"),
]
REPLIES += [(kind, text, ("", text, [])) for kind, text in NO_CALLS]


@pytest.mark.parametrize(("kind", "text", "expected"), REPLIES, ids=lambda value: str(value)[:30])
def test_a_reply_is_split_whole_and_by_characters(kind, text, expected):
    assert parsed(kind, text) == parsed(kind, *text) == expected


@pytest.mark.parametrize(("kind", "call"), CALLS.items())
def test_a_call_that_is_cut_anywhere_stays_content(kind, call):
    for length in range(len(call)):
        assert parsed(kind, call[:length]) == ("", call[:length], [])


@pytest.mark.parametrize(
    ("fields", "text", "expected"),
    [
        ({"given": "<think>"}, "Hm.\n</think>\n\nYes.", ("Hm.", "Yes.", [])),
        ({"given": "<think>"}, "<think>\nHm.</think>Yes.", ("Hm.", "Yes.", [])),
        ({"given": "<think>"}, JSON, ("", "", [OBAN])),
        ({"given": "<think>\nLet"}, " me.</think>Yes.", (" me.", "Yes.", [])),
        ({"given": f"{JSON} Well "}, "\nno.", ("", "\nno.", [])),
        ({"given": JSON[:20]}, JSON[20:], ("", "", [OBAN])),
        ({"forced": JSON[:20]}, JSON[20:30], ("", JSON[:30], [])),
        ({"has_reasoning": False}, "<think>a</think>b", ("", "<think>a</think>b", [])),
        ({"parallel_calls": False}, f"So.\n{JSON}\n{JSON} And.", ("", "So.", [OBAN])),
    ],
)
def test_the_request_decides_how_a_reply_is_read(fields, text, expected):
    assert parsed("json", text, **fields) == parsed("json", *text, **fields) == expected


@pytest.mark.parametrize(
    ("kind", "text", "held"),
    [
        ("no tools", "<thi", "<thi"),
        ("no tools", "<this \n", ""),
        ("no tools", "<think>a\n</th", "\n</th"),
        ("json", "a < b", ""),
        ("json", "a\n<tool_", "\n<tool_"),
        ("json", "the <tool_call> tag", ""),
        ("json", 'a<tool_call>{"name": "ti', '<tool_call>{"name": "ti'),
        ("bare", '{"answer": [1,', ""),
        ("bare", '{"name": "Ada', ""),
        ("bare", 'Try {"name', ""),
    ],
)
def test_only_what_may_be_a_marker_or_a_call_is_held_back(kind, text, held):
    parts = parser(kind).add(text, is_last=False)
    assert parts.reasoning + parts.content + held == text.removeprefix("<think>")


@pytest.mark.parametrize("kind", CALLS)
def test_any_cut_of_a_random_reply_gives_the_same_parts_and_loses_no_text(kind):
    rng, call, call_counts = random.Random(0), CALLS[kind], set()
    words = ["<think>", "</think>", "\n", " ", "§", "§", '"', "\\", "{", "}", ";", "<", call, call]
    for _ in range(500):
        at = rng.randrange(len(call))
        text = "".join(rng.choices([*words, call[:at], call[at:]], k=rng.randrange(8)))
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(20)))
        pieces = [text[a:b] for a, b in itertools.pairwise([0, *cuts, len(text)])]
        given = rng.choice(["", "<think>"])
        whole = parsed(kind, text, given=given)
        assert parsed(kind, *pieces, given=given) == whole
        assert str(whole).count("§") == text.count("§")
        call_counts.add(len(whole[2]))
    assert call_counts >= {0, 1, 2}


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, " true ", " true "),
        ({"type": "number"}, "1.5", 1.5),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "boolean"}, "false", False),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "object"}, '{"a": null}', {"a": None}),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Code"}, "7", "7"),
        ({"$ref": "#/properties/x"}, "7", 7),
        ({}, "1, 2", "1, 2"),
        (True, '"a"', '"a"'),
    ],
)
def test_an_argument_without_quotes_is_typed_by_its_schema(schema, text, expected):
    parameters = {"properties": {"x": schema}, "$defs": {"Code": {"type": "string"}}}
    assert repr(typed_argument(text, "x", parameters)) == repr(expected)
