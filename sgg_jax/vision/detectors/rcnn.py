"""Faster R-CNN, as in Scene-Graph-Benchmark.pytorch and as in neural-motifs."""

from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sgg_jax.data.scenes import FeatureMaps
from sgg_jax.ops.boxes import extent
from sgg_jax.ops.nms import survivors
from sgg_jax.vision.backbones.resnet import Fpn
from sgg_jax.vision.backbones.vgg import Vgg
from sgg_jax.vision.interface import Boxes, Candidates, Maps, Sizes
from sgg_jax.vision.layers import Conv, Linear, channels_first, inside
from sgg_jax.vision.pooling import concatenated, crop, described, roi_align
from sgg_jax.vision.resizing import Resizing
from sgg_jax.vision.roi_heads import BoxHead, Rows

_ANCHORS, _PROPOSALS, _PROPOSAL_OVERLAP = 6000, 1000, 0.7  # anchors are per level
_MOST_GROWTH = np.log(1000 / 16)
_PADDING = -1.0  # the objectness of a row that holds no box
Size = Int[Array, "2"]


class Proposals(NamedTuple):
    boxes: Float[Array, "*levels boxes 4"]
    objectness: Float[Array, "*levels boxes"]


def regressed(boxes: Array, deltas: Array, size: Size, most_growth: float) -> Array:
    """Moves and scales each box by (dx, dy, dw, dh), and clips it to the photo."""
    sides = extent(boxes)
    centre = deltas[..., :2] * sides + (boxes[..., :2] + sides / 2)
    half = jnp.exp(jnp.minimum(deltas[..., 2:], most_growth)) * sides / 2
    corners = jnp.concatenate([centre - half, centre + half - 1], axis=-1)
    return corners.clip(0, jnp.tile(size, 2) - 1)


def best_proposals(anchors: Proposals) -> Proposals:
    """Applies NMS within each level, and returns the best boxes of all levels, best first."""
    order = jnp.argsort(-anchors.objectness.ravel())
    boxes, scores = anchors.boxes.reshape(-1, 4)[order], anchors.objectness.ravel()[order]
    level, valid = order // _ANCHORS, scores > _PADDING
    kept = survivors(boxes, level, valid, _PROPOSAL_OVERLAP, lambda k: k.sum() >= _PROPOSALS)
    [rows] = jnp.nonzero(kept, size=_PROPOSALS)
    real = jnp.arange(_PROPOSALS) < kept.sum()
    return Proposals(boxes[rows], jnp.where(real, scores[rows], _PADDING))


def _best_anchors(scores: Float[Array, " anchors"]) -> tuple[Array, Array]:
    padded = jnp.pad(scores, (0, max(_ANCHORS - len(scores), 0)), constant_values=_PADDING)
    return jax.lax.top_k(padded, _ANCHORS)


class FpnRpn(nn.Module):
    """Returns each level's best anchors, regressed."""

    hidden: int = 256
    anchors: int = 4  # for each cell

    @nn.compact
    def __call__(self, maps: Maps, size: Size) -> Proposals:
        hidden = Conv(self.hidden, 3, name="hidden")
        objectness = Conv(self.anchors, 1, name="objectness")
        deltas = Conv(4 * self.anchors, 1, name="deltas")
        maps, found = {**maps, 2 * max(maps): maps[max(maps)][:, ::2, ::2]}, []
        first = self.param("anchors", _square_anchors, (len(maps), self.anchors, 4))
        for stride, own in zip(sorted(maps), first, strict=True):
            x = nn.relu(hidden(channels_first(maps[stride])))
            kept = inside(Fpn.resizing.extent(size, stride)[None], *x.shape[1:3])
            scores = jnp.where(kept, nn.sigmoid(objectness(x)), _PADDING)
            best, index = _best_anchors(jnp.moveaxis(scores, 0, -1).ravel())
            row, column, anchor = jnp.unravel_index(index, (*x.shape[1:3], self.anchors))
            boxes = jnp.asarray(own)[anchor] + stride * jnp.stack([column, row] * 2, axis=1)
            moves = deltas(x).reshape(self.anchors, 4, *x.shape[1:3])[anchor, :, row, column]
            found.append((regressed(boxes, moves, size, _MOST_GROWTH), best))
        return Proposals(*map(jnp.stack, zip(*found, strict=True)))


