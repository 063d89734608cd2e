"""The table of predicate logits for each pair of classes, and FREQ, which is that table alone."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sgg_jax.data.batch import Batch
from sgg_jax.models.interface import Outputs, best_label
from sgg_jax.models.matmul import matmul
from sgg_jax.models.weights import Sources, weight
from sgg_jax.settings import NO_EFFECT, Effect, ModelSettings


class FrequencyTable(nn.Module):
    """Starts as ln(P + floor), with P counted on the training split."""

    classes: int
    predicates: int
    smoothing: float
    floor: float = 1e-3  # keeps unseen triples within reach

    def setup(self) -> None:
        def counted(sources: Sources, _: object) -> np.ndarray:
            return np.log(sources.statistics.probabilities(self.smoothing) + self.floor)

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


class FrequencyModel(nn.Module):
    """FREQ: P(predicate | the two labels), with the detector's labels where none are given."""

    settings: ModelSettings
    classes: int
    predicates: int
    given_labels: bool

    @nn.compact
    def __call__(self, batch: Batch, train: bool = False, effect: Effect = NO_EFFECT) -> Outputs:
        detected = batch.detector_logits.astype(jnp.float32)
        labels = batch.labels if self.given_labels else best_label(detected)
        table = FrequencyTable(
            self.classes,
            self.predicates,
            self.settings.count_smoothing,
            floor=1e-30,
            name="frequency",
        )
        logits = table(labels, batch)
        # The table is ln P already, and a softmax would break exact ties by its rounding.
        return Outputs(logits, jnp.exp(logits), None if self.given_labels else detected, {})
