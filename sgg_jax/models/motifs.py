"""The Neural Motifs context encoder (Zellers et al., 2018), in Tang's 2020 form."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sgg_jax.data.batch import Batch
from sgg_jax.models import recurrence
from sgg_jax.models.geometry import box_geometry
from sgg_jax.models.interface import Encoded, ObjectContext, best_label
from sgg_jax.models.layers import (
    GEOMETRY,
    BatchNorm,
    Dense,
    RunningAverage,
)
from sgg_jax.models.matmul import matmul
from sgg_jax.models.recurrence import Lanes
from sgg_jax.models.weights import label_embeddings, uniform, weight
from sgg_jax.settings import DEFAULT_EMBED_DIM, Effect, ModelSettings

Parts = list[Float[Array, "#objects _"]]  # the pieces of a concatenated input


class Position(nn.Module):
    """Embeds a box's place in its image."""

    precision: str

    @nn.compact
    def __call__(self, batch: Batch, train: bool) -> Float[Array, "objects 128"]:
        x = Dense(32, "float32", name=GEOMETRY)(box_geometry(batch))
        x = BatchNorm(name="norm")(x, batch.object_mask, train)
        return nn.relu(Dense(128, self.precision, name="output")(x))


class BiLstm(nn.Module):
    """One bidirectional layer and its projection back to `width`."""

    width: int
    precision: str

    @nn.compact
    def __call__(
        self, inputs: list[Parts], directions: tuple[Lanes, Lanes]
    ) -> list[Float[Array, "objects width"]]:
        """Encodes several versions of the objects in one pass over the recurrent weights."""
        project = Dense(8 * self.width, self.precision, init_inputs=self.width, name="input")
        gates = [jnp.split(project(*parts), 2, axis=-1) for parts in inputs]
        states = []
        for direction, name in enumerate(["recurrent_forward", "recurrent_backward"]):
            kernel = weight(self, name, (self.width, 4 * self.width), uniform(self.width**-0.5))
            lanes = directions[direction].repeated(len(inputs))
            stacked = jnp.concatenate([version[direction] for version in gates])
            states.append(
                recurrence.recur(
                    recurrence.lstm_cell, self.precision, stacked, kernel, lanes, jnp.ones((1, 1))
                )
            )
        merged = Dense(self.width, self.precision, name="output")(jnp.hstack(states))
        return jnp.split(merged, len(inputs))


