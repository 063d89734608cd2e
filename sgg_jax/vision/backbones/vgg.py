"""VGG16 up to conv5_3, as neural-motifs uses it."""

import flax.linen as nn
import jax.numpy as jnp

from sgg_jax.vision.interface import Images, Maps
from sgg_jax.vision.layers import (
    IMAGENET_DEVIATION,
    IMAGENET_MEAN,
    Conv,
    channels_first,
    channels_last,
    normalised,
)
from sgg_jax.vision.resizing import PaddedSquare

DEPTHS, STRIDE = (2, 2, 3, 3, 3), 16


class Vgg(nn.Module):
    widths: tuple[int, ...] = (64, 128, 256, 512, 512)

    resizing = PaddedSquare(592)

    @nn.compact
    def __call__(self, images: Images) -> Maps:
        x = channels_first(normalised(images, IMAGENET_MEAN, IMAGENET_DEVIATION))
        for stage, (width, depth) in enumerate(zip(self.widths, DEPTHS, strict=True), 1):
            if stage > 1:
                x = jnp.maximum(x[:, ::2], x[:, 1::2])
                x = jnp.maximum(x[:, :, ::2], x[:, :, 1::2])
            for layer in range(1, depth + 1):
                x = nn.relu(Conv(width, 3, name=f"conv{stage}_{layer}")(x))
        return {STRIDE: channels_last(x)}
