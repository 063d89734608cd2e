"""Neural Motifs (Zellers et al., 2018), in Tang's 2020 form."""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp

from sgg_jax.config.schema import Effect
from sgg_jax.data.batch import Batch
from sgg_jax.models.encoders.inputs import Pieces, Position
from sgg_jax.models.encoders.two_stage import Context, ProductHead, TwoStageEncoder
from sgg_jax.models.interface import Encoded
from sgg_jax.models.layers import Dense
from sgg_jax.models.recurrence import Route, lstm_cell, recur
from sgg_jax.models.weights import uniform, weight


class BiLstm(nn.Module):
    """One bidirectional layer and its projection back to `width`."""

    width: int
    precision: str
    routes: tuple[Route, Route]

    @nn.compact
    def __call__(self, versions: Sequence[Pieces]) -> Sequence[Context]:
        """All versions share one pass over the recurrent weights."""
        initializer = uniform(self.width**-0.5)
        project = Dense(8 * self.width, self.precision, initializer, initializer, name="input")
        gates = [jnp.split(project(*parts), 2, axis=-1) for parts in versions]
        states = []
        for direction, name in enumerate(["recurrent_forward", "recurrent_backward"]):
            kernel = weight(
                self, name, (self.width, 4 * self.width), initializer, precision=self.precision
            )
            route = self.routes[direction].repeated(len(versions))
            stacked = jnp.concatenate([version[direction] for version in gates])
            states.append(recur(lstm_cell, self.precision, stacked, kernel, route, jnp.ones(())))
        merged = Dense(self.width, self.precision, name="output")(jnp.hstack(states))
        return jnp.split(merged, len(versions))


class Motifs(TwoStageEncoder):
    """Reads the objects from right to left and back, labels them, and reads them again."""

    own_head = ProductHead

    @nn.compact
    def __call__(self, batch: Batch, train: bool, effect: Effect | None) -> Encoded:
        width, precision = self.hidden_dim, self.precision
        forward = Route.by_key(batch, -(batch.boxes[:, 0] + batch.boxes[:, 2]))
        routes = forward, Route.by_key(batch, -forward.ranks())
        position = Position(precision, name="position")(batch, train)
        nodes = [batch.roi_features, self.embedded_labels(batch), position]
        [context] = BiLstm(width, precision, routes, name="object_lstm")([nodes])
        labelled = self.decoded([*nodes, context], forward, batch, train, effect, in_tree=False)
        edge_lstm = BiLstm(width, precision, routes, name="edge_lstm")
        return self.second_stage(edge_lstm, context, labelled, batch, train, effect)
