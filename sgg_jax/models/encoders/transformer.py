"""The Transformer encoder of Tang's 2020 benchmark."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgg_jax.config.schema import Effect, Fraction, Positive
from sgg_jax.data.batch import Batch
from sgg_jax.errors import SggError
from sgg_jax.models.encoders.inputs import Pieces, baseline
from sgg_jax.models.encoders.two_stage import Context, Labelled, ProductHead, TwoStageEncoder
from sgg_jax.models.geometry import box_geometry
from sgg_jax.models.interface import Encoded
from sgg_jax.models.labelling import predicted_labels
from sgg_jax.models.layers import Dense, LayerNorm, dropout
from sgg_jax.models.rows import object_keys, same_image, shared_key
from sgg_jax.models.weights import normal, uniform
from sgg_jax.ops.matmul import product


def head_width(encoder: Any) -> int:
    """Returns the width of one head, for an encoder with `heads`, `head_dim` and `hidden_dim`."""
    if encoder.head_dim is None and encoder.hidden_dim % encoder.heads:
        raise SggError("model.heads must divide model.hidden_dim, unless model.head_dim is set")
    return encoder.head_dim or encoder.hidden_dim // encoder.heads


class _Dropping(nn.Module):
    """Dropout whose masks depend on the scene and the object, and not on the packing."""

    precision: str
    batch: Batch
    rate: float

    def drop(self, x: Float[Array, "objects width"]) -> Float[Array, "objects width"]:
        return dropout(self, x, self.rate, object_keys, self.batch)

    def drop_links(self, weights: Float[Array, "heads objects objects"]) -> Array:
        """Hashes the two objects' random bits, as a draw for every link would cost far more."""
        if not self.rate:
            return weights
        keys = object_keys(shared_key(self), self.batch)
        bits = jax.vmap(lambda key: jax.random.bits(key, (2, len(weights))), out_axes=-1)(keys)
        mixed = bits[0, :, :, None] ^ bits[1, :, None, :]
        for multiplier in (0x85EBCA6B, 0xC2B2AE35):  # MurmurHash3's
            mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(multiplier)
        return weights * (mixed >= jnp.uint32(int(self.rate * 2**32))) / (1 - self.rate)


class _Position(_Dropping):
    @nn.compact
    def __call__(self) -> Float[Array, "objects 128"]:
        x = self.drop(nn.relu(Dense(32, "float32", name="geometry")(box_geometry(self.batch))))
        return self.drop(nn.relu(Dense(128, self.precision, name="output")(x)))


class _Layer(_Dropping):
    """Self-attention within each image, then a feed-forward network, each followed by a norm."""

    heads: int
    head_dim: int
    feedforward_dim: int

    @nn.compact
    def __call__(self, x: Context) -> Context:
        width, heads, head_dim, precision = x.shape[1], self.heads, self.head_dim, self.precision
        initializers = normal((2 / (width + head_dim)) ** 0.5), uniform(width**-0.5)
        projected = Dense(3 * heads * head_dim, precision, *initializers, name="attention")(x)
        query, key, value = projected.reshape(len(x), 3, heads, head_dim).transpose(1, 2, 0, 3)
        logits = product(query, key, precision, "hid,hjd->hij") * head_dim**-0.5
        weights = self.drop_links(nn.softmax(logits, where=same_image(self.batch)))
        attended = product(weights, value, precision, "hij,hjd->ihd").reshape(len(x), -1)
        attended = Dense(width, precision, "xavier", name="attended")(attended)
        x = LayerNorm(name="attention_norm")(x + self.drop(attended))

        inner = Dense(self.feedforward_dim, precision, name="expand")(x)
        fed = Dense(width, precision, name="contract")(nn.relu(inner))
        return LayerNorm(name="feedforward_norm")(x + self.drop(fed))


class _Stack(_Dropping):
    width: int
    sizes: tuple[int, int, int]  # those of `_Layer`
    layers: int

    @nn.compact
    def __call__(self, versions: Sequence[Pieces]) -> Sequence[Context]:
        project = Dense(self.width, self.precision, name="input")
        contexts = [project(*parts) for parts in versions]
        for index in range(self.layers):
            layer = _Layer(
                self.precision, self.batch, self.rate, *self.sizes, name=f"layer_{index}"
            )
            contexts = [layer(context) for context in contexts]
        return contexts


class TransformerHead(ProductHead):
    classifies_roles = True


class Transformer(TwoStageEncoder):
    dropout: Fraction = 0.1
    heads: Positive = 8
    head_dim: Positive | None = None
    feedforward_dim: Positive | None = None
    object_layers: Positive = 4
    edge_layers: Positive = 2

    own_head = TransformerHead

    def __post_init__(self) -> None:
        head_width(self)
        super().__post_init__()

    @property
    def unused_settings(self) -> list[str]:
        return []

    @nn.compact
    def __call__(self, batch: Batch, train: bool, effect: Effect | None) -> Encoded:
        dropping = self.precision, batch, self.dropout * train
        sizes = self.heads, head_width(self), self.feedforward_dim or 4 * self.hidden_dim
        position, shared = (
            _Position(*dropping, name="position")(),
            (*dropping, self.hidden_dim, sizes),
        )
        nodes = [batch.roi_features, self.embedded_labels(batch), position]
        [context] = _Stack(*shared, self.object_layers, name="object_stack")([nodes])
        labelled: Labelled = None, batch.labels, None
        if not self.data.given_labels:
            classify = Dense(self.data.classes, self.precision, name="object_logits")
            logits, average = (
                classify(context),
                baseline("object_input", [context], batch, train, effect),
            )
            labelled = (
                logits,
                predicted_labels(self.data, logits, batch, train),
                None if average is None else jnp.broadcast_to(classify(*average), logits.shape),
            )
        edge_stack = _Stack(*shared, self.edge_layers, name="edge_stack")
        return self.second_stage(edge_stack, context, labelled, batch, train, effect)
