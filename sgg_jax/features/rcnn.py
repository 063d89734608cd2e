"""Faster R-CNN with a feature pyramid, for inference, as in Scene-Graph-Benchmark.pytorch."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sgg_jax.features.backbone import STRIDES, Fpn, ResNet
from sgg_jax.features.canvas import Canvas
from sgg_jax.features.convolution import Conv, Linear, Maps
from sgg_jax.features.pooling import Boxes, Pyramid, level_for, roi_align
from sgg_jax.ops.boxes import extent
from sgg_jax.ops.nms import best_detections, survivors

_MEAN = 122.7717, 115.9465, 102.9801
_CANDIDATES, _PROPOSALS, _PROPOSAL_OVERLAP = 6000, 1000, 0.7  # candidates are per level
_BOX_WEIGHTS = np.array([10, 10, 5, 5], np.float32)
_MOST_GROWTH = np.log(1000 / 16)


class Candidates(NamedTuple):
    """Each level's best anchors, regressed. The padding has an objectness of −1."""

    boxes: Float[Array, "levels candidates 4"]
    objectness: Float[Array, "levels candidates"]


class Proposals(NamedTuple):
    boxes: Boxes
    objectness: Float[Array, " boxes"]  # best first; −1 for padding


class Detections(NamedTuple):
    labels: Int[Array, " boxes"]  # 0 for padding
    scores: Float[Array, " boxes"]
    logits: Float[Array, "boxes classes"]
    boxes_per_class: Float[Array, "boxes classes 4"]


def regressed(boxes: Array, deltas: Array, size: Int[Array, "2"]) -> Array:
    """Moves and scales each box by (dx, dy, dw, dh), and clips it to the photo."""
    sides = extent(boxes)
    centre = deltas[..., :2] * sides + (boxes[..., :2] + sides / 2)
    half = jnp.exp(jnp.minimum(deltas[..., 2:], _MOST_GROWTH)) * sides / 2
    corners = jnp.concatenate([centre - half, centre + half - 1], axis=-1)
    return corners.clip(0, jnp.tile(size, 2) - 1)


class Rpn(nn.Module):
    @nn.compact
    def __call__(self, levels: list[Maps], canvas: Canvas) -> Candidates:
        hidden, objectness, deltas = (Conv(name=k) for k in ("hidden", "objectness", "deltas"))
        anchors, found = self.variables["params"]["anchors"], []
        levels = [*levels, levels[-1][:, ::2, ::2]]
        for maps, stride, own in zip(levels, (*STRIDES, 2 * STRIDES[-1]), anchors, strict=True):
            x = nn.relu(hidden(maps))
            scores = jnp.where(canvas.inside(stride), nn.sigmoid(objectness(x)), -1)
            flat = jnp.moveaxis(scores, 0, -1).ravel()
            padded = jnp.pad(flat, (0, max(_CANDIDATES - len(flat), 0)), constant_values=-1)
            best, index = jax.lax.top_k(padded, _CANDIDATES)
            row, column, anchor = jnp.unravel_index(index, (*scores.shape[1:], len(own)))
            boxes = own[anchor] + stride * jnp.stack([column, row] * 2, axis=1)
            moves = deltas(x).reshape(len(own), 4, *x.shape[1:])[anchor, :, row, column]
            found.append((regressed(boxes, moves, canvas.size), best))
        return Candidates(*map(jnp.stack, zip(*found, strict=True)))


def proposals_from(candidates: Candidates) -> Proposals:
    """Applies NMS within each level, and returns the best boxes of all levels."""
    order = jnp.argsort(-candidates.objectness.ravel())
    boxes, scores = candidates.boxes.reshape(-1, 4)[order], candidates.objectness.ravel()[order]
    level = order // _CANDIDATES
    kept = survivors(boxes, level, scores >= 0, _PROPOSAL_OVERLAP, lambda k: k.sum() >= _PROPOSALS)
    [rows] = jnp.nonzero(kept, size=_PROPOSALS)
    return Proposals(boxes[rows], jnp.where(jnp.arange(_PROPOSALS) < kept.sum(), scores[rows], -1))


class BoxHead(nn.Module):
    @nn.compact
    def __call__(self, x: Float[Array, "*inputs boxes"]) -> Float[Array, "width boxes"]:
        return nn.relu(Linear(name="fc7")(nn.relu(Linear(name="fc6")(x))))


def pooled(pyramid: Pyramid, boxes: Boxes) -> Float[Array, "channels bins bins boxes"]:
    return roi_align(pyramid, boxes, level_for(boxes))


class FasterRcnn(nn.Module):
    """The detector. Its boxes are in the pixels of the resized photo."""

    def setup(self) -> None:
        self.backbone, self.fpn, self.rpn = ResNet(_MEAN, (1, 1, 1)), Fpn(), Rpn()
        self.head, self.classifier, self.regressor = BoxHead(), Linear(), Linear()

    def levels(self, canvas: Canvas) -> list[Maps]:
        return self.fpn(self.backbone(canvas), canvas)

    def look(self, canvas: Canvas, detecting: bool) -> tuple[Pyramid, Candidates | None]:
        """Runs the backbone, and the RPN if `detecting`. No later step depends on the canvas."""
        levels = self.levels(canvas)
        return Pyramid.of(levels, canvas), self.rpn(levels, canvas) if detecting else None

    def describe(
        self, pyramid: Pyramid, boxes: Boxes
    ) -> tuple[Float[Array, "boxes width"], Float[Array, "boxes classes"]]:
        """Returns each box's feature and logits."""
        features = self.head(pooled(pyramid, boxes))
        return features.T, self.classifier(features).T

    def detect(self, pyramid: Pyramid, candidates: Candidates, limit: int) -> Detections:
        boxes, objectness = proposals_from(candidates)
        features = self.head(pooled(pyramid, boxes))
        logits = self.classifier(features).T
        deltas = self.regressor(features).T.reshape(len(boxes), -1, 4) / _BOX_WEIGHTS
        per_class = regressed(boxes[:, None], deltas, pyramid.size)
        chosen = best_detections(nn.softmax(logits) * (objectness >= 0)[:, None], per_class, limit)
        return Detections(*chosen[1:], logits[chosen.proposal], per_class[chosen.proposal])
