"""KERN (Chen et al., 2019): gated graph networks whose edges are counted statistics."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sgg_jax.config.schema import Effect, ModelSettings
from sgg_jax.data.batch import Batch
from sgg_jax.models.interface import Encoded, Encoder, ObjectContext, PairFeatures, PairHead
from sgg_jax.models.labelling import best_label, final_labels
from sgg_jax.models.layers import AVERAGES, Dense
from sgg_jax.models.pair_tables import pair_table
from sgg_jax.models.rows import sum_by
from sgg_jax.models.weights import FromCounts, Sources, uniform, weight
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
        self.bias = weight(self, "bias", (3 * width,), initializer)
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


class RelationGraph(PairHead):
    """A pair is a graph of its subject, its object and every predicate, joined by P(r | labels)."""

    classifier_initializer = "uniform"
    width_setting = "hidden_dim", 512

    @classmethod
    def reads(cls, settings: ModelSettings, given_labels: bool) -> set[str]:
        return {"count_pairs", "count_smoothing"}

    @nn.nowrap
    def width(self) -> int:
        return (2 + self.predicates) * self.settings.hidden_dim

    @nn.compact
    def __call__(self, encoded: Encoded, batch: Batch, train: bool) -> PairFeatures:
        width, precision = self.settings.hidden_dim, self.settings.precision
        graph = GatedGraph(width, precision, name="graph")
        prior = pair_table(self, "prior", AVERAGES, self.table_sizes, self.settings.count_smoothing)
        pairs = jnp.stack([batch.subjects, batch.objects], axis=1)
        links = prior.rows(*encoded.factual.labels[pairs].T)[..., None]
        first_ends = ends = encoded.factual.context[pairs]
        unions = Dense(width, precision, name="union")(
            batch.union_features, rows=[batch.union_index]
        )
        first_predicates = predicates = unions[:, None]
        for _ in range(self.settings.rounds):
            to_ends = (links * predicates).sum(axis=1, keepdims=True)
            # Every predicate gets the same message, scaled by its link, so it is projected once.
            messages = jnp.concatenate([to_ends, ends.sum(axis=1, keepdims=True)], axis=1)
            projected = graph.project(messages, messages)
            ends = graph.update(ends, projected[:, :1])
            predicates = graph.update(predicates, links * projected[:, 1:])
        read = graph.read_out(ends, first_ends), graph.read_out(predicates, first_predicates)
        return PairFeatures(jnp.concatenate(read, axis=1))


class Kern(Encoder):
    """Labels the objects by a graph of (box, class) nodes, joined by the classes' co-occurrence."""

    own_head = RelationGraph
    joined_by = None

    @classmethod
    def reads(cls, settings: ModelSettings, given_labels: bool) -> set[str]:
        return {"rounds"}

    @nn.compact
    def __call__(self, batch: Batch, train: bool, effect: Effect) -> Encoded:
        width, precision = self.settings.hidden_dim, self.settings.precision
        ends = Dense(width, precision, name="end")(batch.roi_features)
        if self.given_labels:
            return Encoded(ObjectContext(ends, batch.labels, None))

        @FromCounts
        def counted(sources: Sources, _: object) -> np.ndarray:
            return sources.statistics.cooccurrence

        graph = GatedGraph(width, precision, name="graph")
        links = weight(self, "cooccurrence", (self.classes, self.classes), counted, AVERAGES)
        first = Dense(width, precision, name="input")(batch.roi_features)[:, None]
        states = jnp.broadcast_to(first, (len(first), self.classes, width))
        for _ in range(self.settings.rounds):
            in_image = sum_by(states, batch.object_image, len(batch.object_start))
            others = in_image[batch.object_image] - states
            halves = (product(m, others, precision, "ab,obh->oah") for m in (links.T, links))
            states = graph.update(states, graph.project(*halves))
        read = graph.read_out(states, first).reshape(len(first), -1)
        logits = Dense(self.classes, precision, name="object_logits")(read)
        labels = best_label(logits) if train else final_labels(logits, batch)
        return Encoded(ObjectContext(ends, labels, logits))
