"""The files of `eval.generate`: records with a prompt or a conversation, and an answer."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from runner.config.data import DataConfig
from runner.data.answers import accepted_answers
from runner.data.benchmark_files import benchmark_records
from runner.data.preprocessing.fields import listed_fields, parsed_cell
from runner.data.preprocessing.formats import ReadOptions
from runner.data.preprocessing.prompt_records import PromptFields
from runner.errors import amended
from runner.tokenizers.messages import Conversation

NEEDED = '"prompt", "messages" or "question", and "answer"'


class Problem(NamedTuple):
    prompt: str | Conversation
    answers: list[str]  # any of which is right
    place: str  # the file and the line


def read_problems(key: str, path: str, data: DataConfig, has_template: bool) -> Iterator[Problem]:
    fields = _ProblemFields(*ReadOptions.of(data).fields)
    for record, place, all_text in benchmark_records(key, path, fields, NEEDED, one_split=True):
        if all_text:
            record["answer"] = _listed(record.get("answer", ""))
        with amended(subject=place):
            prompt, answers = fields.prompt_of(record, has_template), accepted_answers(record)
        yield Problem(prompt, answers, place)


def _listed(cell: str) -> object:
    """The list of texts that a table's cell spells, or else the cell."""
    value = parsed_cell(cell) if cell.lstrip().startswith("[") else cell
    is_list = isinstance(value, list) and value and all(isinstance(each, str) for each in value)
    return value if is_list else cell


class _ProblemFields(PromptFields):
    """`data.*_field` describe the training data, so a benchmark may have the usual names too."""

    def prompts(self, has_template: bool = True) -> list[str]:
        usual = PromptFields().prompts(has_template)
        return list(dict.fromkeys([*super().prompts(has_template), *usual]))

    def no_prompt(self, names: Iterable[str]) -> str:
        return f"a record needs {NEEDED}. This has no prompt (its fields: {listed_fields(names)})"
