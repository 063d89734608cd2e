"""The supervised objective, with a config's flips and loss."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sgg_jax.config.schema import LossSettings, Settings
from sgg_jax.data.batch import Batch
from sgg_jax.data.store.reading import Split
from sgg_jax.losses.debiasing import rarity_weights
from sgg_jax.models.building import Variables
from sgg_jax.models.layers import AVERAGES
from sgg_jax.training.flips import randomly_flipped
from sgg_jax.training.sides import find_flip_targets
from sgg_jax.training.step import Objective, Scalars


def total_loss(
    model: Any, variables: Variables, batch: Batch, key: Array
) -> tuple[Float[Array, ""], tuple[Scalars, Variables]]:
    outputs, averages = model.apply(
        variables, batch, train=True, rngs={"dropout": key}, mutable=AVERAGES
    )
    shares = dict(outputs.losses)
    return jnp.stack(list(shares.values())).sum(), (shares, averages)


def supervised(settings: Settings, split: Split) -> Objective:
    loss, counts = settings.loss, split.predicate_counts()
    flips = find_flip_targets(split.scenes(), split.vocabulary) if settings.sampling.flips else None

    def objective(
        model: Any, variables: Variables, batch: Batch, key: Array
    ) -> tuple[Float[Array, ""], tuple[Scalars, Variables]]:
        if flips:
            coins = jax.random.fold_in(key, 0)
            batch = randomly_flipped(batch, coins, split.spec, flips)
        if loss != LossSettings():
            batch = batch._replace(predicates=weighted_targets(batch, loss, counts))
        return total_loss(model, variables, batch, key)

    return objective


def weighted_targets(
    batch: Batch, settings: LossSettings, training_counts: Int[np.ndarray, " predicates-1"]
) -> Float[Array, "pairs predicates"]:
    """A weight for each predicate of each pair, in place of its one drawn predicate."""
    weights = np.r_[1, rarity_weights(training_counts, settings.balance)]
    targets = jax.nn.one_hot(batch.predicates, len(weights))
    if settings.predicates == "all":
        assert batch.recall_shares is not None
        total = batch.recall_shares.sum(axis=1, keepdims=True)
        targets = jnp.where(total > 0, batch.recall_shares / jnp.maximum(total, 1e-30), targets)
    return targets * weights
