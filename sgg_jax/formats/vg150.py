"""Reads VG150 as Xu et al. (2017) released it: VG-SGG.h5, its dictionary and image_data.json."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Int, Shaped

from sgg_jax.data.dataset import SPLITS, SceneRecord
from sgg_jax.data.store.arrays import open_hdf5
from sgg_jax.data.vocabulary import read_vocabulary
from sgg_jax.errors import SggError, located
from sgg_jax.formats.image_data import CORRUPT_IDS, read_images, usual_val_images
from sgg_jax.formats.source import Annotations, Source, true_size

_SCALE = 1024  # the longer side, in the boxes' units
_BOXES = f"boxes_{_SCALE}"
_TABLES = (  # each column's width; the columns of one table have the same length
    {
        "split": 1, "img_to_first_box": 1, "img_to_last_box": 1, "img_to_first_rel": 1,
        "img_to_last_rel": 1,
    },
    {_BOXES: 4, "labels": 1},
    {"relationships": 2, "predicates": 1},
)  # fmt: skip


def read(source: Source) -> Annotations:
    path = source.require("VG-SGG-with-attri.h5", "VG-SGG.h5")
    names = read_vocabulary(source.require("VG-SGG-dicts-with-attri.json", "VG-SGG-dicts.json"))
    images = listed = read_images(source)
    with located(path):
        columns = _columns(path)
        split, first_box, last_box, first_row, last_row, boxes, labels, ends, predicates = columns
        if len(images) != len(split):  # the released file has no rows for the corrupt photos
            images = [image for image in listed if image.image_id not in CORRUPT_IDS]
        if len(images) != len(split):
            raise SggError(f"has {len(split):,} images, but image_data.json {len(listed):,}")
        _check_classes("labels", labels, len(names.objects))
        _check_classes("predicates", predicates, len(names.predicates))
        kept = np.flatnonzero(
            _has_rows("box", first_box, last_box, len(boxes))
            & _has_rows("rel", first_row, last_row, len(ends))
        )
        if len(wrong := kept[~np.isin(split[kept], (0, 1, 2))]):
            raise SggError(
                f"split[{wrong[0]}] is {split[wrong[0]]}; expected 0 (train), 1 (val) or 2 (test)"
            )
    # As in the reference, a corner is truncated before the width and height are added.
    corners = np.trunc(boxes[:, :2] - boxes[:, 2:] / 2)
    boxes = np.hstack([corners, corners + boxes[:, 2:]])

    def scenes() -> Iterator[tuple[str, SceneRecord]]:
        for index in kept.tolist():
            image, photo = images[index], images[index].photo(source)
            width, height = true_size(photo, (image.width, image.height))
            objects = slice(first_box[index], last_box[index] + 1)
            rows = slice(first_row[index], last_row[index] + 1)
            if ends[rows].min() < objects.start or ends[rows].max() >= objects.stop:
                raise SggError(
                    f"{path}: image {image.image_id!r}: its `relationships` point outside its "
                    f"boxes, which are rows {objects.start} to {objects.stop - 1} of `{_BOXES}`"
                )
            pixels = (boxes[objects] * max(width, height) / _SCALE).clip(
                0, (width - 1, height - 1) * 2
            )
            relations = zip(
                (ends[rows] - objects.start).tolist(), predicates[rows].tolist(), strict=True
            )
            yield SPLITS[split[index]], SceneRecord(
                image_id=image.image_id,
                boxes=pixels.round(2).tolist(),
                labels=[names.objects[label - 1] for label in labels[objects].tolist()],
                width=width,
                height=height,
                relations=[(s, names.predicates[p - 1], o) for (s, o), p in relations],
                file=photo,
            )  # fmt: skip

    held_out = 0 if (split == 1).any() else usual_val_images(int((split[kept] == 0).sum()))
    return Annotations(names, scenes(), held_out)


def _columns(path: Path) -> list[Shaped[np.ndarray, "rows ..."]]:
    """Returns the columns in the order of `_TABLES`. Those of width 1 have one axis."""
    try:
        with open_hdf5(path) as file:
            found = {name: np.asarray(file[name]) for table in _TABLES for name in table}
    except (OSError, KeyError) as error:
        raise SggError(f"cut off, or not VG150's HDF5 file ({error})") from None
    columns = {name: _column(name, found[name], t[name]) for t in _TABLES for name in t}
    for first, *others in _TABLES:
        for name in others:
            if (length := len(columns[name])) != (expected := len(columns[first])):
                raise SggError(f"`{name}` has {length:,} rows, but `{first}` {expected:,}")
    return list(columns.values())


def _column(
    name: str, values: Shaped[np.ndarray, "..."], width: int
) -> Shaped[np.ndarray, "rows ..."]:
    if values.dtype.kind not in "iuf":
        raise SggError(f"`{name}` is not an array of numbers")
    row = () if width == 1 else (width,)
    if not values.ndim or (values.size and values.shape[1:] not in (row, (width,))):
        raise SggError(f"`{name}` has the shape {values.shape}; expected (rows, {width})")
    values = values.reshape(-1, *row).astype(np.float64)
    valid = np.abs(values) < 2**53  # false for NaN
    if name != _BOXES:
        valid &= values == np.trunc(values)
    if len(wrong := np.argwhere(~valid)):
        kind = "a coordinate" if name == _BOXES else "an index"
        raise SggError(f"{name}[{wrong[0, 0]}] holds {values[*wrong[0]]:g}, which is not {kind}")
    return values if name == _BOXES else values.astype(np.int64)


def _has_rows(
    kind: str, first: Int[np.ndarray, " images"], last: Int[np.ndarray, " images"], rows: int
) -> Bool[np.ndarray, " images"]:
    """Returns whether each image has any rows. A negative `first` means that it has none."""
    if len(wrong := np.flatnonzero((first >= 0) & ((last < first - 1) | (last >= rows)))):
        index = wrong[0]
        raise SggError(
            f"img_to_first_{kind}[{index}] and img_to_last_{kind}[{index}] are {first[index]} and "
            f"{last[index]}; expected a first and a last row between 0 and {rows - 1}"
        )
    return (first >= 0) & (last >= first)


def _check_classes(name: str, indices: Int[np.ndarray, " rows"], count: int) -> None:
    if len(wrong := np.flatnonzero((indices < 1) | (indices > count))):
        row = wrong[0]
        raise SggError(f"{name}[{row}] is {indices[row]}, but the dictionary has 1 to {count}")
