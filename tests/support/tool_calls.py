"""Tools, and a tokenizer for the chat templates that call them."""

import tokenizers
import transformers

from tests.support import ROOT

TEMPLATES = ROOT / "tests/support/chat_templates"
CALLING_SHAPES = ["tagged-json", "tagged-xml", "bare-json"]


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [
    tool("tide", port={"type": "string"}, days={"type": "integer"}, metric={"type": "boolean"}),
    tool("moon"),
]


def assistant(content, *calls, reasoning=None):
    """`calls` are names with their arguments."""
    message = {"role": "assistant", "content": content}
    message |= {"reasoning_content": reasoning} if reasoning else {}
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    calls = [{"type": "function", "function": function} for function in functions]
    return message | ({"tool_calls": calls} if calls else {})


def their_tokenizer(shape):
    """One id for each byte, and for each of the tags."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {symbol: index for index, symbol in enumerate(alphabet)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|end|>", "<|open|>", "<|close|>", "<|call|>"])
    backend.add_special_tokens(["<|python_tag|>", "<|eom_id|>"])
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|end|>",
        chat_template=(TEMPLATES / f"{shape}.jinja").read_text(),
    )
