"""Layers for packed batches. They start from the same distributions as the reference's."""

from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key

from sgg_jax._internal import devices
from sgg_jax.data.batch import Batch
from sgg_jax.models.interface import Logits, Part
from sgg_jax.models.rows import shared_key
from sgg_jax.models.weights import Initializer, bias_weight, constant, normal, uniform, weight
from sgg_jax.ops.matmul import matmul

AVERAGES = "averages"  # the collection of state that is already the same on every device


class _Affine(nn.Module):
    @nn.nowrap
    def affine(
        self,
        inputs: Sequence[Array],
        features: int,
        initializer: str | Initializer,
        bias: str | Initializer | None,
        rate: float = 1.0,
    ) -> list[Array]:
        """Returns each input's product with its kernel. The first has the bias added."""
        fan_in, precision = sum(x.shape[-1] for x in inputs), self.precision
        traits: Any = {"precision": precision, "rate": rate}
        named = {
            "uniform": uniform(fan_in**-0.5),
            "kaiming": uniform((3 / fan_in) ** 0.5),
            "xavier": normal((2 / (fan_in + features)) ** 0.5),
            "large": normal(10 * fan_in**-0.5),
        }
        draw, terms = named[initializer] if isinstance(initializer, str) else initializer, []
        for index, x in enumerate(inputs):
            name = f"kernel_{index}" if len(inputs) > 1 else "kernel"
            kernel = weight(self, name, (x.shape[-1], features), draw, **traits)
            terms.append(matmul(x, kernel, precision))
        if bias is not None:
            usual = draw if initializer == "uniform" else constant(0)
            start = usual if isinstance(bias, str) else bias
            terms[0] += weight(self, "bias", (features,), start, decays=False, rate=rate)
        return terms

    def affine_kernel(self) -> Float[Array, "inputs features"]:
        """Returns the kernel of a layer of one input, rounded as its products read it."""
        return self.get_variable("params", "kernel").astype(self.precision).astype(jnp.float32)


class Dense(_Affine):
    """An affine layer on the concatenation of its inputs, with one kernel for each.

    Nothing is concatenated, so no gradient is computed for frozen features, an input of one row
    is projected once, and `rows` can gather per-object inputs into pairs after projection.
    """

    features: int
    precision: str = "float32"
    # PyTorch's default, "xavier", "kaiming", "large" for a deviation of 10/√inputs, or a function.
    initializer: str | Initializer = "uniform"
    bias: str | Initializer | None = "usual"  # random under PyTorch's default, and otherwise zero
    rate: float = 1.0  # its learning rate, as a share of the optimiser's

    @nn.compact
    def __call__(
        self,
        *inputs: Float[Array, "*#rows _"],
        rows: Sequence[Int[Array, " pairs"]] | None = None,
    ) -> Float[Array, "*rows features"]:
        terms = self.affine(inputs, self.features, self.initializer, self.bias, self.rate)
        if rows is not None:
            terms = [term[index] for term, index in zip(terms, rows, strict=True)]
        return sum(terms[1:], terms[0])

    def frozen(self, like: Float[Array, "rows inputs"]) -> Callable[[Array], Array]:
        """The layer as a function with no gradient, for use inside a loop."""
        self(like)
        params = jax.lax.stop_gradient(self.variables["params"])
        kernel = params["kernel"].astype(self.precision)
        return lambda x: matmul(x, kernel, self.precision) + params["bias"]


class Linear(Part, _Affine):
    """The default classifier. The pair head says how it starts."""

    @nn.compact
    def __call__(
        self, features: Float[Array, "pairs width"], initializer: str, has_bias: bool
    ) -> Logits:
        bias = "usual" if has_bias else None
        return self.affine([features], self.data.predicates, initializer, bias)[0]


def dropout_mask(keys: Key[Array, " rows"], width: int, rate: float) -> Float[Array, "rows width"]:
    return jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, (width,)))(keys) / (1 - rate)


def dropout(
    module: nn.Module,
    x: Float[Array, "rows width"],
    rate: float,
    keys_of: Callable[[Array, Batch], Key[Array, " rows"]],
    batch: Batch,
) -> Float[Array, "rows width"]:
    """Dropout with the same masks on any number of devices. A rate of 0 turns it off.

    `keys_of` is `object_keys` or `pair_keys`, for the kind of rows that `x` has.
    """
    return x * dropout_mask(keys_of(shared_key(module), batch), x.shape[1], rate) if rate else x


class RunningAverage(nn.Module):
    """An exponential average over training steps of the mean row, shared by all devices.

    It is corrected for its start at zero: after one step it equals that step's mean.
    """

    widths: Sequence[int]
    rate: float = 0.0005

    def setup(self) -> None:
        weight(self, "mean", (sum(self.widths),), constant(0), AVERAGES)
        weight(self, "weight", (), constant(0), AVERAGES)

    def update(self, parts: Sequence[Float[Array, "rows _"]], mask: Bool[Array, " rows"]) -> None:
        mean, seen = (self.variables[AVERAGES][name] for name in ("mean", "weight"))
        if self.is_initializing():
            return
        means = jnp.concatenate([devices.mean(part, mask) for part in parts])
        rate = self.rate * (devices.total_rows(mask) > 0)
        seen = seen + rate * (1 - seen)
        step = rate / jnp.maximum(seen, self.rate)
        self.put_variable(AVERAGES, "weight", seen)
        self.put_variable(AVERAGES, "mean", mean + step * (jax.lax.stop_gradient(means) - mean))

    def row(self, baseline: str = "average") -> list[Float[Array, "1 _"]]:
        """Each part's average, or its zeros for the baseline "zeros"."""
        mean = self.variables[AVERAGES]["mean"]
        mean = mean if baseline == "average" else jnp.zeros_like(mean)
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
    bias = bias_weight(module, x.shape[-1:], constant(0))
    return (x - mean) * jax.lax.rsqrt(variance + 1e-5) * scale + bias
