"""A run's losses and validation metrics, in TensorBoard's files."""

import struct
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c
from tensorboardX.summary import scalar

from sgg_jax._internal.outputs import writing_to
from sgg_jax.runs.folder import RunFolder

# A record is its length, a checksum, the event and another checksum.
_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")


class CurveWriter:
    """Writes TensorBoard events without a thread. SummaryWriter hangs when the disk is full."""

    def __init__(self, folder: Path, steps_done: int) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._events = EventsWriter(str(folder.resolve() / "events"), f".{steps_done:09}")
        # Tells TensorBoard to drop what a killed run logged after its last checkpoint.
        self._add(steps_done + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._add(step, summary=scalar(name.replace("@", "_at_"), value))

    def _add(self, step: int, **content: Any) -> None:
        with writing_to(self._folder):
            self._events.write_event(Event(wall_time=time.time(), step=step, **content))

    def flush(self) -> None:
        with writing_to(self._folder):
            self._events.flush()

    def close(self) -> None:
        with writing_to(self._folder):
            self._events.close()


def logged_curves(workdir: Path) -> dict[str, dict[int, float]]:
    """Returns the values by step, for names such as `train/loss` and `val/R@100`."""
    curves: defaultdict[str, dict[int, float]] = defaultdict(dict)
    # File names sort by time, so a resumed run's values replace the earlier ones.
    for path in sorted(RunFolder(workdir).tensorboard.glob("events.out.tfevents.*")):
        for event in _events(path.read_bytes()):
            for value in event.summary.value:
                curves[value.tag.replace("_at_", "@")][event.step] = value.simple_value
    return {name: dict(sorted(curve.items())) for name, curve in curves.items()}


def _events(data: bytes) -> Iterator[Event]:
    """Yields the records up to the first that is damaged, or that a kill cut off."""
    start = _HEADER.size
    while start <= len(data):
        end = start + _HEADER.unpack_from(data, start - _HEADER.size)[0]
        if data[end : end + _FOOTER.size] != _FOOTER.pack(masked_crc32c(data[start:end])):
            return
        yield Event.FromString(data[start:end])
        start = end + _FOOTER.size + _HEADER.size
