"""Pads a photo to one of a few canvas sizes, so that a network is compiled only a few times."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt8
from PIL import Image

_SIDES = 608, 800, 928, 1024  # for 1:1, 4:3, 3:2 and longer; the shorter side is always 608
MOST_PIXELS = _SIDES[0] * _SIDES[-1]
_STRIDE = 32


class Canvas(NamedTuple):
    """A padded photo. The reference pads only to a multiple of 32. Every layer here masks the
    extra padding with zeros, so no result depends on the size of the canvas."""

    pixels: UInt8[Array, "rows columns 3"]
    size: Int[Array, "2"]  # the photo's width and height

    def cells(self, stride: int) -> Int[Array, "2"]:
        """Returns the number of columns and rows in the reference's map at this stride."""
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
