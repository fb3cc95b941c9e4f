"""Finding the files of a Hugging Face model or tokenizer, in a local folder or on the hub.

`huggingface_hub` is slow to import, so a local folder never imports it.
"""

import contextlib
import json
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

from runner.errors import InputError

MODEL_CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_JSON = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"

# Every model and tokenizer has one of these. Its place in the cache tells the commit.
MAIN_FILES = (MODEL_CONFIG, TOKENIZER_CONFIG, TOKENIZER_JSON)


class Repository:
    """A local folder. `HubRepository` is the same for one commit on the hub."""

    hub_id = ""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name  # opens the same files again: for the hub, it is ID@COMMIT
        self.folder = folder

    def on_disk(self, file: str) -> Path | None:
        """The path of `file`, if it needs no download."""
        return self.folder / file if (self.folder / file).is_file() else None

    def is_settled(self, file: str) -> bool:
        """Whether `on_disk` is all there is to know about `file`."""
        return True

    def find(self, file: str, *, expected: bool = False) -> Path | None:
        """The path of `file`, or None if the repository has no such file.

        If the hub is out of reach and the cache can't tell, that is an error. A cache that looks
        like a whole model's is trusted to tell, unless the file is `expected`.
        """
        return self.on_disk(file)

    def find_if_reachable(self, file: str) -> Path | None:
        """As `find`, but None too if the hub is out of reach and the cache can't tell."""
        return self.on_disk(file)

    def fetch_folder(self, subfolder: str) -> None:
        """Download the files in `subfolder`."""


class HubRepository(Repository):
    """One commit of a hub repository. Cached files are used without asking the network."""

    def __init__(self, repo_id: str, revision: str, main_files: Sequence[str]) -> None:
        from huggingface_hub import errors, get_cached_repo_tree, try_to_load_from_cache

        self.hub_id, self._reachable = repo_id, True
        self._absent: set[str] = set()  # for a cache that can't be written
        try:
            cached = [
                try_to_load_from_cache(repo_id, file, revision=revision) for file in main_files
            ]
        except ValueError as error:
            raise InputError(f"it is not a folder, nor a valid hub id: {error}") from error
        found = next((Path(path) for path in cached if isinstance(path, str)), None)
        for file in main_files:
            found = found or self._download(file, revision)
        if found is None:
            raise InputError(
                f"it is not a folder, and the Hugging Face hub has no {MODEL_CONFIG} or "
                f"{TOKENIZER_JSON} under that name"
            )
        self._commit = found.parent.name
        super().__init__(f"{repo_id}@{self._commit}", found.parent)
        self._listing: set[str] | None = None  # the commit's files, which `hf download` records
        with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
            self._listing = {f.path for f in get_cached_repo_tree(repo_id, revision=self._commit)}

    def is_settled(self, file: str) -> bool:
        from huggingface_hub import try_to_load_from_cache

        if self._listing is not None and file not in self._listing:
            return True
        # The cache records absent files too.
        cached = try_to_load_from_cache(self.hub_id, file, revision=self._commit)
        return cached is not None or file in self._absent

    def find(self, file: str, *, expected: bool = False) -> Path | None:
        if self.is_settled(file):
            return self.on_disk(file)
        if not expected and self._looks_whole():
            return self.find_if_reachable(file)
        return self._fetch(file)

    def find_if_reachable(self, file: str) -> Path | None:
        if self.is_settled(file):
            return self.on_disk(file)
        if self._listing is not None:  # which has the file
            return self._fetch(file)
        if self._reachable:
            try:
                return self._fetch(file)
            except HubUnreachableError:
                self._reachable = False
        return None

    def fetch_folder(self, subfolder: str) -> None:
        for file in self._listed(subfolder) if self._listing is None else self._listing:
            if file.startswith(f"{subfolder}/"):
                self.find(file, expected=True)

    def tensor_names(self) -> list[str]:
        """The names of the weights without downloading them, or none if the hub doesn't tell."""
        from huggingface_hub import HfApi

        with contextlib.suppress(Exception):  # the client's own types differ between its versions
            if index := self.find_if_reachable(WEIGHTS_INDEX):
                return list(read_json(index)["weight_map"])
            header = HfApi().parse_safetensors_file_metadata(
                self.hub_id, WEIGHTS, revision=self._commit
            )
            return list(header.tensors)
        return []

    def _listed(self, subfolder: str) -> list[str]:
        from huggingface_hub import HfApi

        try:
            entries = HfApi().list_repo_tree(self.hub_id, subfolder, revision=self._commit)
            return [entry.path for entry in entries]
        except Exception as error:  # the client's own types differ between its versions
            _raise_unless_absent(error, subfolder)
            return []

    def _looks_whole(self) -> bool:
        """Whether the cache is taken to have all files, though it has no list of them.

        Older clients keep no such list. Whoever has fetched the weights, and both of the
        tokenizer's main files, has fetched the model to use it.
        """
        has_weights = self.on_disk(WEIGHTS) or self.on_disk(WEIGHTS_INDEX)
        return bool(has_weights and all(map(self.is_settled, MAIN_FILES)))

    def _fetch(self, file: str) -> Path | None:
        """Download `file`, or record as the client does that this commit has none."""
        if (path := self._download(file, self._commit)) is None:
            self._absent.add(file)
            # The client doesn't record a mirror's plain 404, and a job may run without a network.
            with contextlib.suppress(OSError):
                marker = self.folder.parents[1] / ".no_exist" / self._commit / file
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()
        return path

    def _download(self, file: str, revision: str) -> Path | None:
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.hub_id, file, revision=revision))
        except Exception as error:  # the client's own types differ between its versions
            _raise_unless_absent(error, file)
            return None


class HubUnreachableError(InputError):
    """The hub gave no answer, or `HF_HUB_OFFLINE` forbids asking it."""


def open_repository(source: str, *other_main_files: str) -> Repository:
    """`source` is a folder, a hub id, or ID@REVISION with a branch, a tag or a commit.

    A repository on the hub must have one of `MAIN_FILES`, or of `other_main_files`.
    """
    path = Path(source).expanduser()
    if path.is_dir():
        return Repository(source, path)
    repo_id, at, revision = source.partition("@")
    if source.startswith((".", "/", "~")) or repo_id.count("/") > 1 or path.exists():
        raise InputError("there is no such folder")
    if at and not revision:
        raise InputError("name a branch, a tag or a commit after the @")
    return HubRepository(repo_id, revision or "main", (*MAIN_FILES, *other_main_files))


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
    raise HubUnreachableError(
        f"it is not a folder, its {file} is not cached, and the Hugging Face hub can't be reached "
        f"({type(cause).__name__}). Check the name, the network and HF_HUB_OFFLINE. To use just "
        "the files that are cached, give the path of their folder"
    ) from error
