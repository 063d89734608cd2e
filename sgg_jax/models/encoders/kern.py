"""KERN (Chen et al., 2019): gated graph networks whose edges are counted statistics."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgg_jax.config.schema import Amount, Positive
from sgg_jax.data.batch import Batch
from sgg_jax.models.interface import Encoded, PairFeatures, Part
from sgg_jax.models.labelling import predicted_labels
from sgg_jax.models.layers import AVERAGES, Dense
from sgg_jax.models.pair_tables import pair_table
from sgg_jax.models.rows import sum_by
from sgg_jax.models.weights import bias_weight, uniform, weight
from sgg_jax.ops.matmul import product

States = Float[Array, "rows #nodes hidden"]  # one node stands for all, while they are alike


class GatedGraph(nn.Module):
    """The update and the readout of a graph's nodes."""

    width: int
    precision: str

    def setup(self) -> None:
        width, precision, initializer = (
            self.width,
            self.precision,
            uniform((2 * self.width) ** -0.5),
        )
        self.message = Dense(3 * width, precision, bias=None)
        self.bias = bias_weight(self, (3 * width,), initializer)
        self.state, self.candidate = Dense(width, precision), Dense(width, precision)
        self.output = Dense(width, precision)

    def project(self, *halves: Array) -> Float[Array, "... 3*hidden"]:
        """[W_z m; W_r m; W_h m] without the biases, so that it scales with the message m."""
        return self.message(*halves)

    def update(self, states: States, projected: Float[Array, "rows nodes 3*hidden"]) -> States:
        """As in the released code, the two gates share one matrix for the state."""
        (to_update, to_reset, to_candidate) = jnp.split(projected + self.bias, 3, axis=-1)
        seen = self.state(states)
        candidate = jnp.tanh(to_candidate + self.candidate(nn.sigmoid(to_reset + seen) * states))
        return states + nn.sigmoid(to_update + seen) * (candidate - states)

    def read_out(self, states: States, first: States) -> States:
        return nn.relu(self.output(states, first))


class RelationGraph(Part):
    """A pair is a graph of its subject, its object and every predicate, joined by P(r | labels)."""

    hidden_dim: Positive = 512
    rounds: Positive = 3
    count_smoothing: Amount = 0.0

    published_width = 512

    @property
    def pair_width(self) -> int:
        return (2 + self.data.predicates) * self.hidden_dim

    @nn.compact
    def __call__(self, encoded: Encoded, batch: Batch) -> PairFeatures:
        width, precision = self.hidden_dim, self.precision
        graph = GatedGraph(width, precision, name="graph")
        prior = pair_table(self, "prior", AVERAGES, self.count_smoothing)
        pairs = jnp.stack([batch.subjects, batch.objects], axis=1)
        links = prior.rows(*encoded.labels[pairs].T)[..., None]
        first_ends = ends = encoded.context[pairs]
        unions = Dense(width, precision, name="union")(
            batch.union_features, rows=[batch.union_index]
        )
        first_predicates = predicates = unions[:, None]
        for _ in range(self.rounds):
            to_ends = (links * predicates).sum(axis=1, keepdims=True)
            # Every predicate gets the same message, scaled by its link, so it is projected once.
            messages = jnp.concatenate([to_ends, ends.sum(axis=1, keepdims=True)], axis=1)
            projected = graph.project(messages, messages)
            ends = graph.update(ends, projected[:, :1])
            predicates = graph.update(predicates, links * projected[:, 1:])
        read = graph.read_out(ends, first_ends), graph.read_out(predicates, first_predicates)
        return PairFeatures(jnp.concatenate(read, axis=1), initializer="uniform")


class Kern(Part):
    """Labels the objects by a graph of (box, class) nodes, joined by the classes' co-occurrence."""

    hidden_dim: Positive = 512
    rounds: Positive = 3

    own_head = RelationGraph

    @nn.compact
    def __call__(self, batch: Batch, train: bool) -> Encoded:
        width, precision = self.hidden_dim, self.precision
        ends = Dense(width, precision, name="end")(batch.roi_features)
        if self.data.given_labels:
            return Encoded(ends, batch.labels)

        graph = GatedGraph(width, precision, name="graph")
        shape, counted = (self.data.classes,) * 2, lambda *_: self.data.statistics.cooccurrence
        links = weight(self, "cooccurrence", shape, counted, AVERAGES, counted=True)
        first = Dense(width, precision, name="input")(batch.roi_features)[:, None]
        states = jnp.broadcast_to(first, (len(first), self.data.classes, width))
        for _ in range(self.rounds):
            in_image = sum_by(states, batch.object_image, len(batch.object_start))
            others = in_image[batch.object_image] - states
            halves = (product(m, others, precision, "ab,obh->oah") for m in (links.T, links))
            states = graph.update(states, graph.project(*halves))
        read = graph.read_out(states, first).reshape(len(first), -1)
        logits = Dense(self.data.classes, precision, name="object_logits")(read)
        return Encoded(ends, predicted_labels(self.data, logits, batch, train), logits)
