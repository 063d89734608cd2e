"""Box geometry as the reference models encode it.

Layers that read it work in float32, because bfloat16 would round a coordinate to one part in 256.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from sgg_jax.data.batch import Batch


def _described(boxes: Float[Array, "boxes 4"]) -> Float[Array, "boxes 8"]:
    """x1, y1, x2, y2, cx, cy, w, h."""
    extent = boxes[:, 2:] - boxes[:, :2] + 1
    return jnp.hstack([boxes, boxes[:, :2] + extent / 2, extent])


def box_geometry(batch: Batch) -> Float[Array, "objects 9"]:
    """w, h, cx, cy, x1, y1, x2, y2 and area, as fractions of the image's."""
    corners, centre, extent = jnp.split(
        _described(batch.boxes) / jnp.tile(batch.image_size, 4), [4, 6], axis=1
    )
    return jnp.hstack([extent, centre, corners, extent[:, :1] * extent[:, 1:]])


def pair_geometry(batch: Batch) -> Float[Array, "pairs 32"]:
    """The subject, object, union and intersection, in units of the image's longer side.

    As in the reference, the union and intersection get the "+1" of their sides after scaling.
    """
    boxes = _described(batch.boxes) / batch.image_size.max(axis=1, keepdims=True, initial=100)
    subject, object_ = boxes[batch.subjects], boxes[batch.objects]
    low, high = jnp.minimum(subject, object_), jnp.maximum(subject, object_)
    union = jnp.hstack([low[:, :2], high[:, 2:4]])
    shared = jnp.hstack([high[:, :2], low[:, 2:4]])
    # Decided in pixels, where rounding cannot part two boxes that just touch.
    first, second = batch.boxes[batch.subjects], batch.boxes[batch.objects]
    touch = (first[:, 2:] >= second[:, :2]) & (second[:, 2:] >= first[:, :2])
    shared = jnp.where(touch.all(axis=1, keepdims=True), _described(shared), 0)
    return jnp.hstack([subject, object_, _described(union), shared])
