"""The built-in text: Python's help topics, and some of its standard library's source."""

import json
import sysconfig
import zlib
from pathlib import Path
from pydoc_data.topics import topics

from runner.data.preprocessing.cache import TokenCache, digest
from runner.data.preprocessing.fields import Fields
from runner.errors import InputError
from runner.files import write_atomically

MODULES = (
    "argparse calendar configparser dataclasses difflib enum fractions functools heapq inspect "
    "ipaddress pickle pprint queue random shutil statistics subprocess tempfile textwrap "
    "threading typing"
)
PARAGRAPHS_PER_DOCUMENT = 12


def builtin_documents() -> list[str]:
    """Short documents in a fixed, mixed order, so that every split has both prose and code."""
    library = Path(sysconfig.get_path("stdlib"))
    files = (library / f"{module}.py" for module in MODULES.split())
    texts = [*topics.values(), *(file.read_text("utf-8") for file in files if file.is_file())]
    documents = [
        "\n\n".join(paragraphs[start : start + PARAGRAPHS_PER_DOCUMENT])
        for paragraphs in (text.split("\n\n") for text in texts)
        for start in range(0, len(paragraphs), PARAGRAPHS_PER_DOCUMENT)
    ]
    return sorted(documents, key=lambda document: zlib.crc32(document.encode()))


def builtin_file(cache: TokenCache, fields: Fields) -> Path:
    """The documents as a file in the cache, so that they are tokenized like any others."""
    text = "".join(json.dumps({fields.text: document}) + "\n" for document in builtin_documents())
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
