"""What encoders read about an object besides its RoI feature, and their counterfactual inputs."""

from collections.abc import Sequence

import flax.linen as nn
from jaxtyping import Array, Float

from sgg_jax.config.schema import Effect, Positive
from sgg_jax.data.batch import Batch
from sgg_jax.models.geometry import box_geometry
from sgg_jax.models.interface import DataInfo, Part
from sgg_jax.models.label_tables import label_table
from sgg_jax.models.layers import BatchNorm, Dense, RunningAverage
from sgg_jax.ops.matmul import matmul

Pieces = Sequence[Float[Array, "#objects _"]]  # of a concatenated input


def class_probabilities(data: DataInfo, batch: Batch) -> Float[Array, "objects classes"]:
    """Returns the given labels as one-hot rows, or else the detector's probabilities."""
    if data.given_labels:
        return nn.one_hot(batch.labels, data.classes)
    return nn.softmax(batch.detector_logits)


class EmbeddingEncoder(Part):
    """A base for encoders with tables of label embeddings, which start from any word vectors."""

    hidden_dim: Positive = 512
    embed_dim: Positive | None = None

    @nn.nowrap
    def embedding_table(self, name: str, extra_rows: int = 0) -> Float[Array, "rows embed_dim"]:
        width = self.embed_dim or min(200, self.hidden_dim)
        return label_table(self, f"{name}_embedding", width, extra_rows=extra_rows)

    @nn.nowrap
    def embedded_labels(self, batch: Batch) -> Float[Array, "objects embed_dim"]:
        table = self.embedding_table("object")
        if self.data.given_labels:
            return table[batch.labels]
        return matmul(class_probabilities(self.data, batch), table, self.precision)


def baseline(
    name: str, parts: Pieces, batch: Batch, train: bool, effect: Effect | None
) -> Pieces | None:
    """Keeps the parts' average in training. Under an effect, returns the row that replaces them.

    `effect` is None for a head that has no effects, which needs no average.
    """
    if effect is None:
        return None
    average = RunningAverage([part.shape[1] for part in parts], name=name)
    if train:
        average.update(parts, batch.object_mask)
    row = average.row(effect.baseline)  # read in any case, which creates it
    return None if effect.kind == "none" else row


class Position(nn.Module):
    """Embeds a box's place in its image."""

    precision: str = "float32"

    @nn.compact
    def __call__(self, batch: Batch, train: bool) -> Float[Array, "objects 128"]:
        x = Dense(32, "float32", name="geometry")(box_geometry(batch))
        x = BatchNorm(name="norm")(x, batch.object_mask, train)
        return nn.relu(Dense(128, self.precision, name="output")(x))
