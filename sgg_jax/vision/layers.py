"""The layers of backbones and detectors. A kernel's dtype sets the precision of its products.

Inside a convolutional network, arrays have their channels first and the images last. On a CPU,
convolutions are written as matrix products: XLA's CPU convolutions ignore bfloat16, and its grouped
ones are eight times slower.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from jaxtyping import Array, Bool, Float, Int

from sgg_jax.ops.matmul import exactness, product

Planes = Float[Array, "channels rows columns images"]
Inside = Bool[Array, "rows columns images"]
Kernel = Float[Array, "outputs inputs_per_group size size"]
Params = dict[str, Any]
IMAGENET_MEAN, IMAGENET_DEVIATION = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_KERNEL = nn.initializers.lecun_normal(in_axis=1, out_axis=0)


def rounded(params: Params, precision: str) -> Params:
    """Returns the parameters of these layers for inference, with kernels in that precision."""

    def cast(path: tuple[Any, ...], leaf: Any) -> Any:
        return leaf.astype(precision, copy=False) if path[-1] == "kernel" else leaf

    return dict(traverse_util.path_aware_map(cast, params))


def channels_first(maps: Float[Array, "images rows columns channels"]) -> Planes:
    return maps.swapaxes(0, 3)


channels_last = channels_first


def normalised(images: Array, mean: tuple[float, ...], deviation: tuple[float, ...]) -> Array:
    return (images - jnp.array(mean, jnp.float32)) / jnp.array(deviation, jnp.float32)


def inside(extent: Int[Array, "images 2"], rows: int, columns: int) -> Inside:
    """Returns a mask of each image's first `extent` columns and rows."""
    down, across = jnp.arange(rows)[:, None, None], jnp.arange(columns)[:, None]
    return (down < extent[:, 1]) & (across < extent[:, 0])


class Conv(nn.Module):
    """A convolution, padded by half its kernel size."""

    features: int
    size: int
    stride: int = 1
    groups: int = 1

    @nn.compact
    def __call__(self, x: Planes) -> Planes:
        shape = self.features, len(x) // self.groups, self.size, self.size
        kernel = self.param("kernel", _KERNEL, shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        forms = {"cpu": _by_products, "default": _native}
        strided = {name: partial(form, stride=self.stride) for name, form in forms.items()}
        return jax.lax.platform_dependent(x, kernel, **strided) + bias[:, None, None, None]


class Linear(nn.Module):
    features: int

    @nn.compact
    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows features"]:
        kernel = self.param("kernel", _KERNEL, (self.features, x.shape[-1]))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        y = product(x.reshape(-1, x.shape[-1]), kernel, kernel.dtype.name, "ri,oi->ro") + bias
        return y.reshape(*x.shape[:-1], self.features)


def repeated(
    parent: nn.Module, name: str, block: nn.Module, count: int, x: Array, *inputs: Any
) -> Array:
    """Applies `count` blocks of one shape in turn. Their weights are stacked, under `name`."""

    def stack(key: Array) -> Params:
        keys = jax.random.split(key, count)
        return jax.vmap(lambda key: block.init(key, x, *inputs)["params"])(keys)

    def step(x: Array, params: Params) -> tuple[Any, None]:
        return block.apply({"params": params}, x, *inputs), None

    stacked = parent.param(name, stack)
    return looped_on_cpu(lambda x, unroll: jax.lax.scan(step, x, stacked, unroll=unroll)[0], x)


def max_pool(x: Float[Array, "_ rows columns _"]) -> Array:
    """Applies 3 × 3 max pooling with stride 2."""
    rows = taps(x, axis=1, size=3, stride=2, fill=-jnp.inf)
    columns = taps(jnp.maximum(jnp.maximum(*rows[:2]), rows[2]), 2, 3, 2, -jnp.inf)
    return jnp.maximum(jnp.maximum(*columns[:2]), columns[2])


def looped_on_cpu(loop: Callable[..., Array], start: Array) -> Array:
    """Runs `loop(start, unroll=...)`. On a CPU, a real loop compiles sooner, and keeps XLA from
    fusing its work into slow scalar code. A GPU unrolls it, to avoid waiting for the host."""
    rolled, unrolled = (partial(loop, unroll=unroll) for unroll in (False, True))
    return jax.lax.platform_dependent(start, cpu=rolled, default=unrolled)


def taps(x: Array, axis: int, size: int, stride: int = 1, fill: float = 0) -> list[Array]:
    """Returns, for each kernel position along `axis`, the slice of `x` that it reads."""
    margins = [(size // 2,) * 2 if index == axis else (0, 0) for index in range(x.ndim)]
    padded = jnp.pad(x, margins, constant_values=fill)
    return [
        jax.lax.slice_in_dim(padded, start, start + x.shape[axis], stride, axis)
        for start in range(size)
    ]


def _native(x: Planes, kernel: Kernel, stride: int) -> Planes:
    y = jax.lax.conv_general_dilated(
        x.astype(kernel.dtype),
        kernel,
        (stride, stride),
        [(kernel.shape[2] // 2,) * 2] * 2,
        dimension_numbers=("CHWN", "OIHW", "CHWN"),
        feature_group_count=len(x) // kernel.shape[1],
        precision=exactness(kernel.dtype.name),
    )
    return y.astype(jnp.float32)


def _by_products(x: Planes, kernel: Kernel, stride: int) -> Planes:
    outputs, inputs, size, _ = kernel.shape
    groups = len(x) // inputs
    kernel = kernel.reshape(groups, -1, inputs, size, size)
    pieces = taps(x.reshape(groups, inputs, *x.shape[1:]), 2, size, stride)

    def multiplied(matrices: Array, pieces: list[Array]) -> Array:
        columns = jnp.concatenate(pieces, axis=1).reshape(groups, len(pieces) * inputs, -1)
        operands = matrices.reshape(groups, -1, columns.shape[1]), columns
        return product(*operands, kernel.dtype.name, "goi,gip->gop")

    if stride > 1 or size == 1:
        pieces = [tap for row in pieces for tap in taps(row, 3, size, stride)]
        y = multiplied(kernel.transpose(0, 1, 3, 4, 2), pieces)
        return y.reshape(outputs, *pieces[0].shape[2:])
    # The kernel's rows are stacked before the product and its columns are added up after it,
    # which moves a third as many bytes as stacking both.
    y = multiplied(kernel.transpose(0, 4, 1, 3, 2), pieces).reshape(groups, size, -1, *x.shape[1:])
    shifted = [taps(y[:, column], 3, size)[column] for column in range(size)]
    return sum(shifted[1:], shifted[0]).reshape(outputs, *x.shape[1:])
