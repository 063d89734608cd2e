"""What passes between a context encoder, a pair head, the trainer and the evaluator."""

from typing import NamedTuple

import jax
from jaxtyping import Array, Float, Int


class ObjectContext(NamedTuple):
    """An encoder's view of the objects."""

    context: Float[Array, "objects hidden"]
    labels: Int[Array, " objects"]  # true in PredCls and in training, else predicted
    logits: Float[Array, "objects classes"] | None  # None in PredCls


class Encoded(NamedTuple):
    factual: ObjectContext
    # With the objects' features replaced by a baseline. Present when an effect is asked for.
    counterfactual: ObjectContext | None = None


class Outputs(NamedTuple):
    predicate_logits: Float[Array, "pairs predicates"]
    predicate_scores: Float[Array, "pairs predicates"]  # what pairs are ranked by
    object_logits: Float[Array, "objects classes"] | None  # None in PredCls
    branches: dict[str, Float[Array, "pairs predicates"]]  # each has an auxiliary loss


def best_label(logits: Float[Array, "*objects classes"]) -> Int[Array, "*objects"]:
    """The likeliest class other than the background."""
    return jax.numpy.argmax(logits[..., 1:], axis=-1) + 1
