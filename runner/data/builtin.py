"""The built-in text: Python's help topics, and some of its standard library's source."""

import sysconfig
import zlib
from pathlib import Path
from pydoc_data.topics import topics

MODULES = (
    *("argparse", "calendar", "configparser", "dataclasses", "difflib", "enum", "fractions"),
    *("functools", "heapq", "inspect", "ipaddress", "pickle", "pprint", "queue", "random"),
    *("shutil", "statistics", "subprocess", "tempfile", "textwrap", "threading", "typing"),
)
PARAGRAPHS_A_DOCUMENT = 12


def builtin_documents() -> list[str]:
    """Short documents in a fixed, mixed order, so that every split has both prose and code."""
    library = Path(sysconfig.get_path("stdlib"))
    files = (library / f"{module}.py" for module in MODULES)
    texts = [*topics.values(), *(file.read_text("utf-8") for file in files if file.is_file())]
    documents = [
        "\n\n".join(paragraphs[start : start + PARAGRAPHS_A_DOCUMENT])
        for paragraphs in (text.split("\n\n") for text in texts)
        for start in range(0, len(paragraphs), PARAGRAPHS_A_DOCUMENT)
    ]
    return sorted(documents, key=lambda document: zlib.crc32(document.encode()))
