"""FREQ: P(predicate | the two labels), as counted on the training split."""

import flax.linen as nn
import jax.numpy as jnp

from sgg_jax.config.schema import Amount
from sgg_jax.data.batch import Batch
from sgg_jax.models.interface import Encoded, Logits, PairFeatures, Part
from sgg_jax.models.labelling import final_labels
from sgg_jax.models.pair_tables import FrequencyTable


class DetectorLabels(Part):
    """Passes on the given labels, or else the detector's."""

    def __call__(self, batch: Batch) -> Encoded:
        if self.data.given_labels:
            return Encoded(batch.roi_features, batch.labels)
        logits = batch.detector_logits
        return Encoded(batch.roi_features, final_labels(self.data, logits, batch), logits)


class Unchanged(nn.Module):
    def __call__(self, features: Logits) -> Logits:
        return features


class FrequencyHead(Part):
    count_smoothing: Amount = 0.0

    own_encoder = DetectorLabels
    own_classifier = Unchanged
    learns = False

    @property
    def pair_width(self) -> int:
        return self.data.predicates

    @nn.compact
    def __call__(self, encoded: Encoded, batch: Batch) -> PairFeatures:
        table = FrequencyTable(self.data, self.count_smoothing, 1e-30, name="frequency")
        # The table is ln P already, and a softmax would break exact ties by its rounding.
        return PairFeatures(table(encoded.labels, batch), decide=lambda x: (x, jnp.exp(x)))
