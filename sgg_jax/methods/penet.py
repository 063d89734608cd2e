"""PE-Net (Zheng et al., 2023): pairs and predicates are embedded in one space, and matched there.

The reference draws an object's dropout masks again for each of its pairs. Here they are drawn once
an object, which saves most of the work. Without dropout, the two give the same results.
"""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sgg_jax import parts
from sgg_jax.parts import Batch, Dense, Encoded, Fraction, Part, Positive

Rows = Float[Array, "rows width"]
_LEAST_SEPARATION, _MARGIN = 7.0, 1.0  # squared distances: between prototypes, and of a pair's lead
_NEGATIVES = 10  # the wrong prototypes that a pair is pushed away from


class TwoLayers(nn.Module):
    hidden: int
    features: int
    precision: str

    @nn.compact
    def __call__(self, x: Rows, drop: Callable[[Rows], Rows] = lambda x: x) -> Rows:
        x = drop(nn.relu(Dense(self.hidden, self.precision, name="first")(x)))
        return Dense(self.features, self.precision, name="second")(x)


class Prototypes(Part):
    """Scores a pair by its cosine with each predicate's prototype, which comes from its name."""

    embed_dim: Positive | None = None
    dropout: Fraction = 0.2

    @nn.compact
    def __call__(
        self, features: Float[Array, "pairs width"], batch: Batch, train: bool
    ) -> Float[Array, "pairs predicates"]:
        width, shape = features.shape[1], (self.data.predicates, self.embed_dim or 300)
        start = parts.embeddings(lambda: self.data.predicate_vectors)
        words = parts.weight(self, "predicate_embedding", shape, start)
        named = nn.relu(TwoLayers(width // 2, width, self.precision, name="words")(words))
        if train and self.dropout:
            named = nn.Dropout(self.dropout)(named, False, parts.shared_key(self))
        project = TwoLayers(width, 2 * width, self.precision, name="project")
        pairs, prototypes = project(features), project(named)
        products = parts.matmul(pairs, prototypes.T, self.precision)
        pair_squares, squares = (jnp.square(x).sum(axis=1) for x in (pairs, prototypes))
        if train:
            self._separate(prototypes, squares)
            self._attract(pair_squares[:, None] + squares - 2 * products, batch)
        scale = jnp.exp(parts.weight(self, "logit_scale", (), parts.constant(np.log(1 / 0.07))))
        return scale * products * jax.lax.rsqrt(pair_squares[:, None] * squares + 1e-30)

    def _separate(self, prototypes: Rows, squares: Float[Array, " predicates"]) -> None:
        """Sows the two losses that keep the prototypes apart, in angle and in distance."""
        others, other_squares = jax.lax.stop_gradient((prototypes, squares))
        products = parts.matmul(prototypes, others.T, "float32")
        cosines = products * jax.lax.rsqrt(squares[:, None] * other_squares)
        self.sow("losses", "prototype_angle", jnp.linalg.norm(cosines, axis=1).sum() / cosines.size)
        distances = squares[:, None] + other_squares - 2 * products
        nearest = jnp.where(jnp.eye(len(squares)), jnp.inf, distances).min(axis=1)
        self.sow("losses", "prototype_distance", nn.relu(_LEAST_SEPARATION - nearest).mean())

    def _attract(self, distances: Float[Array, "pairs predicates"], batch: Batch) -> None:
        """Sows the loss that brings a pair closer to its own prototype than to the others."""
        is_target = nn.one_hot(batch.predicates, distances.shape[1]) > 0
        wrong = jax.lax.stop_gradient(jnp.where(is_target, jnp.inf, distances))
        _, nearest = jax.lax.top_k(-wrong, min(_NEGATIVES, distances.shape[1] - 1))
        negative = jnp.take_along_axis(distances, nearest, axis=1).mean(axis=1)
        positive = (distances * is_target).sum(axis=1)
        self.sow("losses", "pair_distance", nn.relu(positive - negative + _MARGIN))


class PeNetHead(Part):
    """Adds each object's appearance to its label's embedding, and fuses both with the union."""

    pair_dim: Positive = 2048
    embed_dim: Positive | None = None
    dropout: Fraction = 0.2

    own_classifier = Prototypes
    published_width = 2048

    @property
    def pair_width(self) -> int:
        return 2 * self.pair_dim

    @nn.compact
    def __call__(self, encoded: Encoded, batch: Batch, train: bool) -> Float[Array, "pairs width"]:
        width, precision, rate = self.pair_dim, self.precision, self.dropout * train
        dense = partial(Dense, width, precision)
        drop_objects, drop_pairs = (
            partial(parts.dropout, self, rate=rate, keys_of=keys_of, batch=batch)
            for keys_of in (parts.object_keys, parts.pair_keys)
        )
        to_semantic = TwoLayers(2 * width, width, precision, name="to_semantic")

        def refined(name: str, x: Rows, drop: Callable[[Rows], Rows]) -> Rows:
            return parts.LayerNorm(name=f"{name}_norm")(x + drop(nn.relu(dense(name=name)(x))))

        def entity(role: str, appearance: Rows, words: Rows) -> Rows:
            named = TwoLayers(width // 2, width, precision, name=f"{role}_words")(words)
            seen = to_semantic(appearance, drop_objects)
            gate = nn.sigmoid(dense(name=f"{role}_gate")(named, seen))
            return refined(role, named + gate * seen, drop_objects)

        words = parts.label_table(self, "label_embedding", self.embed_dim or 300)[encoded.labels]
        roles = Dense(2 * width, precision, name="roles")(batch.roi_features)
        objects = entity("object", roles[:, :width], words)[batch.objects]
        subjects = entity("subject", roles[:, width:], words)[batch.subjects]
        fused = nn.relu(subjects + objects) - (subjects - objects) ** 2

        unions = TwoLayers(width, width, precision, name="union")(batch.union_features)
        if rate:  # each pair has its own masks, even where two share a union
            unions = to_semantic(unions[batch.union_index], drop_pairs)
        else:
            unions = to_semantic(unions)[batch.union_index]
        fused -= nn.sigmoid(dense(name="pair_gate")(fused, unions)) * unions
        return drop_pairs(nn.relu(refined("pair", fused, drop_pairs)))


class PeNet(Part):
    """Labels each object by itself, from its feature, its position and the detector's guess."""

    hidden_dim: Positive = 512
    embed_dim: Positive | None = None

    own_head = PeNetHead

    @nn.compact
    def __call__(self, batch: Batch, train: bool) -> Float[Array, "objects hidden"]:
        table = parts.label_table(self, "object_embedding", self.embed_dim or 300)
        guessed = parts.matmul(parts.class_probabilities(self.data, batch), table, self.precision)
        position = parts.Position(self.precision, name="position")(batch, train)
        layer = Dense(self.hidden_dim, self.precision, "kaiming", name="output")
        return layer(batch.roi_features, guessed, position)
