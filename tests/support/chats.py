"""Small chat templates in the styles of published ones, and conversations for them."""

import random

import numpy as np
import transformers
from tokenizers import processors

from runner.config.data import DataConfig
from runner.data.indexed import IndexedDataset
from runner.data.preprocessing.corpus import prepare_corpus
from tests.support.corpora import json_lines, write
from tests.support.tokenizer_folders import byte_level, sentencepiece_style

# Each ends a turn with <|eot|>, which is not the tokenizer's eos_token.
TEMPLATES = {
    # A begin token, a dated system turn that is always there, and trimmed content.
    "llama3": """{{ bos_token }}<|head|>system<|body|>

Year: {{ strftime_now("%Y") }}
{% for m in messages %}
    {% if m.role == "system" %}{{ m.content | trim }}{% endif %}
{% endfor %}<|eot|>
{%- for m in messages %}
    {%- if m.role == "system" %}{% continue %}{% endif %}
    {{- "<|head|>" + m.role + "<|body|>\\n\\n" + m.content | trim + "<|eot|>" }}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<|head|>assistant<|body|>\\n\\n" }}{% endif %}""",
    # The system's text joins the first user turn, the assistant is "model", and roles alternate.
    "gemma": """{{ bos_token }}
{%- set has_system = messages[0].role == "system" %}
{%- for m in messages[has_system | int:] %}
    {%- if (m.role == "user") != (loop.index0 is even) %}
        {{- raise_exception("roles must alternate") }}
    {%- endif %}
    {{- "<|head|>" + ("user" if m.role == "user" else "model") + "\\n" }}
    {%- if loop.first and has_system %}{{ messages[0].content + "\\n\\n" }}{% endif %}
    {{- m.content | trim + "<|eot|>\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<|head|>model\\n" }}{% endif %}""",
    # Tools, and reasoning that is kept in the last turn alone.
    "qwen": """{%- if tools %}{{ "<|head|>tools\\n" + tools | tojson + "<|eot|>\\n" }}{% endif %}
{%- for m in messages %}
    {{- "<|head|>" + m.role + "\\n" }}
    {%- set thought, _, said = m.content.rpartition("</think>") %}
    {%- if m.role == "assistant" and loop.last %}
        {{- "<think>" + thought.removeprefix("<think>") + "</think>" }}
    {%- endif %}
    {{- said }}
    {%- for call in m.tool_calls %}{{ "<call>" + call.function | tojson }}{% endfor %}
    {{- "<|eot|>\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<|head|>assistant\\n" }}{% endif %}""",
    # The system's text moves to the last user turn, so that no rendering begins another.
    "mistral": """{{ bos_token }}
{%- set last = messages | selectattr("role", "eq", "user") | list | last %}
{%- for m in messages %}
    {%- if m.role == "user" %}
        {{- "<|head|>" }}
        {%- if m is sameas last and messages[0].role == "system" %}
            {{- messages[0].content + "\\n\\n" }}
        {%- endif %}
        {{- m.content + "<|body|>" }}
    {%- elif m.role == "assistant" %}{{ m.content | trim + "<|eot|>" }}{% endif %}
{%- endfor %}""",
    "tagged": """{%- for m in messages %}
    {{- "<|head|>" + m.role + "<|body|>" }}
    {%- if m.role == "assistant" %}
        {%- generation %}{{ m.content | trim }}{% endgeneration %}
    {%- else %}{{ m.content }}{% endif %}
    {{- "<|eot|>\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<|head|>assistant<|body|>" }}{% endif %}""",
}


def save_tokenizer(folder, style):
    backend = sentencepiece_style() if style == "mistral" else byte_level()
    backend.add_special_tokens(["<|head|>", "<|body|>"])
    if style != "mistral":  # as Llama 3's: a begin token, and offsets without their spaces
        begin = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        backend.post_processor = processors.Sequence([processors.ByteLevel(), begin])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATES.get(style),
    ).save_pretrained(folder)
    return folder


def turns(*texts, system=None):
    """The user's and the assistant's `texts` in turn."""
    messages = [{"role": "system", "content": system}] if system else []
    roles = ("user", "assistant")
    return messages + [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]


def random_chats(count):
    """Conversations of one or two exchanges, each of under 64 tokens."""
    rng, words = random.Random(0), ["the", "small", "cat", "sleeps", "is", "it", "red", "no"]
    return [
        turns(*(" ".join(rng.choices(words, k=rng.randint(1, 2))) for _ in range(2 + n % 2 * 2)))
        for n in range(count)
    ]


def write_chats(path, chats):
    return write(path, json_lines({"messages": messages} for messages in chats))


def prepared(path, tokenizer, **keys):
    """For each record of the file: its ids, and the text of each run of tokens that is learned."""
    corpus = prepare_corpus(DataConfig(path=str(path), tokenizer=str(tokenizer), **keys))
    ((prefix, _),) = corpus.sources[0].parts
    file, records = IndexedDataset(prefix), []
    ends = np.cumsum(file.lengths.read(0, len(file.lengths)))
    for start, stop in zip([0, *ends], ends, strict=False):
        ids, learned = file.tokens.read(start, stop), ~file.in_prompt(start, stop)
        runs = np.split(ids, np.flatnonzero(np.diff(learned)) + 1)[int(not learned[0]) :: 2]
        records.append((ids.tolist(), [corpus.tokenizer.decode(run, True) for run in runs]))
    return records


def their_ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)
