"""Each true relation's rank and predicted predicate, for error bars and confusions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Shaped

from sgg_jax.data.scenes import Scene, offsets
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.evaluation.matching import IOU_THRESHOLD, Ranks
from sgg_jax.ops.boxes import iou


class Matches(NamedTuple):
    image_ids: Shaped[np.ndarray, " images"]  # as strings
    image: Int[np.ndarray, " relations"]
    classes: Int[np.ndarray, "relations 3"]
    unseen: Bool[np.ndarray, " relations"]  # whether it is zero-shot
    guessed: Int[np.ndarray, " relations"]  # its pair's best predicate, or 0 if no boxes match
    ranks: Int[np.ndarray, "relations seeds 6"]  # the six rank fields of `Ranks`

    @classmethod
    def of_batch(
        cls,
        scenes: Sequence[Scene],
        graphs: Sequence[Graph],
        by_seed: Sequence[Ranks],
        unseen: Bool[np.ndarray, " relations"],
    ) -> Matches:
        ids = np.array([str(scene.image_id) for scene in scenes])
        guessed = np.concatenate(list(map(_guessed, scenes, graphs, strict=True)))
        ranks = np.array([found[2:] for found in by_seed], np.int32).transpose(2, 0, 1)
        return cls(ids, by_seed[0].image, by_seed[0].classes, unseen, guessed, ranks)

    @classmethod
    def joined(cls, batches: Sequence[Matches]) -> Matches:
        """Joins batches. Images are numbered in order of id, so the batching does not matter."""
        starts = offsets([len(batch.image_ids) for batch in batches])
        image = np.concatenate([b.image + at for b, at in zip(batches, starts, strict=False)])
        whole = cls(*map(np.concatenate, zip(*batches, strict=True)))
        ids, place = np.unique(whole.image_ids, return_inverse=True)
        return whole._replace(image_ids=ids, image=place[image])

    def by_seed(self) -> list[Ranks]:
        return [Ranks(self.image, self.classes, *r) for r in self.ranks.transpose(1, 2, 0)]


def _guessed(scene: Scene, graph: Graph) -> Int[np.ndarray, " relations"]:
    """Returns the best predicate on each true relation's pair, or 0 if no boxes match it."""
    if not len(graph.triples):
        return np.zeros(len(scene.relations), np.int32)
    best = np.zeros((len(graph.boxes),) * 2, np.int32)
    # Where an index repeats, NumPy keeps the last value.
    subject, predicate, object_ = graph.triples[np.argsort(-graph.scores, kind="stable")[::-1]].T
    best[subject, object_] = predicate
    own, ends = np.arange(len(scene.boxes)), scene.relations[:, ::2]
    if not np.array_equal(scene.boxes, graph.boxes):
        own = iou(scene.boxes[:, None], graph.boxes).argmax(axis=1)
    found = iou(scene.boxes, graph.boxes[own]) >= IOU_THRESHOLD
    return best[*own[ends].T] * found[ends].all(axis=1)
