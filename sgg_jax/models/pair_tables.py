"""Tables with a row of predicates for each pair of classes, made from the training counts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sgg_jax.data.batch import Batch
from sgg_jax.data.statistics import Statistics, smoothed
from sgg_jax.models.interface import DataInfo, Logits
from sgg_jax.models.layers import AVERAGES
from sgg_jax.models.weights import weight
from sgg_jax.ops.matmul import matmul

_FLOOR = 1e-3  # keeps unseen triples within reach
_LIKELIEST = 8  # classes a box, for an expectation over a sparse table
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
    smoothing: float,
    transform: Transform = lambda _, probabilities: probabilities,
) -> PairTable:
    """Declares a table that starts as `transform` of the smoothed probabilities.

    A sparse table keeps a row only for two classes that training relates, and computes any other
    when it is read.
    """
    data: DataInfo = module.data
    classes, predicates, related = data.classes, data.predicates, data.related_pairs
    width = transform(np, np.ones((1, predicates))).shape[-1]

    def counted(
        key: str, shape: tuple[int, ...], read: Callable[[Statistics], Any], kind: str = AVERAGES
    ) -> Array:
        traits = {"counted": True, "decays": False}  # as in the reference, the table is a bias
        return weight(module, key, shape, lambda *_: read(data.statistics), kind, **traits)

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


def summed_log_frequencies(
    statistics: Statistics, smoothing: float
) -> Float[np.ndarray, "classes classes"]:
    """Returns the sum over predicates of each row that `FrequencyTable` starts from."""
    classes = np.arange(len(statistics.background))
    rows = (statistics.probabilities_of(subject, classes, smoothing) for subject in classes)
    return np.stack([np.log(row + _FLOOR).sum(axis=-1) for row in rows])


class FrequencyTable(nn.Module):
    """Starts as ln(P + floor), with P counted on the training split."""

    data: DataInfo
    smoothing: float = 0.0
    floor: float = _FLOOR

    def setup(self) -> None:
        def logarithm(xp: Any, probabilities: Any) -> Any:
            return xp.log(probabilities + self.floor)

        self.table = pair_table(self, "bias", "params", self.smoothing, logarithm)

    def __call__(self, labels: Int[Array, " objects"], batch: Batch) -> Logits:
        return self.table.rows(labels[batch.subjects], labels[batch.objects])

    def expected(self, logits: Float[Array, "objects classes"], batch: Batch) -> Logits:
        """Returns Σ_ab p_subject(a) p_object(b) F[a, b].

        Over a sparse table, the sum takes only each box's likeliest classes.
        """
        probabilities, whole = nn.softmax(logits), self.table.whole
        if whole is not None:  # the sum over a is done once an object
            by_subject = matmul(probabilities, whole.reshape(len(whole), -1), "float32")
            by_subject = by_subject.reshape(-1, *whole.shape[1:])
            return (by_subject[batch.subjects] * probabilities[batch.objects, :, None]).sum(axis=1)
        shares, labels = jax.lax.top_k(probabilities, min(_LIKELIEST, self.data.classes))
        shares /= shares.sum(axis=1, keepdims=True)

        def of_one_subject_class(rank: Array) -> Array:
            rows = self.table.rows(labels[batch.subjects, rank, None], labels[batch.objects])
            weights = shares[batch.subjects, rank, None] * shares[batch.objects]
            return (weights[..., None] * rows).sum(axis=1)

        return jax.lax.map(of_one_subject_class, jnp.arange(labels.shape[1])).sum(axis=0)
