"""Boxes that a user gives for photos: their own, a dataset's or any detector's."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from sgg_jax.data.dataset import Box, ObjectsRecord, Side, parse_record
from sgg_jax.data.detections import Confidence
from sgg_jax.data.photos import check_size
from sgg_jax.data.scenes import ImageId, Scene
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError, located
from sgg_jax.files import read_json_lines


class _Entry(msgspec.Struct):
    boxes: list[Box]
    labels: list[str] | None = None
    scores: list[Confidence] | None = None
    image_id: ImageId | None = None
    file: str | None = None
    width: Side | None = None
    height: Side | None = None

    def parts(self) -> tuple[str, ...]:
        return Path((self.file or "").replace("\\", "/")).parts


class GivenBoxes:
    """An entry belongs to the photo that its `file` names, or whose name is its `image_id`."""

    def __init__(
        self, source: str | Path | Sequence[Mapping[str, Any]], vocabulary: Vocabulary
    ) -> None:
        self._vocabulary, self._name = vocabulary, "boxes"
        if isinstance(source, str | Path):
            self._name, entries = str(source), read_json_lines(Path(source).expanduser(), _Entry)
        else:
            entries = ((f"boxes[{n}]", parse_record(row, _Entry)) for n, row in enumerate(source))
        self._by_name: dict[str, list[tuple[str, _Entry]]] = defaultdict(list)
        for place, entry in entries:
            name = entry.parts()[-1] if entry.parts() else str(entry.image_id)
            self._by_name[name].append((place, entry))

    def placed(self, photo: Scene, needs_labels: bool) -> Scene:
        """A box with no label gets 0, and one with no score gets 1."""
        place, entry = self._entry(Path(photo.file))
        size, count = (entry.width or photo.width, entry.height or photo.height), len(entry.boxes)
        with located(place):
            if entry.labels is None and needs_labels:
                raise SggError("has no `labels`, which this run needs with its boxes")
            check_size(size, (int(photo.width), int(photo.height)))
            names = [self._vocabulary.objects[0]] * count if entry.labels is None else entry.labels
            record = ObjectsRecord(0, entry.boxes, names)
            record.check_one_a_box(scores=entry.scores)
            boxes, labels = record.checked_arrays(self._vocabulary, *size)
        return replace(
            photo,
            image_id=photo.image_id if entry.image_id is None else entry.image_id,
            boxes=boxes * np.tile(np.divide((photo.width, photo.height), size), 2).astype("f4"),
            labels=labels * (entry.labels is not None),
            scores=np.array([1] * count if entry.scores is None else entry.scores, np.float32),
        )

    def _entry(self, path: Path) -> tuple[str, _Entry]:
        found, whole = self._by_name[path.name] or self._by_name[path.stem], path.resolve().parts
        if len(found) > 1:
            closer = [(at, e) for at, e in found if whole[-len(e.parts()) :] == e.parts()]
            found = closer or found
        if not found:
            raise SggError(f"{self._name}: has no `file` or `image_id` that names {path}")
        if len(found) > 1:
            raise SggError(f"both {found[0][0]} and {found[1][0]} name {path}")
        return found[0]
