"""The optimiser and its learning rate."""

from typing import Any

import optax

from sgg_jax.config.schema import OptimizerSettings, Settings


def build_optimizer(settings: OptimizerSettings, decays: Any) -> optax.GradientTransformation:
    """Returns a transformation to the direction of descent, without the learning rate.

    `decays` is a mask of the parameters that weight decay applies to.
    """
    clip = optax.clip_by_global_norm(settings.clip_norm)
    decay = optax.add_decayed_weights(settings.weight_decay, mask=decays)
    if settings.name == "sgd":
        return optax.chain(clip, decay, optax.trace(settings.momentum))
    return optax.chain(clip, optax.scale_by_adam(b1=settings.momentum, eps=settings.epsilon), decay)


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
