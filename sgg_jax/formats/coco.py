"""COCO JSON with `rel_annotations` and `rel_categories`, one file a split."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import msgspec

from sgg_jax.data.dataset import SceneRecord, Side
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError, located
from sgg_jax.files import read_json
from sgg_jax.formats.source import Annotations, Source, one_file

_SPLIT_WORDS = {
    "train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val",
    "test": "test",
}  # fmt: skip
Value = TypeVar("Value")
Id = int | str


class _Image(msgspec.Struct, gc=False):
    id: Id
    width: Side
    height: Side
    file_name: str = ""


class _Box(msgspec.Struct, gc=False):
    id: Id
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]  # x, y, width, height


class _Relation(msgspec.Struct, gc=False):
    subject_id: Id
    predicate_id: Id
    object_id: Id
    image_id: Id | None = None  # needed where boxes are numbered anew in each image


class _Category(msgspec.Struct):
    id: Id
    name: str


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Box]
    categories: list[_Category]
    rel_annotations: list[_Relation]
    rel_categories: list[_Category]


def read(source: Source) -> Annotations:
    found: dict[str, list[Path]] = defaultdict(list)
    for path in source.every(".json"):
        split = _split_of(path.stem) or (path.stem.endswith("coco") and _split_of(path.parent.name))
        if split:
            found[split].append(path)
    paths = {split: one_file(copies, f"the {split} split") for split, copies in found.items()}
    if not paths:
        source.require("train.json", "train/_annotations.coco.json")
    files = {split: read_json(path, _File) for split, path in paths.items()}
    objects, predicates = (
        {c.name: None for file in files.values() for c in getattr(file, key)}.keys()
        for key in ("categories", "rel_categories")
    )
    vocabulary = Vocabulary(
        *(tuple(n for n in names if n != "__background__") for names in (objects, predicates))
    )

    def scenes() -> Iterator[tuple[str, SceneRecord]]:
        for split, path in paths.items():
            with located(path):
                records = _records(files.pop(split))
            for record in records:
                record.file = source.photo(record.file or "", near=path.parent)
                yield split, record

    return Annotations(vocabulary, scenes())


def _split_of(name: str) -> str | None:
    words = re.findall("[a-z]+", name.lower())
    return next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), None)


def _records(file: _File) -> list[SceneRecord]:
    objects, predicates = (
        {str(c.id): c.name for c in listed} for listed in (file.categories, file.rel_categories)
    )
    records = {
        str(i.id): SceneRecord(i.id, [], [], i.width, i.height, [], i.file_name)
        for i in file.images
    }
    if len(records) < len(file.images):
        raise SggError("two images have the same id")
    places: dict[str, dict[str, int]] = defaultdict(dict)  # by a box's id, and then its image's
    for box in file.annotations:
        with located(f"annotation {box.id}"):
            record, (x, y, width, height) = _get(records, box.image_id, "image"), box.bbox
            if str(box.image_id) in places[str(box.id)]:
                raise SggError("appears a second time")
            places[str(box.id)][str(box.image_id)] = len(record.boxes)
            record.boxes.append((x, y, round(x + width, 4), round(y + height, 4)))
            record.labels.append(_get(objects, box.category_id, "category"))
    for number, row in enumerate(file.rel_annotations):
        with located(f"rel_annotations[{number}]"):
            first, second = (_get(places, i, "annotation") for i in (row.subject_id, row.object_id))
            images = first.keys() & second.keys()
            images &= images if row.image_id is None else {str(row.image_id)}
            if len(images) != 1:
                raise SggError("its two boxes are not of one image")
            image, predicate = images.pop(), _get(predicates, row.predicate_id, "rel_category")
            records[image].relations.append((first[image], predicate, second[image]))
    return list(records.values())


def _get(listed: Mapping[str, Value], key: Id, kind: str) -> Value:
    if str(key) not in listed:
        raise SggError(f"there is no {kind} with the id {key}")
    return listed[str(key)]
