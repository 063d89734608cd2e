"""What encoders read about an object besides its RoI feature, and their counterfactual inputs."""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgg_jax.config.schema import Effect
from sgg_jax.data.batch import Batch
from sgg_jax.models.geometry import box_geometry
from sgg_jax.models.interface import Part
from sgg_jax.models.layers import GEOMETRY, BatchNorm, Dense, RunningAverage
from sgg_jax.models.weights import label_embeddings, weight
from sgg_jax.ops.matmul import matmul

Parts = Sequence[Float[Array, "#objects _"]]  # the pieces of a concatenated input
EMBEDDING_SETTINGS = {"embed_dim", "word_vectors"}


def embedding_table(part: Part, name: str, extra_rows: int = 0) -> Float[Array, "rows embed_dim"]:
    shape = part.classes + extra_rows, part.settings.embed_width()
    return weight(part, f"{name}_embedding", shape, label_embeddings)


def class_probabilities(part: Part, batch: Batch) -> Float[Array, "objects classes"]:
    """What is known of each object's class before the encoder runs."""
    if part.given_labels:
        return nn.one_hot(batch.labels, part.classes)
    return nn.softmax(batch.detector_logits.astype(jnp.float32))


def embedded_labels(part: Part, batch: Batch) -> Float[Array, "objects embed_dim"]:
    table = embedding_table(part, "object")
    if part.given_labels:
        return table[batch.labels]
    return matmul(class_probabilities(part, batch), table, part.settings.precision)


def appearance(part: Part, batch: Batch) -> Parts:
    """For the encoders that see no labels as published."""
    labels = [embedded_labels(part, batch)] if part.settings.label_embeddings else []
    return [batch.roi_features, *labels]


def appearance_settings(label_embeddings: bool | None) -> set[str]:
    return {"label_embeddings"} | (set() if label_embeddings is False else EMBEDDING_SETTINGS)


def baseline(
    encoder: Part, name: str, parts: Parts, batch: Batch, train: bool, effect: Effect
) -> Parts | None:
    """Keeps the parts' average in training. Under an effect, gives the row that replaces them."""
    if encoder.settings.head != "causal":
        return None
    average = RunningAverage([part.shape[1] for part in parts], name=name)
    if train:
        average.update(parts, batch.object_mask)
    row = average.row(effect.baseline)  # read in any case, which creates it
    return None if effect.kind == "none" else row


class Position(nn.Module):
    """Embeds a box's place in its image."""

    precision: str

    @nn.compact
    def __call__(self, batch: Batch, train: bool) -> Float[Array, "objects 128"]:
        x = Dense(32, "float32", name=GEOMETRY)(box_geometry(batch))
        x = BatchNorm(name="norm")(x, batch.object_mask, train)
        return nn.relu(Dense(128, self.precision, name="output")(x))
