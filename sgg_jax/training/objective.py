"""The supervised objective: a config's flips, and then its loss."""

import jax
from jaxtyping import Array

from sgg_jax.data.batch import Batch
from sgg_jax.losses.supervised import Loss, supervised_loss
from sgg_jax.models.assembly import Parts
from sgg_jax.models.interface import Variables
from sgg_jax.models.model import RelationModel
from sgg_jax.training.flips import randomly_flipped
from sgg_jax.training.sides import FlipTargets
from sgg_jax.training.step import Objective


def supervised(parts: Parts, model: RelationModel, flips: FlipTargets | None) -> Objective:
    settings, pair_loss = parts.settings, parts.built("loss", model.data)

    def objective(variables: Variables, batch: Batch, key: Array) -> Loss:
        if flips:
            batch = randomly_flipped(batch, jax.random.fold_in(key, 0), model.data.features, flips)
        return supervised_loss(settings.loss, pair_loss, model, variables, batch, key)

    return objective
