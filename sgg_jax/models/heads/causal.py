"""The causal pair head (Tang et al., 2020): three branches, a fusion and an effect."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgg_jax import fusion
from sgg_jax.config.options import inputs_of
from sgg_jax.config.schema import Amount, Effect, Positive
from sgg_jax.data.batch import Batch
from sgg_jax.errors import SggError
from sgg_jax.models.calling import call, check_shape, repeatable
from sgg_jax.models.geometry import pair_geometry
from sgg_jax.models.interface import INTERNALS, Encoded, Logits, PairFeatures, Part
from sgg_jax.models.layers import Dense, RunningAverage
from sgg_jax.models.pair_tables import FrequencyTable

# The projections of a pair's context feature: C, then G for a gate or Wx for a two-input fusion.
Terms = Float[Array, "pairs _"]


class CausalHead(Part):
    """The classifier gives the context branch C, which the fusion joins with the other two."""

    fusion: Callable[..., Array] = fusion.sum_fusion
    hidden_dim: Positive = 512
    pair_dim: Positive = 4096
    merge_dim: Positive = 2048
    count_smoothing: Amount = 0.0
    auxiliary_weight: Amount = 1.0

    def __post_init__(self) -> None:
        if len(inputs_of(self.fusion)) not in (2, 3, 4):
            raise SggError("a fusion must take two, three or four arrays")
        super().__post_init__()

    @property
    def pair_width(self) -> int:
        return self.pair_dim

    @property
    def unused_settings(self) -> list[str]:
        return [] if len(inputs_of(self.fusion)) == 2 else ["merge_dim"]

    @property
    def is_bounded(self) -> bool:
        """Whether the logits stay small however sure the branches are, as a sigmoid's do."""
        inputs = len(inputs_of(self.fusion))
        if inputs == 2 or isinstance(self.fusion, nn.Module):
            return False
        corners = jnp.array(list(itertools.product((-1e3, 1e3), repeat=inputs))).T
        branches = corners[..., None].repeat(self.data.predicates, axis=-1)
        return bool(jnp.abs(call(self.fusion, *branches, train=False)).max() <= 3)

    @nn.compact
    def __call__(self, encoded: Encoded, batch: Batch, train: bool, effect: Effect) -> PairFeatures:
        predicates, inputs = self.data.predicates, len(inputs_of(self.fusion))
        dense = partial(Dense, precision=self.precision, initializer="xavier")
        features_of = self._pair_network(encoded.subtracts, batch)
        geometry, average = pair_geometry(batch), RunningAverage((32,), name="geometry_input")
        if train:
            average.update([geometry], batch.pair_mask)
        [average_geometry] = average.row(effect.baseline)
        table = FrequencyTable(self.data, self.count_smoothing, name="frequency")
        z, unions = table(encoded.labels, batch), [batch.union_index]
        visual = seen = dense(predicates, name="visual_logits")(batch.union_features, rows=unions)

        projections = [dense(predicates, name="gate_logits")] if inputs == 4 else []
        if inputs == 2:
            merge = partial(dense, self.merge_dim, initializer="uniform")
            projections = [merge(name="merge_context")]
            seen = merge(name="merge_visual")(batch.union_features, rows=unions)
            merge_logits = dense(predicates, name="merge_logits")
        join = repeatable(self.fusion, train=train)

        def fuse(x: Terms, seen: Array, z: Logits) -> Logits:
            context, extra = jnp.split(x, [predicates], axis=1)
            if inputs == 2:
                check_shape("fusion", merged := join(extra, seen), pairs=len(x), width=None)
                return merge_logits(merged) + z
            logits = join(context, seen, z, *[extra] * (inputs == 4))
            check_shape("fusion", logits, pairs=len(x), predicates=predicates)
            return logits

        def auxiliary(x: Terms) -> dict[str, Any]:
            if self.is_mutable_collection(INTERNALS) and not self.is_initializing():
                self.sow(INTERNALS, "contributions", fusion.contributions(fuse, x, seen, z))
            branches = {"context": x[:, :predicates]}
            branches |= {} if inputs == 4 else {"visual": visual, "frequency": z}
            return {"branch_logits": branches, "branch_weight": self.auxiliary_weight}

        pairs = PairFeatures(
            features_of(encoded, geometry),
            lambda x: fuse(x, seen, z),
            projections=projections,
            auxiliary=auxiliary,
            has_bias=not encoded.subtracts,
        )
        if effect.kind == "none":
            return pairs
        if encoded.counterfactual is None:
            raise SggError("the encoder takes `effect`, so it must return a `counterfactual`")
        priors = (
            table(one.labels, batch) if one.logits is None else table.expected(one.logits, batch)
            for one in (encoded, encoded.counterfactual)
        )
        return pairs._replace(
            counterfactual=features_of(encoded.counterfactual, average_geometry),
            decide=partial(_with_effect, effect, lambda x, z: fuse(x, seen, z), *priors),
        )

    @nn.nowrap
    def _pair_network(self, subtracts: bool, batch: Batch) -> Callable[[Encoded, Array], Array]:
        """Returns a function from the objects and the pairs' geometry to the pairs' features."""
        dense = partial(Dense, precision=self.precision, initializer="xavier")
        width = self.pair_dim if subtracts else self.hidden_dim
        roles, pair = (
            dense(2 * width, initializer="large", name="roles"),
            dense(self.pair_dim, name="pair"),
        )
        embed = dense(self.hidden_dim, precision="float32", name="geometry")
        spatial = dense(self.pair_dim, name="spatial")

        def features_of(objects: Encoded, geometry: Float[Array, "#pairs 32"]) -> Array:
            as_subject, as_object = jnp.split(roles(objects.context), 2, axis=1)
            if subtracts:
                joined = as_subject[batch.subjects] - as_object[batch.objects]
            else:
                joined = nn.relu(pair(as_subject, as_object, rows=(batch.subjects, batch.objects)))
            return joined * nn.relu(spatial(nn.relu(embed(geometry))))

        return features_of


def _with_effect(
    effect: Effect, predict: fusion.Predict[Terms], z: Logits, z_bar: Logits, x: Terms, x_bar: Terms
) -> tuple[Logits, Logits]:
    """Returns the effect's logits and scores."""

    def difference(predict: fusion.Predict[Terms]) -> Logits:
        if effect.kind == "tde":
            return fusion.total_direct_effect(predict, x, x_bar, z)
        if effect.kind == "nie":
            return fusion.natural_indirect_effect(predict, x_bar, z, z_bar)
        return fusion.total_effect(predict, x, x_bar, z, z_bar)

    logits = difference(predict)
    if effect.subtract == "logits":
        return logits, nn.softmax(logits)
    return logits, difference(lambda x, z: nn.softmax(predict(x, z)))
