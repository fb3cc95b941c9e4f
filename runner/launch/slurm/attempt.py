"""One start of a Slurm job: the folder in which its ranks report to the supervisor."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

ATTEMPT_VARIABLE = "LOCKSTEP_ATTEMPT"
STACKS_S = 3  # how long the ranks have to write their stacks, before they are killed

ReportKind = Literal["result", "signal", "failure"]


class Failure(NamedTuple):
    cause: str
    rank: int | None  # the rank that reported it, if one did
    is_retryable: bool  # a restart, perhaps on other nodes, may fix it


@dataclass(frozen=True)
class Attempt:
    folder: Path

    def report(self, kind: ReportKind, value: object) -> bool:
        """Only the first report of each kind is kept. Returns False if there already is one."""
        try:
            with (self.folder / kind).open("x") as file:
                json.dump(value, file)
        except OSError as error:  # on a full disk, the supervisor has srun's messages alone
            return not isinstance(error, FileExistsError)
        return True

    def reports(self) -> dict[str, Any]:
        found = {}
        for path in self.folder.glob("[!.]*"):
            with contextlib.suppress(ValueError):  # the rank was killed while it wrote
                found[path.name] = json.loads(path.read_text())
        return found
