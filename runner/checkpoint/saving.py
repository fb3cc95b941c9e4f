"""Saving checkpoints atomically: after a crash at any moment, each is either complete or hidden.

    1. Every rank writes its boxes to .iter_0000100.unfinished/mp_rank_NN/, and syncs them.
    2. Rank 0 gathers what they wrote, and adds the tokenizer, DCP's index and the manifest.
    3. Rank 0 renames the folder to iter_0000100, updates the tracker file, and prunes older ones.

With `checkpoint.background` a thread does this, on a copy in host memory and in its own process
group. Leaving the `with Saver(...)` block waits for it.
"""

import logging
import pickle
import shutil
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any, Self

import torch
from torch.distributed.checkpoint import ChunkStorageMetadata, Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties

from runner.checkpoint import finding
from runner.checkpoint.manifest import (
    TOKENIZER,
    DamagedError,
    File,
    Manifest,
    StoredBox,
    TensorGroup,
)
from runner.checkpoint.tensors import TensorSlice, merge_groups, write_parts
from runner.config.checkpoint import CheckpointConfig
from runner.distributed.mesh import Mesh
from runner.errors import DivergedError, FolderLostError, RunError
from runner.files import PathGuard, sync
from runner.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)

TENSORS = "state_0.distcp"
METADATA = ".metadata"

Written = tuple[list[TensorGroup], dict[str, File]]  # one rank's tensors and files
Failure = OSError | FolderLostError


