"""Reads Label Studio's JSON export, with its rectangles and the relations between them."""

import logging
import math
import re
from pathlib import PurePosixPath
from typing import Any, Literal
from urllib.parse import parse_qs, unquote, urlsplit

import msgspec
import numpy as np

from sgg_jax._internal.files import stream_json
from sgg_jax.data.dataset import Box, SceneRecord, Side
from sgg_jax.data.photos import SUFFIXES
from sgg_jax.errors import SggError, located
from sgg_jax.formats.source import Annotations, Source, with_found_names

_log = logging.getLogger(__name__)
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio adds this to an uploaded file's name


class _Value(msgspec.Struct):
    """Lengths are in percent of the photo."""

    x: float = 0
    y: float = 0
    width: float | None = None
    height: float | None = None
    rotation: float = 0  # clockwise, in degrees, around the first corner
    rectanglelabels: list[str] = []
    labels: list[str] = []


class _Result(msgspec.Struct):
    type: str
    id: str | int = ""
    value: _Value = msgspec.field(default_factory=_Value)
    original_width: Side | None = None
    original_height: Side | None = None
    image_rotation: float = 0
    from_id: str | int = ""
    to_id: str | int = ""
    direction: Literal["right", "left", "bi"] = "right"
    labels: list[str] = []


class _Annotation(msgspec.Struct):
    result: list[_Result]
    was_cancelled: bool = False
    ground_truth: bool = False


class _Task(msgspec.Struct):
    id: int | str
    data: dict[str, Any]
    annotations: list[_Annotation] = []


def read(source: Source) -> Annotations:
    paths = [source.file] if source.file else source.every(".json") or [source.require("*.json")]
    if len(paths) > 1:
        raise SggError(f"{paths[0]} and {paths[1]} may both be the export; give one as --source")

    scenes, empty = [], 0
    for task in stream_json(paths[0], _Task):
        done = [one for one in task.annotations if not one.was_cancelled]
        # Of several annotations, the last that is marked as the truth, or else the last.
        results = max(done[::-1], key=lambda one: one.ground_truth).result if done else []
        with located(f"{paths[0]}: task {task.id}"):
            record = _record(task, results, source)
        if record is None:
            empty += 1
        else:
            scenes.append(("train", record))
    if empty:
        _log.warning("left out %d tasks that have no rectangle", empty)
    return with_found_names(scenes)


def _record(task: _Task, results: list[_Result], source: Source) -> SceneRecord | None:
    regions: dict[str | int, _Result] = {}
    for one in results:  # a rectangle and its label may be two results with one id
        if one.value.width is not None and one.value.height is not None:
            known = regions.get(one.id)
            regions[one.id] = known if known and _labels(known) else one
    if not regions:
        return None
    for key, one in regions.items():
        if len(_labels(one)) != 1:
            raise SggError(f"the rectangle {key!r} has {len(_labels(one))} labels, and needs one")
    number, relations = {key: index for index, key in enumerate(regions)}, []
    for one in (one for one in results if one.type == "relation"):
        if not (one.labels and {one.from_id, one.to_id} <= number.keys()):
            raise SggError(
                f"the relation from {one.from_id!r} to {one.to_id!r} needs a label and two boxes"
            )
        ends = number[one.from_id], number[one.to_id]
        ways = {"right": [ends], "left": [ends[::-1]], "bi": [ends, ends[::-1]]}[one.direction]
        relations += [(s, name, o) for name in one.labels for s, o in ways]
    first = next(iter(regions.values()))
    if not (first.original_width and first.original_height):
        raise SggError("has no `original_width` and `original_height`")
    size = first.original_width, first.original_height
    boxes, labels = (
        [_box(one, size) for one in regions.values()],
        [_labels(x)[0] for x in regions.values()],
    )
    return SceneRecord(task.id, boxes, labels, *size, relations, _photo(task, source))


def _labels(region: _Result) -> list[str]:
    return region.value.rectanglelabels or region.value.labels


def _box(region: _Result, size: tuple[float, float]) -> Box:
    """Returns the upright box around a rectangle."""
    if region.image_rotation:
        raise SggError("its photo was rotated in Label Studio; label an upright copy")
    value, scale = region.value, np.array(size) / 100
    cosine, sine = math.cos(angle := math.radians(value.rotation)), math.sin(angle)
    corners = np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * scale * (value.width, value.height)
    corners = corners @ [[cosine, sine], [-sine, cosine]] + scale * (value.x, value.y)
    x1, y1, x2, y2 = np.r_[corners.min(axis=0), corners.max(axis=0)].round(2).tolist()
    return x1, y1, x2, y2


def _photo(task: _Task, source: Source) -> str | None:
    for link in (urlsplit(value) for value in task.data.values() if isinstance(value, str)):
        path = PurePosixPath(parse_qs(link.query).get("d", [unquote(link.path)])[0])
        if path.suffix.lower() in SUFFIXES:
            return source.photo(str(path)) or source.photo(_UPLOAD_PREFIX.sub("", path.name))
    return None
