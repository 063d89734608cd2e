"""The training losses: cross-entropies, each a mean over the whole global batch."""

import optax
from jaxtyping import Array, Float

from sgg_jax import devices
from sgg_jax.data.batch import Batch
from sgg_jax.models.interface import Outputs


def loss_shares(
    outputs: Outputs, batch: Batch, auxiliary_weight: float
) -> dict[str, Float[Array, ""]]:
    """This device's share of each loss. The shares of all devices add up to the loss."""

    def share(logits: Array, targets: Array, mask: Array) -> Array:
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        return devices.share_of_mean(losses, mask)

    shares = {"predicate": share(outputs.predicate_logits, batch.predicates, batch.pair_mask)}
    for name, logits in outputs.branches.items():
        shares[f"auxiliary_{name}"] = auxiliary_weight * share(
            logits, batch.predicates, batch.pair_mask
        )
    if outputs.object_logits is not None:
        shares["object"] = share(outputs.object_logits, batch.labels, batch.object_mask)
    return shares
