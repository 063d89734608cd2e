"""VG150 as Xu et al. (2017) released it: VG-SGG.h5, its dictionary and image_data.json."""

from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from sgg_jax.data.dataset import SPLITS, SceneRecord
from sgg_jax.data.vocabulary import Vocabulary, read_vocabulary
from sgg_jax.errors import SggError
from sgg_jax.formats.image_data import CORRUPT_IDS, read_images, usual_val_images
from sgg_jax.formats.source import Annotations, Source, true_size

_SCALE = 1024  # the longer side, in the boxes' units
_COLUMNS = (
    "split", "img_to_first_box", "img_to_last_box", "img_to_first_rel", "img_to_last_rel",
    f"boxes_{_SCALE}", "labels", "relationships", "predicates",
)  # fmt: skip


def read(source: Source) -> Annotations:
    path = source.require("VG-SGG-with-attri.h5", "VG-SGG.h5")
    names = read_vocabulary(source.require("VG-SGG-dicts-with-attri.json", "VG-SGG-dicts.json"))
    images = listed = read_images(source)
    split, first_box, last_box, first_row, last_row, boxes, labels, ends, predicates = _columns(
        path
    )
    if len(images) != len(split):  # the released file has no rows for the corrupt photos
        images = [image for image in listed if image.key not in CORRUPT_IDS]
    if len(images) != len(split):
        raise SggError(f"{path}: has {len(split):,} images, but image_data.json {len(listed):,}")
    _check_classes(path, names, labels, predicates)
    # As in the reference, a corner is cut to a whole number before the side is added.
    corners = np.trunc(boxes[:, :2] - boxes[:, 2:] / 2)
    boxes = np.hstack([corners, corners + boxes[:, 2:]])
    kept = np.flatnonzero((first_box >= 0) & (first_row >= 0))

    def scenes() -> Iterator[tuple[str, SceneRecord]]:
        for index in kept.tolist():
            image, photo = images[index], images[index].photo(source)
            width, height = true_size(photo, (image.width, image.height))
            objects = slice(first_box[index], last_box[index] + 1)
            rows = slice(first_row[index], last_row[index] + 1)
            pixels = (boxes[objects] * max(width, height) / _SCALE).clip(
                0, (width - 1, height - 1) * 2
            )
            relations = zip(
                (ends[rows] - objects.start).tolist(), predicates[rows, 0].tolist(), strict=True
            )
            yield SPLITS[split[index]], SceneRecord(
                image_id=image.image_id,
                boxes=pixels.round(2).tolist(),
                labels=[names.objects[label - 1] for label in labels[objects, 0].tolist()],
                width=width,
                height=height,
                relations=[(s, names.predicates[p - 1], o) for (s, o), p in relations],
                file=photo,
            )  # fmt: skip

    held_out = 0 if (split == 1).any() else usual_val_images(int((split[kept] == 0).sum()))
    return Annotations(names, scenes(), held_out)


def _columns(path: Path) -> list[np.ndarray]:
    try:
        with h5py.File(path, "r") as file:
            return [file[name][:] for name in _COLUMNS]
    except (OSError, KeyError) as error:
        raise SggError(f"{path}: cut off, or not VG150's HDF5 file ({error})") from None


def _check_classes(
    path: Path, names: Vocabulary, labels: np.ndarray, predicates: np.ndarray
) -> None:
    for indices, listed in ((labels, names.objects), (predicates, names.predicates)):
        if len(wrong := indices[(indices < 1) | (indices > len(listed))]):
            raise SggError(f"{path}: uses class {wrong[0]}, but its dictionary has {len(listed)}")
