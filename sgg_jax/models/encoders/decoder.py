"""The label decoder of Motifs and VCTree."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sgg_jax.data.batch import Batch
from sgg_jax.models.encoders.inputs import EmbeddingEncoder, Pieces
from sgg_jax.models.labelling import Logits, best_label
from sgg_jax.models.layers import Dense, dropout_mask
from sgg_jax.models.recurrence import Route, add_recurrent, highway_cell, read, recur, write
from sgg_jax.models.rows import object_keys, scene_keys, shared_key
from sgg_jax.models.weights import forget_bias, orthogonal_gates, uniform, weight

Labels = Int[Array, " objects"]


class LabelDecoder(EmbeddingEncoder):
    """A highway LSTM that labels the objects in turn, each given its source's label."""

    inputs: int = 0  # the width of the parts that it reads
    # Motifs passes on the true labels in training, and VCTree samples of its own.
    in_tree: bool = False
    dropout: float = 0.0
    orthogonal: bool = False  # whether it starts with orthogonal gates, and a forget bias of one

    def setup(self) -> None:
        width, precision = self.hidden_dim, self.precision
        # Row 0 starts a sequence, and label l is row l + 1.
        self.embedding = self.embedding_table("previous", extra_rows=1)
        fan_in = self.inputs + self.embedding.shape[1]
        initializer = orthogonal_gates(width, fan_in) if self.orthogonal else uniform(fan_in**-0.5)
        bias = forget_bias(width, sources=int(self.orthogonal))
        self.input = Dense(6 * width, precision, initializer, bias)
        self.previous = Dense(6 * width, precision, initializer, bias=None)
        initializer = orthogonal_gates(width, width) if self.orthogonal else uniform(width**-0.5)
        self.recurrent = weight(
            self, "recurrent", (width, 5 * width), initializer, precision=precision
        )
        self.classifier = Dense(self.data.classes, precision)

    def __call__(self, parts: Pieces, route: Route) -> Logits:
        """The logits when each step is told its source's best guess."""
        return self._walk(self.input(*parts), route, jnp.ones(()))[0]

    def teach(self, parts: Pieces, route: Route, batch: Batch) -> tuple[Logits, Labels]:
        """The logits in training, and the labels that the later layers get."""
        keys = scene_keys(shared_key(self), batch)
        keep, inputs = dropout_mask(keys, self.hidden_dim, self.dropout), self.input(*parts)
        # Labels that depend on the logits are found by a first walk, which needs no gradient.
        passed = batch.labels
        if self.in_tree:
            keys = object_keys(shared_key(self), batch)
            noise = jax.vmap(lambda key: jax.random.gumbel(key, (self.data.classes,)))(keys)
            passed = self._walk(inputs, route, keep, noise)[1]
        elif batch.boxes_per_class is not None:
            # A detection that matches nothing has no true label, and passes on its best guess.
            true = (nn.one_hot(batch.labels, self.data.classes) > 0) & (batch.labels > 0)[:, None]
            passed = self._walk(inputs, route, keep, jnp.where(true, jnp.inf, 0))[1]

        gates = inputs + self.previous(self.embedding[read(passed + 1, route.sources[:, 0])])
        hidden = recur(highway_cell, self.precision, gates, self.recurrent, route, keep)
        logits = self.classifier(hidden)
        return logits, best_label(logits) if self.in_tree else passed

    def _walk(
        self,
        inputs: Float[Array, "#objects gates"],
        route: Route,
        keep: Float[Array, "..."],
        nudge: Logits | None = None,
    ) -> tuple[Logits, Labels]:
        """Each step passes on the best label of its logits plus `nudge`."""
        precision, objects = self.precision, len(route.order)
        states = jnp.zeros((objects, self.hidden_dim))
        classify = self.classifier.frozen(states)
        inputs, previous_gates, kernel = jax.lax.stop_gradient((
            jnp.broadcast_to(inputs, (objects, inputs.shape[1])),
            self.previous(self.embedding),
            self.recurrent.astype(precision),
        ))  # fmt: skip

        def visit(rows: Array, sources: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            hidden, memory, _, labels = carry
            gates = read(inputs, rows) + previous_gates[read(labels, sources[:, 0], -1) + 1]
            gates = add_recurrent(gates, read(hidden, sources), kernel, precision)
            hidden, memory = highway_cell(gates, read(memory, sources))
            logits = classify(hidden * keep)
            labels = best_label(logits if nudge is None else logits + read(nudge, rows))
            made = hidden * keep, memory, logits, labels
            return tuple(write(old, rows, new) for old, new in zip(carry, made, strict=True))

        logits, labels = jnp.zeros((objects, self.data.classes)), jnp.zeros_like(route.order)
        start: tuple[Array, ...] = states, states, logits, labels
        *_, logits, labels = route.walk(visit, start)
        return logits, labels
