"""Reads a CSV file with one relation on each row."""

import csv
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from sgg_jax._internal.files import read_lines
from sgg_jax.data.dataset import SPLITS, Box, SceneRecord
from sgg_jax.data.photos import displayed_size
from sgg_jax.errors import SggError, located
from sgg_jax.formats.source import Annotations, Source, with_found_names

_ENDS, _CORNERS = ("subject", "object"), ("x1", "y1", "x2", "y2")
_COLUMNS = "image", "predicate", *_ENDS, *(f"{end}_{c}" for end in _ENDS for c in _CORNERS)
_SPLIT_NAMES = {"training": "train", "valid": "val", "validation": "val", **{s: s for s in SPLITS}}
Row = dict[str, str]


@dataclass
class _Image:
    split: str
    size: tuple[float, float]
    photo: str | None
    boxes: dict[tuple[str, Box], int] = field(default_factory=dict)
    relations: list[tuple[int, str, int]] = field(default_factory=list)


def read(source: Source) -> Annotations:
    paths = [source.file] if source.file else source.every(".csv") or [source.require("*.csv")]
    images: dict[str, _Image] = {}
    for path in paths:
        for place, row in _rows(path):
            with located(place):
                _add(row, _SPLIT_NAMES.get(path.stem.lower(), "train"), images, source)
    stems = [PurePosixPath(name).stem for name in images]
    ids = stems if len(set(stems)) == len(stems) else list(images)
    scenes = []
    for image_id, image in zip(ids, images.values(), strict=True):
        labels, boxes = map(list, zip(*image.boxes, strict=True))
        record = SceneRecord(image_id, boxes, labels, *image.size, image.relations, image.photo)
        scenes.append((image.split, record))
    return with_found_names(scenes)


def _rows(path: Path) -> Iterator[tuple[str, Row]]:
    """Yields `FILE:LINE` and each row by its columns. Lines above the header are skipped."""
    header: list[str] = []
    for place, line in (lines := read_lines(path)):
        if not header:
            delimiter = max(",;\t|", key=line.count)
        cells = _cells(place, line, lines if header else None, delimiter)
        names = [re.sub(r"[ -]", "_", cell.lower()) for cell in cells]
        if not header and {"subject", "predicate"} <= set(names):
            header = names
            for name in (name for name in _COLUMNS if header.count(name) != 1):
                raise SggError(f"{place}: the header must have the column `{name}` once")
        elif header and any(cells) and names != header:
            if any(cells[len(header) :]):
                raise SggError(
                    f"{place}: has more cells than the header; quote any that hold {delimiter!r}"
                )
            yield place, dict(zip(header, cells, strict=False))
    if not header:
        raise SggError(f"{path}: has no header with the columns {', '.join(_COLUMNS)}")


def _cells(
    place: str, line: str, later: Iterator[tuple[str, str]] | None, delimiter: str
) -> list[str]:
    """Returns a row's cells. A quoted cell with a line break takes some of the `later` lines."""
    dialect: Any = {"delimiter": delimiter, "skipinitialspace": True}
    cells = next(csv.reader([line], **dialect))
    if later and cells[-1].endswith("\n"):
        rest = itertools.chain([line], (text for _, text in later))
        try:
            cells = next(csv.reader(rest, strict=True, **dialect))
        except csv.Error:
            raise SggError(f"{place}: has a quotation mark that is never closed") from None
    return [" ".join(cell.split()) for cell in cells]


def _add(row: Row, usual_split: str, images: dict[str, _Image], source: Source) -> None:
    for column in (column for column in _COLUMNS if not row.get(column)):
        raise SggError(f"has no `{column}`")
    name, split = row["image"].replace("\\", "/"), (row.get("split") or usual_split).lower()
    if split not in _SPLIT_NAMES:
        raise SggError(f"the split {split!r} is none of {', '.join(SPLITS)}")
    if name not in images:
        photo = source.photo(name)
        if row.get("width") and row.get("height"):
            size = _number(row, "width"), _number(row, "height")
        elif photo:
            size = displayed_size(Path(photo))
        else:
            raise SggError(f"{name} was not found; give --images, or a `width` and a `height`")
        images[name] = _Image(_SPLIT_NAMES[split], size, photo)
    if (image := images[name]).split != _SPLIT_NAMES[split]:
        raise SggError(f"{name} is in the {image.split} split too")
    ends = []
    for end in _ENDS:
        x1, y1, x2, y2 = (_number(row, f"{end}_{corner}") for corner in _CORNERS)
        if x2 < x1 or y2 < y1:
            raise SggError(
                f"the {end}'s box is inverted; give two corners, not a width and a height"
            )
        ends.append(image.boxes.setdefault((row[end], (x1, y1, x2, y2)), len(image.boxes)))
    image.relations.append((ends[0], row["predicate"], ends[1]))


def _number(row: Row, column: str) -> float:
    text = row[column]
    if re.fullmatch(r"[1-9]\d?,\d{3}", text):
        raise SggError(
            f"`{column}` is {text!r}, whose comma may mark thousands or decimals; use none"
        )
    try:
        if math.isfinite(number := float(text.replace(",", "."))):
            return number
    except ValueError:
        pass
    raise SggError(f"`{column}` is {text!r}, which is not a number")
