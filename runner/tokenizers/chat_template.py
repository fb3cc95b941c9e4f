"""A tokenizer's chat template: rendering a conversation, and the prompt for its next turn.

    checked messages -> `adapted` -> `render` -> text -> `encode` -> ids and offsets

Templates are arbitrary Jinja, so what one does is found by rendering small conversations with
`MARK` as a message's text. For example, an assistant's `MARK` may give
`<|im_start|>assistant MARK<|im_end|>`, which shows that a turn ends with `<|im_end|>`.

A rendered conversation is one string, in which a user's `<|im_end|>` would be the template's own.
So `adapted` puts `ESCAPE` inside each such name. A tokenizer finds its added tokens first and
normalizes afterwards, so one that deletes `ESCAPE` in its normalizer spells the name out.
"""

import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2
import numpy as np
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from numpy.typing import NDArray

from runner.errors import InputError, amended
from runner.tokenizers.chat_dialect import END_THINK, QUESTION, THINK, Dialect, probe_call
from runner.tokenizers.messages import Conversation, Message, shown
from runner.tokenizers.tokenizer import Ids, Tokenizer, load_tokenizer

# Unicode reserves these noncharacters for a program's internal use.
MARK, ESCAPE = "\ufdd0\ufdd1", "\ufdd2\ufdd3"
MARKED_TURN = {"role": "assistant", "content": MARK}
LONGEST_TOKEN = 256  # characters
SURROGATE = re.compile("[\ud800-\udfff]")
FULL_STOP = re.compile(r"(?<!\.)\.\s*\Z")
VARIABLES = "chat_template_kwargs"  # the tokenizer's setting that holds `data.chat_template_kwargs`
AROUND_GENERATION = "lockstep_around_generation"  # a variable: text for both ends of each block
RESERVED = {"messages", "tools", "add_generation_prompt", "strftime_now", AROUND_GENERATION}
PROMPT_TAIL = 16  # tokens, which hold `<think>` and the white space after it


class TemplateError(InputError):
    """The template is at fault, whatever the conversation."""


class TurnEnding(NamedTuple):
    """What a template writes after the text of an assistant's turn."""

    token: str  # the special token at which the model stops
    closing: str  # all from the text through that token
    tail: str  # all after the text, if the conversation ends there

    @property
    def opens_next_turn(self) -> bool:
        """As in GLM-4, where the model stops by writing `<|user|>`."""
        return not self.tail.startswith(self.closing)

    @property
    def trailer(self) -> str:
        """All after the token, if the conversation ends there."""
        return self.tail[len(self.closing) :]


