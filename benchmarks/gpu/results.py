"""The results file, to which each part adds. It holds the results of one setup only."""

import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from benchmarks.gpu.workers import Result
from runner.files import write_atomically

FORMAT = 2


class ResultsFile:
    def __init__(self, path: Path, setup: Mapping[str, Any]) -> None:
        self.path, self._header = path, {"format": FORMAT, "setup": dict(setup)}
        path.parent.mkdir(parents=True, exist_ok=True)

    def add(self, part: str, name: str, result: Result, part_seconds: float) -> dict[str, Any]:
        """Record a result in place of any earlier one of that name. Returns the file's content."""
        with FileLock(self.path.with_name(f".{self.path.name}.lock")):
            content = self._content_to_extend()
            entry = content["parts"].setdefault(part, {"seconds": 0, "results": {}})
            entry["seconds"] = round(part_seconds, 1)
            entry["results"][name] = result
            write_atomically(self.path, json.dumps(content, indent=1) + "\n")
        return content

    def _content_to_extend(self) -> dict[str, Any]:
        if self.path.exists():
            try:
                content = json.loads(self.path.read_bytes())
            except ValueError:
                content = None
            if not (mismatch := self._mismatch(content)):
                return content
            spare = (self.path.with_stem(f"{self.path.stem}.{n}") for n in itertools.count(1))
            kept = self.path.rename(next(path for path in spare if not path.exists()))
            print(f"{self.path} {mismatch}, so it is now {kept}", flush=True)
        return self._header | {"parts": {}}

    def _mismatch(self, content: Any) -> str | None:
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            return f"isn't a results file of format {FORMAT}"
        ours, theirs = self._header["setup"], content.get("setup", {})
        differing = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
        return f"differs in {', '.join(differing)}" if differing else None
