"""Whether a completion gives a record's answer: GRPO's built-in reward, and `eval.generate`."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from runner.tokenizers.chat_dialect import END_THINK

FINAL = "####"  # in GSM8K, what follows it on the last line is the result of a worked solution
NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")


def exact_match(completion: str, record: Mapping[str, Any]) -> float:
    """1 if the reply, without its reasoning and the white space around it, is the `answer`.

    Where the answer is a worked solution, the reply may be one too. Then only their results count.
    """
    reply, answer = completion.rpartition(END_THINK)[2].strip(), str(record["answer"]).strip()
    if FINAL not in answer:
        return float(reply == answer)
    return float(_result(reply) == _result(answer))


def _result(solution: str) -> Decimal | str:
    """The first number after the first `FINAL`, or else the last number of all."""
    _, mark, rest = solution.partition(FINAL)
    numbers = NUMBER.findall(rest)[:1] if mark else NUMBER.findall(solution)
    return Decimal(numbers[-1].replace(",", "")) if numbers else (rest or solution).strip()
