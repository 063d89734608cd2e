"""Pools feature maps over boxes."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sgg_jax.features.backbone import STRIDES
from sgg_jax.features.canvas import MOST_PIXELS, Canvas
from sgg_jax.features.convolution import Maps, looped_on_cpu
from sgg_jax.ops.boxes import area
from sgg_jax.ops.matmul import product

BINS, _SAMPLES = 7, 2  # bins along a box's side, and samples along a bin's side
Boxes = Float[Array, "boxes 4"]


class Pyramid(NamedTuple):
    """The cells of all pyramid levels, concatenated. Its shape is the same for every photo."""

    cells: Float[Array, "cells channels"]
    start: Int[Array, " levels"]
    row_length: Int[Array, " levels"]
    extent: Int[Array, "levels 2"]  # the columns and rows that belong to the photo
    size: Int[Array, "2"]  # the photo's width and height

    @classmethod
    def of(cls, levels: Sequence[Maps], canvas: Canvas) -> "Pyramid":
        rows = [level.reshape(len(level), -1).T for level in levels]
        starts = np.cumsum([0, *map(len, rows)])
        spare = sum(MOST_PIXELS // stride**2 for stride in STRIDES) - starts[-1]
        return cls(
            jnp.concatenate([*rows, jnp.zeros((spare, len(levels[0])))]),
            jnp.array(starts[:-1]),
            jnp.array([level.shape[2] for level in levels]),
            jnp.stack([canvas.cells(stride) for stride in STRIDES]),
            canvas.size,
        )


def level_for(boxes: Boxes) -> Int[Array, " boxes"]:
    """Returns each box's pyramid level. A box of 224 × 224 pixels gets P4, which is level 2."""
    level = jnp.floor(2 + jnp.log2(jnp.sqrt(area(boxes)) / 224 + 1e-6))
    return level.clip(0, len(STRIDES) - 1).astype(int)


def roi_align(
    pyramid: Pyramid, boxes: Boxes, level: Int[Array, " boxes"]
) -> Float[Array, "channels bins bins boxes"]:
    """Pools each box into 7 × 7 bins. Each bin is the mean of four bilinear samples.

    As in the reference, there is no half-pixel shift, a box is at least one cell wide, and a sample
    more than one cell outside the map is zero.
    """
    scaled = boxes / jnp.array(STRIDES)[level, None]
    low, sides = scaled[:, :2], jnp.maximum(scaled[:, 2:] - scaled[:, :2], 1)
    fractions = (np.arange(BINS * _SAMPLES) + 0.5).reshape(BINS, _SAMPLES) / (BINS * _SAMPLES)
    # Axes: x or y, then sample, bin and box.
    places = low.T[:, None, None] + sides.T[:, None, None] * fractions.T[..., None]
    extent = pyramid.extent[level].T[:, None, None]
    counted = ((places >= -1) & (places <= extent)) / _SAMPLES
    places = places.clip(0, extent - 1)
    before = places.astype(int)
    columns, rows = jnp.concatenate([before, jnp.minimum(before + 1, extent - 1)], axis=1)
    across, down = jnp.concatenate(
        [(1 - (places - before)) * counted, (places - before) * counted], axis=1
    )
    row_starts = pyramid.start[level] + rows * pyramid.row_length[level]

    def add_row(tap: Array, total: Array) -> Array:
        for column, weight in zip(columns, across, strict=True):
            cells = pyramid.cells.at[row_starts[tap][:, None] + column].get(
                mode="promise_in_bounds"
            )
            total += cells * (down[tap][:, None] * weight)[..., None]
        return total

    zeros = jnp.zeros((BINS, BINS, len(boxes), pyramid.cells.shape[1]))
    return jnp.moveaxis(
        looped_on_cpu(partial(jax.lax.fori_loop, 0, len(down), add_row), zeros), -1, 0
    )


def box_means(maps: Maps, stride: int, boxes: Boxes) -> Float[Array, "channels boxes"]:
    """Returns each box's mean over the cells, weighted by how much of each cell it covers."""

    def shares(axis: int) -> Float[Array, "cells boxes"]:
        edges = stride * jnp.arange(maps.shape[2 - axis] + 1)[:, None]
        low, high = boxes[:, axis], boxes[:, axis + 2] + 1
        return jnp.diff(edges.clip(low, high), axis=0) / (high - low)

    weights = (shares(1)[:, None] * shares(0)).reshape(-1, len(boxes))
    return product(maps.reshape(len(maps), -1), weights, "float32")
