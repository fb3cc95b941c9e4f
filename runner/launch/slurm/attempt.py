"""One start of a Slurm job: the folder in which its ranks report to the supervisor."""

import contextlib
import json
import os
from collections.abc import Sequence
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
    suspects: Sequence[int] = ()  # the ranks whose GPU failed, or that didn't answer


@dataclass(frozen=True)
class Attempt:
    folder: Path

    @classmethod
    def current(cls) -> "Attempt | None":
        """That of this rank, if a supervisor started it."""
        return cls(Path(folder)) if (folder := os.environ.get(ATTEMPT_VARIABLE)) else None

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

    def check_in(self, rank: int) -> None:
        """Tell on which node `rank` is, by Slurm's name for it, which may not be its host's."""
        self._post("node", rank, os.environ.get("SLURMD_NODENAME"))

    def post_silent(self, watcher: int, ranks: Sequence[int]) -> None:
        """Tell which ranks `watcher` finds silent now."""
        self._post("silent", watcher, ranks)

    def post_failure(self, rank: int, failure: Failure) -> bool:
        """Returns whether it is the first. Of the others, only their suspects are kept."""
        if failure.suspects:
            self._post("suspects", rank, failure.suspects)
        return self.report("failure", failure)

    def faulty_nodes(self) -> list[str]:
        """The nodes of the ranks that failed, and not of those that only noticed.

        A rank that is cut off finds rank 0 silent, so rank 0's word counts first. If most nodes
        seem to have failed, the fault is more likely the witness's, or that of the whole job.
        """
        nodes, silent = self._posts("node"), self._posts("silent")
        reported = Failure(*failure).suspects if (failure := self.reports().get("failure")) else ()
        suspects = reported or next(filter(None, map(silent.get, sorted(silent))), ())
        by_anyone = set(suspects).union(*self._posts("suspects").values())
        if len({nodes.get(rank) for rank in by_anyone}) > max(1, len(set(nodes.values())) // 2):
            return []
        return sorted({node for rank in suspects if (node := nodes.get(rank))})

    def _post(self, kind: str, rank: int, value: object) -> None:
        with contextlib.suppress(OSError):
            (self.folder / f".{kind}-{rank}").write_text(json.dumps(value))

    def _posts(self, kind: str) -> dict[int, Any]:
        found = {}
        for path in self.folder.glob(f".{kind}-*"):
            with contextlib.suppress(ValueError):
                found[int(path.name.rpartition("-")[2])] = json.loads(path.read_text())
        return found
