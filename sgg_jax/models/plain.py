"""An encoder with a pair head that has no branches: its published one, or the MLP."""

import flax.linen as nn

from sgg_jax.config.schema import Effect
from sgg_jax.data.batch import Batch
from sgg_jax.models.classifier import RelationModel, Seeds, without_effect
from sgg_jax.models.interface import Encoded, Outputs, PairHead
from sgg_jax.models.layers import Dense


class PlainModel(RelationModel):
    head: PairHead

    @nn.nowrap
    def pair_width(self) -> int:
        return self.head.width()

    @nn.nowrap
    def width_ratio(self) -> float:
        name, published = self.head.width_setting
        return getattr(self.settings, name) / published

    def setup(self) -> None:
        super().setup()
        self.logits = Dense(
            self.head.predicates, self.settings.precision, self.head.classifier_initializer
        )

    def classify_pairs(
        self, encoded: Encoded, batch: Batch, train: bool, effect: Effect, seeds: Seeds | None
    ) -> Outputs:
        features, offset, finish = self.head(encoded, batch, train)
        decide = without_effect(lambda logits: finish(logits + offset))
        return self.classify(encoded, [features], [self.logits], decide, batch, train, seeds)[0]
