"""The loss that every classifier is trained with."""

import optax
from jaxtyping import Array, Float, Int

# Each row's class, or a weight for each of its classes.
Targets = Int[Array, " rows"] | Float[Array, "rows classes"]


def cross_entropy(logits: Float[Array, "rows classes"], targets: Targets) -> Float[Array, " rows"]:
    """−Σ weight · ln softmax(logits). The weights need not add up to one."""
    if targets.ndim == 1:
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return optax.softmax_cross_entropy(logits, targets)
