"""The optimiser and its learning rate."""

from typing import Any

import jax
import optax

from sgg_jax.config.schema import OptimizerSettings, Settings


def build_optimizer(settings: OptimizerSettings) -> optax.GradientTransformation:
    """Gives the direction of descent; the step multiplies it by the learning rate."""
    clip = optax.clip_by_global_norm(settings.clip_norm)
    decay = optax.add_decayed_weights(settings.weight_decay, mask=_decayed)
    if settings.name == "sgd":
        return optax.chain(clip, decay, optax.trace(settings.momentum))
    return optax.chain(clip, optax.scale_by_adam(b1=settings.momentum, eps=settings.epsilon), decay)


def _decayed(params: Any) -> Any:
    """As in the reference, biases do not decay, and the frequency table is a bias."""
    return jax.tree.map_with_path(lambda path, _: path[-1].key != "bias", params)


def rate_schedule(settings: Settings) -> optax.Schedule:
    """Rises linearly from a tenth of the full rate. The step applies the plateaus' decays."""
    optimizer = settings.optimizer
    full, warmup = optimizer.rate_per_image * settings.batch_size, optimizer.warmup_steps
    decays = {step - warmup: optimizer.decay for step in optimizer.milestones}
    after = optax.piecewise_constant_schedule(full, decays)
    if optimizer.schedule == "cosine":
        after = optax.cosine_decay_schedule(full, max(settings.steps - warmup, 1))
    return optax.join_schedules(
        [optax.linear_schedule(full / 10, full, max(warmup, 1)), after], [warmup]
    )
