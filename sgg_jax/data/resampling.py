"""Bi-level resampling (Li et al., 2021), which repeats rare predicates and thins frequent ones."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from jaxtyping import Bool, Int
from msgspec import Meta

from sgg_jax.data.scenes import Scene, offsets


class Visits(NamedTuple):
    """What a sampler returns, if it also leaves some relations out of the loss."""

    scenes: Int[np.ndarray, " visits"]
    left_out: Sequence[Bool[np.ndarray, " relations"]]  # for each visit


def bilevel(
    scenes: Sequence[Scene],
    random: np.random.Generator,
    threshold: Annotated[float, Meta(gt=0, le=1)] = 0.1,
    drop_rate: Annotated[float, Meta(ge=0, le=1e30)] = 0.9,
) -> Visits:
    """Draws one epoch.

    A predicate with the share f of all relations has the factor max(1, √(threshold / f)), rounded
    at random. A scene is visited as often as its largest factor r. Each visit leaves out a relation
    whose factor is c with the chance drop_rate · (1 − c / r).
    """
    predicates = np.concatenate([scene.relations[:, 1] for scene in scenes])
    shares = np.bincount(predicates)[predicates] / len(predicates)
    starts = offsets([len(scene.relations) for scene in scenes])
    # One draw for each scene rounds all its factors, so the mean of its visits is the largest.
    rounding = random.random(len(scenes)).repeat(np.diff(starts))
    factors = np.floor(np.sqrt(threshold / shares).clip(min=1) + rounding)
    repeats = np.maximum.reduceat(factors, starts[:-1]).astype(int)
    left_out = []
    for own, count in zip(np.split(factors, starts[1:-1]), repeats, strict=True):
        left_out.extend(random.random((count, len(own))) < drop_rate * (1 - own / count))
    return Visits(np.arange(len(scenes)).repeat(repeats), left_out)
