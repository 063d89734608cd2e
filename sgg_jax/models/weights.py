"""Declares the weights of our own layers.

Their initializers run in NumPy, so a run starts the same on every device, with no compilation.
"""

from collections.abc import Callable
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from sgg_jax.models.interface import INTERNALS

Initializer = Callable[[np.random.Generator, tuple[int, ...]], ArrayLike]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Declared:
    """What `weight` knows about a weight."""

    initializer: Initializer
    decays: bool = True  # whether weight decay applies
    counted: bool = False  # whether it starts from the training split's statistics
    precision: str = "float32"  # what it is rounded to wherever it is read
    rate: float = 1.0  # its learning rate, as a share of the optimiser's

    def draw(self, seed: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
        values = self.initializer(np.random.default_rng(np.asarray(seed).tolist()), shape)
        return np.asarray(values, np.float32).reshape(shape)


def weight(
    module: nn.Module,
    name: str,
    shape: tuple[int, ...],
    initializer: Initializer,
    collection: str = "params",
    **traits: bool | str | float,
) -> Array:
    """Returns a float32 variable, like `module.param`. `traits` are the fields of `Declared`."""

    def first_value() -> Array:
        declared = Declared(initializer, **traits)  # type: ignore[arg-type]
        if module.is_mutable_collection(INTERNALS):
            module.put_variable(INTERNALS, name, declared)
        return jax.pure_callback(
            lambda seed: declared.draw(seed, shape),
            jax.ShapeDtypeStruct(shape, jnp.float32),
            jax.random.key_data(module.make_rng("params")),
            vmap_method="sequential",
        )

    return jnp.asarray(module.variable(collection, name, first_value).value)


def bias_weight(module: nn.Module, shape: tuple[int, ...], initializer: Initializer) -> Array:
    """Returns the module's "bias". As in the reference, biases do not decay."""
    return weight(module, "bias", shape, initializer, decays=False)


def constant(value: float) -> Initializer:
    return lambda _, shape: np.full(shape, value)


def uniform(bound: float) -> Initializer:
    return lambda random, shape: bound * (2 * random.random(shape, np.float32) - 1)


def normal(deviation: float) -> Initializer:
    return lambda random, shape: deviation * random.standard_normal(shape, np.float32)


def orthogonal_gates(width: int, inputs: int) -> Initializer:
    """One orthogonal block for each gate of `width` outputs and each `inputs` rows.

    A kernel with fewer rows is one part of a layer's input, and is scaled to its share.
    """

    def initializer(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        rows = min(shape[0], inputs)
        blocks = shape[0] // rows, shape[1] // width
        tall = random.normal(size=(*blocks, max(rows, width), min(rows, width)))
        # The Q of its QR decomposition, by a few large products.
        q = tall @ np.linalg.inv(np.linalg.cholesky(tall.mT @ tall, upper=True))
        q *= (max(rows, width) / max(inputs, width)) ** 0.5
        return q.transpose((0, 2, 1, 3) if rows >= width else (0, 3, 1, 2)).reshape(shape)

    return initializer


def forget_bias(width: int, sources: int) -> Initializer:
    """One for the forget gates, which follow the input gate, and zero for the others."""
    return lambda _, shape: np.isin(np.arange(shape[0]) // width, range(1, 1 + sources))


def embeddings(vectors: Callable[[], Float[np.ndarray, "names width"] | None]) -> Initializer:
    """Draws from N(0, 1), and puts any word vectors in the last rows, cut to the table's width."""

    def initializer(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        table = random.standard_normal(shape, np.float32)
        if (known := vectors()) is not None:
            known = known[:, : shape[1]]
            np.copyto(table[-len(known) :], known, where=~np.isnan(known))
        return table

    return initializer
