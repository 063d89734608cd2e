"""Neural Motifs in its original form, the Stacked Motif Network (Zellers et al., 2018)."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgg_jax.config.schema import Amount, Fraction, Positive
from sgg_jax.data.batch import Batch
from sgg_jax.models.encoders.decoder import LabelDecoder
from sgg_jax.models.encoders.inputs import Pieces
from sgg_jax.models.encoders.two_stage import Context, TwoStageEncoder
from sgg_jax.models.interface import Encoded, PairFeatures, Part
from sgg_jax.models.layers import BatchNorm, Dense, dropout, dropout_mask
from sgg_jax.models.pair_tables import FrequencyTable
from sgg_jax.models.recurrence import Route, highway_cell, recur
from sgg_jax.models.rows import object_keys, scene_keys, shared_key
from sgg_jax.models.weights import forget_bias, orthogonal_gates, weight
from sgg_jax.ops.boxes import extent
from sgg_jax.ops.matmul import matmul

_LONGER_SIDE = 592  # positions are in the pixels of the original's resized photo
_POSITION_DIM, _DECODER_EMBED_DIM = 128, 100


class AlternatingLstm(nn.Module):
    """Highway LSTM layers, of which the first reads forwards, the second backwards, and so on."""

    width: int
    layers: int
    dropout: float
    precision: str

    @nn.compact
    def __call__(self, parts: Pieces, routes: tuple[Route, Route], batch: Batch) -> Context:
        width, precision = self.width, self.precision
        for layer in range(self.layers):
            start = orthogonal_gates(width, sum(part.shape[1] for part in parts))
            gates = Dense(6 * width, precision, start, forget_bias(width, 1), name=f"input_{layer}")
            shape, start = (width, 5 * width), orthogonal_gates(width, width)
            kernel = weight(self, f"recurrent_{layer}", shape, start, precision=precision)
            keep = jnp.ones(())
            if self.dropout:  # one mask for all of an image's objects
                keep = dropout_mask(scene_keys(shared_key(self), batch), width, self.dropout)
            parts = [recur(highway_cell, precision, gates(*parts), kernel, routes[layer % 2], keep)]
        return parts[0]


class SmnHead(Part):
    """The features are the product of the subject's, the object's and the union's."""

    pair_dim: Positive = 4096
    count_smoothing: Amount = 0.0

    @property
    def pair_width(self) -> int:
        return self.pair_dim

    @nn.compact
    def __call__(self, encoded: Encoded, batch: Batch) -> PairFeatures:
        roles = Dense(2 * self.pair_dim, self.precision, "large", name="roles")(encoded.context)
        (subjects, objects), union = jnp.split(roles, 2, axis=1), batch.union_features
        if union.shape[1] != self.pair_dim:
            union = Dense(self.pair_dim, self.precision, "xavier", name="union")(union)
        table = FrequencyTable(self.data, self.count_smoothing, name="frequency")
        offset = table(encoded.labels, batch)
        features = subjects[batch.subjects] * objects[batch.objects] * union[batch.union_index]
        return PairFeatures(features, lambda logits: logits + offset)


class Smn(TwoStageEncoder):
    """Reads the objects with stacked LSTMs, labels them, and reads the labels with more."""

    object_layers: Positive = 2
    edge_layers: Positive = 4
    dropout: Fraction = 0.1

    own_head = SmnHead

    @property
    def unused_settings(self) -> list[str]:
        return []

    @nn.compact
    def __call__(self, batch: Batch, train: bool) -> Encoded:
        forward = Route.by_key(batch, -(batch.boxes[:, 0] + batch.boxes[:, 2]))
        routes, rate = (forward, Route.by_key(batch, -forward.ranks())), self.dropout * train

        def stack(name: str, layers: int, *parts: Array) -> Context:
            lstm = AlternatingLstm(self.hidden_dim, layers, rate, self.precision, name=name)
            return lstm(parts, routes, batch)

        # As in the original, this is the detector's guess even where the labels are given.
        table = self.embedding_table("object")
        guessed = matmul(nn.softmax(batch.detector_logits), table, self.precision)
        position = dropout(self, self._position(batch, train), rate, object_keys, batch)
        context = stack("object_lstm", self.object_layers, batch.roi_features, guessed, position)
        logits, labels, _ = self.decoded([context], forward, batch, train, None, in_tree=False)
        edges = stack("edge_lstm", self.edge_layers, self.embedding_table("edge")[labels], context)
        return Encoded(edges, labels, logits)

    @nn.nowrap
    def _position(self, batch: Batch, train: bool) -> Float[Array, "objects 128"]:
        boxes = batch.boxes * _LONGER_SIDE / batch.image_size.max(axis=1, keepdims=True)
        x = jnp.hstack([boxes[:, :2] + extent(boxes) / 2, extent(boxes)])
        x = BatchNorm(name="position_norm")(x, batch.object_mask, train)
        return nn.relu(Dense(_POSITION_DIM, "float32", name="position")(x))

    @nn.nowrap
    def label_decoder(self, inputs: int, in_tree: bool) -> LabelDecoder:
        embed_dim = min(self.embed_dim or self.hidden_dim, _DECODER_EMBED_DIM)
        sizes = self.data, self.precision, self.hidden_dim, embed_dim, inputs
        return LabelDecoder(*sizes, in_tree, self.dropout, orthogonal=True, name="decoder")
