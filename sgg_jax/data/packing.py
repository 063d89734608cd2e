"""Deals scenes into batches of a few fixed shapes, with little padding.

Pair counts have a long tail, so random batches would need either many shapes or much padding.
Instead, scenes are dealt into groups of nearly equal pair count. The deal depends only on the
scenes' sizes, so it is made once: each epoch swaps scenes of equal size and reorders the steps.
Every shape is therefore known before the first step.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from sgg_jax.data.scenes import union_count

EMPTY = -1
MAX_SHAPES = 4
_ENOUGH_PADDING = 0.1  # below this, another compilation costs more than it saves
_ALIGNMENT = 8


class Shape(NamedTuple):
    """The number of rows of each kind on one device."""

    images: int
    objects: int
    pairs: int
    unions: int


@dataclass(frozen=True)
class Plan:
    """One pass over a set of scenes."""

    slots: Int[np.ndarray, "steps devices images"]  # positions among the scenes, or EMPTY
    shapes: tuple[Shape, ...]  # one a step
    sizes: Int[np.ndarray, " scenes"]  # equal for scenes of as many objects and pairs

    def shuffled(self, random: np.random.Generator) -> Plan:
        by_size = np.argsort(self.sizes, kind="stable")
        swapped = np.full(len(by_size) + 1, EMPTY)
        swapped[by_size] = np.lexsort((random.random(len(by_size)), self.sizes))
        steps = random.permutation(len(self.slots))
        shapes = tuple(self.shapes[step] for step in steps)
        return Plan(swapped[self.slots[steps]], shapes, self.sizes)


def plan_batches(
    object_counts: Int[np.ndarray, " scenes"],
    *,
    batch_size: int,
    devices: int,
    groups: int,
    directed: bool,
    max_pairs: int | Int[np.ndarray, " scenes"] | None = None,
    compiled: Sequence[Shape] = (),
) -> Plan:
    """Plans steps of `batch_size` scenes, each made of `groups` groups of similar pair count.

    Which scenes share a step depends on `groups` and not on `devices`. Padding is lowest when
    `groups` is a multiple of `devices`. With `compiled`, steps keep to those shapes if they fit.
    """
    pairs = union_count(object_counts, directed=True)
    pairs = pairs if max_pairs is None else np.minimum(pairs, max_pairs)
    unions = np.minimum(union_count(object_counts, directed), pairs)
    # The extra row of zeros is the size of an EMPTY slot.
    sizes = np.vstack([np.stack([object_counts, pairs, unions], axis=1), [0, 0, 0]])
    loads = sizes[:, 0] + sizes[:, 1]

    steps = -(-len(object_counts) // batch_size)
    dealt = _deal(np.arange(len(object_counts)), loads, steps * groups, batch_size // groups)
    batches = dealt[np.argsort(loads[dealt].sum(axis=1), kind="stable")].reshape(steps, -1)
    images = -(-batch_size // devices)
    slots = np.stack([_deal(batch[batch != EMPTY], loads, devices, images) for batch in batches])

    needs = sizes[slots].sum(axis=2).max(axis=1)
    needs = np.maximum(-(-needs // _ALIGNMENT), 1) * _ALIGNMENT
    rows = _fitted(needs, np.array(compiled)[:, 1:]) if compiled else _few_shapes(needs)
    shapes = tuple(Shape(images, *row) for row in rows.tolist())
    return Plan(slots, shapes, object_counts * (pairs.max() + 1) + pairs)


def _deal(
    scenes: Int[np.ndarray, " dealt"], loads: Int[np.ndarray, " scenes"], bins: int, capacity: int
) -> Int[np.ndarray, "bins capacity"]:
    """Gives each scene, heaviest first, to the lightest bin that still has room."""
    slots = np.full((bins, capacity), EMPTY)
    lightest = [(0, 0, index) for index in range(bins)]
    scenes = scenes[np.argsort(-loads[scenes], kind="stable")]
    for scene, load in zip(scenes.tolist(), loads[scenes].tolist(), strict=True):
        total, filled, index = heapq.heappop(lightest)
        slots[index, filled] = scene
        if filled + 1 < capacity:
            heapq.heappush(lightest, (total + load, filled + 1, index))
    return slots


def _fitted(
    needs: Int[np.ndarray, "steps 3"], known: Int[np.ndarray, "shapes 3"]
) -> Int[np.ndarray, "steps 3"]:
    """Gives each step the smallest known shape that holds it, or the largest grown by quarters."""
    shapes = sorted(np.unique(known, axis=0), key=sum)
    while (shapes[-1] < needs.max(axis=0)).any():
        shapes.append(shapes[-1] - (-shapes[-1] // (4 * _ALIGNMENT)) * _ALIGNMENT)
    return np.array(shapes)[(needs[:, None] <= shapes).all(axis=2).argmax(axis=1)]


def _few_shapes(needs: Int[np.ndarray, "steps 3"]) -> Int[np.ndarray, "steps 3"]:
    """Rounds each step's objects, pairs and unions up to one of at most MAX_SHAPES shapes."""
    levels, level, steps_at = np.unique(needs[:, 1], return_inverse=True, return_counts=True)
    below = np.concatenate([[0], np.cumsum(steps_at)])
    # A dynamic programme: cost[i] is the fewest pair rows that hold the steps of levels 0 to i,
    # and cuts[i] lists the levels at which that solution starts a new shape.
    cost = levels * below[1:]
    cuts: list[tuple[int, ...]] = [()] * len(levels)
    for _ in range(MAX_SHAPES - 1):
        if needs[:, 1].sum() >= (1 - _ENOUGH_PADDING) * cost[-1]:
            break
        for top in range(len(levels) - 1, 0, -1):
            options = cost[:top] + levels[top] * (below[top + 1] - below[1 : top + 1])
            last = int(options.argmin())
            cost[top], cuts[top] = options[last], (*cuts[last], last + 1)

    bucket = np.searchsorted(cuts[-1], level, side="right")
    shapes = np.zeros((bucket.max() + 1, 3), np.int64)
    np.maximum.at(shapes, bucket, needs)
    return shapes[bucket]
