"""The causal pair head (Tang et al., 2020): three branches, a fusion and an effect."""

from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgg_jax import fusion
from sgg_jax.data.batch import Batch
from sgg_jax.models.frequency import FrequencyTable
from sgg_jax.models.fusions import BoundFusion
from sgg_jax.models.geometry import pair_geometry
from sgg_jax.models.interface import ObjectContext, Outputs
from sgg_jax.models.layers import Dense, RunningAverage
from sgg_jax.settings import NO_EFFECT, Effect, ModelSettings

Logits = Float[Array, "pairs predicates"]


class _ContextTerms(NamedTuple):
    """The projections of a pair's context feature that the fusion reads."""

    logits: Logits  # C
    extra: Float[Array, "pairs _"] | None  # G for a gate, and Wx for a two-input fusion


class CausalModel(nn.Module):
    encoder: nn.Module
    settings: ModelSettings
    fusion: BoundFusion
    classes: int
    predicates: int

    def setup(self) -> None:
        settings = self.settings
        dense = partial(Dense, precision=settings.precision, init_rule="xavier")
        self.roles = dense(2 * settings.hidden_dim, init_rule="large")
        self.pair = dense(settings.pair_dim)
        self.geometry = dense(settings.hidden_dim, precision="float32")
        self.spatial = dense(settings.pair_dim)
        self.geometry_input = RunningAverage((32,))
        self.context_logits = dense(self.predicates)
        self.visual_logits = dense(self.predicates)
        self.frequency = FrequencyTable(self.classes, self.predicates, settings.count_smoothing)
        if self.fusion.inputs == 4:
            self.gate_logits = dense(self.predicates)
        if self.fusion.inputs == 2:
            self.merge_context = dense(settings.merge_dim, init_rule="uniform")
            self.merge_visual = dense(settings.merge_dim, init_rule="uniform")
            self.merge_logits = dense(self.predicates)

    def __call__(self, batch: Batch, train: bool = False, effect: Effect = NO_EFFECT) -> Outputs:
        objects, baseline_objects = self.encoder(batch, train, effect)
        geometry = pair_geometry(batch)
        if train:
            self.geometry_input.update([geometry], batch.pair_mask)
        x = self._context_terms(objects, geometry, batch)
        z = self.frequency(objects.labels, batch)
        visual = self.visual_logits(batch.union_features, rows=[batch.union_index])
        branches = {"context": x.logits}
        if self.fusion.inputs != 4:
            branches |= {"visual": visual, "frequency": z}
        if self.fusion.inputs == 2:
            visual = self.merge_visual(batch.union_features, rows=[batch.union_index])
        predict = partial(self._fuse, visual)
        if baseline_objects is None:
            logits = predict(x, z)
            return Outputs(logits, nn.softmax(logits), objects.logits, branches)

        [average_geometry] = self.geometry_input.row(effect.baseline)
        x_bar = self._context_terms(baseline_objects, average_geometry, batch)
        z, z_bar = self._soft_prior(objects, batch), self._soft_prior(baseline_objects, batch)

        def difference(predict: fusion.Predict[_ContextTerms]) -> Logits:
            if effect.kind == "tde":
                return fusion.total_direct_effect(predict, x, x_bar, z)
            if effect.kind == "nie":
                return fusion.natural_indirect_effect(predict, x_bar, z, z_bar)
            return fusion.total_effect(predict, x, x_bar, z, z_bar)

        logits = difference(predict)
        if effect.subtract == "logits":
            return Outputs(logits, nn.softmax(logits), objects.logits, branches)
        scores = difference(lambda x, z: nn.softmax(predict(x, z)))
        return Outputs(logits, scores, objects.logits, branches)

    def _context_terms(
        self, objects: ObjectContext, geometry: Float[Array, "#pairs 32"], batch: Batch
    ) -> _ContextTerms:
        as_subject, as_object = jnp.split(self.roles(objects.context), 2, axis=1)
        pair = self.pair(as_subject, as_object, rows=(batch.subjects, batch.objects))
        spatial = self.spatial(nn.relu(self.geometry(geometry)))
        x = nn.relu(pair) * nn.relu(spatial)
        if self.fusion.inputs == 3:
            return _ContextTerms(self.context_logits(x), None)
        second = self.gate_logits if self.fusion.inputs == 4 else self.merge_context
        return _ContextTerms(self.context_logits(x), second(x))

    def _soft_prior(self, objects: ObjectContext, batch: Batch) -> Logits:
        if objects.logits is None:
            return self.frequency(objects.labels, batch)
        return self.frequency.expected(objects.logits, batch)

    def _fuse(self, visual: Float[Array, "pairs _"], x: _ContextTerms, z: Logits) -> Logits:
        if self.fusion.inputs == 2:
            return self.merge_logits(self.fusion.function(x.extra, visual)) + z
        gate = [x.extra] if self.fusion.inputs == 4 else []
        return self.fusion.function(x.logits, visual, z, *gate)
