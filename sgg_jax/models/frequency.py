"""The table of predicate logits for each pair of classes, and FREQ, which is that table alone."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sgg_jax.config.schema import NO_EFFECT, Effect
from sgg_jax.data.batch import Batch
from sgg_jax.models.interface import Outputs, Part
from sgg_jax.models.labelling import final_labels
from sgg_jax.models.weights import FromCounts, Sources, weight
from sgg_jax.ops.matmul import matmul

_FLOOR = 1e-3  # keeps unseen triples within reach


def log_frequencies(
    sources: Sources, smoothing: float, floor: float = _FLOOR
) -> Float[np.ndarray, "classes classes predicates"]:
    return np.log(sources.statistics.probabilities(smoothing) + floor)


class FrequencyTable(nn.Module):
    """Starts as ln(P + floor), with P counted on the training split."""

    classes: int
    predicates: int
    smoothing: float
    floor: float = _FLOOR

    def setup(self) -> None:
        @FromCounts
        def counted(sources: Sources, _: object) -> np.ndarray:
            return log_frequencies(sources, self.smoothing, self.floor)

        self.bias = weight(self, "bias", (self.classes, self.classes, self.predicates), counted)

    def __call__(self, labels: Int[Array, " objects"], batch: Batch) -> Float[Array, "pairs _"]:
        return self.bias[labels[batch.subjects], labels[batch.objects]]

    def expected(
        self, logits: Float[Array, "objects classes"], batch: Batch
    ) -> Float[Array, "pairs predicates"]:
        """Σ_ab p_subject(a) p_object(b) F[a, b], with the sum over a done once an object."""
        probabilities = nn.softmax(logits)
        by_subject = matmul(probabilities, self.bias.reshape(self.classes, -1), "float32")
        by_subject = by_subject.reshape(-1, self.classes, self.predicates)
        return (by_subject[batch.subjects] * probabilities[batch.objects, :, None]).sum(axis=1)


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
        table = FrequencyTable(self.classes, self.predicates, smoothing, 1e-30, name="frequency")
        logits = table(labels, batch)
        # The table is ln P already, and a softmax would break exact ties by its rounding.
        return Outputs(logits, jnp.exp(logits)[None], detected)