class Saver:
    """Writes checkpoints into one folder, one at a time. All ranks call each method together."""

    def __init__(
        self, checkpoints: Path, config: CheckpointConfig, tokenizer: Tokenizer, mesh: Mesh
    ) -> None:
        self.checkpoints, self.config = checkpoints, config
        self.tokenizer, self.mesh = tokenizer, mesh
        self.group = mesh.new_host_group()
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None
        checkpoints.mkdir(parents=True, exist_ok=True)
        self._run_dir = PathGuard(checkpoints.parent)
        weakref.finalize(self, self._run_dir.close)  # not in `__exit__`: a save may outlast it
        if mesh.rank == 0:
            for leftover in checkpoints.glob(f".*{finding.UNFINISHED}"):
                shutil.rmtree(leftover, ignore_errors=True)
        self.group.all_gather_object(None)

    def save(
        self,
        parts: Mapping[str, TensorSlice],
        manifest: Manifest,
        *,
        expendable: Callable[[], Iterable[Path]] = list,
        before_commit: Callable[[], None] = lambda: None,
    ) -> None:
        """Save, or with `checkpoint.background` save a copy while training continues.

        Only once the save has succeeded, rank 0 removes the checkpoints that `expendable` gives.
        """
        self.wait()
        if self.config.background:
            parts = {k: replace(p, values=p.values.to("cpu", copy=True)) for k, p in parts.items()}

        def work() -> None:
            try:
                self._write(parts, manifest, before_commit)
                if self.mesh.rank == 0:
                    self._prune(expendable())
            except Exception as error:
                self._failure = error

        self._thread = threading.Thread(target=work, name="checkpoint", daemon=True)
        self._thread.start()
        if not self.config.background:
            self.wait()

    def wait(self) -> None:
        """Return once the last save is on the disk."""
        if self._thread is not None:
            self._thread.join()
        self.raise_failure()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Wait for a background save, unless a rank may have died or Ctrl-C came twice."""
        together = error is None or isinstance(error, DivergedError)
        if together or (self.group.size == 1 and isinstance(error, Exception | SystemExit)):
            self.wait()
            self.mesh.host.all_gather_object(None)  # no rank may leave before the commit

    def raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if isinstance(failure, OSError):
            self._check_run_dir()  # which may be the cause
            raise RunError(
                f"saving to {self.checkpoints} failed: {failure}. The earlier checkpoints are "
                "intact, and the same command resumes from the newest"
            ) from failure
        if failure is not None:
            raise failure

    def _check_run_dir(self) -> None:
        if self._run_dir.is_lost():
            raise FolderLostError(self._run_dir.path)

    def _write(
        self,
        parts: Mapping[str, TensorSlice],
        manifest: Manifest,
        before_commit: Callable[[], None],
    ) -> None:
        step = None if manifest.release else manifest.step
        mine = finding.get_checkpoint_name(self.checkpoints, step, self.mesh.layout, self.mesh.rank)
        final, temporary = mine.parent, _unfinished(mine.parent)
        written: Written | Failure
        try:
            self._check_run_dir()
            groups = write_parts(parts, temporary, f"{mine.name}/{TENSORS}")
            written = groups, _sync_and_measure(temporary, temporary / mine.name, checksum=False)
        except (OSError, FolderLostError) as error:
            written = error
        reports = self.group.gather_object(written)
        failure: Failure | None = None
        try:
            if self.mesh.rank == 0:
                self._check_run_dir()
                self._write_manifest(temporary, reports, manifest, before_commit)
                self._check_run_dir()
                temporary.rename(final)
                finding.point_tracker_at(self.checkpoints, step)
                log.info("saved %s", final)
        except FolderLostError as error:
            failure = error
        except OSError as error:
            shutil.rmtree(temporary, ignore_errors=True)  # to free the space on a full disk
            failure = error
        if failure := self.group.all_gather_object(failure)[0]:
            raise failure

    def _write_manifest(
        self,
        temporary: Path,
        reports: Sequence[Written | Failure],
        manifest: Manifest,
        before_commit: Callable[[], None],
    ) -> None:
        """Add the tokenizer and DCP's metadata, check all ranks' files, and write the manifest."""
        groups, files = list[TensorGroup](), dict[str, File]()
        for report in reports:
            if isinstance(report, Exception):
                raise report
            groups += report[0]
            files |= report[1]
        groups = merge_groups(groups)
        self.tokenizer.save(temporary / TOKENIZER)
        files |= _sync_and_measure(temporary, temporary / TOKENIZER, checksum=True)
        _write_dcp_metadata(groups, temporary)
        sync(temporary / METADATA)
        before_commit()
        manifest = manifest.model_copy(update={"files": files, "tensor_groups": groups})
        try:
            manifest.check_files(temporary)
        except DamagedError as error:
            raise OSError(f"on rank 0's node {error}; all nodes must share run_dir") from error
        manifest.write(temporary)

    def _prune(self, folders: Iterable[Path]) -> None:
        for folder in folders:
            self._check_run_dir()
            shutil.rmtree(folder.rename(_unfinished(folder)), ignore_errors=True)


def _unfinished(folder: Path) -> Path:
    # Hidden, so that a pattern such as `iter_*` only ever finds complete checkpoints.
    return folder.with_name(f".{folder.name}{finding.UNFINISHED}")


def _sync_and_measure(checkpoint: Path, folder: Path, *, checksum: bool) -> dict[str, File]:
    """Flush the files of `folder`, if there is one, to disk, and give their manifest entries."""
    files = sorted(folder.glob("*"))
    for path in [*files, folder] if files else []:
        sync(path)
    return {
        path.relative_to(checkpoint).as_posix(): File.measure(path, checksum=checksum)
        for path in files
    }


def _write_dcp_metadata(groups: Sequence[TensorGroup], folder: Path) -> None:
    """The index through which the tools of `torch.distributed.checkpoint` (DCP) read a checkpoint.

    Lockstep only writes it: it is a pickle, and unpickling can run code.
    """
    chunks: dict[str, list[object]] = defaultdict(list)
    for group in groups:
        boxes = [ChunkStorageMetadata(*map(torch.Size, (p.origin, p.size))) for p in group.pieces]
        for name in group.names:
            chunks[name].append(boxes)
    tensors = {
        name: _Call(
            TensorStorageMetadata,
            TensorProperties(getattr(torch, group.dtype)),
            torch.Size(group.shape),
            _Call(list, _Call(chain, *chunks[name])),
        )
        for group in groups
        for name in group.names
    }
    locations = (_locations(group.names, piece) for group in groups for piece in group.pieces)
    metadata = _Call(Metadata, tensors, None, _Call(dict, _Call(chain, *locations)))
    (folder / METADATA).write_bytes(pickle.dumps(metadata))


class _Call:
    """Unpickles as `function(*arguments)`.

    DCP's index has objects for each piece of each tensor: millions at 1,024 ranks, and minutes of
    Python for rank 0. Written as calls of `map` and `zip`, they are made by whoever reads the file.
    """

    def __init__(self, function: Callable[..., Any], *arguments: object) -> None:
        self.function, self.arguments = function, arguments

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[object, ...]]:
        return self.function, self.arguments


def _locations(names: list[str], piece: StoredBox) -> _Call:
    """Pairs of a tensor's box, and where its record is."""
    starts = range(piece.start, piece.start_of(len(names)), piece.start_of(1) - piece.start)
    return _Call(
        zip,
        _Call(map, MetadataIndex, names, _Call(repeat, piece.origin)),
        _Call(map, _StorageInfo, _Call(repeat, piece.file), starts, _Call(repeat, piece.length)),
    )
