"""A deeper pair head than any published one, for any encoder that gives object context."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgg_jax.config.schema import ModelSettings
from sgg_jax.data.batch import Batch
from sgg_jax.models.geometry import pair_geometry
from sgg_jax.models.interface import Encoded, PairFeatures, PairHead
from sgg_jax.models.layers import AVERAGES, GEOMETRY, Dense, LayerNorm, dropout_mask
from sgg_jax.models.pair_tables import pair_table
from sgg_jax.models.rows import object_keys, pair_keys
from sgg_jax.models.weights import normal, weight

Logits = Float[Array, "pairs predicates"]


class MlpHead(PairHead):
    """Gated residual layers on a projection of two objects' context and labels, and their union.

    It has no frequency bias, which would let it learn the training pairs by heart. Instead,
    predictions are mixed with the counts, which training never sees.
    """

    classifier_initializer = "uniform"
    width_setting = "pair_dim", 1024

    @classmethod
    def reads(cls, settings: ModelSettings, given_labels: bool) -> set[str]:
        counting = {"count_pairs"} if settings.count_mixing else set()
        return {
            "pair_dim",
            "pair_layers",
            "pair_dropout",
            "pair_geometry",
            "count_mixing",
        } | counting

    @nn.compact
    def __call__(self, encoded: Encoded, batch: Batch, train: bool) -> PairFeatures:
        settings, objects = self.settings, encoded.factual
        width, precision, rate = settings.pair_dim, settings.precision, settings.pair_dropout

        def dropped(x: Array, keys_of: Callable[[Array, Batch], Array]) -> Array:
            if not (train and rate):
                return x
            return x * dropout_mask(keys_of(self.make_rng("dropout"), batch), x.shape[1], rate)

        labels = weight(self, "label_embedding", (self.classes, settings.hidden_dim), normal(0.3))
        nodes = dropped(jnp.hstack([objects.context, labels[objects.labels]]), object_keys)
        rows = batch.subjects, batch.objects, batch.union_index
        project = Dense(width, precision, "kaiming", name="inputs")
        x = project(nodes, nodes, batch.union_features, rows=rows)
        if settings.pair_geometry:
            x += Dense(width, "float32", name=GEOMETRY)(pair_geometry(batch))
        for index in range(settings.pair_layers):
            expand = Dense(2 * width, precision, name=f"expand_{index}")
            value, gate = jnp.split(expand(LayerNorm(name=f"norm_{index}")(x)), 2, axis=1)
            inner = dropped(value * nn.silu(gate), pair_keys)
            x += Dense(width, precision, name=f"contract_{index}")(inner)
        features = LayerNorm(name="norm")(x)
        if train or not settings.count_mixing:
            return PairFeatures(features)
        table = pair_table(self, "counted", AVERAGES, self.table_sizes, 0, _predicate_shares)
        counted = table.rows(objects.labels[batch.subjects], objects.labels[batch.objects])
        return PairFeatures(features, finish=lambda x: mixed(x, settings.count_mixing * counted))


def _predicate_shares(xp: Any, probabilities: Any) -> Any:
    """Returns each real predicate's share, or zeros for two classes that were never related."""
    real = probabilities[..., 1:]
    return real / xp.maximum(real.sum(axis=-1, keepdims=True), 1e-30)


def mixed(logits: Logits, shares: Float[Array, "pairs predicates-1"]) -> Logits:
    """Gives each real predicate its share of the chance that the pair is related. The rest of that
    chance is divided as before."""
    related = nn.logsumexp(logits[:, 1:], axis=1, keepdims=True)
    kept = logits[:, 1:] + jnp.log1p(-shares.sum(axis=1, keepdims=True))
    return jnp.hstack([logits[:, :1], jnp.logaddexp(kept, related + jnp.log(shares))])
