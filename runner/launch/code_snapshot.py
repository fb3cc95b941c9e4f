"""A copy of the code as it is when a job or a sweep is launched, which later edits can't reach."""

import ast
import contextlib
import hashlib
import importlib.metadata
import importlib.util
import json
import platform
import secrets
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import runner
from runner.config import keys
from runner.config.schema import Config

FORMAT_VERSION = 1
VERSIONS = "versions.json"
MAX_DATA_BYTES = 2**20  # a larger file in a package is data, and not a part of its code


class CodeSnapshot:
    """The code that `configs` name, and what that imports from the working folder.

    With `rank_module` it has Lockstep too, and `python SNAPSHOT` calls that module's `main`.
    That puts it first on the path, whatever working folder and PYTHONPATH a container sets.
    """

    def __init__(self, parent: Path, configs: Iterable[Config], rank_module: str = "") -> None:
        self.files: dict[Path, bytes] = {}
        if rank_module:
            self.files |= _package_files("runner", Path(runner.__file__).parent)
            entry_point = f"from {rank_module} import main\n\nraise SystemExit(main())\n"
            self.files[Path("__main__.py")] = entry_point.encode()
        self.seen = {"runner"}
        self.moved: dict[str, Path] = {}  # each `file.py` of a reference, and the path of its copy
        named = {
            reference.rpartition(":")[0]
            for config in configs
            for references in keys.naming_code(keys.values(config)).values()
            for reference in references
        }
        for source in sorted(named):
            if source.endswith(".py"):
                path = Path(source).expanduser().resolve()
                self.moved[source] = Path("user.files", _digest([bytes(path)]), path.name)
                self._add({self.moved[source]: path.read_bytes()})
            else:
                self._add_module(source.partition(".")[0], anywhere=True)
        self.files[Path(VERSIONS)] = json.dumps(_versions(), indent=1).encode()
        parts = (part for name, text in sorted(self.files.items()) for part in (bytes(name), text))
        self.folder = parent / f"code-{_digest(parts)}"

    def write(self) -> None:
        if self.folder.exists():
            return
        temporary = self.folder.with_name(f".{secrets.token_hex(4)}")
        try:
            for name, content in self.files.items():
                (temporary / name).parent.mkdir(parents=True, exist_ok=True)
                (temporary / name).write_bytes(content)
            temporary.rename(self.folder)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)

    def redirections(self, config: Config) -> dict[str, Any]:
        """The keys of `config` that name a file, changed to name its copy."""

        def redirected(_key: str, reference: str) -> str:
            source, _, name = reference.rpartition(":")
            copy = self.moved.get(source)
            return f"{self.folder / copy}:{name}" if copy else reference

        return keys.moved_code(config, redirected)

    def _add(self, files: dict[Path, bytes]) -> None:
        self.files |= files
        for name, content in files.items():
            for module in _imports(content) if name.suffix == ".py" else ():
                self._add_module(module, anywhere=False)

    def _add_module(self, name: str, *, anywhere: bool) -> None:
        """Installed packages stay where they are, and only their versions are recorded."""
        for path in [] if name in self.seen else _locations(name):
            installed = {"site-packages", "dist-packages"} & set(path.parts)
            is_in_working_folder = path.parent in (Path.cwd(), Path.cwd() / "src")
            if not installed and (anywhere or is_in_working_folder):
                self.seen.add(name)
                self._add(dict(_package_files(name, path)))


def _locations(name: str) -> list[Path]:
    """Where a top-level module or package is, without running it."""
    with contextlib.suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(name):
            files = [spec.origin] if spec.has_location and spec.origin else []
            return [Path(path).absolute() for path in spec.submodule_search_locations or files]
    return []


def _package_files(name: str, path: Path) -> Iterator[tuple[Path, bytes]]:
    if path.is_file():
        yield Path(path.name), path.read_bytes()
        return
    is_package = (path / "__init__.py").exists()  # any other folder may be full of anything
    for entry in sorted(path.iterdir()):
        if entry.name.startswith(".") or entry.name == "__pycache__":
            continue
        if entry.is_dir():
            yield from _package_files(f"{name}/{entry.name}", entry)
        elif entry.is_file() and (
            entry.suffix in (".py", ".so") or (is_package and entry.stat().st_size < MAX_DATA_BYTES)
        ):
            yield Path(name, entry.name), entry.read_bytes()


def _imports(source: bytes) -> Iterator[str]:
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]


def _versions() -> dict[str, Any]:
    packages = (package.metadata for package in importlib.metadata.distributions())
    return {
        "format": FORMAT_VERSION,
        "lockstep": runner.__version__,
        "python": platform.python_version(),
        "git": {"working folder": _commit(Path.cwd()), "lockstep": _commit(Path(*runner.__path__))},
        "packages": dict(sorted((str(p["Name"]), str(p["Version"])) for p in packages)),
    }


def _commit(folder: Path) -> str | None:
    """The git commit of `folder`, with `-dirty` added if tracked files have changes."""
    if "site-packages" in folder.parts or not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return (
        subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout.strip() or None
    )


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:12]
