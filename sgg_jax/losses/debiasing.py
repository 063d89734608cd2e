"""Gives rare predicates their due, in any model: as weights in the loss, or on the scores."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

# The strengths that validation chooses among, and that a curve is drawn at.
STRENGTHS = 0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 1.0


def rarity_weights(
    counts: Int[np.ndarray, " predicates"], strength: float
) -> Float[np.ndarray, " predicates"]:
    """w = 1 − s + s · mean count / count, which is what a hit adds to (1 − s) R + s mR.

    A predicate that was never seen gets the least weight, since nothing was learned about it.

    >>> rarity_weights(np.array([4, 1, 0]), 0.5).tolist()
    [0.8125, 1.75, 0.8125]
    """
    if not strength:
        return np.ones(len(counts), np.float32)
    rarity = counts[counts > 0].mean() / np.where(counts > 0, counts, counts.max())
    return (1 - strength + strength * rarity).astype(np.float32)


class Adjustment(NamedTuple):
    """Logit adjustment, which multiplies each predicate's score by a weight for its rarity."""

    counts: Int[np.ndarray, " predicates"]  # of the training split
    strength: float = 0.0
    temperature: float = 1.0  # what the logits must be divided by to be true log-probabilities
    usual_boxes: int | None = None  # if given, the strength is for a scene with this many boxes

    def weights(self, boxes: Any) -> Float[Any, " predicates"]:
        """Returns the weights in a scene with that many boxes, in NumPy or JAX.

        Recall is a mean over scenes, so a hit adds less to it where there are more relations.

        >>> Adjustment(np.array([3, 1]), 0.5, usual_boxes=8).weights(np.int32(16)).round(3).tolist()
        [0.583, 1.25]
        """
        weights = rarity_weights(self.counts, self.strength)
        if self.usual_boxes:
            # Without the limits, a detector's many boxes would leave no common predicate.
            share = self.usual_boxes / boxes.clip(self.usual_boxes / 2, self.usual_boxes * 2)
            weights = weights + (1 - self.strength) * (share - 1)
        return weights**self.temperature

    def __call__(
        self, scores: Float[Any, "pairs 1+predicates"], boxes: Any
    ) -> Float[Any, "pairs 1+predicates"]:
        """Returns a scene's adjusted scores.

        A pair's predicates share the score that they had before, and the background keeps its own.

        >>> Adjustment(np.array([4, 1]), 1)(np.array([[0.5, 0.25, 0.25]]), 2).round(6).tolist()
        [[0.5, 0.1, 0.4]]
        """
        if not self.strength:
            return scores
        # An effect that subtracts probabilities gives negative scores.
        xp, sizes = scores.__array_namespace__(), abs(scores[:, 1:])
        weights = self.weights(boxes).astype(np.float32)
        rescaled = sizes.sum(axis=1) / (sizes * weights).sum(axis=1).clip(min=1e-30)
        return xp.hstack([scores[:, :1], scores[:, 1:] * weights * rescaled[:, None]])
