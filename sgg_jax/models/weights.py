"""Declares a model's weights, each with the initializer that gives its first value.

Initializers run in NumPy, so a seed gives the same start on every device, with no compilation.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sgg_jax.data.statistics import Statistics

INITIALIZERS = "rules"  # the collection that holds the initializers while a model is first traced
WordVectors = Float[np.ndarray, "names embed_dim"]  # NaN where a name has none


class Sources(NamedTuple):
    """What first values are made from."""

    random: np.random.Generator
    statistics: Statistics
    word_vectors: WordVectors | None


Initializer = Callable[[Sources, tuple[int, ...]], np.ndarray]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Recorded:
    initializer: Initializer


@dataclass(frozen=True)
class FromCounts:
    """An initializer that reads the training split's statistics."""

    initializer: Initializer

    def __call__(self, sources: Sources, shape: tuple[int, ...]) -> np.ndarray:
        return self.initializer(sources, shape)


def weight(
    module: nn.Module,
    name: str,
    shape: tuple[int, ...],
    initializer: Initializer,
    collection: str = "params",
) -> Array:
    if module.is_initializing() and not module.has_variable(INITIALIZERS, name):
        module.put_variable(INITIALIZERS, name, Recorded(initializer))
    return jnp.asarray(module.variable(collection, name, jnp.zeros, shape).value)


def constant(value: float) -> Initializer:
    return lambda _, shape: np.full(shape, value)


def uniform(bound: float) -> Initializer:
    return lambda sources, shape: bound * (2 * sources.random.random(shape, np.float32) - 1)


def normal(deviation: float) -> Initializer:
    return lambda sources, shape: deviation * sources.random.standard_normal(shape, np.float32)


def orthogonal_gates(width: int, inputs: int) -> Initializer:
    """One orthogonal block for each gate of `width` outputs and each `inputs` rows.

    A kernel with fewer rows is one part of a layer's input, and is scaled to its share.
    """

    def initializer(sources: Sources, shape: tuple[int, ...]) -> np.ndarray:
        rows = min(shape[0], inputs)
        blocks = shape[0] // rows, shape[1] // width
        tall = sources.random.normal(size=(*blocks, max(rows, width), min(rows, width)))
        # The Q of its QR decomposition, by a few large products.
        q = tall @ np.linalg.inv(np.linalg.cholesky(tall.mT @ tall, upper=True))
        q *= (max(rows, width) / max(inputs, width)) ** 0.5
        return q.transpose((0, 2, 1, 3) if rows >= width else (0, 3, 1, 2)).reshape(shape)

    return initializer


def forget_bias(width: int, sources: int) -> Initializer:
    """One for the forget gates, which follow the input gate, and zero for the others."""
    return lambda _, shape: np.isin(np.arange(shape[0]) // width, range(1, 1 + sources))


def label_embeddings(sources: Sources, shape: tuple[int, ...]) -> np.ndarray:
    """Word vectors where there are any. Class names are the last rows of a table."""
    table, vectors = normal(1.0)(sources, shape), sources.word_vectors
    if vectors is not None:
        np.copyto(table[-len(vectors) :], vectors, where=~np.isnan(vectors))
    return table
