"""OWL-ViT's heads, which turn each token into a box and score it against the class names."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sgg_jax.vision.interface import Boxes, Candidates, Maps, Sizes
from sgg_jax.vision.layers import Linear


def _unit(x: Array) -> Array:
    return x / (jnp.linalg.norm(x, axis=-1, keepdims=True) + 1e-6)


def _logit(share: np.ndarray) -> np.ndarray:
    return np.log(share + 1e-4) - np.log1p(1e-4 - share)


class OwlHeads(nn.Module):
    """Finds the classes whose names' embeddings are the parameter `queries`."""

    classes: int  # with the background, which has no query
    width: int = 768  # of OWL-ViT's tokens, which are the map's first channels
    query_dim: int = 512

    def __call__(self, maps: Maps, sizes: Sizes) -> Candidates:
        boxes, logits = self.tokens(maps, sizes)
        return Candidates(boxes[:, None], jnp.pad(nn.sigmoid(logits), ((0, 0), (1, 0))))

    @nn.compact
    def tokens(self, maps: Maps, sizes: Sizes) -> tuple[Boxes, Float[Array, "boxes classes-1"]]:
        """Returns each token's box, and its logit for each class."""
        [[cells]] = maps.values()
        x, grid = cells[..., : self.width].reshape(-1, self.width).astype(jnp.float32), len(cells)
        queries = self.param(
            "queries", nn.initializers.normal(), (self.classes - 1, self.query_dim)
        )
        embedded = _unit(Linear(self.query_dim, name="embedding")(x))
        shift, scale = jnp.split(Linear(2, name="calibration")(x), 2, axis=1)
        cosines = jnp.matmul(embedded, _unit(queries).T, precision="highest")

        for name in ("box1", "box2"):
            x = nn.gelu(Linear(self.width, name=name)(x), approximate=False)
        # A box starts as one cell, centred on the lower right corner of its token's cell.
        down, across = np.indices((grid, grid)).reshape(2, -1) + 1
        start = _logit(np.c_[across, down, np.ones((grid**2, 2))] / grid).astype(np.float32)
        centre, sides = jnp.split(nn.sigmoid(Linear(4, name="box3")(x) + start), 2, axis=1)
        size = jnp.tile(sizes[0], 2)
        boxes = (jnp.hstack([centre - sides / 2, centre + sides / 2]) * size).clip(0, size - 1)
        return boxes, (cosines + shift) * (nn.elu(scale) + 1)
