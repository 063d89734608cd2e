"""Vision Transformers: DINOv2 (Oquab et al., 2024) and OWL-ViT (Minderer et al., 2022)."""

from typing import NamedTuple

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sgg_jax.ops.matmul import product
from sgg_jax.vision.interface import Images, Maps
from sgg_jax.vision.layers import IMAGENET_DEVIATION, IMAGENET_MEAN, Linear, normalised, repeated
from sgg_jax.vision.resizing import Stretched

Tokens = Float[Array, "sequences tokens width"]
_CLIP_MEAN = tuple(255 * x for x in (0.48145466, 0.4578275, 0.40821073))
_CLIP_DEVIATION = tuple(255 * x for x in (0.26862954, 0.26130258, 0.27577711))
_HEAD_WIDTH = 64
_SMALL = nn.initializers.normal(0.02)


class Tower(NamedTuple):
    width: int
    depth: int
    hidden: int  # of the feed-forward layers


def _norm(name: str, is_clip: bool = True) -> nn.Module:
    return nn.LayerNorm(1e-5 if is_clip else 1e-6, use_fast_variance=False, name=name)


class _Block(nn.Module):
    """A Transformer layer with its norms first. CLIP's has another GELU and another ε."""

    hidden: int
    is_clip: bool
    causal: bool = False

    @nn.compact
    def __call__(self, x: Tokens) -> Tokens:
        width, count = x.shape[-1], x.shape[1]
        project, heads = Linear(3 * width, name="qkv"), max(width // _HEAD_WIDTH, 1)
        projected = project(_norm("norm1", self.is_clip)(x))
        precision: str = project.get_variable("params", "kernel").dtype.name
        q, k, v = einops.rearrange(projected, "n t (part h d) -> part (n h) t d", part=3, h=heads)
        scores = product(q * q.shape[-1] ** -0.5, k, precision, "btd,bsd->bts")
        if self.causal:
            scores = jnp.where(jnp.tri(count, dtype=bool), scores, -jnp.inf)
        weights = jnp.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed = product(weights, v, precision, "bts,bsd->btd") / weights.sum(-1, keepdims=True)
        x += Linear(width, name="output")(
            einops.rearrange(mixed, "(n h) t d -> n t (h d)", h=heads)
        )
        y = Linear(self.hidden, name="fc1")(_norm("norm2", self.is_clip)(x))
        y = y * nn.sigmoid(1.702 * y) if self.is_clip else nn.gelu(y, approximate=False)
        return x + Linear(width, name="fc2")(y)


class _Vit(nn.Module):
    tower: Tower
    patch: int
    grid: int  # patches along a side

    @property
    def resizing(self) -> Stretched:
        return Stretched(self.patch * self.grid)

    @nn.nowrap
    def embedded(self, x: Float[Array, "images rows columns 3"]) -> Tokens:
        """Returns the class token and then the patches, each with its position."""
        width = self.tower.width
        x = einops.rearrange(
            x, "n (r p) (c q) rgb -> n (r c) (rgb p q)", p=self.patch, q=self.patch
        )
        first = jnp.broadcast_to(self.param("class_token", _SMALL, (width,)), (len(x), 1, width))
        x = jnp.concatenate([first, Linear(width, name="patches")(x)], axis=1)
        return x + self.param("positions", _SMALL, (1 + self.grid**2, width))

    @nn.nowrap
    def encoded(self, x: Tokens, is_clip: bool) -> Tokens:
        block = _Block(self.tower.hidden, is_clip, parent=None)
        return _norm("norm", is_clip)(repeated(self, "blocks", block, self.tower.depth, x))

    @nn.nowrap
    def as_maps(self, patches: Tokens) -> Maps:
        return {self.patch: einops.rearrange(patches, "n (r c) d -> n r c d", r=self.grid)}


class Dinov2(_Vit):
    """The defaults are DINOv2-small's, on as many patches as OWL-ViT has."""

    tower: Tower = Tower(384, 12, 1536)
    patch: int = 14
    grid: int = 24

    @nn.compact
    def __call__(self, images: Images) -> Maps:
        x = self.embedded(normalised(images, IMAGENET_MEAN, IMAGENET_DEVIATION))
        return self.as_maps(self.encoded(x, is_clip=False)[:, 1:])


class OwlVit(_Vit):
    """Returns the tokens that OWL-ViT's heads read. Each describes one object of the photo."""

    tower: Tower = Tower(768, 12, 3072)
    patch: int = 32
    grid: int = 24

    @nn.compact
    def __call__(self, images: Images) -> Maps:
        x = self.embedded(normalised(images, _CLIP_MEAN, _CLIP_DEVIATION))
        x = self.encoded(_norm("first_norm")(x), is_clip=True)
        return self.as_maps(_norm("merged_norm")(x[:, 1:] * x[:, :1]))


class OwlVitAndDinov2(nn.Module):
    """Both on one grid, with DINOv2's channels after OWL-ViT's."""

    owlvit: OwlVit
    dinov2: Dinov2

    @property
    def resizing(self) -> Stretched:
        return self.owlvit.resizing

    def __call__(self, images: Images) -> Maps:
        shape = len(images), *self.dinov2.resizing.largest(), 3
        [second] = self.dinov2(jax.image.resize(1.0 * images, shape, "cubic")).values()
        return {s: jnp.concatenate([x, second], axis=-1) for s, x in self.owlvit(images).items()}


class TextTower(nn.Module):
    """OWL-ViT's text encoder. The end of a text is the token with the highest number."""

    tower: Tower = Tower(512, 12, 2048)
    features: int = 512
    words: int = 49408

    @nn.compact
    def __call__(self, texts: Int[Array, "texts tokens"]) -> Float[Array, "texts features"]:
        width, depth, hidden = self.tower
        x = jnp.asarray(self.param("words", _SMALL, (self.words, width)))[texts]
        x += self.param("positions", _SMALL, (texts.shape[1], width))
        x = repeated(self, "blocks", _Block(hidden, True, causal=True, parent=None), depth, x)
        ends = x[jnp.arange(len(x)), texts.argmax(axis=1)]
        return Linear(self.features, name="projection")(_norm("norm")(ends))
