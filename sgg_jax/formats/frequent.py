"""Keeps the most frequent classes of free-text annotations. One scene is in memory at a time."""

import tempfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import msgspec

from sgg_jax.data.dataset import SceneRecord
from sgg_jax.data.vocabulary import Vocabulary


class Named(msgspec.Struct):
    """A scene whose boxes each have several names, and no label yet."""

    split: str
    record: SceneRecord
    names: list[list[str]]


class Cut(NamedTuple):
    most: int  # 0 keeps every class
    allowed: Collection[str] | None = None

    def ranks(self, counts: Counter[str]) -> dict[str, int]:
        names = (name for name in counts if name and (self.allowed is None or name in self.allowed))
        ranked = sorted(names, key=lambda name: (-counts[name], name))
        return {name: rank for rank, name in enumerate(ranked[: self.most or None])}


def most_frequent(
    scenes: Iterable[Named], objects: Cut, predicates: Cut
) -> tuple[Vocabulary, Iterator[tuple[str, SceneRecord]]]:
    """Returns the kept classes, and the scenes with only those classes.

    Each box gets the most frequent of its names. Scenes that have no relation left are dropped.
    """
    spool = tempfile.TemporaryFile()  # noqa: SIM115 (it is read after this call returns)
    object_counts, predicate_counts = Counter[str](), Counter[str]()
    for scene in scenes:
        object_counts.update(name for names in scene.names for name in set(names))
        predicate_counts.update(predicate for _, predicate, _ in scene.record.relations)
        spool.write(msgspec.json.encode(scene) + b"\n")
    ranks, kept_predicates = objects.ranks(object_counts), predicates.ranks(predicate_counts)

    def kept() -> Iterator[tuple[str, SceneRecord]]:
        with spool:
            spool.seek(0)
            for scene in map(msgspec.json.Decoder(Named).decode, spool):
                record = scene.record
                labels = {
                    box: min(known, key=ranks.__getitem__)
                    for box, names in enumerate(scene.names)
                    if (known := ranks.keys() & names)
                }
                moved = {box: index for index, box in enumerate(labels)}
                record.boxes, record.labels = [record.boxes[b] for b in labels], [*labels.values()]
                record.relations = [
                    (moved[s], p, moved[o])
                    for s, p, o in record.relations
                    if s in moved and o in moved and p in kept_predicates and s != o
                ]
                if record.relations:
                    yield scene.split, record

    return Vocabulary((), ()).extended(ranks, kept_predicates), kept()
