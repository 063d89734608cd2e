"""Greedy non-maximum suppression that stops as soon as it has found enough."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sgg_jax.ops.boxes import iou

_TILE = 512
LOWEST_SCORE, CLASS_OVERLAP = 0.01, 0.3
Kept = Bool[Array, " candidates"]


def survivors(
    boxes: Float[Array, "candidates 4"],
    group: Int[Array, " candidates"],
    valid: Kept,
    threshold: float,
    enough: Callable[[Kept], Array],
) -> Kept:
    """Returns a mask that drops each box whose IoU with a better kept box is over `threshold`.

    Only boxes of the same group are compared. Boxes must be sorted best first, with the invalid
    ones last. The search stops once `enough(kept)` is true, and drops the remaining boxes.
    """
    count = len(boxes)
    tiles = -(-count // _TILE)

    def tiled(rows: Array) -> Array:
        margins = [(0, tiles * _TILE - count)] + [(0, 0)] * (rows.ndim - 1)
        return jnp.pad(rows, margins).reshape(tiles, _TILE, *rows.shape[1:])

    boxes, group, valid = map(tiled, (boxes, group, valid))

    def clashes(tile: Array, earlier: Array) -> Bool[Array, "tile tile"]:
        overlap = iou(boxes[tile][:, None], boxes[earlier])
        return (overlap > threshold) & (group[tile][:, None] == group[earlier])

    def settle(state: tuple[Array, Array]) -> tuple[Array, Array]:
        tile, kept = state
        free = jax.lax.fori_loop(
            0, tile, lambda t, free: free & ~(clashes(tile, t) & kept[t]).any(axis=1), valid[tile]
        )
        # Within a tile, repeat the rule until nothing changes. That gives the greedy result.
        beaten_by = jnp.tril(clashes(tile, tile), -1)
        settled, _ = jax.lax.while_loop(
            lambda pair: (pair[0] != pair[1]).any(),
            lambda pair: (free & ~(beaten_by & pair[0]).any(axis=1), pair[0]),
            (free, ~free),
        )
        return tile + 1, kept.at[tile].set(settled)

    def unfinished(state: tuple[Array, Array]) -> Array:
        tile, kept = state
        return (tile < tiles) & valid[tile, 0] & ~enough(kept.ravel()[:count])

    start = jnp.int32(0), jnp.zeros_like(valid)
    return jax.lax.while_loop(unfinished, settle, start)[1].ravel()[:count]


class Chosen(NamedTuple):
    """The chosen proposals in their original order, followed by padding with label 0."""

    proposal: Int[Array, " limit"]
    label: Int[Array, " limit"]
    score: Float[Array, " limit"]


def best_detections(
    scores: Float[Array, "proposals classes"],
    boxes: Float[Array, "proposals #classes 4"],
    limit: int,
    overlap: float = CLASS_OVERLAP,
) -> Chosen:
    """Runs NMS for each non-background class. A proposal gets its best class that survives."""
    proposals, classes = scores.shape
    # At most 1 / LOWEST_SCORE classes can pass that score, and sorting all of them is slow.
    best, labels = jax.lax.top_k(scores[:, 1:], min(classes - 1, int(1 / LOWEST_SCORE)))
    order = jnp.argsort(-best.ravel())
    proposal, label, score = order // best.shape[1], labels.ravel()[order] + 1, best.ravel()[order]
    regressed = jnp.broadcast_to(boxes, (proposals, classes, 4))[proposal, label]

    def first_kept(kept: Kept) -> Int[Array, " proposals"]:
        places = jnp.where(kept, jnp.arange(len(order)), len(order))
        return jnp.full(proposals, len(order)).at[proposal].min(places)

    def enough(kept: Kept) -> Array:
        return (first_kept(kept) < len(order)).sum() >= limit

    first = first_kept(survivors(regressed, label, score > LOWEST_SCORE, overlap, enough))
    chosen = (first < len(order)) & (first <= jnp.sort(first)[min(limit, proposals) - 1])
    [rows] = jnp.nonzero(chosen, size=limit)
    real = jnp.arange(limit) < chosen.sum()
    return Chosen(rows, label[first[rows]] * real, score[first[rows]] * real)
