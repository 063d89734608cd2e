"""RoI heads: the layers from a backbone's maps to the features of boxes and of their pairs."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from sgg_jax.config.schema import Positive, PositiveAmount
from sgg_jax.data.batch import Batch
from sgg_jax.data.scenes import FeatureMaps
from sgg_jax.models.layers import BatchNorm, Dense, dropout
from sgg_jax.models.rows import object_keys, pair_keys
from sgg_jax.models.weights import bias_weight, uniform, weight
from sgg_jax.ops.boxes import enclosing
from sgg_jax.ops.matmul import matmul
from sgg_jax.vision.interface import Boxes
from sgg_jax.vision.layers import max_pool, taps
from sgg_jax.vision.pooling import BINS, Index, Pooled, crop, roi_align

Rows = Float[Array, "rows width"]
Ends = Float[Array, "pairs 2 4"]  # the subject's box and the object's
Sizes = Float[Array, "pairs 2"]  # of each pair's image
Masks = Float[Array, "pairs side side 2"]
Drop = Callable[[Rows], Rows]
_MASK_SIDE, _REDUCED = 4 * BINS - 1, 256
_UNIONS_A_BLOCK = 256  # outside training, so that memory does not grow with the scene


class BoxHead(nn.Module):
    """fc6 and fc7. Without `rectified`, fc7 has no ReLU and no dropout."""

    width: int
    precision: str = "float32"
    rate: float = 1.0
    rectified: bool = True

    @nn.compact
    def __call__(self, pooled: Pooled, drop: Drop = lambda x: x) -> Rows:
        layer = partial(Dense, self.width, self.precision, "kaiming", rate=self.rate)
        x = drop(nn.relu(layer(name="fc6")(pooled.reshape(len(pooled), -1))))
        x = layer(name="fc7")(x)
        return drop(nn.relu(x)) if self.rectified else x


class _Conv(nn.Module):
    """A convolution of many small maps, as one matrix product that is fast to differentiate."""

    features: int
    size: int
    precision: str
    stride: int = 1

    @nn.compact
    def __call__(self, x: Float[Array, "maps rows columns inputs"]) -> Array:
        size, inputs, precision = self.size, x.shape[-1], self.precision
        start = uniform((size * size * inputs) ** -0.5)
        shape = size, size, inputs, self.features
        kernel = weight(self, "kernel", shape, start, precision=precision)
        bias = bias_weight(self, (self.features,), start)

        def windows(x: Array) -> list[Array]:
            return [
                w for row in taps(x, 1, size, self.stride) for w in taps(row, 2, size, self.stride)
            ]

        if inputs <= self.features:
            stacked = jnp.concatenate(windows(x), axis=-1)
            return matmul(stacked, kernel.reshape(-1, self.features), precision) + bias
        # The outputs are the narrower side, so they are the ones to shift.
        y = matmul(x, jnp.moveaxis(kernel, 2, 0).reshape(inputs, -1), precision)
        return sum((windows(y)[n] for n, y in enumerate(jnp.split(y, size**2, axis=-1))), bias)


class _MaskNet(nn.Module):
    """Turns the masks of a subject and an object into a map that is added to their union's."""

    features: int
    precision: str

    @nn.compact
    def __call__(self, masks: Masks, real: Bool[Array, " pairs"], train: bool) -> Pooled:
        def layer(number: int, x: Array, features: int, size: int, stride: int) -> Array:
            x = nn.relu(_Conv(features, size, self.precision, stride, name=f"conv{number}")(x))
            rows, kept = x.reshape(-1, features), real.repeat(x.shape[1] * x.shape[2])
            return BatchNorm(name=f"norm{number}")(rows, kept, train).reshape(x.shape)

        x = max_pool(layer(1, masks, max(self.features // 2, 1), 7, 2))
        return layer(2, x, self.features, 3, 1)


class RoiHeads(nn.Module):
    """One box head for the boxes, and another for the unions, which also sees both boxes' masks.

    This form is for a backbone that has no box head to copy. It narrows the maps to 256 channels.
    """

    precision: str = "float32"
    roi_dim: Positive | None = None  # unless given, that of the backbone's box head, or 1,024
    roi_rate: PositiveAmount | None = None  # the box heads' learning rate, as a share of the rest

    usual_rate: ClassVar[float] = 1.0
    dropout: ClassVar[float] = 0.0
    rectifies_unions: ClassVar[bool] = True

    def setup(self) -> None:
        sizes = self.roi_dim or 1024, self.precision, self.roi_rate or self.usual_rate
        self.object_head = BoxHead(*sizes)
        self.union_head = BoxHead(*sizes, self.rectifies_unions)
        self.narrow = _Conv(_REDUCED, 1, self.precision)

    def __call__(self, batch: Batch, train: bool) -> tuple[Rows, Rows]:
        """Returns a feature for each object, and one for each pair."""
        assert batch.maps is not None
        drop = partial(dropout, self, rate=self.dropout * train, batch=batch)
        objects = self.objects(
            batch.maps, batch.boxes, batch.object_image, partial(drop, keys_of=object_keys)
        )
        # Both directions of a pair have one union, which is pooled and reduced only once.
        count, pairs = len(batch.union_features), jnp.c_[batch.subjects, batch.objects]
        rows = jnp.where(batch.pair_mask, batch.union_index, count)
        ends = jnp.zeros((count, 2), int).at[rows].set(jnp.sort(pairs, axis=1), mode="drop")
        unions = batch.boxes[ends], batch.object_image[ends[:, 0]], batch.image_size[ends[:, 0]]
        if not (train or self.is_initializing()):
            both = self._in_blocks(batch.maps, *unions)
            return objects, both[batch.union_index, (batch.subjects > batch.objects).astype(int)]
        pooled = self.pooled_unions(batch.maps, *unions[:2])[batch.union_index]
        masks = self.masks(batch.boxes[pairs], batch.image_size[batch.subjects])
        drop_pairs = partial(drop, keys_of=pair_keys)
        return objects, self.pairs(pooled, masks, batch.pair_mask, train, drop_pairs)

    def objects(
        self, maps: FeatureMaps, boxes: Boxes, image: Index, drop: Drop = lambda x: x
    ) -> Rows:
        return self.object_head(self.pooled(maps, boxes, image), drop)

    @nn.compact
    def pairs(
        self,
        pooled: Pooled,
        masks: Masks,
        real: Bool[Array, " pairs"],
        train: bool = False,
        drop: Drop = lambda x: x,
    ) -> Rows:
        drawn = _MaskNet(pooled.shape[-1], self.precision, name="mask_net")(masks, real, train)
        return self.union_head(pooled + drawn, drop)

    def both_ways(
        self, maps: FeatureMaps, ends: Ends, image: Index, sizes: Sizes
    ) -> Float[Array, "pairs directions width"]:
        """Returns the features of each pair and of its reverse, outside training."""
        pooled, masks = self.pooled_unions(maps, ends, image), self.masks(ends, sizes)
        inputs = jnp.concatenate([pooled, pooled]), jnp.concatenate([masks, masks[..., ::-1]])
        features = self.pairs(*inputs, jnp.ones(2 * len(ends), bool))
        return features.reshape(2, len(ends), -1).swapaxes(0, 1)

    @nn.nowrap
    def _in_blocks(self, maps: FeatureMaps, *unions: Array) -> Float[Array, "unions 2 width"]:
        (module, variables), count = self.unbind(), len(unions[0])
        blocks = -(-count // _UNIONS_A_BLOCK)
        rows = jnp.minimum(jnp.arange(blocks * -(-count // blocks)), count - 1).reshape(blocks, -1)

        def block(rows: Array) -> Any:
            return module.apply(variables, maps, *(x[rows] for x in unions), method="both_ways")

        found = jax.lax.map(block, rows)
        return found.reshape(-1, *found.shape[2:])

    def pooled(self, maps: FeatureMaps, boxes: Boxes, image: Index) -> Pooled:
        return self.narrow(roi_align(maps, boxes, image))

    def pooled_unions(self, maps: FeatureMaps, ends: Ends, image: Index) -> Pooled:
        return self.pooled(maps, enclosing(ends[:, 0], ends[:, 1]), image)

    def masks(self, ends: Ends, sizes: Sizes) -> Masks:
        """Returns how much of each cell a box covers, less a half, on a grid over the union."""
        union, cells = enclosing(ends[:, 0], ends[:, 1])[:, None], jnp.arange(_MASK_SIDE)
        sides = jnp.maximum(union[..., 2:] - union[..., :2], 1e-6)
        scaled = ((ends - jnp.tile(union[..., :2], 2)) * _MASK_SIDE / jnp.tile(sides, 2))[..., None]
        shares = (cells + 1 - scaled[:, :, :2]).clip(0, 1) * (scaled[:, :, 2:] - cells).clip(0, 1)
        return _grids(shares) - 0.5


def _grids(along: Float[Array, "pairs ends x_or_y side"]) -> Masks:
    columns, rows = along.transpose(2, 0, 3, 1).astype(jnp.float32)
    return rows[:, :, None] * columns[:, None]


class VggHeads(RoiHeads):
    """The heads of neural-motifs, KERN and the uncertainty paper."""

    usual_rate, dropout, rectifies_unions = 0.1, 0.5, False

    def pooled(self, maps: FeatureMaps, boxes: Boxes, image: Index) -> Pooled:
        return crop(maps, boxes, image)


class FpnHeads(RoiHeads):
    """The heads of Scene-Graph-Benchmark.pytorch. A union is pooled from every pyramid level."""

    def pooled(self, maps: FeatureMaps, boxes: Boxes, image: Index) -> Pooled:
        return roi_align(maps, boxes, image)

    @nn.compact
    def pooled_unions(self, maps: FeatureMaps, ends: Ends, image: Index) -> Pooled:
        union, levels = enclosing(ends[:, 0], ends[:, 1]), range(maps.start.shape[-1])
        pooled = [roi_align(maps, union, image, jnp.full_like(image, level)) for level in levels]
        reduce = _Conv(maps.cells.shape[-1], 3, self.precision, name="reduce")
        return nn.relu(reduce(jnp.concatenate(pooled, axis=-1)))

    def masks(self, ends: Ends, sizes: Sizes) -> Masks:
        """Returns a mask of the cells that each box touches, on a grid over the whole photo."""
        scaled = (ends * jnp.tile(_MASK_SIDE / sizes, 2)[:, None])[..., None]
        cells = jnp.arange(_MASK_SIDE)
        return _grids(
            (cells >= jnp.floor(scaled[:, :, :2])) & (cells <= jnp.ceil(scaled[:, :, 2:]))
        )
