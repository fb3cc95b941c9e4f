"""The token files that a run has open, and the check that they stay as they were at its start."""

import functools
import os
from collections.abc import Iterable

from runner.data.preprocessing.cache import stamp_of
from runner.data.preprocessing.corpus import Source
from runner.data.preprocessing.summary import summary_of
from runner.data.raw_tokens import TokenFile, data_path, open_tokens
from runner.errors import RunError

MAX_OPEN = 128  # token files, of up to three descriptors each
MAX_REREAD = 256 << 20  # bytes


class TokenFiles:
    def __init__(self, sources: Iterable[Source]) -> None:
        self.open = functools.lru_cache(MAX_OPEN)(open_tokens)
        self.known = {
            file: (summary, source.stamps[file])
            for source in sources
            for file, summary in source.parts
        }

    def check_unchanged(self, file: TokenFile) -> None:
        """Call this after reading from `file`. It takes one `fstat` for each of its descriptors.

        `touch` and `chmod` change a stamp too, so a small file is then read through again. That
        would stall every rank on a large one, which goes by its size and modification time.
        """
        dataset, (summary, then) = self.open(file), self.known[file]
        now = stamp_of(os.fstat(part.descriptor) for part in dataset.files)
        if now == then:
            return
        sizes, modified = slice(0, None, 3), slice(1, None, 3)
        if now[sizes] != then[sizes]:
            is_same = False
        elif sum(now[sizes]) <= MAX_REREAD:
            is_same = summary_of(dataset, lambda _: None) == summary
        else:
            is_same = now[modified] == then[modified]
        if not is_same:
            raise RunError(
                f"{data_path(file)} was changed while the run was reading it; restore it, and "
                "resume from the last checkpoint"
            )
        self.known[file] = summary, now
