"""One training step, mapped over all devices."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int, UInt32

from sgg_jax._internal import devices
from sgg_jax.config.schema import Settings
from sgg_jax.data.batch import Batch
from sgg_jax.losses.supervised import Loss, Scalars
from sgg_jax.models.interface import Variables
from sgg_jax.models.layers import AVERAGES
from sgg_jax.models.model import RelationModel
from sgg_jax.models.variables import decay_mask, rate_shares
from sgg_jax.training.optimizer import build_optimizer, rate_schedule

Objective = Callable[[Variables, Batch, Array], Loss]


class TrainState(NamedTuple):
    variables: Variables
    optimizer: optax.OptState
    step: Int[ArrayLike, ""]
    rate_scale: Float[ArrayLike, ""]  # lowered on plateaus
    seed: UInt32[ArrayLike, ""]  # not a constant of the step, so that seeds share its compilation


def initial_state(variables: Variables, settings: Settings) -> TrainState:
    shapes = jax.eval_shape(build_optimizer(settings.optimizer, True).init, variables["params"])
    moments = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    return TrainState(variables, moments, np.int32(0), np.float32(1), np.uint32(settings.seed))


def build_step(
    model: RelationModel, settings: Settings, over: devices.Devices, objective: Objective
) -> Callable[[TrainState, Batch], tuple[TrainState, Scalars]]:
    optimizer = build_optimizer(settings.optimizer, decay_mask(model))
    schedule, rates = rate_schedule(settings), rate_shares(model)

    def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, Scalars]:
        key = jax.random.fold_in(jax.random.key(state.seed), state.step)
        params = state.variables["params"]
        gradients, (shares, updated) = jax.grad(
            lambda params: objective({**state.variables, "params": params}, batch, key),
            has_aux=True,
        )(params)
        if len(over) > 1:
            gradients, updated = _without_idle_devices(gradients, updated, batch)
        gradients, losses = devices.total((gradients, shares))

        direction, moments = optimizer.update(gradients, state.optimizer, params)
        rate = schedule(state.step) * state.rate_scale
        params = jax.tree.map(lambda p, d, share: p - rate * share * d, params, direction, rates)
        scalars = {
            "loss": sum(losses.values()),
            **{f"loss/{name}": loss for name, loss in losses.items()},
            "gradient_norm": optax.tree.norm(gradients),
            "learning_rate": rate,
        }
        variables = {**state.variables, **updated, "params": params}
        return state._replace(variables=variables, optimizer=moments, step=state.step + 1), scalars

    return over.map_update(train_step)


def _without_idle_devices(
    gradients: Variables, state: Variables, batch: Batch
) -> tuple[Variables, Variables]:
    """Averages each device's own state, as from `nn.BatchNorm`, over the devices that have a scene.

    A device with only padding may divide by zero in a user's layer, so its gradient is dropped.
    """
    busy = batch.object_mask.any(keepdims=True)
    own = {name: tree for name, tree in state.items() if name != AVERAGES}
    own = jax.tree.map(lambda x: devices.mean(x[None], busy).astype(x.dtype), own)
    return jax.tree.map(lambda x: jnp.where(busy[0], x, 0), gradients), {**state, **own}