class VggRpn(nn.Module):
    """Returns the best anchors, regressed. Tiny boxes and those off the photo rank last."""

    hidden: int = 512
    anchors: int = 20

    @nn.compact
    def __call__(self, maps: Maps, size: Size) -> Proposals:
        [(stride, x)] = maps.items()
        x = nn.relu6(Conv(self.hidden, 3, name="hidden")(channels_first(x)))
        x = jnp.moveaxis(Conv(6 * self.anchors, 1, name="output")(x), 0, -1)
        x = x.reshape(*x.shape[:2], self.anchors, 6)
        anchors = self.param("anchors", _square_anchors, (*x.shape[:3], 4))
        boxes = regressed(anchors, x[..., 2:], size, np.inf)
        kept = inside(size[None] // stride, *x.shape[:2]) & (extent(boxes) >= 4).all(axis=-1)
        best, index = _best_anchors(jnp.where(kept, nn.softmax(x[..., :2])[..., 1], -0.01).ravel())
        return Proposals(boxes.reshape(-1, 4)[index][None], best[None])


def _square_anchors(key: Array, shape: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(jnp.array([-32.0, -32, 32, 32]), shape)


class FasterRcnn(nn.Module):
    """The form of Scene-Graph-Benchmark.pytorch, for the maps of `Fpn`."""

    rpn: nn.Module
    head: BoxHead
    classes: int  # with the background

    resizing: ClassVar[Resizing] = Fpn.resizing
    pool: ClassVar[Any] = staticmethod(roi_align)
    box_weights: ClassVar[tuple[int, ...]] = 10, 10, 5, 5
    most_growth: ClassVar[float] = _MOST_GROWTH
    passes_proposals: ClassVar[bool] = False  # whether a detection's box is left unregressed

    def setup(self) -> None:
        self.classifier, self.regressor = Linear(self.classes), Linear(4 * self.classes)

    def __call__(self, maps: Maps, sizes: Sizes) -> Candidates:
        strides = tuple(sorted(maps))
        height, width = (strides[0] * side for side in maps[strides[0]].shape[1:3])
        cells = concatenated(maps, self.resizing)[0]
        flat = described(cells, strides, self.resizing, (width, height), sizes[0])
        return self.refine(flat, self.propose(maps, sizes), sizes)

    def propose(self, maps: Maps, sizes: Sizes) -> Proposals:
        """The first stage. No later step depends on the size of the canvas."""
        return self.rpn(maps, sizes[0])

    def describe(self, maps: FeatureMaps, boxes: Boxes) -> tuple[Rows, Rows]:
        """Returns the feature and the logits of each box of one photo."""
        features = self.head(self.pool(maps, boxes, jnp.zeros(len(boxes), int)))
        return features, self.classifier(features)

    def refine(self, maps: FeatureMaps, anchors: Proposals, sizes: Sizes) -> Candidates:
        boxes, objectness = best_proposals(anchors)
        features, logits = self.describe(maps, boxes)
        deltas = self.regressor(features).reshape(len(boxes), -1, 4) / jnp.array(self.box_weights)
        per_class = regressed(boxes[:, None], deltas, sizes[0], self.most_growth)
        if self.passes_proposals:
            per_class = per_class.at[:, 0].set(boxes)
        return Candidates(per_class, nn.softmax(logits) * (objectness > _PADDING)[:, None], logits)


class VggFasterRcnn(FasterRcnn):
    """The form of neural-motifs, for the map of `Vgg`."""

    resizing, pool = Vgg.resizing, staticmethod(crop)
    box_weights, most_growth, passes_proposals = (1, 1, 1, 1), np.inf, True
