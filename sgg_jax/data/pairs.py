"""Chooses what a model trains on: the scenes, their ordered pairs, and the pairs' targets."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from sgg_jax.config.schema import SgdetSettings
from sgg_jax.data.scenes import Scene, ordered_pairs, pair_rows
from sgg_jax.ops.boxes import iou

MATCH_IOU = 0.5


class Pairs(NamedTuple):
    boxes: Int[np.ndarray, "pairs 2"]  # subject, object
    predicates: Int[np.ndarray, " pairs"]  # the target; 0 is the background


class Matched(NamedTuple):
    """The pairs of boxes that match a scene's relations. A relation may have none or many."""

    relation: Int[np.ndarray, " matches"]  # its row among the scene's relations
    pairs: Pairs
    overlap: Float[np.ndarray, " matches"]  # the product of the two boxes' IoUs

    def only(self, kept: Bool[np.ndarray, " matches"]) -> Matched:
        pairs = Pairs(self.pairs.boxes[kept], self.pairs.predicates[kept])
        return Matched(self.relation[kept], pairs, self.overlap[kept])


def every_scene(scenes: Sequence[Scene], random: np.random.Generator) -> Int[np.ndarray, " drawn"]:
    """The default sampler, which visits each scene once an epoch."""
    return np.arange(len(scenes))


def candidate_pairs(scene: Scene) -> Pairs:
    """Returns every ordered pair with target 0, so that annotations cannot affect a prediction."""
    pairs = ordered_pairs(len(scene.boxes))
    return Pairs(pairs, np.zeros(len(pairs), np.int32))


def annotated_pairs(scene: Scene) -> Matched:
    rows = np.flatnonzero(scene.relations[:, 0] != scene.relations[:, 2])
    relations = scene.relations[rows]
    return Matched(rows, Pairs(relations[:, ::2], relations[:, 1]), np.ones(len(rows)))


def overlapping(scene: Scene, pairs: Int[np.ndarray, "pairs 2"]) -> Bool[np.ndarray, " pairs"]:
    return iou(scene.boxes[pairs[:, 0]], scene.boxes[pairs[:, 1]]) > 0


def assigned_labels(truth: Scene, detected: Scene) -> Int[np.ndarray, " objects"]:
    """Returns for each detection the label of the true box that it overlaps most, or else 0."""
    overlap = iou(truth.boxes[:, None], detected.boxes)
    return np.where(overlap.max(axis=0) >= MATCH_IOU, truth.labels[overlap.argmax(axis=0)], 0)


def assigned_pairs(truth: Scene, detected: Scene) -> Matched:
    """Returns the pairs of detections that match each relation, by label and by IoU over 0.5."""
    overlap = iou(truth.boxes[:, None], detected.boxes)
    overlap *= (overlap > MATCH_IOU) & (truth.labels[:, None] == detected.labels)
    relation, subject = np.nonzero(overlap[truth.relations[:, 0]])
    match, object_ = np.nonzero(overlap[truth.relations[relation, 2]])
    different = subject[match] != object_
    relation, pairs = relation[match][different], np.c_[subject[match], object_][different]
    both = overlap[truth.relations[relation, ::2], pairs].prod(axis=1)
    return Matched(relation, Pairs(pairs, truth.relations[relation, 1]), both)


def sample_pairs(
    scene: Scene,
    matched: Matched,
    random: np.random.Generator,
    max_pairs: int,
    max_related: int,
    available: Bool[np.ndarray, " pairs"] | None = None,
    matches: int = SgdetSettings().matches,
) -> Pairs:
    """Draws up to `max_related` matched pairs, and adds unmatched ones up to `max_pairs` in all.

    Of a relation's many matches, at most `matches` are drawn, weighted by overlap. Of a pair's
    several relations, one is drawn uniformly, counting repeated rows. Boxes labelled 0 are in no
    pair. `available` limits the draw to some of the ordered pairs.
    """
    pairs, predicates = candidate_pairs(scene)
    rows = pair_rows(matched.pairs.boxes, len(scene.boxes))
    unmatched = scene.labels[pairs].all(axis=1)
    unmatched[rows] = False
    if available is not None:
        unmatched &= available
        rows, matched = rows[available[rows]], matched.only(available[rows])
    drawn = np.arange(len(rows))
    if np.bincount(matched.relation).max(initial=0) > matches:
        # Taking the smallest exponential samples gives a weighted draw without replacement.
        drawn = np.lexsort((random.exponential(1 / matched.overlap), matched.relation))
        place = np.arange(len(drawn)) - np.searchsorted(matched.relation, matched.relation)
        drawn = drawn[place < matches]
    drawn = drawn[random.permutation(len(drawn))]
    # Where an index repeats, NumPy keeps the last value.
    predicates[rows[drawn]] = matched.pairs.predicates[drawn]

    related, unrelated = np.flatnonzero(predicates), np.flatnonzero(unmatched)
    if len(related) + len(unrelated) > max_pairs or len(related) > max_related:
        related = random.permutation(related)[: min(max_related, max_pairs)]
        unrelated = random.permutation(unrelated)[: max_pairs - len(related)]
    kept = np.sort(np.concatenate([related, unrelated]))
    return Pairs(pairs[kept], predicates[kept])


def recall_shares(
    truth: Scene, matched: Matched, chosen: Pairs, objects: int, predicates: int
) -> Float[np.ndarray, "pairs predicates"]:
    """Returns what each triple adds to the scene's recall. A relation's matches share equally."""
    shares = np.zeros((objects * (objects - 1), predicates), np.float32)
    parts = 1 / (len(truth.relations) * np.bincount(matched.relation)[matched.relation])
    np.add.at(shares, (pair_rows(matched.pairs.boxes, objects), matched.pairs.predicates), parts)
    return shares[pair_rows(chosen.boxes, objects)]