class ChatTemplate:
    """Renders conversations as `transformers`' `apply_chat_template` does.

    `prompt` takes any checked conversation. The other methods take one that is `adapted`.
    """

    def __init__(self, tokenizer: Tokenizer, date: str | None = None) -> None:
        """The template prints `date` in place of the present time."""
        if not (given := tokenizer.settings.get("chat_template")):
            raise TemplateError(
                "a conversation needs a chat template, and the tokenizer has none; set "
                "data.chat_template to a Jinja file, or to a model that has one"
            )
        self.tokenizer, self.sources = tokenizer, _by_name(given)
        self._compile = functools.cache(_sandbox().from_string)
        self._dialect = functools.cache(self._find_dialect)
        self._ending = functools.cache(self._find_ending)
        self.special_tokens = {
            name: token
            for name, token in tokenizer.settings.items()
            if name.endswith("_token") and isinstance(token, str)
        }
        if isinstance(named := tokenizer.settings.get("extra_special_tokens"), dict):
            self.special_tokens |= named
        self._defaults: dict[str, Any] = {"documents": None, "add_generation_prompt": False}
        self._defaults |= self.special_tokens | tokenizer.settings.get(VARIABLES, {})
        if date is not None:
            self._defaults["strftime_now"] = datetime.fromisoformat(date).strftime

    def prompt(
        self,
        conversation: Conversation,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        opening: str = "",
    ) -> list[int]:
        """The ids after which the model writes the assistant's next turn, or more of the last.

        They end with `opening`, as if the model had written it.
        """
        if add_generation_prompt and continue_final_message:
            raise InputError("continue_final_message needs add_generation_prompt to be false")
        conversation = self.adapted(conversation)
        if continue_final_message:
            text = self._continued(conversation)
        else:
            text = self.render(conversation, add_generation_prompt=add_generation_prompt)
        self.check_tools(conversation, text)
        messages = conversation.messages
        for index, message in enumerate(messages):
            self.check_calls(message, index, text)
        others = [index for index, message in enumerate(messages) if message["role"] != "assistant"]
        if dropped := self.dropped(conversation, others):
            raise InputError(drops_message(conversation, dropped[0]))
        ids: list[int] = self.encode(text + self._escapers[1].escaped(opening))[0].tolist()
        return ids

    @property
    def end_of_turn(self) -> int:
        """The id of the token that the template puts after the assistant's text."""
        token = self.tokenizer.token_id(self.ending(Conversation([])).token)
        assert token is not None
        return token

    @functools.cached_property
    def end_ids(self) -> list[int]:
        """`end_of_turn`, and the token that ends a turn with calls, if that is another."""
        ending = self.ending(Conversation([]), before_tool=True)
        name = ending.token if ending.opens_next_turn else self._token_after_calls(ending.trailer)
        token = self.tokenizer.token_id(name) if name else None
        return list(dict.fromkeys([self.end_of_turn, self.end_of_turn if token is None else token]))

    @property
    def has_reasoning(self) -> bool:
        """Whether a reply may begin with a `<think>` block."""
        return any(tag in text for text in self.sources.values() for tag in (THINK, END_THINK))

    def stops_at(self, name: str | None) -> bool:
        """Whether a model that was trained with this template stops at the token."""
        ends = self.tokenizer.eod, *self.end_ids
        return name is not None and self.tokenizer.token_id(name) in ends

    def last_token(self, text: str, trailer: str = "") -> str | None:
        """The added token with which `text` ends, before any `trailer` and white space."""
        text = text.removesuffix(trailer).rstrip()
        names = self._added_token.findall(text[-LONGEST_TOKEN:])
        return names[-1] if names and text.endswith(names[-1]) else None

    def adapted(self, conversation: Conversation) -> Conversation:
        """In the template's dialect, and with the names of special tokens kept as text."""
        self.check_not_reserved(conversation.variables or {})
        dialect, (given, own) = self._dialect(self.source(conversation)), self._escapers
        messages = [
            (own if message["role"] == "assistant" else given).escaped(dialect.adapted(message))
            for message in conversation.messages
        ]
        return Conversation(messages, *map(given.escaped, conversation[1:]))

    def render(self, conversation: Conversation, **variables: object) -> str:
        return self._render(self.source(conversation), conversation, **variables)

    def encode(self, text: str) -> tuple[Ids, NDArray[np.int64]]:
        """The ids of a rendered text, and where in it each starts and stops."""
        if SURROGATE.search(text):
            raise InputError("the conversation isn't UTF-8")
        if ESCAPE not in text:
            return self.tokenizer.encode_with_offsets(text)
        ids, offsets = self._unescaping_tokenizer.encode_with_offsets(text)
        # A Unigram vocabulary has the names among its ordinary pieces, too.
        names = self._escapers[0].names
        is_named = np.isin(ids, [self.tokenizer.token_id(name) or 0 for name in names])
        for start, stop in offsets[is_named]:
            name = text[start:stop].replace(ESCAPE, "").strip()
            if ESCAPE in text[start:stop] and name in names:
                raise InputError(
                    f"a message holds {name}, which this tokenizer reads only as its special "
                    "token and can't keep as text"
                )
        return ids, offsets

    def ending(self, conversation: Conversation, before_tool: bool = False) -> TurnEnding:
        """How a turn ends that the user answers, or else a tool."""
        return self._ending(self.source(conversation), before_tool)

    def source(self, conversation: Conversation) -> str:
        name = "tool_use" if conversation.tools and "tool_use" in self.sources else "default"
        if name not in self.sources:
            raise TemplateError(
                f"none of the tokenizer's chat templates ({', '.join(self.sources)}) is named "
                "default; save one as a Jinja file, and set data.chat_template to it"
            )
        return self.sources[name]

    def reads(self, name: str) -> bool:
        return any(re.search(rf"\b{re.escape(name)}\b", text) for text in self.sources.values())

    def dropped(self, conversation: Conversation, indices: Iterable[int]) -> list[int]:
        """Those of these messages whose text the generation prompt leaves out.

        They are marked and not searched for, as a template may trim or quote a text.
        """
        messages = conversation.messages.copy()
        indices = [index for index in indices if (messages[index]["content"] or "").strip()]
        for index in indices:
            content = f"{messages[index]['content']}{MARK}{index};"
            messages[index] = messages[index] | {"content": content}
        text = self.render(conversation._replace(messages=messages), add_generation_prompt=True)
        found = set(re.findall(rf"{MARK}(\d+);", text))
        return [index for index in indices if str(index) not in found]

    def check_tools(self, conversation: Conversation, text: str, advice: str = "") -> None:
        """A template that knows no tools leaves them out without an error."""
        schemas = (t.get("function", t) for t in conversation.tools or () if isinstance(t, dict))
        names = [str(schema.get("name", "")) for schema in schemas if isinstance(schema, dict)]
        if conversation.tools and not (self.reads("tools") and all(n in text for n in names)):
            raise InputError(f"the chat template drops the conversation's tools{advice}")

    def check_calls(self, message: Message, index: int, text: str) -> None:
        """Some templates write no calls, and some only the first of a turn."""
        names = [str(call["function"]["name"]) for call in message.get("tool_calls", ())]
        if names and not (
            self.reads("tool_calls") and all(text.count(n) >= names.count(n) for n in names)
        ):
            raise InputError(f"the chat template drops the tool_calls of message {index + 1}")

    def check_not_reserved(self, names: Iterable[str]) -> None:
        for name in names:
            if name in RESERVED or name in self.special_tokens:
                raise InputError(f"chat_template_kwargs can't set {name}")

    def _render(self, source: str, conversation: Conversation, **variables: object) -> str:
        given = {"messages": conversation.messages, "tools": conversation.tools}
        context = self._defaults | (conversation.variables or {}) | given | variables
        try:
            text = self._compile(source).render(context)
        except jinja2.TemplateSyntaxError as error:
            raise TemplateError(f"line {error.lineno} of the chat template: {error}") from error
        except Exception as error:  # an expression in a template can raise anything
            cause = FULL_STOP.sub("", str(error))  # a caller may go on after it
            raise InputError(f"the chat template fails: {cause}") from error
        for ours in (MARK, ESCAPE):  # JSON in ASCII and Python's syntax spell them out
            text = text.replace(ascii(ours)[1:-1], ours)
        return text

    def _probe(self, source: str, messages: list[Message], **variables: object) -> str:
        """The rendering, or an empty text if the template refuses these messages."""
        try:
            return self._render(source, self._probing(source, messages), **variables)
        except TemplateError:
            raise
        except InputError:
            return ""

    def _probing(self, source: str, messages: list[Message]) -> Conversation:
        """A template for tool use may fail without a list of tools."""
        return Conversation(messages, None if source == self.sources.get("default") else [])

    def _continued(self, conversation: Conversation) -> str:
        """The rendering up to the end of the last message's text."""
        last = conversation.messages[-1]
        marked = last | {"content": f"{last['content'] or ''}{MARK} "}
        text, found, after = self.render(conversation.before(-1, marked)).rpartition(MARK)
        if not found:
            raise InputError("the chat template drops the message that is to be continued")
        return text if after.startswith(" ") else text.rstrip()  # as the template trims it

    def _find_dialect(self, source: str) -> Dialect:
        return Dialect.of(source, functools.partial(self._probe, source, enable_thinking=True))

    def _find_ending(self, source: str, before_tool: bool) -> TurnEnding:
        try:
            text = self._render(source, self._probing(source, [QUESTION, MARKED_TURN]))
        except InputError as error:
            raise TemplateError(str(error)) from error
        _, found, tail = text.rpartition(MARK)
        if not found:
            raise TemplateError("the chat template leaves out the assistant's text")
        after = tail if tail.strip() else self._opener_after_turn(source, before_tool)
        if (match := re.match(rf"\s*({self._added_token.pattern})", after)) is None:
            raise TemplateError(
                f"the chat template follows the assistant's text with {shown(after)}, which is "
                "no special token of this tokenizer, so the model could not learn to stop; end "
                "the turn with {{ eos_token }}"
            )
        return TurnEnding(match[1], match[0], tail)

    def _token_after_calls(self, trailer: str) -> str | None:
        """Two calls are tried first, as the token after a single one may end only that call."""
        source, turn = self.source(Conversation([])), probe_call({})
        for count in (2, 1):
            calls = {"tool_calls": turn["tool_calls"] * count}
            text = self._probe(source, [QUESTION, self._dialect(source).adapted(turn | calls)])
            _, found, after = text.rpartition("probe_name")
            if found:
                return self.last_token(after, trailer)
        return None

    def _opener_after_turn(self, source: str, before_tool: bool) -> str:
        """What the template writes after the assistant's text if another message follows."""
        result = self._dialect(source).adapted({"role": "tool", "content": "Done"})
        for following in (result, QUESTION) if before_tool else (QUESTION,):
            after = self._probe(source, [QUESTION, MARKED_TURN, following]).partition(MARK)[2]
            if after.strip():
                return after
        return ""

    def _delimiters(self, source: str) -> Iterator[str]:
        """The added tokens between the messages' texts, but not those in the template's own prose.

        Prose begins with the first text that is more than a word, such as the name of a role.
        """
        system, user = ({"role": role, "content": MARK} for role in ("system", "user"))
        exchange = [user, MARKED_TURN]
        gaps = self._probe(source, [system, user]).split(MARK)
        for messages in (exchange, [*exchange, user]):  # a default system text precedes them
            gaps += self._probe(source, messages).split(MARK)[1:]
        for gap in gaps:
            pieces = re.split(f"({self._added_token.pattern})", gap)
            for before, name in zip(pieces[::2], pieces[1::2], strict=False):
                if len(before.split()) > 1:
                    break
                yield name

    @functools.cached_property
    def _added_token(self) -> re.Pattern[str]:
        return re.compile(_any_of(filter(str.strip, self.tokenizer.control_tokens)))

    @functools.cached_property
    def _escapers(self) -> tuple["_Escaper", "_Escaper"]:
        """For the text that the model is given, and for its own.

        Neither can open or close a turn. The model's own may hold other special tokens.
        """
        names = [name for source in self.sources.values() for name in self._delimiters(source)]
        ends = (self.special_tokens.get(name, "") for name in ("bos_token", "eos_token"))
        names += self._added_token.findall("".join(ends))
        delimiters = {name for name in names if "think" not in name.lower()}
        tokenizer = self.tokenizer
        ids = {name: tokenizer.token_id(name) or 0 for name in tokenizer.control_tokens}
        special = {name for name, token in ids.items() if not tokenizer.decode([token])}
        return _Escaper(delimiters | special), _Escaper(delimiters)

    @functools.cached_property
    def _unescaping_tokenizer(self) -> Tokenizer:
        definition = json.loads(self.tokenizer.definition)
        delete = {"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}
        steps = [delete, *filter(None, [definition.get("normalizer")])]
        definition["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in definition["added_tokens"]:
            if token["content"] in self._escapers[0].names:
                token["normalized"] = False  # or it would be looked for after the deletion
        return Tokenizer(json.dumps(definition), self.tokenizer.settings)


def opened_reasoning(tokenizer: Tokenizer, prompt: list[int]) -> str:
    """`<think>`, if the prompt has opened the reply's reasoning."""
    tail = tokenizer.decode(prompt[-PROMPT_TAIL:], special=True)
    return THINK if tail.rstrip().endswith(THINK) else ""


def drops_message(conversation: Conversation, index: int) -> str:
    role = conversation.messages[index]["role"]
    return f"the chat template drops the text of message {index + 1}, whose role is {role}"


def with_chat_template(
    tokenizer: Tokenizer, name: str | None, variables: Mapping[str, Any] | None = None
) -> Tokenizer:
    """`tokenizer` with `data.chat_template` and its variables, which are saved along with it."""
    if name is None and not variables:
        return tokenizer
    if tokenizer.kind == "char":
        raise InputError("data.chat_template needs another data.tokenizer than char, such as byte")
    settings = dict(tokenizer.settings)
    if name is not None:
        settings["chat_template"] = _named_template(name)
        settings.pop("split_special_tokens", None)  # a template writes special tokens as text
    merged = settings.pop(VARIABLES, {}) | dict(variables or {})
    if kept := {key: value for key, value in merged.items() if value is not None}:
        settings[VARIABLES] = kept
    changed = Tokenizer(tokenizer.definition, settings)
    changed.generation = tokenizer.generation
    if name is not None:
        with amended(subject=f"data.chat_template={name}"):
            ChatTemplate(changed).end_of_turn  # noqa: B018
    for key in (key for key in variables or {} if key in kept):
        with amended(subject=f"data.chat_template_kwargs.{key}"):
            template = ChatTemplate(changed)
            template.check_not_reserved([key])
            if not template.reads(key):
                raise InputError("the chat template has no such variable; null removes it")
    return changed


def prints_date(tokenizer: Tokenizer) -> bool:
    return "strftime_now" in json.dumps(tokenizer.settings.get("chat_template"))


def template_digest(tokenizer: Tokenizer) -> str:
    """A hash of the template and its variables."""
    template = json.dumps(tokenizer.settings.get("chat_template"))
    if variables := tokenizer.settings.get(VARIABLES):
        template += json.dumps(variables, sort_keys=True)
    return hashlib.sha256(template.encode()).hexdigest()[:16]


def _named_template(name: str) -> object:
    path = Path(name).expanduser()
    if path.is_file() and path.suffix != ".json":
        try:
            return path.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"data.chat_template={name} can't be read: {error}") from error
    if template := load_tokenizer(name, "data.chat_template").settings.get("chat_template"):
        return template
    raise InputError(f"data.chat_template={name} has no chat template")


def _by_name(templates: Any) -> dict[str, str]:
    """tokenizer_config.json holds one template, or a list of named ones."""
    if isinstance(templates, list):
        return {each["name"]: each["template"] for each in templates}
    return templates if isinstance(templates, dict) else {"default": templates}


class _Escaper:
    """Puts `ESCAPE` after the first character of each of `names`."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = {name for name in names if len(name.strip()) > 1}
        self._name = re.compile(_any_of(self.names))
        self._first_character = re.compile(f"(?={self._name.pattern}).", re.DOTALL)

    def escaped(self, value: Any) -> Any:
        """`value`, with the names escaped in each string that it holds."""
        if isinstance(value, str) and self._name.search(value):
            return self._first_character.sub(rf"\g<0>{ESCAPE}", value)
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(each) for key, each in value.items()}
        return list(map(self.escaped, value)) if isinstance(value, list) else value


def _any_of(names: Iterable[str]) -> str:
    """A pattern for the longest of `names` that matches."""
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"


class _GenerationTag(Extension):
    """`{% generation %}...{% endgeneration %}` encloses the text that the assistant writes."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        call = self.call_method("_enclose", [nodes.ContextReference()])
        return nodes.CallBlock(call, [], [], body).set_lineno(line)

    def _enclose(self, context: jinja2.runtime.Context, caller: Callable[[], str]) -> str:
        around = context.get(AROUND_GENERATION, "")
        return f"{around}{caller()}{around}"


def _sandbox() -> jinja2.Environment:
    """The filters, globals and tags of `transformers`, which is too slow to import for them.

    Templates come with downloaded models, so they can reach no file, module or attribute.
    """
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
