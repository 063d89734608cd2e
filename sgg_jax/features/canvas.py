"""Puts a photo on one of a few canvases, so that a network is compiled only a few times."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt8
from PIL import Image

_SIDES = 608, 800, 928, 1024  # square, 4:3, 3:2 and the longest; the shorter side is the first
MOST_PIXELS = _SIDES[0] * _SIDES[-1]
_STRIDE = 32


class Canvas(NamedTuple):
    """The reference pads a photo to a multiple of 32. Beyond that, every layer here reads
    zeros, as it would past the edge, so no result depends on the canvas."""

    pixels: UInt8[Array, "rows columns 3"]
    size: Int[Array, "2"]  # the photo's width and height

    def cells(self, stride: int) -> Int[Array, "2"]:
        """The columns and rows of the reference's map at this stride."""
        return -(-(-(-self.size // _STRIDE) * _STRIDE) // stride)

    def inside(self, stride: int) -> Bool[Array, "rows columns"]:
        return self.before(self.cells(stride), stride)

    def before(self, corner: Int[Array, "2"], stride: int = 1) -> Bool[Array, "rows columns"]:
        rows, columns = (jnp.arange(-(-side // stride)) for side in self.pixels.shape[:2])
        return (rows < corner[1])[:, None] & (columns < corner[0])


def canvas_shape(size: tuple[int, int]) -> tuple[int, ...]:
    return tuple(next(side for side in _SIDES if side >= length) for length in size[::-1])


def on_canvas(photo: Image.Image, size: tuple[int, int]) -> Canvas:
    pixels = np.zeros((*canvas_shape(size), 3), np.uint8)
    pixels[: size[1], : size[0]] = np.asarray(photo.resize(size, Image.Resampling.BILINEAR))
    return Canvas._make([pixels, np.array(size, np.int32)])
