"""Tables with a row of predicates for each pair of classes, made from the training counts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sgg_jax.data.statistics import Statistics, smoothed
from sgg_jax.models.layers import AVERAGES
from sgg_jax.models.weights import FromCounts, weight

Labels = Int[Array, "*pairs"]
# From NumPy or jax.numpy and P(predicate | two classes), to the table's rows.
Transform = Callable[[Any, Any], Any]


class PairTable(NamedTuple):
    """`rows(subjects, objects)` looks up the rows for two arrays of classes."""

    rows: Callable[[Labels, Labels], Float[Array, "*pairs width"]]
    whole: Float[Array, "classes classes width"] | None  # unless the table is sparse


def pair_table(
    module: nn.Module,
    name: str,
    collection: str,
    sizes: tuple[int, int, int | None],
    smoothing: float,
    transform: Transform = lambda _, probabilities: probabilities,
) -> PairTable:
    """Declares a table that starts as `transform` of the smoothed probabilities.

    `sizes` has the classes, the predicates, and for a sparse table `model.related_pairs`. That kind
    keeps a row only for two classes that training relates, and computes any other when it is read.
    """
    classes, predicates, related = sizes
    width = transform(np, np.ones((1, predicates))).shape[-1]

    def counted(
        key: str, shape: tuple[int, ...], read: Callable[[Statistics], Any], kind: str = AVERAGES
    ) -> Array:
        initializer = FromCounts(lambda sources, _: read(sources.statistics))
        return weight(module, key, shape, initializer, kind)

    def first_rows(statistics: Statistics) -> np.ndarray:
        if not related:
            return transform(np, statistics.probabilities(smoothing))
        subjects, objects = statistics.related_pairs.T
        return transform(np, statistics.probabilities_of(subjects, objects, smoothing))

    if not related:
        whole = counted(name, (classes, classes, width), first_rows, collection)
        return PairTable(lambda subjects, objects: whole[subjects, objects], whole)

    table = counted(name, (related, width), first_rows, collection)
    numbers = counted(f"{name}_row", (classes, classes), lambda s: s.row_numbers)
    background = counted(f"{name}_background", (classes, classes), lambda s: s.background)
    totals = counted(f"{name}_totals", (2, classes, predicates), lambda s: s.totals)

    def rows(subjects: Labels, objects: Labels) -> Array:
        number = numbers[subjects, objects].astype(jnp.int32)
        counts = background[subjects, objects][..., None] * (jnp.arange(predicates) == 0)
        computed = transform(jnp, smoothed(counts, totals, subjects, objects, smoothing))
        return jnp.where(number[..., None] >= 0, table[number], computed)

    return PairTable(rows, None)
