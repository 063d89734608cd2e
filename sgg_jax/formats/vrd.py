"""Reads Stanford's Visual Relationship Detection dataset (Lu et al., 2016)."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from sgg_jax._internal.files import read_json
from sgg_jax.data.dataset import SceneRecord
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError, located
from sgg_jax.formats.source import Annotations, PhotoSize, Source, class_name, true_size


class _Object(msgspec.Struct, frozen=True):
    category: int
    bbox: tuple[float, float, float, float]  # ymin, ymax, xmin, xmax


class _Relation(msgspec.Struct):
    subject: _Object
    predicate: int
    object: _Object


def read(source: Source) -> Annotations:
    objects, predicates = (
        read_json(source.require(f"{kind}.json"), tuple[str, ...])
        for kind in ("objects", "predicates")
    )
    source.require("annotations_train.json", "annotations_test.json")

    def scenes() -> Iterator[tuple[str, SceneRecord]]:
        for split in ("train", "test"):
            if (path := source.find(f"annotations_{split}.json")) is None:
                continue
            sizes = _listed_sizes(source, split)
            for name, rows in read_json(path, dict[str, list[_Relation]]).items():
                # One photo is a GIF, which the annotations call a JPEG.
                stem = Path(name).stem
                photo = source.photo(f"sg_{split}_images/{name}") or source.photo(f"{stem}.gif")
                with located(f"{path}: image {name}"):
                    if photo is None and stem not in sizes:
                        raise SggError("has neither a photo nor a listed size; give --images")
                    size = true_size(photo, sizes.get(stem, (0, 0)))
                    ends = dict.fromkeys(end for row in rows for end in (row.subject, row.object))
                    box_of = {end: box for box, end in enumerate(ends)}
                    boxes = [(x1, y1, x2, y2) for y1, y2, x1, x2 in (end.bbox for end in ends)]
                    labels = [class_name(objects, end.category) for end in ends]
                    relations = [
                        (
                            box_of[row.subject],
                            class_name(predicates, row.predicate),
                            box_of[row.object],
                        )
                        for row in rows
                    ]
                yield split, SceneRecord(stem, boxes, labels, *size, relations, photo)

    return Annotations(Vocabulary(objects, predicates), scenes())


def _listed_sizes(source: Source, split: str) -> dict[str, tuple[float, float]]:
    path = source.find(f"{split}_image_metadata.json")
    listed = read_json(path, dict[str, PhotoSize]) if path else {}
    return {Path(name).stem: (size.width, size.height) for name, size in listed.items()}
