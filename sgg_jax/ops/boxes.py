"""Overlap of (x1, y1, x2, y2) boxes. Leading axes broadcast.

As in the papers' code, a box covers both of its end pixels, so its width is x2 − x1 + 1.
"""

from typing import Any

from jaxtyping import Float

# NumPy or JAX arrays. A result has the same type as the inputs.
Boxes = Float[Any, "*boxes 4"]


def extent(boxes: Boxes) -> Float[Any, "*boxes 2"]:
    """Returns the width and height."""
    return boxes[..., 2:] - boxes[..., :2] + 1


def area(boxes: Boxes) -> Float[Any, "*boxes"]:
    size = extent(boxes).clip(min=0)
    return size[..., 0] * size[..., 1]


def intersection(a: Boxes, b: Boxes) -> Boxes:
    """Returns the box that both cover. It is inverted if they do not overlap."""
    xp = a.__array_namespace__()
    low, high = xp.maximum(a[..., :2], b[..., :2]), xp.minimum(a[..., 2:], b[..., 2:])
    return xp.concatenate([low, high], axis=-1)


def enclosing(a: Boxes, b: Boxes) -> Boxes:
    xp = a.__array_namespace__()
    low, high = xp.minimum(a[..., :2], b[..., :2]), xp.maximum(a[..., 2:], b[..., 2:])
    return xp.concatenate([low, high], axis=-1)


def iou(a: Boxes, b: Boxes) -> Float[Any, "*boxes"]:
    shared = area(intersection(a, b))
    return shared / (area(a) + area(b) - shared).clip(min=1e-12)
