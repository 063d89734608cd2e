"""The supervised objective: a config's flips, and then its loss."""

from typing import Any

import jax
from jaxtyping import Array

from sgg_jax.config.schema import Settings
from sgg_jax.data.batch import Batch
from sgg_jax.data.store.reading import Split
from sgg_jax.models.building import Variables
from sgg_jax.models.loss import Loss, supervised_loss
from sgg_jax.training.flips import randomly_flipped
from sgg_jax.training.sides import find_flip_targets
from sgg_jax.training.step import Objective


def supervised(settings: Settings, split: Split) -> Objective:
    counts = split.predicate_counts()
    flips = find_flip_targets(split.scenes(), split.vocabulary) if settings.sampling.flips else None

    def objective(model: Any, variables: Variables, batch: Batch, key: Array) -> Loss:
        if flips:
            batch = randomly_flipped(batch, jax.random.fold_in(key, 0), split.spec, flips)
        return supervised_loss(settings.loss, counts, model, variables, batch, key)

    return objective
