"""Streams a run's metrics to a TensorBoard event file."""

import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


class EventWriter:
    """Appends to one file per process. TensorBoard's own writer would start a thread, and import any TensorFlow."""

    def __init__(self, directory: Path, start_step: int) -> None:
        """`start_step` is that of the checkpoint from which the run resumes, or 0."""
        if start_step == 0:
            for path in directory.glob("events.out.tfevents.*"):
                path.unlink()
        self._path = directory / f"events.out.tfevents.{time.time():.6f}"
        self._write_event(Event(file_version="brain.Event:2"))
        # Readers discard what an interrupted process wrote from this step onwards.
        self._write_event(Event(step=start_step + 1, session_log=SessionLog(status=SessionLog.START)))

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write_event(Event(step=step, summary=Summary(value=values)))

    def _write_event(self, event: Event) -> None:
        event.wall_time = time.time()
        self._path.parent.mkdir(parents=True, exist_ok=True)  # the user may delete the logs during a run
        with self._path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())
