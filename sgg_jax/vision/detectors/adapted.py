"""OWL-ViT with two linear layers that adapt it to a dataset: one labels boxes, one finds objects.

Both add to OWL-ViT's own logits, so with zero weights it still finds any class by its name. There
is a copy of the layers for each fold of the training scenes, and `mix` weighs the copies.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgg_jax.ops.boxes import extent, iou
from sgg_jax.ops.matmul import product
from sgg_jax.vision.detectors.owlvit import OwlHeads
from sgg_jax.vision.interface import Boxes, Candidates, Maps, Sizes
from sgg_jax.vision.pooling import box_means, unit_rows

FOLDS = 5
PRIOR_SCALE = 2.0  # OWL-ViT's logits are too flat for a softmax
# These were chosen by cross-validation on Visual Genome's photos.
_TOKENS, _LABELS_A_TOKEN = 256, 3
_TOKEN_POWER, _PRIOR_POWER = 6, 8  # of a token's IoU with a box, in its weight
_NO_BACKGROUND = -20.0  # the logit of the background, for a box that is known to hold an object
Mix = Float[Array, " folds"]


class Evidence(NamedTuple):
    """What a linear layer reads about each box, and the logits that it adds to."""

    blocks: tuple[Float[Array, "boxes _"], ...]
    prior: Float[Array, "boxes outputs"]


class Correction(nn.Module):
    """A linear layer that is added to a prior."""

    prior_scale: float

    @nn.compact
    def __call__(self, evidence: Evidence, mix: Mix) -> Float[Array, "boxes outputs"]:
        x, outputs = jnp.hstack(evidence.blocks), evidence.prior.shape[1]

        def mixed(name: str, start: float, *shape: int) -> Array:
            copies = self.param(name, nn.initializers.constant(start), (FOLDS, *shape))
            return jnp.tensordot(mix, copies, 1, precision="highest")

        added = product(x, mixed("weights", 0, x.shape[1], outputs), "float32")
        return mixed("scale", self.prior_scale) * evidence.prior + added + mixed("bias", 0, outputs)


class AdaptedOwl(nn.Module):
    heads: OwlHeads

    def setup(self) -> None:
        self.labels, self.objectness = Correction(PRIOR_SCALE), Correction(1.0)

    def __call__(self, maps: Maps, sizes: Sizes, mix: Mix) -> Candidates:
        """Offers each likely token once for each of its likeliest classes."""
        boxes, logits, evidence = self.proposals(maps, sizes, mix)
        is_object = self.objectness(evidence, mix)
        logits = jnp.hstack([nn.log_sigmoid(-is_object), nn.log_sigmoid(is_object) + logits])
        _, labels = jax.lax.top_k(logits[:, 1:], min(_LABELS_A_TOKEN, logits.shape[1] - 1))
        boxes, logits = (x.repeat(labels.shape[1], axis=0) for x in (boxes, logits))
        scores = jnp.exp(logits) * nn.one_hot(labels.ravel() + 1, logits.shape[1])
        return Candidates(boxes[:, None], scores, logits)

    def classify(
        self, maps: Maps, sizes: Sizes, mix: Mix, boxes: Boxes
    ) -> Float[Array, "boxes classes"]:
        """Returns the logits of boxes that are known to hold an object."""
        logits = nn.log_softmax(self.labels(self.label_evidence(maps, sizes, boxes), mix))
        return jnp.pad(logits, ((0, 0), (1, 0)), constant_values=_NO_BACKGROUND)

    def label_evidence(self, maps: Maps, sizes: Sizes, boxes: Boxes) -> Evidence:
        """A box is described by the tokens whose own boxes fit it, and by any other channels."""
        [(stride, [cells])], (own_boxes, logits) = maps.items(), self.heads.tokens(maps, sizes)
        tokens, others = jnp.split(cells.astype(jnp.float32), [self.heads.width], axis=-1)
        fit = jnp.log(iou(boxes[:, None], own_boxes) + 1e-3)
        weights = nn.softmax(_TOKEN_POWER * fit + logits.max(axis=1))
        blocks = [product(weights, tokens.reshape(len(logits), -1), "float32")]
        if others.size:  # the middle of a box has less of its surroundings
            margin = (boxes[:, 2:] - boxes[:, :2]) / 4
            blocks.append(box_means(others, stride, boxes + jnp.hstack([margin, -margin])))
        weights = jnp.exp(_PRIOR_POWER * (fit - fit.max(axis=1, keepdims=True)))
        prior = jnp.log(product(weights, jnp.exp(logits.clip(-60, 60)), "float32"))
        return Evidence(tuple(map(unit_rows, blocks)), prior)

    def proposals(
        self, maps: Maps, sizes: Sizes, mix: Mix
    ) -> tuple[Boxes, Float[Array, "boxes classes-1"], Evidence]:
        """Returns the best tokens' boxes, log-probabilities of labels, and objectness inputs."""
        [[cells]], (boxes, own) = maps.values(), self.heads.tokens(maps, sizes)
        best, rows = jax.lax.top_k(own.max(axis=1), min(_TOKENS, len(own)))
        boxes, evidence = boxes[rows], self.label_evidence(maps, sizes, boxes[rows])
        logits = nn.log_softmax(self.labels(evidence, mix))
        shares, prior = jnp.exp(logits), evidence.prior
        confidence = [best, best - best[0], (shares * own[rows]).sum(axis=1)]
        confidence += (shares * prior).sum(axis=1), prior.max(axis=1), logits.max(axis=1)
        tokens = cells.reshape(len(own), -1)[rows, : self.heads.width].astype(jnp.float32)
        blocks = jnp.stack(confidence, axis=1), _places(boxes, sizes[0]), unit_rows(tokens), shares
        return boxes, logits, Evidence(blocks, best[:, None])


def _places(boxes: Boxes, size: Array) -> Float[Array, "boxes _"]:
    """Returns soft bins of each box's corners, sides and area."""
    sides = jnp.log(extent(boxes) / size)
    values = jnp.c_[2 * boxes / jnp.tile(size, 2) - 1, 1 + sides / 2, 1 + sides.sum(axis=1) / 4]
    distances = jnp.abs(values.clip(-1, 1)[..., None] - jnp.linspace(-1, 1, 5))
    return nn.relu(1 - 2 * distances).reshape(len(boxes), -1)
