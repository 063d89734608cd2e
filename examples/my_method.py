"""A method in one file: an encoder, a learned fusion, a loss and a sampler.

    sgg train --config my_method.py:demo
    sgg compare dist:demo my_method.py:demo

docs/own-method.md explains each part.
"""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

import sgg_jax
from sgg_jax import parts


class Pooled(nn.Module):
    """Lets each object see the mean of its image's objects."""

    data: parts.DataInfo
    hidden_dim: int = 256
    depth: int = 2

    @nn.compact
    def __call__(self, batch, train):
        classes = parts.class_probabilities(self.data, batch)
        x = jnp.hstack([batch.roi_features, parts.box_geometry(batch), classes])
        for _ in range(self.depth):
            x = nn.Dense(self.hidden_dim)(jnp.hstack([x, parts.image_means(x, batch)]))
            x = nn.BatchNorm(not train, momentum=0.9)(x, mask=batch.object_mask[:, None])
            x = nn.Dropout(0.1, deterministic=not train)(nn.relu(x))
        return x


class WeightedSum(nn.Module):
    """Learns how far to trust each branch, for each predicate."""

    @nn.compact
    def __call__(self, context, visual, prior):
        weights = self.param("weights", nn.initializers.ones, (3, context.shape[1]))
        return weights[0] * context + weights[1] * visual + weights[2] * prior


def focal(logits, targets, gamma=2.0):
    """Gives less weight to the pairs that are already classified well."""
    log_p = nn.log_softmax(logits)
    doubt = jnp.maximum(1 - jnp.exp(log_p), 1e-6)  # at 0, the gradient could be infinite
    return -(targets * doubt**gamma * log_p).sum(axis=1)


def oversample(scenes, random, threshold=0.05):
    """Repeats a scene if its rarest predicate has less than `threshold` of all relations."""
    predicates = [scene.relations[:, 1] for scene in scenes]
    counts = np.bincount(np.concatenate(predicates))
    rarest = np.array([counts[row].min() for row in predicates]) / counts.sum()
    repeats = np.sqrt(threshold / rarest).clip(min=1)
    return np.repeat(np.arange(len(scenes)), (repeats + random.random(len(scenes))).astype(int))


def get_config(preset=None):
    config = sgg_jax.load_config("dist", preset)
    config.model.encoder = Pooled
    config.model.fusion = WeightedSum
    config.loss.name = focal
    config.loss.gamma = 1.0
    config.sampling.name = oversample
    return config
