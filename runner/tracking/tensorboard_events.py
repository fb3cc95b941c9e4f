"""`tensorboard.enabled`: the metrics as TensorBoard's event files, one for each launch."""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

log = logging.getLogger(__name__)

FOLDER = "tensorboard"


class TensorboardEvents:
    """Writes the rows after `step`. A failure to write is a warning, and never stops training."""

    def __init__(self, run_dir: Path, step: int) -> None:
        folder = run_dir / FOLDER
        self._writer: Any = None
        with self._errors_as_warnings():
            folder.mkdir(exist_ok=True)
            # TensorBoard reads files in the order of their names, so those mustn't go by a clock.
            files = folder.glob("events.out.tfevents.[0-9][0-9][0-9][0-9][0-9][0-9]")
            launch = 1 + max((int(file.suffix[1:]) for file in files), default=0)
            self._writer = RecordWriter((folder / f"events.out.tfevents.{launch:06}").open("xb"))
        self._add(file_version="brain.Event:2")
        # This tells readers to drop what earlier launches logged from this step on.
        self._add(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, row: Mapping[str, float]) -> None:
        scalars = [
            Summary.Value(tag=name, simple_value=float(value))
            for name, value in row.items()
            if name != "step"
        ]
        self._add(step=int(row["step"]), summary=Summary(value=scalars))

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            with contextlib.suppress(OSError):
                writer.close()

    def _add(self, **fields: object) -> None:
        if self._writer is not None:
            with self._errors_as_warnings():
                self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
                self._writer.flush()

    @contextlib.contextmanager
    def _errors_as_warnings(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            log.warning("TensorBoard is off, and metrics.jsonl has the further steps: %s", error)
            self.close()
