"""Overlap of (x1, y1, x2, y2) boxes. Leading axes broadcast.

As in the papers' code, a box covers both of its end pixels, so its width is x2 − x1 + 1.
"""

import numpy as np
from jaxtyping import Float

Boxes = Float[np.ndarray, "*boxes 4"]


def extent(boxes: Boxes) -> Float[np.ndarray, "*boxes 2"]:
    """Width and height."""
    return boxes[..., 2:] - boxes[..., :2] + 1


def area(boxes: Boxes) -> Float[np.ndarray, "*boxes"]:
    size = np.maximum(extent(boxes), 0)
    return size[..., 0] * size[..., 1]


def intersection(a: Boxes, b: Boxes) -> Boxes:
    """The box that both cover; inverted where they are apart."""
    low, high = np.maximum(a[..., :2], b[..., :2]), np.minimum(a[..., 2:], b[..., 2:])
    return np.concatenate([low, high], axis=-1)


def iou(a: Boxes, b: Boxes) -> Float[np.ndarray, "*boxes"]:
    shared = area(intersection(a, b))
    return shared / np.maximum(area(a) + area(b) - shared, 1e-12)
