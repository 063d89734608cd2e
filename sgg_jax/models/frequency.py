"""The table of predicate logits for each pair of classes, and FREQ, which is that table alone."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sgg_jax.config.schema import NO_EFFECT, Effect
from sgg_jax.data.batch import Batch
from sgg_jax.data.statistics import Statistics
from sgg_jax.models.interface import Outputs, Part
from sgg_jax.models.labelling import final_labels
from sgg_jax.models.pair_tables import pair_table
from sgg_jax.ops.matmul import matmul

_FLOOR = 1e-3  # keeps unseen triples within reach
_LIKELIEST = 8  # classes a box, for an expectation over a sparse table


def summed_log_frequencies(
    statistics: Statistics, smoothing: float
) -> Float[np.ndarray, "classes classes"]:
    """Returns the sum over predicates of each row that `FrequencyTable` starts from."""
    classes = np.arange(len(statistics.background))
    rows = (statistics.probabilities_of(subject, classes, smoothing) for subject in classes)
    return np.stack([np.log(row + _FLOOR).sum(axis=-1) for row in rows])


class FrequencyTable(nn.Module):
    """Starts as ln(P + floor), with P counted on the training split."""

    sizes: tuple[int, int, int | None]
    smoothing: float
    floor: float = _FLOOR

    def setup(self) -> None:
        def logarithm(xp: Any, probabilities: Any) -> Any:
            return xp.log(probabilities + self.floor)

        self.table = pair_table(self, "bias", "params", self.sizes, self.smoothing, logarithm)

    def __call__(self, labels: Int[Array, " objects"], batch: Batch) -> Float[Array, "pairs _"]:
        return self.table.rows(labels[batch.subjects], labels[batch.objects])

    def expected(
        self, logits: Float[Array, "objects classes"], batch: Batch
    ) -> Float[Array, "pairs predicates"]:
        """Returns Σ_ab p_subject(a) p_object(b) F[a, b].

        Over a sparse table, the sum takes only each box's likeliest classes.
        """
        probabilities, whole = nn.softmax(logits), self.table.whole
        if whole is not None:  # the sum over a is done once an object
            by_subject = matmul(probabilities, whole.reshape(len(whole), -1), "float32")
            by_subject = by_subject.reshape(-1, *whole.shape[1:])
            return (by_subject[batch.subjects] * probabilities[batch.objects, :, None]).sum(axis=1)
        shares, labels = jax.lax.top_k(probabilities, min(_LIKELIEST, self.sizes[0]))
        shares /= shares.sum(axis=1, keepdims=True)

        def of_one_subject_class(rank: Array) -> Array:
            rows = self.table.rows(labels[batch.subjects, rank, None], labels[batch.objects])
            weights = shares[batch.subjects, rank, None] * shares[batch.objects]
            return (weights[..., None] * rows).sum(axis=1)

        return jax.lax.map(of_one_subject_class, jnp.arange(labels.shape[1])).sum(axis=0)


class FrequencyModel(Part):
    """FREQ: P(predicate | the two labels), with the detector's labels where none are given."""

    @nn.nowrap
    def numbers_per_pair(self) -> int:
        return self.predicates

    @nn.compact
    def __call__(self, batch: Batch, effect: Effect = NO_EFFECT, seeds: object = None) -> Outputs:
        detected = None if self.given_labels else batch.detector_logits.astype(jnp.float32)
        labels = batch.labels if detected is None else final_labels(detected, batch)
        smoothing = self.settings.count_smoothing
        table = FrequencyTable(self.table_sizes, smoothing, 1e-30, name="frequency")
        logits = table(labels, batch)
        # The table is ln P already, and a softmax would break exact ties by its rounding.
        return Outputs(logits, jnp.exp(logits)[None], detected)
