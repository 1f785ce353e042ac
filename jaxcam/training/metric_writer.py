"""Writes metrics as JSON lines and TensorBoard events, in a background thread."""

import json
import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from etils import epath
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from jaxcam.io.outputs import replace_file

# Buckets cannot append, so each write of events creates a file.
_EVENT_FILE_INTERVAL_S = 30


class MetricWriter:
    """Writes to `workdir`, and discards what an earlier run logged after `resumed_step`."""

    def __init__(self, workdir: epath.Path, resumed_step: int) -> None:
        self._path, self._event_directory = workdir / "metrics.jsonl", workdir / "tensorboard"
        lines = self._path.read_text().splitlines() if resumed_step and self._path.exists() else []
        self._lines_by_step = {
            step: line for line in lines if (step := json.loads(line)["step"]) <= resumed_step
        }
        # TensorBoard purges earlier events from the step of a START event onwards.
        purge_step = resumed_step + 1 if resumed_step else 0
        start = SessionLog(status=SessionLog.START)
        self._events = [Event(wall_time=time.time(), step=purge_step, session_log=start)]
        self._next_event_file_s = 0.0
        self._thread = ThreadPoolExecutor(1)
        self._pending_write: Future | None = None

    def record_metrics(
        self, step: int, scalars: dict[str, float], images: dict[str, np.ndarray]
    ) -> None:
        """Adds `scalars` to the single row of `step`. The RGB `images` go only to TensorBoard."""
        row = {"step": step} | json.loads(self._lines_by_step.get(step, "{}"))
        row |= {name: value if math.isfinite(value) else None for name, value in scalars.items()}
        self._lines_by_step[step] = json.dumps(row)
        summaries = [summary.scalar(name, value) for name, value in scalars.items()]
        summaries += [summary.image(name, rgb, dataformats="HWC") for name, rgb in images.items()]
        self._events += [Event(wall_time=time.time(), step=step, summary=x) for x in summaries]
        if self._pending_write is None or self._pending_write.done():
            self._start_write(include_events=time.monotonic() > self._next_event_file_s)

    def flush_metrics(self) -> None:
        self._start_write(include_events=True).result()

    def close(self) -> None:
        self._thread.shutdown()

    def _start_write(self, *, include_events: bool) -> Future:
        if self._pending_write:
            self._pending_write.result()
        events = []
        if include_events:
            events, self._events = self._events, []
            self._next_event_file_s = time.monotonic() + _EVENT_FILE_INTERVAL_S
        lines = list(self._lines_by_step.values())
        self._pending_write = self._thread.submit(self._write_files, lines, events)
        return self._pending_write

    def _write_files(self, lines: list[str], events: list[Event]) -> None:
        replace_file(self._path, "".join(f"{line}\n" for line in lines).encode())
        if events:
            path = self._event_directory / f"events.out.tfevents.{time.time():.6f}"
            replace_file(path, _encode_events(events))


def _encode_events(events: list[Event]) -> bytes:
    """Returns an event file's content. tensorboardX itself cannot write atomically."""
    with TemporaryDirectory() as directory:
        writer = EventsWriter(str(Path(directory, "events")))
        for event in events:
            writer.write_event(event)
        writer.close()
        (path,) = Path(directory).iterdir()
        return path.read_bytes()
