"""The matrix product that every layer uses: operands in the chosen precision, sums in float32."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def matmul(
    x: Float[Array, "*rows inputs"], kernel: Float[Array, "inputs outputs"], precision: str
) -> Float[Array, "*rows outputs"]:
    rows = _matmul(x.reshape(-1, x.shape[-1]).astype(jnp.float32), kernel, precision)
    return rows.reshape(*x.shape[:-1], kernel.shape[1])


def kernel_gradient(
    x: Float[Array, "rows inputs"], gradient: Float[Array, "rows outputs"], precision: str
) -> Float[Array, "inputs outputs"]:
    """xᵀ · gradient."""
    if x.shape[1] > 8 * gradient.shape[1]:
        return kernel_gradient(gradient, x, precision).T
    # XLA's fast CPU product cannot transpose its left operand, so the barrier keeps the
    # transpose out of it.
    return _product(jax.lax.optimization_barrier(x.astype(precision).T), gradient, precision)


def _product(a: Array, b: Array, precision: str) -> Array:
    # Without HIGHEST, a GPU would round float32 operands to TF32.
    exact = jax.lax.Precision.HIGHEST if precision == "float32" else None
    return jnp.dot(
        a.astype(precision), b.astype(precision), precision=exact, preferred_element_type="float32"
    )


# The automatic derivative would multiply by the float32 cotangent, at float32's speed.
@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _matmul(x: Array, kernel: Array, precision: str) -> Array:
    return _product(x, kernel, precision)


def _forward(x: Array, kernel: Array, precision: str) -> tuple[Array, tuple[Array, Array]]:
    operands = x.astype(precision), kernel.astype(precision)
    return _product(*operands, precision), operands


def _backward(
    precision: str, operands: tuple[Array, Array], gradient: Array
) -> tuple[Array, Array]:
    x, kernel = operands
    return _product(gradient, kernel.T, precision), kernel_gradient(x, gradient, precision)


_matmul.defvjp(_forward, _backward)
