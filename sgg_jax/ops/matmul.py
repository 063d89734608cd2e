"""The matrix product that every layer uses: operands in the chosen precision, sums in float32."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Float

from sgg_jax.ops.linear_maps import linear_map


def matmul(
    x: Float[Array, "*rows inputs"], kernel: Float[Array, "inputs outputs"], precision: str
) -> Float[Array, "*rows outputs"]:
    if x.ndim > 2:
        return matmul(x.reshape(-1, x.shape[-1]), kernel, precision).reshape(*x.shape[:-1], -1)
    if len(x) == 1:
        # For a single row, XLA on a CPU would convert the whole kernel to float32.
        return matmul(jnp.pad(x, ((0, 1), (0, 0))), kernel, precision)[:1]
    return _matmul(x.astype(jnp.float32), kernel, precision)


def input_gradient(
    gradient: Float[Array, "rows outputs"], kernel: Float[Array, "inputs outputs"], precision: str
) -> Float[Array, "rows inputs"]:
    """gradient · kernelᵀ."""
    return product(gradient, kernel, precision, "ro,io->ri")


def kernel_gradient(
    x: Float[Array, "rows inputs"], gradient: Float[Array, "rows outputs"], precision: str
) -> Float[Array, "inputs outputs"]:
    """xᵀ · gradient."""
    # Given a transposed view, XLA's CPU product falls back to slow float32, so it gets a copy.
    copied = partial(with_layout_constraint, layouts=Layout((0, 1)))
    columns = jax.lax.platform_dependent(x.astype(precision).T, cpu=copied, default=lambda x: x)
    return product(columns, gradient, precision)


def exactness(precision: str) -> jax.lax.Precision | None:
    """Without HIGHEST, a GPU would round float32 operands to TF32."""
    return jax.lax.Precision.HIGHEST if precision == "float32" else None


def product(a: Array, b: Array, precision: str, axes: str = "ri,io->ro") -> Array:
    operands = a.astype(precision), b.astype(precision)
    return jnp.einsum(
        axes, *operands, precision=exactness(precision), preferred_element_type="float32"
    )


# The automatic gradient would multiply by the float32 cotangent, at float32's speed.
@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _matmul(x: Array, kernel: Array, precision: str) -> Array:
    return product(x, kernel, precision)


_Pair = tuple[Array, Array]


@_matmul.defjvp
def _matmul_jvp(precision: str, primals: _Pair, tangents: _Pair) -> _Pair:
    def forward(operands: _Pair, d_x: Array, d_kernel: Array) -> Array:
        return product(d_x, operands[1], precision) + product(operands[0], d_kernel, precision)

    def backward(operands: _Pair, gradient: Array) -> _Pair:
        x, kernel = operands
        return input_gradient(gradient, kernel, precision), kernel_gradient(x, gradient, precision)

    x, kernel = (array.astype(precision) for array in primals)
    result, inputs = product(x, kernel, precision), [d.astype(jnp.float32) for d in tangents]
    return result, linear_map(forward, backward, (x, kernel), inputs, result)
