"""Finding the files of a Hugging Face model or tokenizer, in a local folder or on the hub.

`huggingface_hub` is slow to import, so a local folder never imports it.
"""

import json
import logging
from http import HTTPStatus
from pathlib import Path
from typing import Any

from runner.errors import InputError

log = logging.getLogger(__name__)

MODEL_CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_JSON = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"

# Every model and tokenizer has one of these. Its place in the cache tells a revision's commit.
IDENTIFYING_FILES = (MODEL_CONFIG, TOKENIZER_CONFIG, TOKENIZER_JSON)
# These are downloaded after the optional files, so a cache that has one is taken to be complete.
LARGE_FILES = (TOKENIZER_JSON, WEIGHTS, WEIGHTS_INDEX)


class Repository:
    """A local folder. `HubRepository` is the same for one commit on the hub."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name  # opens the same files again: for the hub, it is ID@COMMIT
        self.folder = folder

    def on_disk(self, file: str) -> Path | None:
        """The path of `file`, if it needs no download."""
        return self.folder / file if (self.folder / file).is_file() else None

    def find(self, file: str, *, expected: bool = False) -> Path | None:
        """The path of `file`, or None if the repository has no such file.

        An `expected` file is never taken to be absent just because the hub is out of reach.
        """
        return self.on_disk(file)

    def find_all(self, subfolder: str) -> list[Path]:
        """The paths of the files in `subfolder`."""
        return sorted(path for path in (self.folder / subfolder).glob("*") if path.is_file())


class HubRepository(Repository):
    """One commit of a hub repository. Cached files are used without asking the network."""

    def __init__(self, repo_id: str, revision: str) -> None:
        from huggingface_hub import try_to_load_from_cache

        self._id, self._reachable = repo_id, True
        self._absent: set[str] = set()  # the cache can't record a mirror's plain 404
        try:
            cached = [
                try_to_load_from_cache(repo_id, file, revision=revision)
                for file in IDENTIFYING_FILES
            ]
        except ValueError as error:
            raise InputError(f"it is not a folder, nor a valid hub id: {error}") from error
        found = next((Path(path) for path in cached if isinstance(path, str)), None)
        for file in IDENTIFYING_FILES:
            found = found or self._download(file, revision)
        if found is None:
            raise InputError(
                f"it is not a folder, and the Hugging Face hub has no {MODEL_CONFIG} or "
                f"{TOKENIZER_JSON} under that name"
            )
        self._commit = found.parent.name
        super().__init__(f"{repo_id}@{self._commit}", found.parent)

    def find(self, file: str, *, expected: bool = False) -> Path | None:
        from huggingface_hub import constants, try_to_load_from_cache

        if file in self._absent or try_to_load_from_cache(self._id, file, revision=self._commit):
            return self.on_disk(file)  # the cache records absent files too
        may_be_absent = not expected and any(map(self.on_disk, LARGE_FILES))
        if may_be_absent and (constants.HF_HUB_OFFLINE or not self._reachable):
            return None
        try:
            return self._download(file, self._commit)
        except UnreachableError:
            if not may_be_absent:
                raise
        self._reachable = False
        log.warning(
            "the Hugging Face hub can't be reached to ask whether %s has a %s, so only its cached "
            "files are used; HF_HUB_OFFLINE=1 does that without the wait",
            self._id,
            file,
        )
        return None

    def find_all(self, subfolder: str) -> list[Path]:
        from huggingface_hub import HfApi

        if not any(map(self.on_disk, LARGE_FILES)):
            try:
                entries = list(HfApi().list_repo_tree(self._id, subfolder, revision=self._commit))
            except Exception as error:  # the client's own types differ between its versions
                _raise_unless_absent(error, subfolder)
                entries = []
            for entry in entries:
                self.find(entry.path, expected=True)
        return super().find_all(subfolder)

    def _download(self, file: str, revision: str) -> Path | None:
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self._id, file, revision=revision))
        except Exception as error:  # the client's own types differ between its versions
            _raise_unless_absent(error, file)
            self._absent.add(file)
            return None


class UnreachableError(InputError):
    """The hub gave no answer, or `HF_HUB_OFFLINE` forbids asking it."""


def open_repository(source: str) -> Repository:
    """`source` is a folder, a hub id, or ID@REVISION with a branch, a tag or a commit."""
    path = Path(source).expanduser()
    if path.is_dir():
        return Repository(source, path)
    repo_id, at, revision = source.partition("@")
    if source.startswith((".", "/", "~")) or repo_id.count("/") > 1 or path.exists():
        raise InputError("there is no such folder")
    if at and not revision:
        raise InputError("name a branch, a tag or a commit after the @")
    return HubRepository(repo_id, revision or "main")


def without_revision(source: str) -> str:
    """The id in ID@REVISION. A local path is returned whole."""
    return source if Path(source).expanduser().exists() else source.partition("@")[0]


def read_json(file: Path | None) -> dict[str, Any]:
    """The JSON object in `file`. An absent file reads as an empty object."""
    try:
        return {} if file is None else dict(json.loads(file.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{file} can't be read as a JSON object: {error}") from error


def _raise_unless_absent(error: Exception, file: str) -> None:
    """Only the answer 404 means that a file is absent. Any other failure leaves that unknown."""
    from huggingface_hub import errors

    wraps_the_cause = isinstance(error, errors.LocalEntryNotFoundError)
    cause = (error.__cause__ or error) if wraps_the_cause else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(cause, errors.RevisionNotFoundError):
        raise InputError("the Hugging Face hub has no such revision of it") from error
    if isinstance(cause, errors.RepositoryNotFoundError):
        raise InputError(
            "it is not a folder, and the Hugging Face hub doesn't know it or denies access. "
            "Check the name; a gated or private model needs `hf auth login`"
        ) from error
    if status == HTTPStatus.NOT_FOUND:
        return
    if status is not None:
        raise InputError(
            f"the Hugging Face hub answered {status} for its {file}. Try again, or set "
            "HF_HUB_OFFLINE=1 if `hf download` has already fetched all of its files"
        ) from error
    if cause is error and isinstance(error, OSError) and error.errno:  # such as a full disk
        raise InputError(f"its {file} can't be downloaded: {error}") from error
    raise UnreachableError(
        f"it is not a folder, its {file} is not cached, and the Hugging Face hub can't be reached "
        f"({type(cause).__name__}). Check the name, the network and HF_HUB_OFFLINE"
    ) from error
