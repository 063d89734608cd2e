"""Chooses a clean graph from a ranking: each object once, and no relation that repeats another.

The triples are taken best first. One is dropped if it joins an object to itself, joins two objects
that are already joined, or contradicts a better one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from sgg_jax.ops.boxes import area, intersection, iou

TRIPLES, _LONE_BOXES = 256, 64  # the most that are considered
# By default a graph has at most this many relations. Its best few need only a share of the score.
USUAL_MOST, _BEST_FEW, _SHARE_FOR_BEST_FEW = 12, 3, 0.2
# A thing has one owner or support, and nothing owns or supports itself by way of others. These
# predicates say that the subject has such an owner, and the next that the object has.
_SUBJECT_DEPENDS = {
    "of", "on", "part of", "belonging to", "attached to", "growing on", "hanging from",
    "mounted on", "painted on", "on back of", "parked on", "riding", "sitting on", "standing on",
    "laying on", "lying on", "walking on",
}  # fmt: skip
_OBJECT_DEPENDS = {"has", "wearing", "wears", "holding", "carrying"}


class Duplicates(NamedTuple):
    """Two boxes show one object if any of these is passed."""

    any_label: float  # their IoU
    same_label: float  # their IoU, if they have the same label
    inside: float  # with the same label, the share of the smaller box that lies in the larger


# A user's boxes are mostly separate objects already, even where one lies within another.
DETECTED, GIVEN = Duplicates(0.7, 0.4, 0.85), Duplicates(0.9, 0.7, 2.0)


class Rules(NamedTuple):
    dependent: Int[np.ndarray, " predicates"]  # the end that has an owner: 0, 1, or -1 for neither
    min_scores: Float[np.ndarray, " TRIPLES"]  # for the first relation that is kept, and so on
    min_lone_score: float  # for an object in no relation
    duplicates: Duplicates = DETECTED

    @classmethod
    def of(
        cls,
        predicates: Sequence[str],
        min_score: float,
        most: int = TRIPLES,
        min_lone_score: float = np.inf,
    ) -> Rules:
        ends = dict.fromkeys(_SUBJECT_DEPENDS, 0) | dict.fromkeys(_OBJECT_DEPENDS, 1)
        dependent = np.array([-1, *(ends.get(name.lower(), -1) for name in predicates)], np.int32)
        min_scores = np.where(np.arange(TRIPLES) < most, min_score, np.inf).astype(np.float32)
        return cls(dependent, min_scores, min_lone_score)

    def with_best_few(self) -> Rules:
        """Returns rules under which few photos get an empty graph."""
        shares = np.where(np.arange(TRIPLES) < _BEST_FEW, _SHARE_FOR_BEST_FEW, 1)
        return self._replace(min_scores=np.float32(shares * self.min_scores))


class Candidates(NamedTuple):
    """The best triples, and then the best boxes, each as a triple of one box with predicate 0."""

    ends: Int[Any, "rows 2"]  # the subject's and the object's box
    boxes: Float[Any, "rows 2 4"]
    labels: Int[Any, "rows 2"]
    predicates: Int[Any, " rows"]
    scores: Float[Any, " rows"]  # padding has minus infinity
    origin: Int[Any, " rows"]  # the row among the triples


def candidates(
    boxes: Float[Any, "objects 4"],
    labels: Int[Any, " objects"],
    box_scores: Float[Any, " objects"],
    triples: Int[Any, "triples 3"],
    scores: Float[Any, " triples"],
) -> Candidates:
    """Returns arrays of a fixed size, in NumPy or JAX. A box with label 0 is padding."""
    xp = boxes.__array_namespace__()

    def padded(rows: Any, count: int, value: float = 0) -> Any:
        return xp.concat([rows, xp.full((count, *rows.shape[1:]), value, dtype=rows.dtype)])

    def best(rows: Any, scores: Any, count: int) -> tuple[Any, Any, Any]:
        scores = xp.where((labels[rows[:, ::2]] > 0).all(axis=1), scores, -xp.inf)
        order = xp.argsort(-padded(scores, count, -xp.inf), stable=True)[:count]
        return padded(rows, count)[order], padded(scores, count, -xp.inf)[order], order

    alone = xp.arange(len(boxes))[:, None] * xp.asarray([1, 0, 1])
    parts = best(triples, scores, TRIPLES), best(alone, box_scores, _LONE_BOXES)
    rows, scores, origin = (xp.concat(pair) for pair in zip(*parts, strict=True))
    ends = rows[:, ::2]
    return Candidates(
        ends, padded(boxes, 1)[ends], padded(labels, 1)[ends], rows[:, 1], scores, origin
    )


class _Chosen(NamedTuple):
    """Objects are named by slots. Row r of the candidates has the slots 2r and 2r + 1."""

    kept: Bool[Array, " rows"]
    slots: Int[Array, "rows 2"]
    used: Bool[Array, " slots"]
    root: Int[Array, " slots"]  # the last of each slot's chain of owners


@jax.jit
def cleaned(found: Candidates, rules: Rules) -> tuple[Bool[Array, " rows"], Int[Array, "rows 2"]]:
    """Returns which candidates to keep, and their boxes. A duplicate gives way to the first."""
    ids, boxes, labels = found.ends.ravel(), found.boxes.reshape(-1, 4), found.labels.ravel()

    def same_as(slot: Array) -> Bool[Array, " slots"]:
        overlap, smaller = iou(boxes[slot], boxes), jnp.minimum(area(boxes[slot]), area(boxes))
        inside = area(intersection(boxes[slot], boxes)) > rules.duplicates.inside * smaller
        alike = (labels == labels[slot]) & ((overlap > rules.duplicates.same_label) | inside)
        return (ids == ids[slot]) | alike | (overlap > rules.duplicates.any_label)

    def object_of(slot: Array, used: Array) -> Array:
        """Returns the kept slot that shows the same object best, or else this one."""
        matches = used & same_as(slot)
        fit = (ids == ids[slot]) + iou(boxes[slot], boxes)
        return jnp.where(matches.any(), jnp.where(matches, fit, -1).argmax(), slot)

    def consider(row: Array, chosen: _Chosen) -> _Chosen:
        kept, slots, used, root = chosen
        ends = jax.vmap(object_of, (0, None))(2 * row + jnp.arange(2), used)
        joined = kept & (jnp.sort(slots, axis=1) == jnp.sort(ends)).all(axis=1)
        end = rules.dependent[found.predicates[row]]
        dependent, owner = ends[end], ends[1 - end]
        contradicts = (end >= 0) & ((root[dependent] != dependent) | (root[owner] == dependent))
        is_new = ~(same_as(ends[0])[ends[1]] | joined.any() | contradicts)
        score = found.scores[row]
        keep = (score > -jnp.inf) & jnp.where(
            row < TRIPLES,
            is_new & (score >= rules.min_scores[kept.sum()]),
            ~used[ends[0]] & (score >= rules.min_lone_score),
        )
        ends = jnp.where(row < TRIPLES, ends, ends[0])
        root = jnp.where(keep & (end >= 0) & (root == dependent), root[owner], root)
        return _Chosen(
            kept.at[row].set(keep), slots.at[row].set(ends), used.at[ends].max(keep), root
        )

    rows, slots = len(found.scores), jnp.arange(len(ids))
    start = _Chosen(jnp.zeros(rows, bool), slots.reshape(-1, 2), slots < 0, slots)
    chosen = jax.lax.fori_loop(0, rows, consider, start)
    return chosen.kept, ids[chosen.slots]
