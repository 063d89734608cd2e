"""Rules that fit a photo into a backbone's image, the canvas.

Each rule has only a few canvas sizes, so a backbone is compiled only a few times.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt8
from PIL import Image

from sgg_jax.data.scenes import Scene, network_size

Size = tuple[int, int]  # width and height
_SIDES = 608, 800, 928, 1024  # for 1:1, 4:3, 3:2 and longer; the shorter side is always 608
_MOST_PADDED = 4096  # a longer photo is shrunk first, so that its square fits in memory


class Canvas(NamedTuple):
    pixels: UInt8[np.ndarray, "*images rows columns 3"]
    size: Int[np.ndarray, "*images 2"]  # the photo's width and height, from the top left corner


class Resizing:
    """The base of the rules. By default, the photo fills a canvas of one size."""

    def largest(self) -> Size:
        """Returns the size of the canvas that has the most pixels."""
        raise NotImplementedError

    def canvas_size(self, scene: Scene) -> Size:
        return self.largest()

    def photo_size(self, scene: Scene) -> Size:
        return self.largest()

    def scale(self, scene: Scene) -> Float[np.ndarray, "4"]:
        """Returns the factors that take a box from the scene's pixels to the canvas's."""
        factors = np.divide(self.photo_size(scene), (scene.width, scene.height))
        return np.tile(factors, 2).astype(np.float32)

    def extent(self, size: Int[Any, "*images 2"], stride: int) -> Int[Any, "*images 2"]:
        """Returns how many columns and rows of a map may be pooled, for a photo of that size."""
        return 0 * size - (-np.array(self.largest()) // stride)

    def canvas(self, photo: Image.Image, scene: Scene) -> Canvas:
        return Canvas(self._pixels(photo, scene), np.array(self.photo_size(scene), np.int32))

    def _pixels(self, photo: Image.Image, scene: Scene) -> UInt8[np.ndarray, "rows columns 3"]:
        return np.asarray(photo.resize(self.largest(), Image.Resampling.BICUBIC))


@dataclass(frozen=True)
class Stretched(Resizing):
    """Stretches the photo to a square."""

    side: int

    def largest(self) -> Size:
        return self.side, self.side


@dataclass(frozen=True)
class PaddedSquare(Stretched):
    """Pads the photo to a square on its right or below it, and resizes that."""

    colour: tuple[int, int, int] = (124, 116, 103)

    def photo_size(self, scene: Scene) -> Size:
        longer = max(sides := (scene.width, scene.height))
        width, height = (max(int(side * self.side / longer), 1) for side in sides)
        return width, height

    def scale(self, scene: Scene) -> Float[np.ndarray, "4"]:
        return np.full(4, self.side / max(scene.width, scene.height), np.float32)

    def _pixels(self, photo: Image.Image, scene: Scene) -> UInt8[np.ndarray, "rows columns 3"]:
        photo = photo.reduce(-(-max(photo.size) // _MOST_PADDED))
        square = Image.new("RGB", (max(photo.size),) * 2, self.colour)
        square.paste(photo)
        return np.asarray(square.resize(self.largest(), Image.Resampling.BILINEAR))


@dataclass(frozen=True)
class ShorterSide(Resizing):
    """Resizes the shorter side to 600, or the longer to 1,000, and pads to one of seven sizes.

    The reference pads only to a multiple of 32, so no cell beyond that is pooled.
    """

    def largest(self) -> Size:
        return _SIDES[-1], _SIDES[0]

    def canvas_size(self, scene: Scene) -> Size:
        width, height = (next(s for s in _SIDES if s >= length) for length in network_size(scene))
        return width, height

    def photo_size(self, scene: Scene) -> Size:
        return network_size(scene)

    def extent(self, size: Int[Any, "*images 2"], stride: int) -> Int[Any, "*images 2"]:
        return -(-(-(-size // 32) * 32) // stride)

    def _pixels(self, photo: Image.Image, scene: Scene) -> UInt8[np.ndarray, "rows columns 3"]:
        width, height = network_size(scene)
        pixels = np.zeros((*self.canvas_size(scene)[::-1], 3), np.uint8)
        pixels[:height, :width] = np.asarray(
            photo.resize((width, height), Image.Resampling.BILINEAR)
        )
        return pixels
