"""Linear maps with a transpose written by hand, for use in a `jax.custom_jvp` rule.

`jax.custom_vjp` would give the same fast gradient, but forbids `jax.jvp`. JAX's own `linear_call`
cannot be vmapped.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array


def linear_map(
    apply: Callable[..., Array],
    transpose: Callable[..., Sequence[Array]],
    saved: Any,
    inputs: Sequence[Array],
    like: Array,
) -> Array:
    """Returns `apply(saved, *inputs)`, which is linear in the inputs and has the type of `like`.

    A gradient calls `transpose(saved, cotangent)`. Neither function may close over an array.
    """
    leaves, tree = jax.tree.flatten(saved)
    count = len(leaves)
    return _primitive.bind(
        *leaves,
        *inputs,
        apply=lambda *arrays: apply(jax.tree.unflatten(tree, arrays[:count]), *arrays[count:]),
        transpose=lambda *arrays: transpose(
            jax.tree.unflatten(tree, arrays[:count]), arrays[count]
        ),
        saved=count,
        result=jax.typeof(like),
    )


def _apply(*arrays: Array, apply: Callable[..., Array], **_: Any) -> Array:
    return apply(*arrays)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    return jax.jvp(params["apply"], tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _transpose(cotangent: Any, *arrays: Any, saved: int, **params: Any) -> list[Array | None]:
    found = params["transpose"](*arrays[:saved], ad.instantiate_zeros(cotangent))
    pairs = zip(arrays, [*[None] * saved, *found], strict=True)
    return [gradient if ad.is_undefined_primal(array) else None for array, gradient in pairs]


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], saved: int, **params: Any) -> Any:
    """Every input gets a leading batch axis. What was saved keeps its own, if it has one."""
    size = next(a.shape[axis] for a, axis in zip(arrays, axes, strict=True) if axis is not None)
    inputs = [
        jnp.broadcast_to(array, (size, *array.shape)) if at is None else jnp.moveaxis(array, at, 0)
        for array, at in zip(arrays[saved:], axes[saved:], strict=True)
    ]
    apply = jax.vmap(params["apply"], (*axes[:saved], *[0] * len(inputs)))
    transpose = jax.vmap(params["transpose"], (*axes[:saved], 0))
    arrays = [*arrays[:saved], *inputs]
    [result] = jax.make_jaxpr(apply)(*arrays).out_avals
    return _primitive.bind(*arrays, apply=apply, transpose=transpose, saved=saved, result=result), 0


_primitive = Primitive("linear_map")
_primitive.def_impl(_apply)
_primitive.def_abstract_eval(lambda *_, result, **__: result)
mlir.register_lowering(_primitive, mlir.lower_fun(_apply, multiple_results=False))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
