"""Gives rare predicates their due, in any model: as weights in the loss, or on the scores."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int

# The strengths that validation chooses among, and that a curve is drawn at.
STRENGTHS = 0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 1.0
# The part of an adjustment that suits logits bounded like DIST's. Chosen on validation data.
BOUNDED_SCALE = 0.1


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


def adjusted_scores(
    scores: Float[Any, "pairs 1+predicates"], weights: Float[np.ndarray, " predicates"]
) -> Float[Any, "pairs 1+predicates"]:
    """Logit adjustment: multiplies each predicate's score by its weight.

    A pair's predicates then share the score that they had before, and the background keeps its own.

    >>> adjusted_scores(np.array([[0.5, 0.25, 0.25]]), np.array([1, 4])).tolist()
    [[0.5, 0.1, 0.4]]
    """
    if (weights == 1).all():
        return scores
    # An effect that subtracts probabilities gives negative scores.
    xp, sizes = scores.__array_namespace__(), abs(scores[:, 1:])
    rescaled = sizes.sum(axis=1) / (sizes * weights).sum(axis=1).clip(min=1e-30)
    return xp.hstack([scores[:, :1], scores[:, 1:] * weights * rescaled[:, None]])
