"""VTransE (Zhang et al., 2017), in Tang's 2020 form, which exists under the causal head only."""

import flax.linen as nn
import jax.numpy as jnp

from sgg_jax.config.schema import Effect
from sgg_jax.data.batch import Batch
from sgg_jax.models.encoders.inputs import EmbeddingEncoder, Position, baseline
from sgg_jax.models.interface import Encoded
from sgg_jax.models.layers import Dense
from sgg_jax.ops.matmul import matmul


class VTransE(EmbeddingEncoder):
    """Encodes each object alone. A pair is the subject's vector less the object's."""

    @nn.compact
    def __call__(self, batch: Batch, train: bool, effect: Effect | None) -> Encoded:
        precision = self.precision
        classify = Dense(self.data.classes, precision, "kaiming", name="object_logits")
        encode = Dense(self.hidden_dim, precision, "kaiming", name="output")
        table = self.embedding_table("edge")
        position = Position(precision, name="position")(batch, train)
        nodes = [batch.roi_features, self.embedded_labels(batch), position]
        parts = [batch.roi_features, position]
        # As in the reference, labels are predicted even where they are given, background included.
        logits = classify(*nodes)
        labels = logits.argmax(axis=1)
        factual = Encoded(nn.relu(encode(*parts, table[labels])), labels, logits, subtracts=True)

        average_nodes = baseline("object_input", nodes, batch, train, effect)
        average_parts = baseline("edge_input", parts, batch, train, effect)
        if average_nodes is None or average_parts is None:
            return factual
        logits = jnp.broadcast_to(classify(*average_nodes), logits.shape)
        context = nn.relu(encode(*average_parts, matmul(nn.softmax(logits), table, precision)))
        return factual._replace(counterfactual=Encoded(context, labels, logits))
