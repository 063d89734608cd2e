"""The supervised loss of a model on a batch."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key

from sgg_jax.config.schema import LossSettings
from sgg_jax.data.batch import Batch
from sgg_jax.losses.debiasing import rarity_weights
from sgg_jax.models.building import Variables
from sgg_jax.models.layers import AVERAGES

Scalars = dict[str, Float[Array, ""]]
# The total, and then its named terms and the updated running averages.
Loss = tuple[Float[Array, ""], tuple[Scalars, Variables]]


def supervised_loss(
    settings: LossSettings,
    training_counts: Int[np.ndarray, " predicates-1"],
    model: Any,
    variables: Variables,
    batch: Batch,
    key: Key[Array, ""],
) -> Loss:
    """Returns the loss. On one of several devices, that is the device's share of it."""
    if settings != LossSettings():
        batch = batch._replace(predicates=_weighted_targets(batch, settings, training_counts))
    outputs, averages = model.apply(
        variables, batch, train=True, rngs={"dropout": key}, mutable=AVERAGES
    )
    terms = dict(outputs.losses)
    return jnp.stack(list(terms.values())).sum(), (terms, averages)


def _weighted_targets(
    batch: Batch, settings: LossSettings, training_counts: Int[np.ndarray, " predicates-1"]
) -> Float[Array, "pairs predicates"]:
    """Returns a weight for each predicate of each pair, in place of its one drawn predicate."""
    weights = np.r_[1, rarity_weights(training_counts, settings.balance)]
    targets = jax.nn.one_hot(batch.predicates, len(weights))
    if settings.predicates == "all":
        assert batch.recall_shares is not None
        total = batch.recall_shares.sum(axis=1, keepdims=True)
        targets = jnp.where(total > 0, batch.recall_shares / jnp.maximum(total, 1e-30), targets)
    return targets * weights
