"""Cuts a very wide or tall photo into overlapping tiles, as a detector would squash it."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

_LONGEST_WHOLE = 2.0  # the longer side over the shorter
_TILE_ASPECT, _OVERLAP = 1.5, 1 / 3  # the overlap is a share of the tile's length
_MOST_TILES = 12  # beyond that, the tiles get longer
_AT_BORDER = 0.02  # of a tile's length


class Tile(NamedTuple):
    window: tuple[int, int, int, int]
    photo: tuple[int, int]  # the whole photo's width and height

    def cuts(self, boxes: Float[np.ndarray, "objects 4"]) -> Bool[np.ndarray, " objects"]:
        """Tells which of the tile's own boxes it cuts off, and a neighbour shows whole."""
        axis = int(self.photo[1] > self.photo[0])
        start, stop = self.window[axis::2]
        low, high = boxes[:, axis::2].T / (stop - start)
        at_start = (start > 0) & (low < _AT_BORDER) & (high < _OVERLAP - _AT_BORDER)
        at_end = (stop < self.photo[axis]) & (high > 1 - _AT_BORDER)
        return at_start | (at_end & (low > 1 - _OVERLAP + _AT_BORDER))


def whole(size: tuple[int, int]) -> Tile:
    return Tile((0, 0, *size), size)


def tiles_of(size: tuple[int, int]) -> list[Tile]:
    short, long = sorted(size)
    if long <= _LONGEST_WHOLE * short:
        return [whole(size)]
    step = 1 - _OVERLAP
    count = min(1 + math.ceil((long / (_TILE_ASPECT * short) - 1) / step), _MOST_TILES)
    length = math.ceil(long / (1 + (count - 1) * step))
    starts = np.linspace(0, long - length, count).round().astype(int).tolist()
    if size[0] > size[1]:
        return [Tile((start, 0, start + length, short), size) for start in starts]
    return [Tile((0, start, short, start + length), size) for start in starts]
