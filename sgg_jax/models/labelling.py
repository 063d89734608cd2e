"""From object logits to labels, scores and boxes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sgg_jax.data.batch import Batch
from sgg_jax.models.rows import best_in_image
from sgg_jax.ops.boxes import iou

NMS_THRESHOLD = 0.5
Logits = Float[Array, "objects classes"]


class Objects(NamedTuple):
    labels: Int[Array, " objects"]
    scores: Float[Array, " objects"]
    boxes: Float[Array, "objects 4"]


def best_label(logits: Float[Array, "*objects classes"]) -> Int[Array, "*objects"]:
    """The likeliest class other than the background."""
    return jnp.argmax(logits[..., 1:], axis=-1) + 1


def final_labels(logits: Logits, batch: Batch) -> Int[Array, " objects"]:
    """The best labels, after late NMS where the boxes are detections."""
    return best_label(logits) if batch.boxes_per_class is None else _late_nms(logits, batch)


def predicted_labels(logits: Logits, batch: Batch, train: bool) -> Int[Array, " objects"]:
    """Returns each object's label. Late NMS applies only outside training."""
    return best_label(logits) if train else final_labels(logits, batch)


def final_objects(logits: Logits | None, batch: Batch, given_labels: bool) -> Objects:
    """A detection's box is the one regressed for its final class."""
    if logits is None:
        return Objects(batch.labels, jnp.ones(len(batch.labels)), batch.boxes)
    rows = jnp.arange(len(logits))
    labels = final_labels(logits, batch)
    boxes = batch.boxes if batch.boxes_per_class is None else batch.boxes_per_class[rows, labels]
    scores = jax.nn.softmax(logits)[rows, labels]
    return Objects(batch.labels if given_labels else labels, scores, boxes)


def _late_nms(logits: Logits, batch: Batch) -> Int[Array, " objects"]:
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
        overlaps = iou(boxes[rows, label], boxes[winner, label]) >= NMS_THRESHOLD
        denied = overlaps[:, None] & (jnp.arange(logits.shape[1]) == label[:, None])
        labels = jnp.where(waiting & (rows == winner), label, labels)
        return jnp.where(denied, 0, probabilities), labels

    start = jax.nn.softmax(jax.lax.stop_gradient(logits)), jnp.zeros_like(batch.labels)
    return jax.lax.fori_loop(0, batch.object_count.max(), assign, start)[1]
