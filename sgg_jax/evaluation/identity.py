"""Finds which predicted boxes are copies of one object, and which annotated object that is.

Only a box's coordinates and label decide this, never its position in a list.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sgg_jax.config.schema import Task
from sgg_jax.data.pairs import MATCH_IOU
from sgg_jax.data.scenes import Scene
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.ops.boxes import iou


class Identities(NamedTuple):
    """Numbers that identify each box, for the concatenated boxes of many images."""

    order: Int[np.ndarray, " predicted"]  # by image, x1, y1, x2, y2 and label; equal for copies
    object: Int[np.ndarray, " predicted"]  # equal for the copies of one box
    allowed: Int[np.ndarray, " predicted"]  # how many of those copies count as different objects
    # A predicted box corresponds to an annotated box if its key is one of that box's two keys.
    key: Int[np.ndarray, " predicted"]
    true_keys: Int[np.ndarray, "annotated 2"]  # one includes the label, and one does not


def snapped(
    own: Float[np.ndarray, "own 4"], given: Float[np.ndarray, "given 4"]
) -> Float[np.ndarray, "own 4"]:
    """Replaces each box by the given box that it overlaps most, since a tool may have rounded it.

    A box that matches none stays as it is.
    """
    if not len(given) or np.array_equal(own, given):
        return own
    overlap = iou(own[:, None], given)
    return np.where(overlap.max(axis=1)[:, None] >= MATCH_IOU, given[overlap.argmax(axis=1)], own)


def identify(scenes: Sequence[Scene], graphs: Sequence[Graph], task: Task) -> Identities:
    images: list[Scene | Graph] = [*graphs, *scenes]
    counts = [len(one.boxes) for one in images]
    image = np.tile(np.arange(len(scenes)), 2).repeat(counts)
    labels = np.concatenate([one.labels for one in images])
    boxes = given = np.concatenate([one.boxes for one in images])
    if task != "sgdet":
        own = (snapped(g.boxes, s.boxes) for g, s in zip(graphs, scenes, strict=True))
        given = np.concatenate([*own, *(scene.boxes for scene in scenes)])
    place, labelled = box_numbers(image, given, labels)
    order = labelled if np.array_equal(boxes, given) else box_numbers(image, boxes, labels)[1]

    predicted, true = np.split(np.arange(len(image)), [sum(counts[: len(graphs)])])
    # In SGCls the label is predicted, so equal boxes with different labels are one object.
    objects = place if task == "sgcls" else labelled
    allowed = np.bincount(objects[true], minlength=len(image)).clip(min=1)
    keys = np.column_stack([labelled, place + len(image)])
    key = np.where(np.isin(labelled[predicted], labelled[true]), *keys[predicted].T)
    return Identities(
        order[predicted], objects[predicted], allowed[objects[predicted]], key, keys[true]
    )


def box_numbers(
    image: Int[np.ndarray, " boxes"],
    boxes: Float[np.ndarray, "boxes 4"],
    labels: Int[np.ndarray, " boxes"],
) -> Int[np.ndarray, "2 boxes"]:
    """Numbers the distinct boxes in sorted order. Row 0 ignores labels, and row 1 uses them."""
    order = np.lexsort((labels, *boxes.T[::-1], image))
    moved = (np.diff(boxes[order], axis=0) != 0).any(axis=1) | (np.diff(image[order]) != 0)
    numbers = np.zeros((2, len(order)), np.int64)
    numbers[:, order[1:]] = np.cumsum([moved, moved | (np.diff(labels[order]) != 0)], axis=1)
    return numbers


def place_in_group(group: Int[np.ndarray, " rows"]) -> Int[np.ndarray, " rows"]:
    """Returns, for each row, how many earlier rows are in the same group.

    >>> place_in_group(np.array([7, 3, 7, 7])).tolist()
    [0, 0, 1, 2]
    """
    order, rows = np.argsort(group, kind="stable"), np.arange(len(group))
    starts = np.diff(group[order], prepend=-1) != 0
    places = np.empty_like(rows)
    places[order] = rows - np.maximum.accumulate(rows * starts)
    return places
