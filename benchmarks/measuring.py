"""Clocks, and the work in a function's matrix products."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var, jaxprs_in_params

from sgg_jax.ops.matmul import product

# By unit, such as "images_per_second", and then by name.
Figures = dict[str, dict[str, float]]


class Timing(NamedTuple):
    seconds: float  # the median, without the first call
    compiling: float  # how much longer the first call took


def timed(work: Callable[[], object], repeats: int) -> Timing:
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(work())
        seconds.append(time.perf_counter() - start)
    median = statistics.median(seconds[1:])
    return Timing(median, max(seconds[0] - median, 0))


def matmul_rate(precision: str) -> float:
    """Operations a second in one large product, times the number of devices."""
    side = 2048 if jax.default_backend() == "cpu" else 16384
    square = jax.random.normal(jax.random.key(0), (side, side)).astype(jnp.dtype(precision))
    multiply = jax.jit(lambda x: product(x, x, precision))
    return jax.local_device_count() * 2 * side**3 / timed(lambda: multiply(square), 9).seconds


def product_operations(jaxpr: Any, turns: int) -> float:
    """With padding. Work that repeats counts once, as the compiler merges it.

    A loop whose length is known only at run time takes `turns` turns.
    """
    total = 0.0
    firsts: dict[object, Any] = {}
    same_as: dict[Var, Var] = {}
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        inputs = [same_as.get(x, x) if isinstance(x, Var) else str(x) for x in equation.invars]
        work = name, str(list(jaxprs_in_params(params)) or params), *inputs
        if (first := firsts.setdefault(work, equation)) is not equation:
            same_as.update(zip(equation.outvars, first.outvars, strict=True))
            continue
        inner = [product_operations(part, turns) for part in jaxprs_in_params(params)]
        if name == "dot_general":
            [[summed, _], _], left = params["dimension_numbers"], equation.invars[0].aval
            total += 2 * equation.outvars[0].aval.size * math.prod(left.shape[a] for a in summed)
        elif name == "cond":  # its branches are one piece of work on different platforms
            total += min(filter(None, inner), default=0)
        else:
            total += sum(inner) * (turns if name == "while" else params.get("length", 1))
    return total
