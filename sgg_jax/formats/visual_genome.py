"""Reads Visual Genome's raw JSON files, and cleans them by the rules of VG150 (Xu et al., 2017)."""

import itertools
import logging
import string
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np
from jaxtyping import Float

from sgg_jax._internal.files import read_lines, stream_json
from sgg_jax.data.dataset import SceneRecord
from sgg_jax.errors import SggError
from sgg_jax.formats.frequent import Cut, Named, most_frequent
from sgg_jax.formats.image_data import CORRUPT_IDS, OfImage, read_images, usual_val_images
from sgg_jax.formats.source import Annotations, Source, true_size

_log = logging.getLogger(__name__)
_TRAINING_SHARE = 0.7
_SMALLEST_AREA = 0.002  # as a share of the image's area
_SAME_BOX, _SAME_OBJECT = 0.9, 0.6  # overlap thresholds for merging; see `_merged`
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class _Object(msgspec.Struct):
    x: float
    y: float
    w: float
    h: float
    names: list[str] = []
    name: str = ""
    merged_object_ids: list[int] = []
    object_id: int | None = None
    id: int | None = None  # version 1.0's name for it

    def __post_init__(self) -> None:
        if self.object_id is None:
            self.object_id = self.id
        if self.object_id is None:
            raise ValueError("has no `object_id` or `id`")


class _Relationship(msgspec.Struct):
    subject: _Object
    predicate: str
    object: _Object


class _Objects(OfImage):
    objects: list[_Object]


class _Relationships(OfImage):
    relationships: list[_Relationship]


class _Aliases(dict[str, str]):
    """Maps each alias to its name. Each line of the file is a name and then its aliases."""

    def __init__(self, path: Path | None) -> None:
        for _, line in read_lines(path) if path else ():
            names = line.strip().split(",")
            self.update(dict.fromkeys(names, self.get(names[0], names[0])))

    def __missing__(self, text: str) -> str:
        name = text.lower().translate(_NO_PUNCTUATION).strip()
        return self.get(name, name)


def read(source: Source, objects: int = 150, predicates: int = 50) -> Annotations:
    """Reads and cleans the annotations. The alias files and class lists are optional."""
    every = read_images(source)
    # A user's own files may use these ids for good photos, so check the URL too.
    corrupt = CORRUPT_IDS & {image.image_id for image in every if "/VG_100K" in str(image.url)}
    images = [image for image in every if image.image_id not in corrupt]
    training = int(len(images) * _TRAINING_SHARE)
    places = {image.image_id: index for index, image in enumerate(images)}
    object_names = _Aliases(source.find("object_alias.txt"))
    predicate_names = _Aliases(
        source.find("predicate_alias.txt") or source.find("relationship_alias.txt")
    )

    def scenes() -> Iterator[Named]:
        for listed, related in _side_by_side(source):
            if (index := places.get(listed.image_id)) is None:
                if listed.image_id not in corrupt:
                    _log.warning("left out image %r: it is not in image_data.json", listed.image_id)
                continue
            photo = images[index].photo(source)
            width, height = true_size(photo, (images[index].width, images[index].height))
            found = _objects(listed, related, _SMALLEST_AREA * width * height)
            names = [[object_names[name] for name in one.names or [one.name]] for one in found]
            groups, boxes = _merged(found, names)
            box_of = {
                object_id: box
                for box, group in enumerate(groups)
                for member in group
                for object_id in (found[member].object_id, *found[member].merged_object_ids)
            }
            relations = [
                (box_of[row.subject.object_id], predicate_names[row.predicate], box_of[end])
                for row in related.relationships
                if row.subject.object_id in box_of and (end := row.object.object_id) in box_of
            ]
            corners = boxes.clip(0, (width - 1, height - 1) * 2).round(2).tolist()
            yield Named(
                "train" if index < training else "test",
                SceneRecord(listed.image_id, corners, [], width, height, relations, photo),
                [[name for member in group for name in names[member]] for group in groups],
            )

    def cut(most: int, list_name: str) -> Cut:
        path = source.find(list_name)
        return Cut(most, {line.strip() for _, line in read_lines(path)} if path else None)

    cuts = cut(objects, "object_list.txt"), cut(predicates, "predicate_list.txt")
    return Annotations(*most_frequent(scenes(), *cuts), usual_val_images(training))


def _side_by_side(source: Source) -> Iterator[tuple[_Objects, _Relationships]]:
    first, second = source.require("objects.json"), source.require("relationships.json")
    entries = itertools.zip_longest(
        stream_json(first, _Objects), stream_json(second, _Relationships)
    )
    for number, (listed, related) in enumerate(entries):
        if listed is None or related is None or listed.image_id != related.image_id:
            raise SggError(f"{first} and {second}: entry {number} is not of the same image in both")
        yield listed, related


def _objects(listed: _Objects, related: _Relationships, smallest: float) -> list[_Object]:
    """Returns an image's objects, even those only in a relationship. Tiny ones are dropped."""
    known = {i for one in listed.objects for i in (one.object_id, *one.merged_object_ids)}
    ends = (end for row in related.relationships for end in (row.subject, row.object))
    others = {end.object_id: end for end in ends if end.object_id not in known}
    every = (*listed.objects, *others.values())
    return [one for one in every if one.w > 0 and one.w * one.h > smallest]


def _merged(
    found: Sequence[_Object], names: Sequence[Sequence[str]]
) -> tuple[list[list[int]], Float[np.ndarray, "groups 4"]]:
    """Groups the duplicates among the objects. Returns each group's indices and its box.

    Nearly equal boxes become their mean. Boxes with the same first name that nest or overlap
    become the box around them.
    """
    boxes = np.array([(o.x, o.y, o.x + o.w, o.y + o.h) for o in found]).reshape(-1, 4)
    low, high = np.minimum(boxes[:, None], boxes), np.maximum(boxes[:, None], boxes)
    shared = (low[..., 2:] - high[..., :2]).clip(min=0).prod(axis=-1)
    overlap = shared / (high[..., 2:] - low[..., :2]).prod(axis=-1)
    nested = shared == np.minimum(shared.diagonal()[:, None], shared.diagonal())
    first_names = np.array([listed[0] for listed in names], str)
    same_box = overlap > _SAME_BOX
    repeats = same_box | (first_names[:, None] == first_names) & (nested | (overlap > _SAME_OBJECT))

    groups, merged, free = [], [], np.ones(len(boxes), bool)
    for index in range(len(boxes)):
        if not free[index]:
            continue
        group = np.flatnonzero(repeats[index] & free)
        free[group], members = False, boxes[group]
        groups.append(group.tolist())
        if same_box[index, group].all():
            merged.append(members.mean(axis=0))
        else:
            merged.append([*members[:, :2].min(axis=0), *members[:, 2:].max(axis=0)])
    return groups, np.array(merged).reshape(-1, 4)
