"""VCTree (Tang et al., 2019), in Tang's 2020 form: tree LSTMs over a learned spanning tree."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sgg_jax.config.schema import Amount, Effect
from sgg_jax.data.batch import Batch
from sgg_jax.errors import SggError
from sgg_jax.models import trees
from sgg_jax.models.encoders.inputs import Pieces, Position, class_probabilities
from sgg_jax.models.encoders.two_stage import Context, ProductHead, TwoStageEncoder
from sgg_jax.models.geometry import box_geometry
from sgg_jax.models.interface import EXPLORE, Encoded, Part
from sgg_jax.models.layers import BatchNorm, Dense
from sgg_jax.models.pair_tables import summed_log_frequencies
from sgg_jax.models.recurrence import Route, highway_cell, recur
from sgg_jax.models.rows import object_keys, same_image
from sgg_jax.models.weights import forget_bias, orthogonal_gates, uniform, weight
from sgg_jax.ops import boxes
from sgg_jax.ops.matmul import matmul

_REDUCED = 128
_IMAGE_AREA = 1024**2


class _Normalised(nn.Module):
    @nn.compact
    def __call__(self, x: Float[Array, "objects _"], batch: Batch, train: bool) -> Array:
        x = Dense(_REDUCED, "float32", name="geometry")(x)
        return nn.relu(BatchNorm(name="norm")(x, batch.object_mask, train))


def _overlaps(batch: Batch) -> Float[Array, "objects 6"]:
    """How many boxes each one meets, itself included, by how much, and its own area."""
    pairs, together = (batch.boxes[:, None], batch.boxes), same_image(batch)
    shared = together * boxes.area(boxes.intersection(*pairs))
    count = (shared > 0).sum(axis=1)
    sums = jnp.stack([shared.sum(axis=1) / _IMAGE_AREA, (together * boxes.iou(*pairs)).sum(axis=1)])
    area = (batch.boxes[:, 2:] - batch.boxes[:, :2]).prod(axis=1) / _IMAGE_AREA
    return jnp.column_stack([count, *sums, *(sums / jnp.maximum(count, 1)), area])


class PairScorer(Part):
    """t = k σ(L[α ⊙ β; α; β; k]): how related two objects are, with k a prior on their classes."""

    hidden_dim: int = 512
    count_smoothing: float = 0.0

    @nn.compact
    def __call__(self, embedded: Array, batch: Batch, train: bool) -> trees.Scores:
        width, precision = self.hidden_dim, self.precision

        def dense(name: str, features: int, *inputs: Array) -> Array:
            return Dense(features, precision, "xavier", name=name)(*inputs)

        def counted(*_: object) -> np.ndarray:
            total = summed_log_frequencies(self.data.statistics, self.count_smoothing)
            return total + total.T

        parts = [
            dense("appearance", _REDUCED, jax.lax.stop_gradient(batch.roi_features)),
            dense("label", _REDUCED, jax.lax.stop_gradient(embedded)),
            _Normalised(name="box")(box_geometry(batch), batch, train),
            _Normalised(name="overlap")(_overlaps(batch), batch, train),
        ]
        hidden = nn.relu(dense("hidden", width, jnp.hstack(parts)))
        alpha, beta = (nn.relu(dense(name, width, hidden)) for name in ("child", "parent"))
        classes = class_probabilities(self.data, batch)
        prior = weight(self, "prior", (self.data.classes, self.data.classes), counted, counted=True)
        prior = matmul(matmul(classes, prior, "float32"), classes.T, "float32")

        # The gate's layer is split by input, so that no pair needs a vector of its own.
        gate = weight(self, "gate", (3 * width + 2,), uniform((3 * width + 1) ** -0.5))
        joint, of_alpha, of_beta, (of_prior, bias) = jnp.split(gate, width * np.arange(1, 4))
        logits = matmul(beta * joint + of_alpha, alpha.T, "float32")
        logits += (beta * of_beta).sum(axis=1, keepdims=True) + of_prior * prior + bias
        return prior * nn.sigmoid(logits)


class BiTreeLstm(nn.Module):
    """A bottom-up and a top-down pass, each half of `width`."""

    width: int
    precision: str
    routes: tuple[Route, Route]

    @nn.compact
    def __call__(self, versions: Sequence[Pieces]) -> Sequence[Context]:
        half, fan_in = self.width // 2, sum(part.shape[1] for part in versions[0])
        states = []
        for name, route in zip(("up", "down"), self.routes, strict=True):
            sources = route.sources.shape[1]
            initializers = orthogonal_gates(half, fan_in), forget_bias(half, sources)
            project = Dense((5 + sources) * half, self.precision, *initializers, name=name)
            gates = jnp.concatenate([project(*parts) for parts in versions])
            shape = sources * half, (4 + sources) * half
            kernel = weight(
                self,
                f"recurrent_{name}",
                shape,
                orthogonal_gates(half, half),
                precision=self.precision,
            )
            route = route.repeated(len(versions))
            states.append(recur(highway_cell, self.precision, gates, kernel, route, jnp.ones(())))
        return jnp.split(jnp.hstack(states), len(versions))


class VcTreeHead(ProductHead):
    rectifies_roles = True


class VcTree(TwoStageEncoder):
    count_smoothing: Amount = 0.0

    own_head = VcTreeHead
    explores = True

    def __post_init__(self) -> None:
        if self.hidden_dim % 2:
            raise SggError("VCTree halves model.hidden_dim, so it must be even")
        super().__post_init__()

    @nn.compact
    def __call__(self, batch: Batch, train: bool, effect: Effect | None) -> Encoded:
        width, precision = self.hidden_dim, self.precision
        embedded = self.embedded_labels(batch)
        scorer = PairScorer(self.data, precision, width, self.count_smoothing, name="scorer")
        logits = scorer(embedded, batch, train)
        scores = nn.sigmoid(logits)
        if self.has_rng(EXPLORE):
            tree = trees.spanning_trees(scores, batch, object_keys(self.make_rng(EXPLORE), batch))
            self.sow(EXPLORE, "log_probability", trees.log_probability(scores, tree, batch))
        else:
            tree = trees.spanning_trees(scores, batch)
        routes = trees.binary_routes(tree, batch)

        nodes = [batch.roi_features, embedded, Position(precision, name="position")(batch, train)]
        [context] = BiTreeLstm(width, precision, routes, name="object_lstm")([nodes])
        labelled = self.decoded([*nodes, context], routes[1], batch, train, effect, in_tree=True)
        edge_lstm = BiTreeLstm(width, precision, routes, name="edge_lstm")
        encoded = self.second_stage(edge_lstm, context, labelled, batch, train, effect)
        return encoded._replace(auxiliary={"relatedness": logits})
