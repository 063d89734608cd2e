"""ResCAGCN (Yang et al., 2021), from the paper's Eqs. 2–5. It has no public code."""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgg_jax.config.schema import Effect, Positive
from sgg_jax.data.batch import Batch
from sgg_jax.models.encoders.graph import Edges, GraphEncoder, Nodes
from sgg_jax.models.encoders.transformer import head_width
from sgg_jax.models.interface import Encoded, PairFeatures, Part
from sgg_jax.models.layers import Dense, LayerNorm
from sgg_jax.models.rows import sum_pairs

Rows = Sequence[Array | slice]  # which row of each input a pair reads
_EVERY = slice(None)


class CrossAttention(nn.Module):
    """CA(a, b) = (Wa ⊙ (1 + σ(V′b))) ⊙ (W′b ⊙ (1 + σ(Va)))."""

    width: int
    precision: str

    @nn.compact
    def __call__(self, *inputs: Array, rows: Rows) -> Float[Array, "pairs width"]:
        # The product regroups into one factor an input, each computed before the gathering.
        factors = []
        for name, x, index in zip(("first", "second"), inputs, rows, strict=True):
            value, gate = jnp.split(Dense(2 * self.width, self.precision, name=name)(x), 2, axis=1)
            factors.append((value * (1 + nn.sigmoid(gate)))[index])
        return factors[0] * factors[1]


class Diamond(nn.Module):
    """a ◇ b = ReLU(Wa + W′b) − (Wa − W′b)²."""

    width: int
    precision: str

    @nn.compact
    def __call__(self, *inputs: Array, rows: Rows) -> Float[Array, "pairs width"]:
        a, b = (
            Dense(self.width, self.precision, name=name)(x)[index]
            for name, x, index in zip(("first", "second"), inputs, rows, strict=True)
        )
        return nn.relu(a + b) - (a - b) ** 2


class ResCagcnHead(Part):
    """e = (x̂_subject ◇ x̂_object) ◇ u."""

    pair_dim: Positive = 4096

    published_width = 1024

    @property
    def pair_width(self) -> int:
        return self.pair_dim

    @nn.compact
    def __call__(self, encoded: Encoded, batch: Batch) -> PairFeatures:
        nodes, sizes = encoded.context, (self.pair_dim, self.precision)
        pair = Diamond(*sizes, name="ends")(nodes, nodes, rows=(batch.subjects, batch.objects))
        rows = _EVERY, batch.union_index
        features = Diamond(*sizes, name="union")(pair, batch.union_features, rows=rows)
        return PairFeatures(features, initializer="uniform")


class ResCagcn(GraphEncoder):
    """x̂_i = x_i + ReLU(W₁ LN(W₂ Σ_j c_ij ⊗ W₃ x_j)), with c_ij = σ(W_c CA(CA(x_i, x_j), u_ij)).

    c_ij has `heads` coefficients, and ⊗ lays the weighted copies of W₃ x_j side by side.
    """

    heads: Positive = 8
    head_dim: Positive | None = None

    own_head = ResCagcnHead

    def __post_init__(self) -> None:
        head_width(self)
        super().__post_init__()

    @nn.compact
    def __call__(self, batch: Batch, train: bool, effect: Effect | None) -> Encoded:
        width, precision = self.hidden_dim, self.precision
        ends, union = (CrossAttention(width, precision, name=name) for name in ("ends", "union"))
        coefficients = Dense(self.heads, precision, name="coefficients")
        value = Dense(head_width(self), precision, name="value")
        merge, output = (Dense(width, precision, name=name) for name in ("merge", "output"))
        norm = LayerNorm(name="norm")

        def network(nodes: Nodes) -> tuple[Nodes, Edges]:
            pairs = ends(nodes, nodes, rows=(batch.subjects, batch.objects))
            pairs = union(pairs, batch.union_features, rows=(_EVERY, batch.union_index))
            messages = (
                nn.sigmoid(coefficients(pairs))[..., None] * value(nodes)[batch.objects, None]
            )
            received = sum_pairs(messages.reshape(len(pairs), -1), batch.subjects, batch)
            return nodes + nn.relu(output(norm(merge(received)))), pairs

        return self.encode(network, batch, train, effect)
