"""Which fields of a record hold its text or its conversation."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from runner.errors import InputError

BLANKS = (None, "")  # a table gives every row every column, and fills the unused cells with these
SHAREGPT, ALPACA = ["conversations"], ["instruction", "output"]
BESIDE_A_CONVERSATION = ("system", "tools", "functions", "chat_template_kwargs", "input", "history")


class Fields(NamedTuple):
    """The names under which records hold their text."""

    text: str = "text"
    prompt: str = "prompt"
    completion: str = "completion"
    messages: str | None = "messages"

    @property
    def known(self) -> list[str]:
        """Every name that may be read."""
        forms = (name for form in self._conversation_forms for name in form)
        return [self.text, self.prompt, self.completion, *forms, *BESIDE_A_CONVERSATION]

    @property
    def changed(self) -> dict[str, str]:
        """The names that the user has chosen, by their config keys."""
        names = zip(self._fields, self, Fields(), strict=True)
        return {
            f"data.{key}_field": name for key, name, usual in names if name not in (usual, None)
        }

    def among(self, names: Iterable[str]) -> list[str]:
        """Those of a table's columns that may hold its text or its conversation."""
        present = set(names)
        forms = (form for form in self._conversation_forms if present.issuperset(form))
        return list(dict.fromkeys(name for form in (self._plain(present), *forms) for name in form))

    def columns(self, names: Sequence[str]) -> list[str]:
        """Those of a table's columns that may be read."""
        found = self.among(names)
        optional = BESIDE_A_CONVERSATION if found != self._plain(set(names)) else ()
        return found + [name for name in optional if name in names and name not in found]

    def chosen(
        self, record: Mapping[str, Any], version: int, has_template: bool = True
    ) -> list[str]:
        """The fields to read: a conversation's, a prompt and a completion, or else the text.

        Beside a conversation, the text is read if the user has named its field, if there is no
        chat template, or in version 1.
        """
        plain, blanks = self._plain(set(record)), (None,) if version == 1 else BLANKS
        if len(plain) == 3:
            plain = plain[:1] if record[self.completion] in blanks and record[self.text] else plain
        plain = plain[-2:]
        forms = [form for form in self._conversation_forms if record.keys() >= set(form)]
        filled = [form for form in forms if record[form[0]] not in BLANKS]
        is_usable = filled and (filled[0] == ALPACA or _is_list(record[filled[0][0]]))
        prefers_plain = version == 1 or self._names_plain_text or not (is_usable and has_template)
        if prefers_plain and plain and record[plain[-1]] not in blanks:
            return plain
        return next(filter(None, (*filled, plain, *forms)), [self.text])

    def missing(self, place: str, names: Iterable[str]) -> InputError:
        found = ", ".join(json.dumps(name[:40]) for name in list(names)[:12]) or "none"
        return InputError(
            f'{place}: there is no field "{self.text}" (its fields: {found}). Set '
            "data.text_field, or data.prompt_field and data.completion_field, or "
            "data.messages_field, or fix the file"
        )

    @property
    def _conversation_forms(self) -> list[list[str]]:
        if self.messages is None:
            return []
        return [[self.messages], SHAREGPT, *([] if self._names_plain_text else [ALPACA])]

    @property
    def _names_plain_text(self) -> bool:
        return self[:3] != Fields()[:3]

    def _plain(self, present: set[str]) -> list[str]:
        pair = [self.prompt, self.completion]
        found = [self.text] if self.text in present else []
        return found + pair if self.text == "text" and set(pair) <= present else found


def _is_list(value: object) -> bool:
    """A table's cell holds a list as text."""
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))
