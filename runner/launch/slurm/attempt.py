"""One start of a Slurm job: the folder in which its ranks leave word for its batch process."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

ATTEMPT_VARIABLE = "LOCKSTEP_ATTEMPT"
STACKS_S = 3  # what the ranks get to write their stacks, before they are killed

Word = Literal["result", "signal", "failure"]


class Failure(NamedTuple):
    cause: str
    rank: int | None  # the rank that reported it, if one did
    is_retryable: bool  # a restart, perhaps on other nodes, may cure it


@dataclass(frozen=True)
class Attempt:
    folder: Path

    def tell(self, word: Word, value: object) -> bool:
        """Whether this rank was the first to say so. Only the first is heard."""
        with contextlib.suppress(FileExistsError), (self.folder / word).open("x") as file:
            json.dump(value, file)
            return True
        return False

    def words(self) -> dict[str, Any]:
        heard = {}
        for path in self.folder.glob("[!.]*"):
            with contextlib.suppress(ValueError):  # the rank was killed as it spoke
                heard[path.name] = json.loads(path.read_text())
        return heard
