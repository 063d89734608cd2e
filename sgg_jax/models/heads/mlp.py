"""A deeper pair head than any published one."""

from typing import Annotated, Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from msgspec import Meta

from sgg_jax.config.schema import Fraction, Positive, PositiveAmount
from sgg_jax.data.batch import Batch
from sgg_jax.models.geometry import pair_geometry
from sgg_jax.models.interface import Encoded, Logits, PairFeatures, Part
from sgg_jax.models.label_tables import label_table
from sgg_jax.models.layers import AVERAGES, Dense, LayerNorm, dropout
from sgg_jax.models.pair_tables import pair_table
from sgg_jax.models.rows import object_keys, pair_keys
from sgg_jax.models.weights import normal


class MlpHead(Part):
    """Gated residual layers on a projection of two objects' context and labels, and their union.

    It has no frequency bias, which would let it learn the training pairs by heart. Instead,
    predictions are mixed with the counts, which training never sees.

    Several `members` are an ensemble, whose probabilities of each predicate are averaged. Only the
    first says whether a pair is related, and has the classifier and PUM. The later half read RoI
    features in place of the context, so that they make other mistakes.
    """

    hidden_dim: Positive = 512
    pair_dim: Positive = 4096
    pair_layers: Positive = 2
    pair_dropout: Fraction = 0.1
    pair_geometry: bool = True
    count_mixing: Annotated[float, Meta(ge=0, le=0.99)] = 0.0
    members: Annotated[int, Meta(ge=1, le=64)] = 1
    label_scale: PositiveAmount = 1.0  # the labels' embeddings learn this many times faster
    log_prior: bool = False  # whether each predicate's log frequency is added to its logit

    published_width = 1024

    @property
    def pair_width(self) -> int:
        return self.pair_dim

    @nn.compact
    def __call__(self, encoded: Encoded, batch: Batch, train: bool) -> PairFeatures:
        prior = np.zeros(self.data.predicates, np.float32)
        if self.log_prior:
            counts = self.data.statistics.predicate_counts + 1
            prior[1:] = np.log(counts / counts.sum())
        features, others = self._member("", encoded, batch, train), {}
        for index in range(1, self.members):
            name = f"member_{index}"
            own = (
                encoded
                if 2 * index < self.members
                else encoded._replace(context=batch.roi_features)
            )
            classify = Dense(self.data.predicates - 1, self.precision, name=f"{name}_logits")
            logits = classify(self._member(f"{name}_", own, batch, train)) + prior[1:]
            # With a constant for the background, unrelated pairs teach this member nothing.
            others[name] = jnp.pad(nn.log_softmax(logits), ((0, 0), (1, 0)))
        shares = None
        if self.count_mixing:
            table = pair_table(self, "counted", AVERAGES, 0, _predicate_shares)
            counted = table.rows(encoded.labels[batch.subjects], encoded.labels[batch.objects])
            shares = self.count_mixing * counted

        def finish(logits: Logits) -> Logits:
            logits += prior
            if others and not train:
                votes = jnp.exp(jnp.stack(list(others.values()))[..., 1:]).sum(axis=0)
                logits = mixed(logits, votes / self.members)
            return logits if train or shares is None else mixed(logits, shares)

        auxiliary = {"branch_logits": others}
        return PairFeatures(features, finish, auxiliary=lambda _: auxiliary, initializer="uniform")

    @nn.nowrap
    def _member(
        self, prefix: str, encoded: Encoded, batch: Batch, train: bool
    ) -> Float[Array, "pairs width"]:
        width, precision, rate = self.pair_dim, self.precision, self.pair_dropout * train
        start = normal(0.3 / self.label_scale)
        labels = label_table(self, f"{prefix}label_embedding", self.hidden_dim, start)
        nodes = jnp.hstack([encoded.context, self.label_scale * labels[encoded.labels]])
        nodes = dropout(self, nodes, rate, object_keys, batch)
        rows = batch.subjects, batch.objects, batch.union_index
        project = Dense(width, precision, "kaiming", name=f"{prefix}inputs")
        x = project(nodes, nodes, batch.union_features, rows=rows)
        if self.pair_geometry:
            x += Dense(width, "float32", name=f"{prefix}geometry")(pair_geometry(batch))
        for index in range(self.pair_layers):
            expand = Dense(2 * width, precision, name=f"{prefix}expand_{index}")
            value, gate = jnp.split(expand(LayerNorm(name=f"{prefix}norm_{index}")(x)), 2, axis=1)
            inner = dropout(self, value * nn.silu(gate), rate, pair_keys, batch)
            x += Dense(width, precision, name=f"{prefix}contract_{index}")(inner)
        return LayerNorm(name=f"{prefix}norm")(x)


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
