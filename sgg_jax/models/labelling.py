"""From object logits to labels, scores and boxes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sgg_jax.data.batch import Batch
from sgg_jax.models.interface import DataInfo
from sgg_jax.models.rows import best_in_image
from sgg_jax.ops.boxes import iou

Logits = Float[Array, "objects classes"]


class Objects(NamedTuple):
    labels: Int[Array, " objects"]
    scores: Float[Array, " objects"]
    boxes: Float[Array, "objects 4"]


def best_label(logits: Float[Array, "*objects classes"]) -> Int[Array, "*objects"]:
    """The likeliest class other than the background."""
    return jnp.argmax(logits[..., 1:], axis=-1) + 1


def final_labels(data: DataInfo, logits: Logits, batch: Batch) -> Int[Array, " objects"]:
    """The best labels, after NMS where the boxes are detections."""
    if batch.boxes_per_class is None:
        return best_label(logits)
    suppress = _late_nms if data.sgdet.nms == "late" else _per_class_nms
    return suppress(jax.lax.stop_gradient(logits), batch, data.sgdet.nms_overlap)


def predicted_labels(
    data: DataInfo, logits: Logits, batch: Batch, train: bool
) -> Int[Array, " objects"]:
    """Returns each object's label. NMS applies only outside training."""
    return best_label(logits) if train else final_labels(data, logits, batch)


def final_objects(data: DataInfo, logits: Logits | None, batch: Batch) -> Objects:
    """A detection's box is the one regressed for its final class."""
    if logits is None:
        return Objects(batch.labels, jnp.ones(len(batch.labels)), batch.boxes)
    rows = jnp.arange(len(logits))
    labels = final_labels(data, logits, batch)
    boxes = batch.boxes if batch.boxes_per_class is None else batch.boxes_per_class[rows, labels]
    scores = jax.nn.softmax(logits)[rows, labels]
    return Objects(batch.labels if data.task == "predcls" else labels, scores, boxes)


def _per_class_nms(logits: Logits, batch: Batch, threshold: float) -> Int[Array, " objects"]:
    """Runs NMS for each class, and gives each box its likeliest class in which it survives."""
    assert batch.boxes_per_class is not None
    boxes, probabilities = jnp.asarray(batch.boxes_per_class), jax.nn.softmax(logits)
    rows, classes = jnp.indices(logits.shape)

    def keep_best(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        waiting, kept = carry
        scores = jnp.where(waiting, probabilities, -1)
        winner = jax.vmap(best_in_image, (1, None), 1)(scores, batch)[batch.object_image]
        won = waiting & (rows == winner)
        return waiting & ~won & (iou(boxes, boxes[winner, classes]) <= threshold), kept | won

    start = jnp.ones(logits.shape, bool), jnp.zeros(logits.shape, bool)
    return best_label(
        probabilities * jax.lax.fori_loop(0, batch.object_count.max(), keep_best, start)[1]
    )


def _late_nms(logits: Logits, batch: Batch, threshold: float) -> Int[Array, " objects"]:
    """Takes each image's likeliest (box, class) in turn, and denies that class to the boxes that
    overlap it. No box is removed."""
    rows, boxes = jnp.arange(len(logits)), batch.boxes_per_class
    assert boxes is not None

    def assign(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        probabilities, labels = carry
        waiting = labels == 0
        best = jnp.where(waiting, probabilities[:, 1:].max(axis=1), -1)
        winner = best_in_image(best, batch)[batch.object_image]
        label = best_label(probabilities[winner])
        overlaps = iou(boxes[rows, label], boxes[winner, label]) >= threshold
        denied = overlaps[:, None] & (jnp.arange(logits.shape[1]) == label[:, None])
        labels = jnp.where(waiting & (rows == winner), label, labels)
        return jnp.where(denied, 0, probabilities), labels

    start = jax.nn.softmax(logits), jnp.zeros_like(batch.labels)
    return jax.lax.fori_loop(0, batch.object_count.max(), assign, start)[1]
