"""Pools feature maps over boxes."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sgg_jax.data.scenes import FeatureMaps
from sgg_jax.ops.boxes import area
from sgg_jax.ops.matmul import product
from sgg_jax.vision.interface import Boxes, Maps
from sgg_jax.vision.layers import looped_on_cpu
from sgg_jax.vision.resizing import Resizing, Size

BINS, _SAMPLES = 7, 2  # bins along a box's side, and samples along a bin's side
Pooled = Float[Array, "boxes bins bins channels"]
Index = Int[Array, " boxes"]


def cell_count(canvas: Size, strides: tuple[int, ...]) -> int:
    return sum(-(-canvas[0] // stride) * -(-canvas[1] // stride) for stride in strides)


def concatenated(maps: Maps, resizing: Resizing) -> Float[Array, "images cells channels"]:
    """Returns the cells of all maps, finest first, padded to those of the largest canvas."""
    levels = [maps[s].reshape(len(maps[s]), -1, maps[s].shape[-1]) for s in sorted(maps)]
    spare = cell_count(resizing.largest(), tuple(maps)) - sum(x.shape[1] for x in levels)
    return jnp.pad(jnp.concatenate(levels, axis=1), ((0, 0), (0, spare), (0, 0)))


def described(
    cells: Float[Any, "cells channels"],
    strides: tuple[int, ...],
    resizing: Resizing,
    canvas: Size,
    size: Int[Any, "2"],
    scale: Float[np.ndarray, "2"] | float = 1.0,
) -> FeatureMaps:
    """Returns one photo's concatenated cells with their layout.

    `size` is the photo's within the canvas. `scale` takes boxes to the canvas's pixels.
    """
    starts = [cell_count(canvas, strides[:level]) for level in range(len(strides))]
    return FeatureMaps(
        cells,
        np.array(starts, np.int32),
        np.array([-(-canvas[0] // stride) for stride in strides], np.int32),
        size.__array_namespace__().stack([resizing.extent(size, stride) for stride in strides]),
        (np.outer(strides, [1, 1]) / scale).astype(np.float32),
        np.zeros((), bool),
    )


def _as_batch(maps: FeatureMaps) -> FeatureMaps:
    return jax.tree.map(lambda x: jnp.asarray(x if maps.cells.ndim == 3 else x[None]), maps)


def level_for(maps: FeatureMaps, boxes: Boxes) -> Index:
    """Returns each box's pyramid level. A box of 224 × 224 pixels gets P4, which is level 2."""
    level = jnp.floor(2 + jnp.log2(jnp.sqrt(area(boxes)) / 224 + 1e-6))
    return level.clip(0, maps.start.shape[-1] - 1).astype(int)


def roi_align(maps: FeatureMaps, boxes: Boxes, image: Index, level: Index | None = None) -> Pooled:
    """Pools each box of an `image` into 7 × 7 bins. Each bin is the mean of four bilinear samples.

    As in the reference, there is no half-pixel shift, a box is at least one cell wide, and a sample
    more than one cell outside the map is zero. By default, a box's size chooses its level.
    """
    maps, level = _as_batch(maps), level_for(maps, boxes) if level is None else level
    scaled = boxes / jnp.tile(maps.stride[image, level], 2)
    low, sides = scaled[:, :2], jnp.maximum(scaled[:, 2:] - scaled[:, :2], 1)
    fractions = (np.arange(BINS * _SAMPLES) + 0.5).reshape(BINS, _SAMPLES) / (BINS * _SAMPLES)
    places = low.T[:, None, :, None] + sides.T[:, None, :, None] * fractions.T[:, None]
    return _interpolated(maps, places, image, level, margin=1)


def crop(maps: FeatureMaps, boxes: Boxes, image: Index) -> Pooled:
    """Takes 7 × 7 bilinear samples from corner to corner of each box, as neural-motifs does.

    A sample outside the map is zero.
    """
    maps, level = _as_batch(maps), jnp.zeros_like(image)
    scaled = (boxes / jnp.tile(maps.stride[image, level], 2)).T[:, None, :, None]
    places = scaled[:2] + (scaled[2:] - scaled[:2]) / (BINS - 1) * np.arange(BINS)
    return _interpolated(maps, places, image, level, margin=0)


def _interpolated(
    maps: FeatureMaps,
    places: Float[Array, "x_or_y samples boxes bins"],
    image: Index,
    level: Index,
    margin: int,
) -> Pooled:
    """Averages the samples of each bin. One more than `margin` cells off the map counts as zero."""
    last = maps.extent[image, level].T[:, None, :, None] - 1
    counted = ((places >= -margin) & (places <= last + margin)) / places.shape[1]
    places = places.clip(0, last)
    before = places.astype(int)
    columns, rows = jnp.concatenate([before, jnp.minimum(before + 1, last)], axis=1)
    across, down = jnp.concatenate(
        [(1 - (places - before)) * counted, (places - before) * counted], axis=1
    )
    images, count, channels = maps.cells.shape
    first = jnp.minimum(image, images - 1) * count + maps.start[image, level]
    row_starts = first[:, None] + rows * maps.row_length[image, level][:, None]
    cells = maps.cells.reshape(-1, channels)

    def add_row(tap: Array, total: Array) -> Array:
        for column, weight in zip(columns, across, strict=True):
            found = cells.at[row_starts[tap][..., None] + column[:, None]].get(mode="clip")
            total += found * (down[tap][..., None] * weight[:, None])[..., None]
        return total

    zeros = jnp.zeros((len(image), BINS, BINS, channels))
    return looped_on_cpu(partial(jax.lax.fori_loop, 0, len(down), add_row), zeros)


def _coverage(
    rows: int, columns: int, stride: int, boxes: Boxes
) -> Float[Array, "boxes rows*columns"]:
    """Returns the share of each box that lies in each cell."""

    def shares(axis: int, cells: int) -> Float[Array, "boxes cells"]:
        low, high = boxes[:, axis, None], boxes[:, axis + 2, None] + 1
        return jnp.diff((stride * jnp.arange(cells + 1)).clip(low, high)) / (high - low)

    return (shares(1, rows)[..., None] * shares(0, columns)[:, None]).reshape(len(boxes), -1)


def box_means(
    cells: Float[Array, "rows columns channels"], stride: int, boxes: Boxes
) -> Float[Array, "boxes channels"]:
    """Returns each box's mean over the cells, weighted by how much of each cell it covers."""
    weights = _coverage(len(cells), cells.shape[1], stride, boxes)
    return product(weights, cells.reshape(-1, cells.shape[-1]), "float32")


def unit_rows(x: Float[Array, "rows width"]) -> Float[Array, "rows width"]:
    """Scales each row to a root mean square of one."""
    return x * jax.lax.rsqrt((x**2).mean(axis=1, keepdims=True) + 1e-12)
