"""Which code a run was made with."""

import hashlib
import platform
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

import runner
from runner.config import keys
from runner.config.references import file_to_read, references_in
from runner.config.schema import Config


def code_versions(config: Config) -> dict[str, str]:
    """Versions, and digests of our source and the user's, so that a resume can say what changed."""
    package = Path(runner.__file__).parent
    source = sorted({*package.rglob("*.py"), *(package / "models").rglob("*.py")})
    versions = {
        "lockstep": runner.__version__,
        "lockstep source": _digest(source),
        "torch": version("torch"),
        "python": platform.python_version(),
    }
    for key, value in keys.values(config).items():
        sources = (reference.rpartition(":")[0] for reference in references_in(value))
        files = (file_to_read(source) for source in sources if source.endswith(".py"))
        if found := [file for file in files if file.is_file()]:
            versions[f"{key} source"] = _digest(found)
    return versions


def _digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]
