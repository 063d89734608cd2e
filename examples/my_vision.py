"""A backbone, a detector and RoI heads in one file.

    sgg extract --dataset DATASET --out STORE --extractor my_vision.py:Patches \\
        --detector my_vision.py:CellDetector
    sgg train --config imp:small --config.data=STORE --config.finetune=heads \\
        --config.model.roi_head=my_vision.py:MeanHeads

docs/own-method.md explains each part.
"""

import flax.linen as nn
import jax.numpy as jnp

from sgg_jax import parts


class Patches(nn.Module):
    """Has random weights. A method `pretrained()` would return trained variables."""

    resizing = parts.Stretched(128)

    @nn.compact
    def __call__(self, images):
        return {16: nn.relu(nn.Conv(24, (16, 16), strides=16)(images / 128 - 1))}


class CellDetector(nn.Module):
    """Offers a square around each cell."""

    classes: int

    @nn.compact
    def __call__(self, maps):
        [cells] = maps[16]
        corners = 16 * jnp.indices(cells.shape[:2])[::-1].reshape(2, -1).T
        scores = nn.softmax(nn.Dense(self.classes)(cells.reshape(len(corners), -1)))
        return jnp.hstack([corners - 8, corners + 24]), scores


class MeanHeads(nn.Module):
    """Describes a box by its mean, and a pair by its two boxes and their places."""

    width: int = 32

    @nn.compact
    def __call__(self, batch, train):
        pooled = parts.roi_align(batch.maps, batch.boxes, batch.object_image)
        objects = nn.relu(nn.Dense(self.width)(pooled.mean(axis=(1, 2))))
        both = objects[batch.subjects], objects[batch.objects], parts.pair_geometry(batch)
        return objects, nn.relu(nn.Dense(self.width)(jnp.hstack(both)))
