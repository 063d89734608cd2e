"""Layers for inference on arrays with their channels first and any batch axis last.

Each takes its widths from its weights. On a CPU, convolutions are written as matrix products:
XLA's CPU convolutions ignore bfloat16, and its grouped ones are eight times slower.
"""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgg_jax.ops.matmul import exactness, product

Maps = Float[Array, "channels height width *batch"]
Kernel = Float[Array, "outputs inputs_per_group size size"]


class Conv(nn.Module):
    """A convolution, padded by half its kernel size. The kernel's dtype sets the precision."""

    stride: int = 1

    def __call__(self, x: Maps) -> Maps:
        kernel, bias = (self.variables["params"][name] for name in ("kernel", "bias"))
        forms = {"cpu": _by_products, "default": _native}
        strided = {name: partial(form, stride=self.stride) for name, form in forms.items()}
        return jax.lax.platform_dependent(x, kernel, **strided) + _per_channel(bias, x)


class Linear(nn.Module):
    def __call__(self, x: Float[Array, "*inputs batch"]) -> Float[Array, "outputs batch"]:
        kernel, bias = (self.variables["params"][name] for name in ("kernel", "bias"))
        columns = x.reshape(-1, x.shape[-1])
        return product(kernel, columns, kernel.dtype.name, "oi,ib->ob") + bias[:, None]


class FrozenNorm(nn.Module):
    def __call__(self, x: Maps) -> Maps:
        scale, bias = (_per_channel(self.variables["params"][k], x) for k in ("scale", "bias"))
        return x * scale + bias


def max_pool(x: Maps) -> Maps:
    """Applies 3 × 3 max pooling with stride 2."""
    rows = _taps(x, axis=1, size=3, stride=2, fill=-jnp.inf)
    columns = _taps(jnp.maximum(jnp.maximum(*rows[:2]), rows[2]), 2, 3, 2, -jnp.inf)
    return jnp.maximum(jnp.maximum(*columns[:2]), columns[2])


def looped_on_cpu(loop: Callable[..., Array], start: Array) -> Array:
    """Runs `loop(start, unroll=...)`. On a CPU, a real loop compiles sooner, and keeps XLA from
    fusing its work into slow scalar code. A GPU unrolls it, to avoid waiting for the host."""
    rolled, unrolled = (partial(loop, unroll=unroll) for unroll in (False, True))
    return jax.lax.platform_dependent(start, cpu=rolled, default=unrolled)


def _per_channel(values: Float[Array, " channels"], like: Maps) -> Array:
    return values.reshape(-1, *[1] * (like.ndim - 1))


def _taps(x: Array, axis: int, size: int, stride: int = 1, fill: float = 0) -> list[Array]:
    """Returns, for each kernel position along `axis`, the slice of `x` that it reads."""
    margins = [(size // 2,) * 2 if index == axis else (0, 0) for index in range(x.ndim)]
    padded = jnp.pad(x, margins, constant_values=fill)
    return [
        jax.lax.slice_in_dim(padded, start, start + x.shape[axis], stride, axis)
        for start in range(size)
    ]


def _native(x: Maps, kernel: Kernel, stride: int) -> Maps:
    y = jax.lax.conv_general_dilated(
        x.astype(kernel.dtype).reshape(*x.shape[:3], -1),
        kernel,
        (stride, stride),
        [(kernel.shape[2] // 2,) * 2] * 2,
        dimension_numbers=("CHWN", "OIHW", "CHWN"),
        feature_group_count=len(x) // kernel.shape[1],
        precision=exactness(kernel.dtype.name),
    )
    return y.astype(jnp.float32).reshape(*y.shape[:3], *x.shape[3:])


def _by_products(x: Maps, kernel: Kernel, stride: int) -> Maps:
    outputs, inputs, size, _ = kernel.shape
    groups = len(x) // inputs
    kernel = kernel.reshape(groups, -1, inputs, size, size)
    taps = _taps(x.reshape(groups, inputs, *x.shape[1:]), 2, size, stride)

    def multiplied(matrices: Array, taps: list[Array]) -> Array:
        columns = jnp.concatenate(taps, axis=1).reshape(groups, len(taps) * inputs, -1)
        operands = matrices.reshape(groups, -1, columns.shape[1]), columns
        return product(*operands, kernel.dtype.name, "goi,gip->gop")

    if stride > 1 or size == 1:
        taps = [tap for row in taps for tap in _taps(row, 3, size, stride)]
        y = multiplied(kernel.transpose(0, 1, 3, 4, 2), taps)
        return y.reshape(outputs, *taps[0].shape[2:])
    # The kernel's rows are stacked before the product and its columns are added up after it,
    # which moves a third as many bytes as stacking both.
    y = multiplied(kernel.transpose(0, 4, 1, 3, 2), taps).reshape(groups, size, -1, *x.shape[1:])
    shifted = [_taps(y[:, column], 3, size)[column] for column in range(size)]
    return sum(shifted[1:], shifted[0]).reshape(outputs, *x.shape[1:])
