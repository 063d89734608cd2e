"""Calls a part with the optional arguments that it names, and checks what it returns."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn

from sgg_jax.config.options import accepted
from sgg_jax.errors import SggError
from sgg_jax.models.rows import SCENES


def call(part: Callable[..., Any], *inputs: Any, **optional: Any) -> Any:
    return part(*inputs, **accepted(part, optional))


def repeatable(part: Callable[..., Any], **optional: Any) -> Callable[..., Any]:
    """Returns the part as a function that may be called inside `jax.lax` loops after its first use.

    Flax lets a module change state only outside such loops. So only the first call creates
    weights, updates state and sows values.
    """
    keywords = accepted(part, optional)
    later: list[Callable[..., Any]] = []

    def function(*inputs: Any) -> Any:
        if later:
            return later[0](*inputs)
        result = part(*inputs, **keywords)
        if isinstance(part, nn.Module):
            module, variables = part.unbind()
            rngs = {name: part.make_rng(name) for name in ("dropout", SCENES) if part.has_rng(name)}
            options: dict[str, Any] = {"rngs": rngs, "mutable": nn.DenyList("params"), **keywords}
            later.append(lambda *inputs: module.apply(variables, *inputs, **options)[0])
        return result

    return function


def check_shape(name: str, result: Any, **axes: int | None) -> None:
    """Raises unless the result is an array with these axes. A size of None may be any."""
    shape = getattr(result, "shape", ())
    if len(shape) != len(axes) or any(
        size not in (None, n) for size, n in zip(axes.values(), shape, strict=True)
    ):
        wanted = ", ".join(axis if n is None else f"{axis}={n}" for axis, n in axes.items())
        found = f"the shape {shape}" if hasattr(result, "shape") else f"a {type(result).__name__}"
        raise SggError(f"the {name} must return an array of shape [{wanted}], but gave {found}")