class LabelDecoder(nn.Module):
    """A highway LSTM that labels the objects in turn, each given the label before it."""

    classes: int
    settings: ModelSettings
    embed_dim: int
    inputs: int

    def setup(self) -> None:
        width, precision = self.settings.hidden_dim, self.settings.precision
        # Row 0 starts a sequence, and label l is row l + 1.
        self.embedding = weight(
            self, "previous_embedding", (self.classes + 1, self.embed_dim), label_embeddings
        )
        self.input = Dense(6 * width, precision, init_inputs=self.inputs, bias="zero")
        self.previous = Dense(6 * width, precision, init_inputs=self.inputs, bias="none")
        self.recurrent = weight(self, "recurrent", (width, 5 * width), uniform(width**-0.5))
        self.classifier = Dense(self.classes, precision)

    def teach(self, parts: Parts, lanes: Lanes, batch: Batch) -> Float[Array, "objects classes"]:
        """The logits when each step is told the true label before it."""
        previous = self.embedding[lanes.previous(batch.labels + 1, first=0)]
        gates = self.input(*parts) + self.previous(previous)

        # One mask a scene, from the scene's own key, so that no draw depends on the packing.
        rate, key = self.settings.dropout, self.make_rng("dropout")
        keys = jax.vmap(partial(jax.random.fold_in, key))(batch.scene_index)
        draw = partial(jax.random.bernoulli, p=1 - rate, shape=(self.settings.hidden_dim,))
        keep = jax.vmap(draw)(keys) / (1 - rate)
        hidden = recurrence.recur(
            recurrence.highway_cell, self.settings.precision, gates, self.recurrent, lanes, keep
        )
        return self.classifier(hidden)

    def decode(self, parts: Parts, lanes: Lanes) -> Float[Array, "objects classes"]:
        """The logits when each step is told the best guess before it."""
        precision, objects = self.settings.precision, len(lanes.order)
        inputs = self.input(*parts)
        inputs = jnp.broadcast_to(inputs, (objects, inputs.shape[1]))
        previous_gates, kernel = self.previous(self.embedding), self.recurrent.astype(precision)
        state = jnp.zeros((len(lanes.start), self.settings.hidden_dim))
        # Called outside the loop, where Flax can create its parameters.
        all_logits = jnp.zeros((objects, self.classifier(state).shape[1]))

        def visit(rows: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            hidden, memory, previous, all_logits = carry
            gates = recurrence.read(inputs, rows) + previous_gates[previous]
            gates = recurrence.add_recurrent(gates, hidden, kernel, precision)
            hidden, memory = recurrence.highway_cell(gates, memory)
            logits = self.classifier(hidden)
            return (
                hidden,
                memory,
                best_label(logits) + 1,
                recurrence.write(all_logits, rows, logits),
            )

        start: tuple[Array, ...] = state, state, jnp.zeros_like(lanes.start), all_logits
        return lanes.walk(visit, start)[-1]


class Motifs(nn.Module):
    """Reads the objects from right to left and back, labels them, and reads them again."""

    settings: ModelSettings
    classes: int
    given_labels: bool

    @nn.compact
    def __call__(self, batch: Batch, train: bool, effect: Effect) -> Encoded:
        width, precision = self.settings.hidden_dim, self.settings.precision
        embed_dim = self.settings.embed_dim or DEFAULT_EMBED_DIM
        object_table = weight(self, "object_embedding", (self.classes, embed_dim), label_embeddings)
        edge_table = weight(self, "edge_embedding", (self.classes, embed_dim), label_embeddings)
        lanes = Lanes.by_key(batch, -(batch.boxes[:, 0] + batch.boxes[:, 2]))
        directions = lanes, lanes.reversed(batch)

        if self.given_labels:
            embedded = object_table[batch.labels]
        else:
            detected = nn.softmax(batch.detector_logits.astype(jnp.float32))
            embedded = matmul(detected, object_table, precision)
        nodes = [batch.roi_features, embedded, Position(precision, name="position")(batch, train)]
        [context] = BiLstm(width, precision, name="object_lstm")([nodes], directions)

        labels: Int[Array, " objects"] = batch.labels
        logits = baseline_logits = None
        if not self.given_labels:
            parts = [*nodes, context]
            widths = [part.shape[1] for part in parts]
            average = RunningAverage(widths, name="decoder_input")
            decoder = LabelDecoder(
                self.classes, self.settings, embed_dim, sum(widths) + embed_dim, name="decoder"
            )
            if train:
                average.update(parts, batch.object_mask)
                logits = decoder.teach(parts, lanes, batch)
            else:
                logits = decoder.decode(parts, lanes)
                labels = best_label(logits)
            if effect.kind != "none":
                baseline_logits = decoder.decode(average.row(effect.baseline), lanes)

        parts = [edge_table[labels], batch.roi_features]
        average = RunningAverage([part.shape[1] for part in parts], name="edge_input")
        edge_lstm = BiLstm(width, precision, name="edge_lstm")
        if train:
            average.update(parts, batch.object_mask)
        if effect.kind == "none":
            [edges] = edge_lstm([[*parts, context]], directions)
            return Encoded(ObjectContext(edges, labels, logits))

        # As in the reference, the counterfactual keeps the real object context.
        versions = [[*parts, context], [*average.row(effect.baseline), context]]
        edges, baseline_edges = edge_lstm(versions, directions)
        baseline_labels = labels if baseline_logits is None else best_label(baseline_logits)
        return Encoded(
            ObjectContext(edges, labels, logits),
            ObjectContext(baseline_edges, baseline_labels, baseline_logits),
        )
