"""Losses that give easy pairs or frequent predicates less weight."""

from typing import Annotated

import jax
import numpy as np
from jaxtyping import Array, Float
from msgspec import Meta

from sgg_jax.config.schema import Amount
from sgg_jax.losses.cross_entropy import cross_entropy
from sgg_jax.models.interface import DataInfo, Logits


def focal(logits: Logits, targets: Logits, gamma: Amount = 2.0) -> Float[Array, " pairs"]:
    """−(1 − p)^γ ln p, where p is the target's probability (Lin et al., 2017)."""
    logs = jax.nn.log_softmax(logits)
    # The floor keeps the gradient finite at p = 1 when γ is under one.
    return -(targets * (1 - jax.numpy.exp(logs)).clip(min=1e-7) ** gamma * logs).sum(axis=1)


def class_balanced(
    logits: Logits,
    targets: Logits,
    data: DataInfo,
    beta: Annotated[float, Meta(ge=0, lt=1)] = 0.9999,
) -> Float[Array, " pairs"]:
    """Cross-entropy, divided by each predicate's effective number (Cui et al., 2019).

    That number is (1 − βⁿ) / (1 − β) for n training relations. The weights are scaled to a mean of
    one over those relations, and "no relation" keeps a weight of one.
    """
    counts = data.statistics.predicate_counts
    weights = (1 - beta) / (1 - beta ** counts.clip(min=1).astype(float))
    weights /= np.average(weights, weights=counts + 1e-9)
    return cross_entropy(logits, targets * np.r_[1, weights].astype(np.float32))
