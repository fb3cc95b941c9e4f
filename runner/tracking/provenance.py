"""Which code a run was made with."""

import hashlib
import platform
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

import runner
from runner.config import keys
from runner.config.references import file_to_read, is_reference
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
        file = Path(value.rpartition(":")[0]) if isinstance(value, str) else Path()
        if file.suffix == ".py" and is_reference(value) and file_to_read(file).is_file():
            versions[f"{key} source"] = _digest([file_to_read(file)])
    return versions


def _digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]
