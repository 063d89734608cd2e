"""The Transformer encoder of Tang's 2020 benchmark."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgg_jax.config.schema import Effect, ModelSettings
from sgg_jax.data.batch import Batch
from sgg_jax.models.encoders.inputs import EMBEDDING_SETTINGS, Parts, baseline, embedded_labels
from sgg_jax.models.encoders.two_stage import Context, Labelled, ProductHead, TwoStageEncoder
from sgg_jax.models.geometry import box_geometry
from sgg_jax.models.interface import Encoded
from sgg_jax.models.labelling import best_label, final_labels
from sgg_jax.models.layers import GEOMETRY, Dense, LayerNorm, dropout_mask
from sgg_jax.models.rows import object_keys, same_image
from sgg_jax.models.weights import normal, uniform
from sgg_jax.ops.matmul import product

_DROPOUT = 0.1


class _Dropping(nn.Module):
    """Dropout whose masks depend on the scene and the object, and not on the packing."""

    settings: ModelSettings
    batch: Batch
    train: bool

    def rate(self) -> float:
        rate = _DROPOUT if self.settings.dropout is None else self.settings.dropout
        return rate if self.train else 0.0

    def drop(self, x: Float[Array, "objects width"]) -> Float[Array, "objects width"]:
        if not self.rate():
            return x
        keys = object_keys(self.make_rng("dropout"), self.batch)
        return x * dropout_mask(keys, x.shape[1], self.rate())

    def drop_links(self, weights: Float[Array, "heads objects objects"]) -> Array:
        """Hashes the two objects' random bits, as a draw for every link would cost far more."""
        if not self.rate():
            return weights
        keys = object_keys(self.make_rng("dropout"), self.batch)
        bits = jax.vmap(lambda key: jax.random.bits(key, (2, len(weights))), out_axes=-1)(keys)
        mixed = bits[0, :, :, None] ^ bits[1, :, None, :]
        for multiplier in (0x85EBCA6B, 0xC2B2AE35):  # MurmurHash3's
            mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(multiplier)
        return weights * (mixed >= jnp.uint32(int(self.rate() * 2**32))) / (1 - self.rate())


class _Position(_Dropping):
    @nn.compact
    def __call__(self) -> Float[Array, "objects 128"]:
        x = self.drop(nn.relu(Dense(32, "float32", name=GEOMETRY)(box_geometry(self.batch))))
        return self.drop(nn.relu(Dense(128, self.settings.precision, name="output")(x)))


class _Layer(_Dropping):
    """Self-attention within each image, then a feed-forward network, each followed by a norm."""

    @nn.compact
    def __call__(self, x: Context) -> Context:
        settings, precision = self.settings, self.settings.precision
        width, heads = settings.hidden_dim, settings.heads
        head_dim = settings.head_width()
        initializers = normal((2 / (width + head_dim)) ** 0.5), uniform(width**-0.5)
        projected = Dense(3 * heads * head_dim, precision, *initializers, name="attention")(x)
        query, key, value = projected.reshape(len(x), 3, heads, head_dim).transpose(1, 2, 0, 3)
        logits = product(query, key, precision, "hid,hjd->hij") * head_dim**-0.5
        weights = self.drop_links(nn.softmax(logits, where=same_image(self.batch)))
        attended = product(weights, value, precision, "hij,hjd->ihd").reshape(len(x), -1)
        attended = Dense(width, precision, "xavier", name="attended")(attended)
        x = LayerNorm(name="attention_norm")(x + self.drop(attended))

        inner = Dense(settings.feedforward_dim or 4 * width, precision, name="expand")(x)
        fed = Dense(width, precision, name="contract")(nn.relu(inner))
        return LayerNorm(name="feedforward_norm")(x + self.drop(fed))


class _Stack(_Dropping):
    layers: int

    @nn.compact
    def __call__(self, versions: Sequence[Parts]) -> Sequence[Context]:
        project = Dense(self.settings.hidden_dim, self.settings.precision, name="input")
        contexts = [project(*parts) for parts in versions]
        for index in range(self.layers):
            layer = _Layer(self.settings, self.batch, self.train, name=f"layer_{index}")
            contexts = [layer(context) for context in contexts]
        return contexts


class TransformerHead(ProductHead):
    classifies_roles = True


class Transformer(TwoStageEncoder):
    own_head = TransformerHead

    @classmethod
    def reads(cls, settings: ModelSettings, given_labels: bool) -> set[str]:
        sizes = {"heads", "head_dim", "feedforward_dim", "object_layers", "edge_layers"}
        return EMBEDDING_SETTINGS | sizes | {"dropout"}

    @nn.compact
    def __call__(self, batch: Batch, train: bool, effect: Effect) -> Encoded:
        settings, shared = self.settings, (self.settings, batch, train)
        position = _Position(*shared, name="position")()
        nodes = [batch.roi_features, embedded_labels(self, batch), position]
        [context] = _Stack(*shared, settings.object_layers, name="object_stack")([nodes])
        labelled: Labelled = None, batch.labels, None
        if not self.given_labels:
            classify = Dense(self.classes, settings.precision, name="object_logits")
            logits, average = (
                classify(context),
                baseline(self, "object_input", [context], batch, train, effect),
            )
            labelled = (
                logits,
                best_label(logits) if train else final_labels(logits, batch),
                None if average is None else jnp.broadcast_to(classify(*average), logits.shape),
            )
        edge_stack = _Stack(*shared, settings.edge_layers, name="edge_stack")
        return self.second_stage(edge_stack, context, labelled, batch, train, effect)
