"""Layers for packed batches. They start from the same distributions as the reference's."""

from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key

from sgg_jax._internal import devices
from sgg_jax.models.weights import Initializer, constant, normal, uniform, weight
from sgg_jax.ops.matmul import matmul

AVERAGES = "averages"
# The name of each layer that reads coordinates. These work in float32 whatever the model's
# precision, because bfloat16 would round a coordinate to one part in 256.
GEOMETRY = "geometry"


class Dense(nn.Module):
    """An affine layer on the concatenation of its inputs, with one kernel for each.

    Nothing is concatenated, so no gradient is computed for frozen features, an input of one row
    is projected once, and `rows` can gather per-object inputs into pairs after projection.
    """

    features: int
    precision: str
    # PyTorch's default, "xavier", "kaiming", "large" for a deviation of 10/√inputs, or any rule.
    initializer: str | Initializer = "uniform"
    bias: str | Initializer | None = "usual"  # random under PyTorch's default, and otherwise zero

    @nn.compact
    def __call__(
        self,
        *inputs: Float[Array, "*#rows _"],
        rows: Sequence[Int[Array, " pairs"]] | None = None,
    ) -> Float[Array, "*rows features"]:
        fan_in = sum(x.shape[-1] for x in inputs)
        named = {
            "uniform": uniform(fan_in**-0.5),
            "kaiming": uniform((3 / fan_in) ** 0.5),
            "xavier": normal((2 / (fan_in + self.features)) ** 0.5),
            "large": normal(10 * fan_in**-0.5),
        }
        initializer = (
            named[self.initializer] if isinstance(self.initializer, str) else self.initializer
        )
        terms = []
        for index, x in enumerate(inputs):
            name = f"kernel_{index}" if len(inputs) > 1 else "kernel"
            kernel = weight(self, name, (x.shape[-1], self.features), initializer)
            terms.append(matmul(x, kernel, self.precision))
        if self.bias is not None:
            usual = initializer if self.initializer == "uniform" else constant(0)
            bias_initializer = usual if isinstance(self.bias, str) else self.bias
            terms[0] += weight(self, "bias", (self.features,), bias_initializer)
        if rows is not None:
            terms = [term[index] for term, index in zip(terms, rows, strict=True)]
        return sum(terms[1:], terms[0])

    def rounded_kernel(self) -> Float[Array, "inputs features"]:
        """The kernel of a layer of one input that has been called, as its products read it."""
        return self.get_variable("params", "kernel").astype(self.precision).astype(jnp.float32)

    def frozen(self, like: Float[Array, "rows inputs"]) -> Callable[[Array], Array]:
        """The layer as a function with no gradient, for use inside a loop."""
        self(like)
        params = jax.lax.stop_gradient(self.variables["params"])
        kernel = params["kernel"].astype(self.precision)
        return lambda x: matmul(x, kernel, self.precision) + params["bias"]


def dropout_mask(keys: Key[Array, " rows"], width: int, rate: float) -> Float[Array, "rows width"]:
    return jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, (width,)))(keys) / (1 - rate)


class RunningAverage(nn.Module):
    """An exponential average over training steps of the mean row, shared by all devices.

    It is corrected for its start at zero: after one step it equals that step's mean.
    """

    widths: Sequence[int]
    rate: float = 0.0005

    def setup(self) -> None:
        self.mean = self.variable(AVERAGES, "mean", jnp.zeros, sum(self.widths))
        self.weight = self.variable(AVERAGES, "weight", jnp.zeros, ())

    def update(self, parts: Sequence[Float[Array, "rows _"]], mask: Bool[Array, " rows"]) -> None:
        means = jnp.concatenate([devices.mean(part, mask) for part in parts])
        rate = self.rate * (devices.total_rows(mask) > 0)
        self.weight.value += rate * (1 - self.weight.value)
        step = rate / jnp.maximum(self.weight.value, self.rate)
        self.mean.value += step * (jax.lax.stop_gradient(means) - self.mean.value)

    def row(self, baseline: str = "average") -> list[Float[Array, "1 _"]]:
        """Each part's average, or its zeros for the baseline "zeros"."""
        mean = self.mean.value if baseline == "average" else jnp.zeros_like(self.mean.value)
        return jnp.split(mean[None], np.cumsum(self.widths)[:-1].tolist(), axis=1)


class BatchNorm(nn.Module):
    """Batch normalisation over the unmasked rows of all devices."""

    @nn.compact
    def __call__(
        self, x: Float[Array, "rows width"], mask: Bool[Array, " rows"], train: bool
    ) -> Float[Array, "rows width"]:
        width = x.shape[-1]
        # The reference's rate of 0.001 would lag behind the weights for the whole of a short run.
        moments = RunningAverage((width, width), rate=0.01, name="moments")
        if train:
            mean = devices.mean(x, mask)
            squares, count = (x - mean) ** 2, devices.total_rows(mask)
            variance = devices.mean(squares, mask)
            moments.update([x, squares * count / jnp.maximum(count - 1, 1)], mask)
        else:
            mean, variance = moments.row()
        return _normalised(self, x, mean, variance)


class LayerNorm(nn.Module):
    @nn.compact
    def __call__(self, x: Float[Array, "rows width"]) -> Float[Array, "rows width"]:
        return _normalised(self, x, x.mean(axis=1, keepdims=True), x.var(axis=1, keepdims=True))


def _normalised(module: nn.Module, x: Array, mean: Array, variance: Array) -> Array:
    scale = weight(module, "scale", x.shape[-1:], constant(1))
    bias = weight(module, "bias", x.shape[-1:], constant(0))
    return (x - mean) * jax.lax.rsqrt(variance + 1e-5) * scale + bias


def with_rounded_kernels(variables: Any, precision: str) -> Any:
    """Rounds once the kernels that every forward pass would round. No output changes."""

    def rounded(path: tuple[Any, ...], leaf: Array) -> Array:
        layer, name = path[-2].key, path[-1].key
        is_kernel = name.startswith(("kernel", "recurrent")) and layer != GEOMETRY
        return leaf.astype(precision) if is_kernel else leaf

    return jax.tree.map_with_path(rounded, variables)
