"""The causal pair head (Tang et al., 2020): three branches, a fusion and an effect."""

from collections.abc import Sequence
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgg_jax import fusion
from sgg_jax.config.schema import Effect, ModelSettings
from sgg_jax.data.batch import Batch
from sgg_jax.models.classifier import (
    Decide,
    Logits,
    RelationModel,
    Seeds,
    mean_cross_entropy,
    without_effect,
)
from sgg_jax.models.frequency import FrequencyTable
from sgg_jax.models.fusions import BoundFusion
from sgg_jax.models.geometry import pair_geometry
from sgg_jax.models.interface import INTERNALS, Encoded, ObjectContext, Outputs
from sgg_jax.models.layers import Dense, RunningAverage

# The projections of a pair's context feature: C, then G for a gate or Wx for a two-input fusion.
Terms = Float[Array, "pairs _"]


class CausalModel(RelationModel):
    fusion: BoundFusion

    @nn.nowrap
    def pair_width(self) -> int:
        return self.settings.pair_dim

    @nn.nowrap
    def width_ratio(self) -> float:
        return self.settings.pair_dim / ModelSettings().pair_dim

    def setup(self) -> None:
        super().setup()
        settings, predicates = self.settings, self.encoder.predicates
        dense = partial(Dense, precision=settings.precision, initializer="xavier")
        if self.encoder.joined_by == "difference":
            self.roles = dense(2 * settings.pair_dim, initializer="large")
            self.context_logits = dense(predicates, bias=None)
        else:
            self.roles = dense(2 * settings.hidden_dim, initializer="large")
            self.pair = dense(settings.pair_dim)
            self.context_logits = dense(predicates)
        self.geometry = dense(settings.hidden_dim, precision="float32")
        self.spatial = dense(settings.pair_dim)
        self.geometry_input = RunningAverage((32,))
        self.visual_logits = dense(predicates)
        self.frequency = FrequencyTable(self.encoder.table_sizes, settings.count_smoothing)
        if self.fusion.inputs == 4:
            self.gate_logits = dense(predicates)
        if self.fusion.inputs == 2:
            self.merge_context = dense(settings.merge_dim, initializer="uniform")
            self.merge_visual = dense(settings.merge_dim, initializer="uniform")
            self.merge_logits = dense(predicates)

    def classify_pairs(
        self, encoded: Encoded, batch: Batch, train: bool, effect: Effect, seeds: Seeds | None
    ) -> Outputs:
        objects, geometry = encoded.factual, pair_geometry(batch)
        if train:
            self.geometry_input.update([geometry], batch.pair_mask)
        [average_geometry] = self.geometry_input.row(effect.baseline)
        versions = [self._pair_features(objects, geometry, batch)]
        z = self.frequency(objects.labels, batch)
        visual = self.visual_logits(batch.union_features, rows=[batch.union_index])

        layers, seen = [self.context_logits], visual
        if self.fusion.inputs == 4:
            layers.append(self.gate_logits)
        if self.fusion.inputs == 2:
            layers.append(self.merge_context)
            seen = self.merge_visual(batch.union_features, rows=[batch.union_index])
        predict = partial(self._fuse, seen)

        if encoded.counterfactual is None:
            decide = without_effect(lambda x: predict(x, z))
        else:
            versions.append(self._pair_features(encoded.counterfactual, average_geometry, batch))
            priors = (self._soft_prior(view, batch) for view in (objects, encoded.counterfactual))
            decide = _with_effect(effect, predict, *priors)
        outputs, terms = self.classify(encoded, versions, layers, decide, batch, train, seeds)
        if self.is_mutable_collection(INTERNALS):
            shares = fusion.contributions(lambda x, v, z: self._fuse(v, x, z), terms, seen, z)
            self.sow(INTERNALS, "contributions", shares)
        if not train:
            return outputs

        branches = {"context": terms[:, : z.shape[1]]}
        if self.fusion.inputs != 4:
            branches |= {"visual": visual, "frequency": z}
        losses = {
            f"auxiliary_{name}": self.settings.auxiliary_weight
            * mean_cross_entropy(logits, batch.predicates, batch.pair_mask)
            for name, logits in branches.items()
        }
        return outputs._replace(losses={**outputs.losses, **losses})

    def _pair_features(
        self, objects: ObjectContext, geometry: Float[Array, "#pairs 32"], batch: Batch
    ) -> Float[Array, "pairs pair_dim"]:
        as_subject, as_object = jnp.split(self.roles(objects.context), 2, axis=1)
        if self.encoder.joined_by == "difference":
            pair = as_subject[batch.subjects] - as_object[batch.objects]
        else:
            pair = nn.relu(self.pair(as_subject, as_object, rows=(batch.subjects, batch.objects)))
        return pair * nn.relu(self.spatial(nn.relu(self.geometry(geometry))))

    def _soft_prior(self, objects: ObjectContext, batch: Batch) -> Logits:
        if objects.logits is None:
            return self.frequency(objects.labels, batch)
        return self.frequency.expected(objects.logits, batch)

    def _fuse(self, visual: Float[Array, "pairs _"], x: Terms, z: Logits) -> Logits:
        context, extra = jnp.split(x, [z.shape[1]], axis=1)
        if self.fusion.inputs == 2:
            return self.merge_logits(self.fusion.function(extra, visual)) + z
        return self.fusion.function(context, visual, z, *[extra] * (self.fusion.inputs == 4))


def _with_effect(
    effect: Effect, predict: fusion.Predict[Terms], z: Logits, z_bar: Logits
) -> Decide:
    def difference(predict: fusion.Predict[Terms], x: Terms, x_bar: Terms) -> Logits:
        if effect.kind == "tde":
            return fusion.total_direct_effect(predict, x, x_bar, z)
        if effect.kind == "nie":
            return fusion.natural_indirect_effect(predict, x_bar, z, z_bar)
        return fusion.total_effect(predict, x, x_bar, z, z_bar)

    def decide(terms: Sequence[Terms]) -> tuple[Logits, Logits]:
        logits = difference(predict, *terms)
        if effect.subtract == "logits":
            return logits, nn.softmax(logits)
        return logits, difference(lambda x, z: nn.softmax(predict(x, z)), *terms)

    return decide
