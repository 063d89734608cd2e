"""A trained relation model's own copies of the box head, and its mask branch."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgg_jax.features.backbone import STRIDES
from sgg_jax.features.convolution import Conv, FrozenNorm, max_pool
from sgg_jax.features.pooling import BINS, Boxes, Pyramid, roi_align
from sgg_jax.features.rcnn import BoxHead, pooled
from sgg_jax.ops.boxes import enclosing

_MASK_SIDE = 4 * BINS - 1


def _masks(boxes: Boxes, pyramid: Pyramid) -> Float[Array, "side side boxes"]:
    """Returns a mask of the cells that each box touches, on a grid over the whole photo."""
    scaled, cells = boxes * jnp.tile(_MASK_SIDE / pyramid.size, 2), jnp.arange(_MASK_SIDE)[:, None]
    columns, rows = (
        (cells >= jnp.floor(scaled[:, axis])) & (cells <= jnp.ceil(scaled[:, axis + 2]))
        for axis in range(2)
    )
    return (rows[:, None] & columns).astype(jnp.float32)


class RelationHeads(nn.Module):
    def setup(self) -> None:
        self.object_head, self.union_head, self.reduce = BoxHead(), BoxHead(), Conv()
        self.mask_conv1, self.mask_norm1 = Conv(2), FrozenNorm()
        self.mask_conv2, self.mask_norm2 = Conv(), FrozenNorm()

    def objects(self, pyramid: Pyramid, boxes: Boxes) -> Float[Array, "boxes width"]:
        return self.object_head(pooled(pyramid, boxes)).T

    def unions(
        self, pyramid: Pyramid, pairs: Float[Array, "pairs 2 4"]
    ) -> Float[Array, "pairs directions width"]:
        """Returns the features of both directions of each pair. Only their masks differ."""
        union = enclosing(pairs[:, 0], pairs[:, 1])
        levels = [roi_align(pyramid, union, jnp.full(len(union), n)) for n in range(len(STRIDES))]
        seen = nn.relu(self.reduce(jnp.concatenate(levels)))
        first, second = (_masks(pairs[:, end], pyramid) for end in range(2))
        masks = jnp.stack([jnp.dstack([first, second]), jnp.dstack([second, first])])
        drawn = max_pool(self.mask_norm1(nn.relu(self.mask_conv1(masks))))
        drawn = self.mask_norm2(nn.relu(self.mask_conv2(drawn)))
        features = self.union_head(jnp.tile(seen, 2) + drawn)
        return features.reshape(-1, 2, len(pairs)).T
