"""The data of a run without `data.path`: a small text or, for DPO and GRPO, a toy task.

The task is to name the most frequent of eight letters, as in "dbgbaebc=b", and then to stop.
"""

import json
import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from runner.data.preprocessing.cache import TokenCache, digest
from runner.data.preprocessing.formats import ReadOptions
from runner.errors import InputError
from runner.files import write_atomically

BUILTIN_MODULES = (
    "argparse calendar configparser dataclasses difflib enum fractions functools heapq inspect "
    "ipaddress pickle pprint queue random shutil statistics subprocess tempfile textwrap "
    "threading typing"
)
PARAGRAPHS_PER_DOCUMENT = 12
LETTERS, PROMPT_LETTERS, DRAWS = "abcdefgh", 8, 30_000


def builtin_documents() -> list[str]:
    """Python's help topics and some of its source, mixed so that every split has both."""
    library = Path(sysconfig.get_path("stdlib"))
    files = (library / f"{module}.py" for module in BUILTIN_MODULES.split())
    texts = [*topics.values(), *(file.read_text("utf-8") for file in files if file.is_file())]
    documents = [
        "\n\n".join(paragraphs[start : start + PARAGRAPHS_PER_DOCUMENT])
        for paragraphs in (text.split("\n\n") for text in texts)
        for start in range(0, len(paragraphs), PARAGRAPHS_PER_DOCUMENT)
    ]
    return sorted(documents, key=lambda document: zlib.crc32(document.encode()))


def builtin_file(cache: TokenCache, options: ReadOptions) -> Path:
    """The records as a file in the cache, so that they are tokenized like any others."""
    text = "".join(json.dumps(record) + "\n" for record in _records(options))
    path = cache.folder / "builtin" / f"{digest(text)}.jsonl"
    try:
        if not path.exists() or path.read_bytes() != text.encode():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, text)
    except OSError as error:
        raise InputError(
            f"the cache {cache.folder} can't be written to ({error.strerror}); "
            "choose another place with data.cache_dir"
        ) from error
    return path


def _records(options: ReadOptions) -> Iterator[dict[str, str]]:
    if options.holds == "documents":
        yield from ({options.fields.text: document} for document in builtin_documents())
        return
    for prompt, (answer, runner_up) in _puzzles().items():
        rest = {"chosen": answer, "rejected": runner_up}
        yield {options.fields.prompt: prompt} | (
            rest if options.holds == "preferences" else {"answer": answer}
        )


def _puzzles() -> dict[str, list[str]]:
    """Distinct prompts that have one answer, each with its two most frequent letters."""
    # NumPy guarantees that this generator's output never changes.
    drawn = np.random.RandomState(0).randint(len(LETTERS), size=(DRAWS, PROMPT_LETTERS))
    counts = (drawn[..., None] == np.arange(len(LETTERS))).sum(1)
    ranked = np.argsort(-counts, kind="stable")[:, :2]
    most, second = np.take_along_axis(counts, ranked, 1).T
    prompts, best = (np.array([*LETTERS])[x[most > second]].tolist() for x in (drawn, ranked))
    return {f"{''.join(prompt)}=": two for prompt, two in zip(prompts, best, strict=True)}
