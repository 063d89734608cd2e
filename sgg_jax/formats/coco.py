"""Reads COCO JSON, one file per split. The relations are in that file or in RelTR's `rel.json`."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from sgg_jax._internal.files import read_json
from sgg_jax.data.dataset import SceneRecord, Side
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError, located
from sgg_jax.formats.source import Annotations, Source, one_file

_SPLIT_WORDS = {
    "train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val",
    "test": "test",
}  # fmt: skip
_BACKGROUND = "__background__"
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
    image_id: Id | None = None  # needed if box ids start again in each image


class _Category(msgspec.Struct):
    id: Id
    name: str


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Box]
    categories: list[_Category]
    rel_annotations: list[_Relation] | None = None
    rel_categories: list[_Category] | None = None


_Rows = dict[str, list[tuple[int, int, int]]]  # subject, object and predicate, by an image's id


class _RelJson(msgspec.Struct):
    rel_categories: list[str]  # Visual Genome's start with the background; Open Images' have none
    train: _Rows | None = None
    val: _Rows | None = None
    test: _Rows | None = None


def read(source: Source) -> Annotations:
    found: dict[str, list[Path]] = defaultdict(list)
    for path in source.every(".json"):
        split = _split_of(path.stem) or (path.stem.endswith("coco") and _split_of(path.parent.name))
        if split:
            found[split].append(path)
    paths = {split: one_file(copies, f"the {split} split") for split, copies in found.items()}
    if not paths:
        source.require("train.json", "train/_annotations.coco.json")
    objects: dict[str, None] = {}
    predicates: dict[str, None] = {}
    splits: dict[str, dict[str, SceneRecord]] = {}
    read_rel_json = functools.cache(lambda path: read_json(path, _RelJson))
    for split, path in paths.items():
        file = read_json(path, _File)
        with located(path):
            splits[split] = _records(file)
        if file.rel_annotations is not None:
            names = [category.name for category in file.rel_categories or ()]
        elif rel_path := source.find("rel.json", near=path.parent):
            names = (relations := read_rel_json(rel_path)).rel_categories
            with located(f"{rel_path}: {split}"):
                _add_rows(splits[split], getattr(relations, split), names)
        else:
            raise SggError(f"{path}: has no `rel_annotations`, and there is no rel.json")
        objects |= dict.fromkeys(category.name for category in file.categories)
        predicates |= dict.fromkeys(names)
    vocabulary = Vocabulary(
        *(tuple(n for n in names if n != _BACKGROUND) for names in (objects, predicates))
    )

    def scenes() -> Iterator[tuple[str, SceneRecord]]:
        for split, path in paths.items():
            for record in splits.pop(split).values():
                record.file = source.photo(record.file or "", near=path.parent)
                yield split, record

    return Annotations(vocabulary, scenes())


def _split_of(name: str) -> str | None:
    words = re.findall("[a-z]+", name.lower())
    return next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), None)


def _names_by_id(categories: Sequence[_Category], key: str) -> dict[str, str]:
    names: dict[str, str] = {}
    for category in categories:
        if names.setdefault(str(category.id), category.name) != category.name:
            raise SggError(f"two `{key}` have the id {category.id}")
    return names


def _records(file: _File) -> dict[str, SceneRecord]:
    """Returns the scenes by their ids."""
    if file.rel_annotations is not None and file.rel_categories is None:
        raise SggError("has `rel_annotations` but no `rel_categories`")
    objects = _names_by_id(file.categories, "categories")
    predicates = _names_by_id(file.rel_categories or (), "rel_categories")
    records = {
        str(i.id): SceneRecord(i.id, [], [], i.width, i.height, [], i.file_name)
        for i in file.images
    }
    if len(records) < len(file.images):
        raise SggError("two images have the same id")
    places: dict[str, dict[str, int]] = defaultdict(dict)  # box id → image id → index in the image
    for box in file.annotations:
        with located(f"annotation {box.id}"):
            record, (x, y, width, height) = _get(records, box.image_id, "image"), box.bbox
            if str(box.image_id) in places[str(box.id)]:
                raise SggError("appears a second time")
            places[str(box.id)][str(box.image_id)] = len(record.boxes)
            record.boxes.append((x, y, round(x + width, 4), round(y + height, 4)))
            record.labels.append(_get(objects, box.category_id, "category"))
    for number, row in enumerate(file.rel_annotations or ()):
        with located(f"rel_annotations[{number}]"):
            first, second = (_get(places, i, "annotation") for i in (row.subject_id, row.object_id))
            images = first.keys() & second.keys()
            images &= images if row.image_id is None else {str(row.image_id)}
            if len(images) != 1:
                raise SggError("its two boxes are not in one image")
            image, predicate = images.pop(), _get(predicates, row.predicate_id, "rel_category")
            records[image].relations.append((first[image], predicate, second[image]))
    return records


def _add_rows(records: Mapping[str, SceneRecord], rows: _Rows | None, names: Sequence[str]) -> None:
    """Adds the relations of rel.json. Subject and object index an image's boxes in file order."""
    if rows is None:
        raise SggError("this split is missing")
    for image_id, triples in rows.items():
        record = _get(records, image_id, "image")
        for first, second, predicate in triples:
            if not 0 <= predicate < len(names) or names[predicate] == _BACKGROUND:
                cause = f"does not end in a predicate of the {len(names)} `rel_categories`"
            elif min(first, second) < 0 or max(first, second) >= len(record.boxes):
                cause = f"points outside the image's {len(record.boxes)} annotations"
            else:
                record.relations.append((first, names[predicate], second))
                continue
            raise SggError(
                f"image {image_id}: {[first, second, predicate]} {cause}; a row is subject, object "
                "and predicate, each counted from 0"
            )


def _get[Value](listed: Mapping[str, Value], key: Id, kind: str) -> Value:
    if str(key) not in listed:
        raise SggError(f"there is no {kind} with the id {key}")
    return listed[str(key)]
