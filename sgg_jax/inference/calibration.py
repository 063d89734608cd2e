"""Turns a model's scores into the chance that annotators wrote the relation."""

from typing import Any, Literal

import msgspec
from jaxtyping import Float

# Where the boxes came from: the run's adapted detector, OWL-ViT by names alone, or the user.
Source = Literal["adapted", "by_name", "given"]
_TINY = 1e-12


def evidence(
    predicate_scores: Float[Any, "pairs predicates"], box_scores: Float[Any, "pairs 2"]
) -> Float[Any, "pairs 3"]:
    """Returns what a `Scale` reads about each pair's best triple, in NumPy or JAX."""
    xp, real = box_scores.__array_namespace__(), predicate_scores[:, 1:]
    scores = xp.stack([box_scores.prod(axis=1), real.max(axis=1), real.sum(axis=1)], axis=1)
    return xp.log(scores.clip(min=_TINY))


class Scale(msgspec.Struct, frozen=True):
    """A logistic regression. Its first three weights are for the logarithms of these scores."""

    boxes: float  # the product of the subject's and the object's
    predicate: float
    related: float  # that of any predicate at all
    bias: float
    min_score: float = 0.0  # the default, which had the best F1 on the held-out photos

    def __call__(self, rows: Float[Any, "pairs 3"]) -> Float[Any, " pairs"]:
        boxes, predicate, related = rows.T
        logit = self.boxes * boxes + self.predicate * predicate + self.related * related + self.bias
        return 1 / (1 + rows.__array_namespace__().exp(-logit.clip(-80, 80)))


Calibration = dict[Source, Scale]
