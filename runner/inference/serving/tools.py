"""The tools that a request offers: checking them, and typing an argument by their schemas."""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

from runner.inference.serving.protocol import HttpError
from runner.tokenizers.messages import shown

Schemas = dict[str, Any]  # for each function's name, the JSON schema of its parameters

NAME = re.compile(r'[^<>"\\\x00-\x1f]+')  # these characters would end a name in a call
TOOL_FORM = '{"type": "function", "function": {"name": ..., "parameters": {...}}}'
CHOICE_FORM = '"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'
JSON_TYPES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def checked_schemas(tools: list[Any]) -> Schemas:
    schemas = Schemas()
    for number, tool in enumerate(tools, 1):
        function = _function(tool)
        name, schema = function.get("name"), function.get("parameters") or {}
        if not isinstance(name, str) or not isinstance(schema, dict):
            fault = f"is {shown(tool)}, not {TOOL_FORM}"
        elif not NAME.fullmatch(name):
            fault = f"has the name {shown(name)}, which no call can hold"
        elif name in schemas:
            fault = f"has the name {shown(name)}, as an earlier one does"
        elif function.get("strict") or tool.get("strict"):
            fault = "is strict, but the server can't hold arguments to a schema; leave strict out"
        else:
            schemas[name] = schema
            continue
        raise HttpError(400, f"tool {number} {fault}", "tools")
    return schemas


def required_names(choice: object, schemas: Schemas) -> list[str]:
    """The functions of which `tool_choice` wants one to be called, if it wants a call."""
    if choice in ("auto", "none"):
        return []
    name = _function(choice).get("name")
    if choice != "required" and not isinstance(name, str):
        raise HttpError(400, f"tool_choice is {shown(choice)}, not {CHOICE_FORM}", "tool_choice")
    if not schemas:
        raise HttpError(400, "tool_choice asks for a call, but there are no tools", "tool_choice")
    if name is not None and name not in schemas:
        raise HttpError(400, f"tool_choice names {shown(name)}, which no tool has", "tool_choice")
    return list(schemas) if name is None else [name]


def typed_argument(text: str, key: str, schema: dict[str, Any]) -> object:
    """The value of an argument that was written without quotes, where `7` may be a string."""
    types = set(_types(_at(schema, "properties", key), schema))
    if types == {"string"}:
        return text
    value = _literal(text)
    return value if "string" not in types or types & JSON_TYPES[type(value)] else text


def _function(tool: object) -> dict[str, Any]:
    function = _at(tool, "function") if _at(tool, "type") == "function" else None
    return function if isinstance(function, dict) else {}


def _at(value: object, *keys: str) -> object:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _types(schema: object, root: dict[str, Any]) -> Iterator[str]:
    """The types that `schema` names, in its alternatives and in what it refers to."""
    pending, seen = [schema], set[int]()
    while pending:
        if not isinstance(each := pending.pop(), dict) or id(each) in seen:
            continue
        seen.add(id(each))
        yield from (name for name in _listed(each, "type") if isinstance(name, str))
        for value in _listed(each, "enum", "const"):
            yield from JSON_TYPES[type(value)]
        pending += _listed(each, "anyOf", "oneOf", "allOf")
        pending += [_at(root, *str(path).split("/")[1:]) for path in _listed(each, "$ref")]


def _listed(schema: dict[str, Any], *keys: str) -> list[object]:
    values = (schema[key] for key in keys if key in schema)
    return [each for value in values for each in (value if isinstance(value, list) else [value])]


def _literal(text: str) -> object:
    """What `text` spells in JSON, or in Python, as templates print `True`; or else `text`."""
    for read in (json.loads, ast.literal_eval):
        try:
            value = read(text.strip())
            if not isinstance(value, str | tuple):
                return json.loads(json.dumps(value, allow_nan=False))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    return text
