"""Reads GQA's scene graphs (Hudson and Manning, 2019)."""

from collections.abc import Iterator

import msgspec

from sgg_jax._internal.files import stream_json_members
from sgg_jax.data.dataset import SPLITS, SceneRecord, Side
from sgg_jax.errors import SggError
from sgg_jax.formats.frequent import Cut, Named, most_frequent
from sgg_jax.formats.source import Annotations, Source, true_size


class _Relation(msgspec.Struct):
    name: str
    object: str


class _Object(msgspec.Struct):
    name: str
    x: float
    y: float
    w: float
    h: float
    relations: list[_Relation] = []


class _Graph(msgspec.Struct):
    width: Side
    height: Side
    objects: dict[str, _Object]


def read(source: Source, objects: int = 200, predicates: int = 100) -> Annotations:
    source.require("train_sceneGraphs.json", "val_sceneGraphs.json")

    def scenes() -> Iterator[Named]:
        for split in SPLITS:
            path = source.find(f"{split}_sceneGraphs.json")
            for image_id, graph in stream_json_members(path, _Graph) if path else ():
                found, box_of = graph.objects.values(), {k: i for i, k in enumerate(graph.objects)}
                try:
                    relations = [
                        (box, relation.name, box_of[relation.object])
                        for box, one in enumerate(found)
                        for relation in one.relations
                    ]
                except KeyError as error:
                    raise SggError(f"{path}: image {image_id} has no object {error}") from None
                boxes = [(one.x, one.y, one.x + one.w, one.y + one.h) for one in found]
                photo = source.photo(f"{image_id}.jpg")
                size = true_size(photo, (graph.width, graph.height))
                record = SceneRecord(image_id, boxes, [], *size, relations, photo)
                yield Named(split, record, [[one.name] for one in found])

    return Annotations(*most_frequent(scenes(), Cut(objects), Cut(predicates)))
