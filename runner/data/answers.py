"""Whether a completion gives a record's answer: GRPO's built-in reward, and `eval.generate`.

answer                  matches                             doesn't match
"Paris"                 " Paris\\n", "So: \\boxed{Paris}"     "paris", "It is Paris"
72, 72.0 or "72.0"      "72", "6 * 12 = 72\\n#### 72"        "072", "It is 72"
["yes", "true"]         either
"6 * 12\\n#### 72"       "It is $72.00", "#### 72\\n5 left"   "72 or 73"
"""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from runner.errors import InputError
from runner.tokenizers.chat_dialect import END_THINK, THINK
from runner.tokenizers.messages import shown

DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
NUMBER = re.compile(rf"(?:(?<![\w)])-\$?)?(?:{DIGITS})")
# In GSM8K, #### comes before the result. In Markdown, "#### 1. Add the eggs" is a heading, and
# "#### 3/4" has no one number.
MARKED_NUMBER = re.compile(rf"####\s*\$?(?>({NUMBER.pattern}))(?!\w|[.):][ \t]+\S|[/:^+*-]\S)")
MARKED_LAST_LINE = re.compile(r"####[ \t]*(\S.*)\Z")
BOX = "\\boxed{"
PLAIN_SPELLING = {"{,}": ",", ",\\!": ",", "\\$": "$", "\N{MINUS SIGN}": "-"}


def exact_match(completion: str, record: Mapping[str, Any]) -> float:
    """1 if the reply, or the result that it marks, is the `answer`. Reasoning doesn't count.

    Where the answer is a worked solution with a number as its result, only that number counts.
    """
    answers, reply = accepted_answers(record), _without_reasoning(completion)
    return float(not reply.startswith(THINK) and any(_gives(reply, each) for each in answers))


def accepted_answers(record: Mapping[str, Any]) -> list[str]:
    """Raises an `InputError` if the record has none."""
    given = record.get("answer")
    if isinstance(given, int | float | Decimal) and not isinstance(given, bool):
        given = format(number, "f") if (number := Decimal(str(given))).is_finite() else None
    listed: list[Any] = given if isinstance(given, list) else ["" if given is None else given]
    if not all(isinstance(each, str) for each in listed):
        raise InputError(f'"answer" is {shown(given)}, not a text, a number or a list of texts')
    if not (answers := [text for each in listed if (text := _without_reasoning(each))]):
        raise InputError('it has no "answer"')
    # pandas writes 72 as 72.0 once its column has a fraction or a gap.
    whole = [match[1] for each in answers if (match := re.fullmatch(r"(-?\d+)\.0", each))]
    return list(dict.fromkeys(answers + whole))


def _without_reasoning(text: str) -> str:
    return text.rpartition(END_THINK)[2].strip()


def _gives(reply: str, answer: str) -> bool:
    if reply == answer:
        return True
    result, marked = _marked_result(answer), _marked_result(reply)
    if result is None:
        are_numbers = all(NUMBER.fullmatch(_plain(each)) for each in (marked or "", answer))
        return _numbers(marked or "") == _numbers(answer) if are_numbers else marked == answer
    if not NUMBER.fullmatch(_plain(result)):
        return result in (reply, marked)
    numbers = _numbers(marked or "") or _numbers(reply)[-1:]
    return numbers == _numbers(result)


def _marked_result(solution: str) -> str | None:
    """The first number after #### or a later \\boxed{}, or else a last line after ####."""
    number = MARKED_NUMBER.search(solution)
    if number and BOX not in solution[number.end() :]:
        return number[1]
    if BOX in solution:
        rest, depth = solution.rpartition(BOX)[2], 1
        for brace in re.finditer("[{}]", rest):
            if not (depth := depth + (1 if brace[0] == "{" else -1)):
                return rest[: brace.start()].strip()
    return line[1] if (line := MARKED_LAST_LINE.search(solution)) else None


def _numbers(text: str) -> list[Decimal]:
    return [Decimal(re.sub("[,$]", "", number)) for number in NUMBER.findall(_plain(text))]


def _plain(text: str) -> str:
    for spelling, plain in PLAIN_SPELLING.items():
        text = text.replace(spelling, plain)
    return text
