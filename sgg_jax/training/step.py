"""One training step, mapped over all devices."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int, UInt32

from sgg_jax._internal import devices
from sgg_jax.config.schema import Settings
from sgg_jax.data.batch import Batch
from sgg_jax.models.building import Variables
from sgg_jax.models.loss import Loss, Scalars
from sgg_jax.training.optimizer import build_optimizer, rate_schedule

Objective = Callable[[Any, Variables, Batch, Array], Loss]


class TrainState(NamedTuple):
    variables: Variables
    optimizer: optax.OptState
    step: Int[ArrayLike, ""]
    rate_scale: Float[ArrayLike, ""]  # lowered on plateaus
    seed: UInt32[ArrayLike, ""]  # not a constant of the step, so that seeds share its compilation


def initial_state(variables: Variables, settings: Settings) -> TrainState:
    shapes = jax.eval_shape(build_optimizer(settings.optimizer).init, variables["params"])
    moments = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    return TrainState(variables, moments, np.int32(0), np.float32(1), np.uint32(settings.seed))


def build_step(
    model: nn.Module, settings: Settings, over: devices.Devices, objective: Objective
) -> Callable[[TrainState, Batch], tuple[TrainState, Scalars]]:
    optimizer, schedule = build_optimizer(settings.optimizer), rate_schedule(settings)

    def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, Scalars]:
        key = jax.random.fold_in(jax.random.key(state.seed), state.step)
        params = state.variables["params"]
        gradients, (shares, averages) = jax.grad(
            lambda params: objective(model, {**state.variables, "params": params}, batch, key),
            has_aux=True,
        )(params)
        gradients, losses = devices.total((gradients, shares))

        direction, moments = optimizer.update(gradients, state.optimizer, params)
        rate = schedule(state.step) * state.rate_scale
        params = optax.apply_updates(params, optax.tree.scale(-rate, direction))
        scalars = {
            "loss": sum(losses.values()),
            **{f"loss/{name}": loss for name, loss in losses.items()},
            "gradient_norm": optax.tree.norm(gradients),
            "learning_rate": rate,
        }
        variables = {"params": params, **averages}
        return state._replace(variables=variables, optimizer=moments, step=state.step + 1), scalars

    return over.map_update(train_step)
