"""VTransE (Zhang et al., 2017), in Tang's 2020 form, which exists under the causal head only."""

import flax.linen as nn
import jax.numpy as jnp

from sgg_jax.config.schema import Effect, ModelSettings
from sgg_jax.data.batch import Batch
from sgg_jax.models.encoders.inputs import (
    EMBEDDING_SETTINGS,
    Position,
    baseline,
    embedded_labels,
    embedding_table,
)
from sgg_jax.models.interface import Encoded, Encoder, ObjectContext
from sgg_jax.models.layers import Dense
from sgg_jax.ops.matmul import matmul


class VTransE(Encoder):
    """Encodes each object alone. A pair is the subject's vector less the object's."""

    own_head = None
    joined_by = "difference"
    relabels_given = True

    @classmethod
    def reads(cls, settings: ModelSettings, given_labels: bool) -> set[str]:
        return EMBEDDING_SETTINGS

    @nn.compact
    def __call__(self, batch: Batch, train: bool, effect: Effect) -> Encoded:
        precision = self.settings.precision
        classify = Dense(self.classes, precision, "kaiming", name="object_logits")
        encode = Dense(self.settings.hidden_dim, precision, "kaiming", name="output")
        table = embedding_table(self, "edge")
        position = Position(precision, name="position")(batch, train)
        nodes = [batch.roi_features, embedded_labels(self, batch), position]
        parts = [batch.roi_features, position]
        # As in the reference, labels are predicted even where they are given, background included.
        logits = classify(*nodes)
        labels = logits.argmax(axis=1)
        factual = ObjectContext(nn.relu(encode(*parts, table[labels])), labels, logits)

        average_nodes = baseline(self, "object_input", nodes, batch, train, effect)
        average_parts = baseline(self, "edge_input", parts, batch, train, effect)
        if average_nodes is None or average_parts is None:
            return Encoded(factual)
        logits = jnp.broadcast_to(classify(*average_nodes), logits.shape)
        context = nn.relu(encode(*average_parts, matmul(nn.softmax(logits), table, precision)))
        return Encoded(factual, ObjectContext(context, labels, logits))
