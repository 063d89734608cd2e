"""Turns a model's scores into the chance that annotators wrote the relation."""

from typing import Any, Literal

import msgspec
from jaxtyping import Float

# Where the boxes came from: the run's adapted detector, OWL-ViT by names alone, or the user.
Source = Literal["adapted", "by_name", "given"]
_TINY = 1e-12


class Scale(msgspec.Struct, frozen=True):
    """A logistic regression on the logarithms of the boxes' scores and of the predicate's."""

    boxes: float
    predicate: float
    bias: float
    min_score: float = 0.0  # the default, which had the best F1 on the held-out photos

    def __call__(
        self, scores: Float[Any, " triples"], box_scores: Float[Any, "triples 2"]
    ) -> Float[Any, " triples"]:
        """Returns the chance of each triple, in NumPy or JAX. `scores` include `box_scores`."""
        of_boxes, of_predicate = logarithms(scores, box_scores)
        logit = self.boxes * of_boxes + self.predicate * of_predicate + self.bias
        return 1 / (1 + scores.__array_namespace__().exp(-logit.clip(-60, 60)))


def logarithms(
    scores: Float[Any, " triples"], box_scores: Float[Any, "triples 2"]
) -> tuple[Float[Any, " triples"], Float[Any, " triples"]]:
    """Returns the logarithm of the two boxes' scores together, and of the predicate's alone."""
    xp = scores.__array_namespace__()
    of_boxes = xp.log(box_scores.clip(min=_TINY)).sum(axis=1)
    return of_boxes, (xp.log(scores.clip(min=_TINY**3)) - of_boxes).clip(max=0)


Calibration = dict[Source, Scale]
