"""Declares a model's weights, each with the rule that gives its first value.

The rules run in NumPy, so a seed gives the same start on every device, and with no compilation.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Array, Float

from sgg_jax.data.statistics import Statistics

RULES = "rules"  # the collection that holds each weight's rule while a model is first traced
WordVectors = Float[np.ndarray, "names embed_dim"]  # NaN where a name has none


class Sources(NamedTuple):
    """What first values are made from."""

    random: np.random.Generator
    statistics: Statistics
    word_vectors: WordVectors | None


Rule = Callable[[Sources, tuple[int, ...]], np.ndarray]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Recorded:
    rule: Rule


def weight(
    module: nn.Module, name: str, shape: tuple[int, ...], rule: Rule, collection: str = "params"
) -> Array:
    if module.is_initializing():
        module.put_variable(RULES, name, Recorded(rule))
    return module.variable(collection, name, jax.numpy.zeros, shape).value


def constant(value: float) -> Rule:
    return lambda _, shape: np.full(shape, value)


def uniform(bound: float) -> Rule:
    return lambda sources, shape: bound * (2 * sources.random.random(shape, np.float32) - 1)


def normal(deviation: float) -> Rule:
    return lambda sources, shape: deviation * sources.random.standard_normal(shape, np.float32)


def label_embeddings(sources: Sources, shape: tuple[int, ...]) -> np.ndarray:
    """Word vectors where there are any. Class names are the last rows of a table."""
    table, vectors = normal(1.0)(sources, shape), sources.word_vectors
    if vectors is not None:
        np.copyto(table[-len(vectors) :], vectors, where=~np.isnan(vectors))
    return table
