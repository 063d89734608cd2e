"""Reads the boxes that a user gives for one image, such as a line of a dataset or a graph."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from sgg_jax.data.dataset import Box, Side, parse_record
from sgg_jax.data.detections import DetectionsRecord
from sgg_jax.data.photos import displayed_size
from sgg_jax.data.scenes import ImageId, Scene
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError

DETECTOR_SCORES = "detector_scores"  # the key in an SGCls graph for its input boxes' scores


class _Image(msgspec.Struct):
    file: str | None = None
    width: Side | None = None
    height: Side | None = None


class _Boxes(msgspec.Struct):
    boxes: list[Box]


def blank_scene(image_id: ImageId, width: float, height: float, file: str) -> Scene:
    none, boxes = np.empty(0, np.int32), np.empty((0, 4), np.float32)
    return Scene(image_id, width, height, boxes, none, none.reshape(0, 3), file)


def described_image(entry: Mapping[str, Any]) -> Scene:
    """Returns the image of `entry`, without boxes. A missing size is read from its `file`."""
    image = parse_record(entry, _Image)
    path = Path(image.file.replace("\\", "/")) if image.file else None
    if image.width and image.height:
        size = image.width, image.height
    elif path:
        size = displayed_size(path)
    else:
        raise SggError("a scene needs a `width` and a `height`, or a `file`")
    return blank_scene(path.stem if path else 0, *size, image.file or "")


def with_given_boxes(
    image: Scene, entry: Mapping[str, Any], vocabulary: Vocabulary, task: str, finds_labels: bool
) -> Scene:
    """Returns `image` with the boxes of `entry`, for a run of `task`.

    `finds_labels` is whether an SGDet run accepts boxes without labels. A missing label becomes 0,
    and a missing score 1. Relations are never read, and SGCls does not read labels.
    """
    fields = {key: value for key, value in entry.items() if value is not None}
    count = len(parse_record(fields, _Boxes).boxes)
    labelled = "labels" in fields and task != "sgcls"
    if count and not (labelled or task == "sgcls" or (task == "sgdet" and finds_labels)):
        raise SggError("has no `labels`, which this run needs with its boxes")
    if not labelled:
        fields["labels"] = [vocabulary.objects[0]] * count
    if task == "sgcls" and DETECTOR_SCORES in fields:
        fields["box_scores"] = fields[DETECTOR_SCORES]
    record = parse_record({"image_id": image.image_id, **fields}, DetectionsRecord)
    scene = record.scene(image, vocabulary)
    return replace(scene, image_id=record.image_id, labels=scene.labels * labelled)
