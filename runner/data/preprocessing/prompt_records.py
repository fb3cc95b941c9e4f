"""Records that hold a prompt for the model to complete, as GRPO and `eval.generate` read them.

    {"prompt": "2+2=", "answer": "4"}                                   continued as it stands
    {"messages": [{"role": "user", "content": "2+2?"}], "answer": "4"}  by the chat template
    {"question": "What is 2+2?", "answer": "It is 4.\\n#### 4"}          GSM8K: a user's turn

`prompt` may be a list of messages too, and beside a `system` field it is a user's turn. Without a
chat template, a question is put as lm-evaluation-harness puts it.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from runner.data.preprocessing.fields import (
    BESIDE_A_CONVERSATION,
    BLANKS,
    Fields,
    RecordKind,
    completed_conversation,
    instruction_turns,
    listed_fields,
    messages_in,
)
from runner.errors import InputError
from runner.tokenizers.messages import Conversation, Message, checked_messages, shown

QUESTIONS = ("question", "problem", "query", "instruction", "input")  # GSM8K's, MATH's and others
QUESTION_LABEL = "Question:"


def stops_after(prompt: str | Conversation) -> tuple[str, ...]:
    """Stop strings for a base model, which would answer and then make up the next question."""
    return (QUESTION_LABEL,) if isinstance(prompt, str) and QUESTION_LABEL in prompt else ()


class PromptFields(Fields):
    """Tables are read with all their columns, which a reward function may need."""

    @property
    def known(self) -> list[str]:
        return ["answer", *BESIDE_A_CONVERSATION, *self.prompts()]

    @property
    def chats(self) -> list[str]:
        """The fields that hold only conversations."""
        return [] if self.messages is None else [self.messages, "conversations"]

    def prompts(self, has_template: bool = True) -> list[str]:
        """The fields that may hold the prompt. The first that is filled does."""
        if self.prompt != Fields().prompt:
            return [self.prompt]
        if has_template:  # many sets repeat the first of their `messages` as a `prompt`
            return [*self.chats, self.prompt, *QUESTIONS]
        return [self.prompt, *QUESTIONS, *self.chats]

    def among(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.prompts()]

    def columns(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name] if self.among(names) else []

    def kind_of(self, record: Mapping[str, Any], has_template: bool = True) -> RecordKind:
        filled = [n for n in self.prompts(has_template) if record.get(n) not in (*BLANKS, [])]
        return RecordKind("whole", filled[:1])

    def missing(self, place: str, names: Iterable[str]) -> InputError:
        return InputError(f"{place}: {self.no_prompt(names)}")

    def prompt_of(self, record: Mapping[str, Any], has_template: bool) -> str | Conversation:
        asked = self.text_or_turns(record, has_template)
        return asked if isinstance(asked, str) else completed_conversation(asked, record)

    def text_or_turns(self, record: Mapping[str, Any], has_template: bool) -> str | list[Message]:
        """A conversation loses its last turns of the assistant, which are what it is to write."""
        if not (names := PromptFields.kind_of(self, record, has_template).names):
            raise InputError(self.no_prompt(record))
        name, value = names[0], record[names[0]]
        if (messages := messages_in(record, name)) is not None:
            while messages and messages[-1]["role"] == "assistant":
                messages.pop()
            if not messages:
                raise InputError(f'"{name}" has only turns of the assistant')
            return messages
        if not isinstance(value, str) or name in (*self.chats, *PromptFields().chats):
            raise InputError(f'"{name}" is {shown(value)}, not a prompt or a list of messages')
        turns = [{"role": "user", "content": value}]
        if name == "instruction":
            turns = checked_messages(instruction_turns(record))
        is_question = name in QUESTIONS and name != self.prompt
        if turns[1:] or (has_template and (is_question or "system" in record)):
            return turns
        text = turns[0]["content"]
        text = f"{QUESTION_LABEL} {text}\nAnswer:" if is_question else text
        return f"{record['system']}\n\n{text}" if record.get("system") else text

    def no_prompt(self, names: Iterable[str]) -> str:
        return (
            f"there is no prompt in {' or '.join(map(shown, self.prompts()))} (its fields: "
            f"{listed_fields(names)}). Set data.prompt_field, or fix the file"
        )
