"""Reads back what a run logged for TensorBoard."""

import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event

from sgg_jax.runs.folder import RunFolder

# A record is its length, a checksum, the event and another checksum.
_HEADER, _FOOTER = struct.Struct("<QI"), 4


def logged_curves(workdir: Path) -> dict[str, dict[int, float]]:
    """Values by step, for names such as `train/loss` and `val/R@100`."""
    curves: defaultdict[str, dict[int, float]] = defaultdict(dict)
    # Names begin with the time, so what a resumed run logged again comes last, and wins.
    for path in sorted(RunFolder(workdir).tensorboard.glob("events.out.tfevents.*")):
        for event in _events(path.read_bytes()):
            for value in event.summary.value:
                curves[value.tag.replace("_at_", "@")][event.step] = value.simple_value
    return {name: dict(sorted(curve.items())) for name, curve in curves.items()}


def _events(data: bytes) -> Iterator[Event]:
    """A killed run's last record may be cut off."""
    start = _HEADER.size
    while start <= len(data):
        end = start + _HEADER.unpack_from(data, start - _HEADER.size)[0]
        if end <= len(data):
            yield Event.FromString(data[start:end])
        start = end + _FOOTER + _HEADER.size
