"""A predicted scene graph, and the predictions file, which has one graph per line."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from jaxtyping import Float, Int

from sgg_jax.data.dataset import BoxIndex, ObjectsRecord, check_limit, read_records
from sgg_jax.data.scenes import ImageId
from sgg_jax.data.vocabulary import ClassIndex, Vocabulary
from sgg_jax.errors import SggError, located

MAX_PREDICTED_BOXES = 20_000  # one-stage models give two boxes per triple
Score = Annotated[float, msgspec.Meta(ge=-1e300, le=1e300)]


@dataclass(frozen=True)
class Graph:
    """Candidate triples in any order, with any number of predicates per pair."""

    image_id: ImageId
    boxes: Float[np.ndarray, "objects 4"]
    labels: Int[np.ndarray, " objects"]
    triples: Int[np.ndarray, "triples 3"]  # subject's box, predicate, object's box
    scores: Float[np.ndarray, " triples"]
    box_scores: Float[np.ndarray, " objects"] | None = None  # the confidence in each label
    model: object = None  # what a file says that it came from
    relation_nms: bool = False  # whether that has been applied

    @classmethod
    def empty(cls, image_id: ImageId) -> Graph:
        none = np.empty(0, np.int32)
        return cls(image_id, np.empty((0, 4), np.float32), none, none.reshape(0, 3), np.empty(0))

    def record(self, vocabulary: Vocabulary) -> dict[str, Any]:
        """Returns the graph as a line of a predictions file, best triple first."""
        order = np.argsort(-self.scores, kind="stable")
        rows = zip(self.triples[order].tolist(), self.scores[order].tolist(), strict=True)
        return {
            "image_id": self.image_id,
            "boxes": self.boxes.tolist(),
            "labels": [vocabulary.objects[label - 1] for label in self.labels],
            **({} if self.box_scores is None else {"box_scores": self.box_scores.tolist()}),
            "triples": [[s, vocabulary.predicates[p - 1], o, score] for (s, p, o), score in rows],
            **({"relation_nms": True} if self.relation_nms else {}),
        }


class _GraphRecord(ObjectsRecord, gc=False):
    triples: list[tuple[BoxIndex, str, BoxIndex, Score]]
    box_scores: list[Score] | None = None
    model: Any = None
    relation_nms: bool = False


def read_graphs(
    path: Path, objects: ClassIndex, predicates: ClassIndex
) -> Iterator[tuple[str, Graph]]:
    """Yields `FILE:LINE` and the graph on each line."""
    empty = True
    for place, record in read_records(path, _GraphRecord):
        with located(place):
            check_limit(record.boxes, MAX_PREDICTED_BOXES, "boxes")
            boxes, labels = record.arrays(objects)
            triples = record.indexed(record.triples, predicates)
            record.check_one_a_box(box_scores=record.box_scores)
        listed = None if record.box_scores is None else np.array(record.box_scores)
        scores = np.array([row[3] for row in record.triples], np.float64)
        empty = False
        marks = record.model, record.relation_nms
        yield place, Graph(record.image_id, boxes, labels, triples, scores, listed, *marks)
    if empty:
        raise SggError(f"{path}: holds no predictions")
