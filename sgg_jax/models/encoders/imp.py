"""Iterative Message Passing (Xu et al., 2017), in Tang's 2020 form."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgg_jax.config.schema import Effect, Positive
from sgg_jax.data.batch import Batch
from sgg_jax.models.encoders.graph import Edges, GraphEncoder, Nodes
from sgg_jax.models.interface import Encoded, PairFeatures
from sgg_jax.models.layers import Dense
from sgg_jax.models.rows import sum_pairs
from sgg_jax.models.weights import constant, uniform

State = Float[Array, "rows hidden"]


class Gru(nn.Module):
    width: int
    precision: str

    def setup(self) -> None:
        initializer = uniform(self.width**-0.5)
        self.input, self.state = (
            Dense(3 * self.width, self.precision, initializer, initializer) for _ in "xh"
        )

    def __call__(self, x: State, state: State) -> State:
        return self.update(self.input(x), state)

    def update(self, projected: Float[Array, "rows 3*hidden"], state: State) -> State:
        """A state of one row stands for that state in every row."""
        x_r, x_z, x_n = jnp.split(projected, 3, axis=1)
        h_r, h_z, h_n = jnp.split(self.state(state), 3, axis=1)
        candidate = jnp.tanh(x_n + nn.sigmoid(x_r + h_r) * h_n)
        return candidate + nn.sigmoid(x_z + h_z) * (state - candidate)


class ImpHead(nn.Module):
    hidden_dim: Positive = 512

    published_width = 512

    @property
    def pair_width(self) -> int:
        return self.hidden_dim

    def __call__(self, encoded: Encoded, batch: Batch) -> PairFeatures:
        assert encoded.pair_states is not None
        return PairFeatures(encoded.pair_states, initializer="kaiming")


class Imp(GraphEncoder):
    """Objects and pairs each have a GRU, and exchange gated messages for a few rounds."""

    rounds: Positive = 3

    own_head = ImpHead

    @nn.compact
    def __call__(self, batch: Batch, train: bool, effect: Effect | None) -> Encoded:
        width, precision = self.hidden_dim, self.precision
        node_gru, edge_gru = (Gru(width, precision, name=name) for name in ("node_gru", "edge_gru"))
        # The four gates: subject to pair, object to pair, pair to subject and pair to object.
        initializer = uniform((3 / (2 * width)) ** 0.5)
        node_gates = Dense(4, precision, initializer, constant(0), name="node_gates")
        edge_gates = Dense(4, precision, initializer, None, name="edge_gates")
        zero = jnp.zeros((1, width))
        unions = Dense(width, precision, "kaiming", name="union")(batch.union_features)
        first_edges = edge_gru(nn.relu(unions), zero)[batch.union_index]
        bias = edge_gru.input(zero)

        def network(inputs: Nodes) -> tuple[Nodes, Edges]:
            nodes, edges = node_gru(inputs, zero), first_edges
            for _ in range(self.rounds):
                of_nodes, is_subjects = node_gates(nodes), jnp.arange(4) % 2 == 0
                of_ends = jnp.where(is_subjects, of_nodes[batch.subjects], of_nodes[batch.objects])
                gates = jnp.split(nn.sigmoid(of_ends + edge_gates(edges)), 4, axis=1)
                # A pair's input is a mix of two objects, which are far fewer to project.
                sent = edge_gru.input(nodes) - bias
                to_edges = gates[0] * sent[batch.subjects] + gates[1] * sent[batch.objects] + bias
                to_nodes = sum_pairs(gates[2] * edges, batch.subjects, batch)
                to_nodes += sum_pairs(gates[3] * edges, batch.objects, batch)
                nodes, edges = node_gru(to_nodes, nodes), edge_gru.update(to_edges, edges)
            return nodes, edges

        return self.encode(network, batch, train, effect)
