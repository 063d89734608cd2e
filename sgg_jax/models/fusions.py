"""Finds the fusion function that a config names, and what it needs from the model."""

import inspect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from sgg_jax.config import plugins
from sgg_jax.config.schema import ModelSettings
from sgg_jax.errors import SggError
from sgg_jax.fusion import FUSIONS, Fusion

# Keyword arguments that a two-input fusion may take, and the settings that supply them.
_OPTIONS = {"factor": "merge_factor", "blocks": "merge_blocks"}
_PROBED_SCALES, _PROBED_ROWS = (0.1, 1, 10, 100), 16


@dataclass(frozen=True)
class BoundFusion:
    function: Fusion
    inputs: int  # 2, 3 or 4, as `sgg_jax.fusion` explains
    unused_settings: tuple[str, ...]

    def is_bounded(self) -> bool:
        """Whether its logits stay small however sure the branches are, as a sigmoid's do."""
        corners = jnp.array(list(itertools.product((-1e3, 1e3), repeat=self.inputs)))
        return self.inputs > 2 and bool(jnp.abs(self.function(*corners.T[:, None])).max() <= 3)

    def probe(self, width: int) -> tuple[float, ...]:
        """Sums its outputs and gradients on fixed inputs, to tell later whether it has changed.

        Unlike a hash of its source, this ignores comments and notices a change in what it imports.
        The result has a sum of signed terms and a sum of their sizes, in turn.
        """

        # Sines stand in for random numbers, which a new NumPy or JAX could draw differently.
        def waves(*shape: int) -> np.ndarray:
            return np.sin(np.arange(1, np.prod(shape) + 1) ** 1.5).reshape(shape).astype(np.float32)

        scales = np.array(_PROBED_SCALES, np.float32).repeat(_PROBED_ROWS)[:, None]

        def results(*inputs: jax.Array) -> list[jax.Array]:
            outputs, backward = jax.vjp(self.function, *inputs)
            return [outputs, *backward(jnp.asarray(waves(*outputs.shape), outputs.dtype))]

        with jax.default_matmul_precision("highest"):
            found = jax.jit(results)(*scales * waves(self.inputs, len(scales), width))
        sums = []
        for array in found:
            rows = np.nan_to_num(np.asarray(array, np.float32)).reshape(len(_PROBED_SCALES), -1)
            terms = rows.astype(np.float64) * (2 + waves(*rows.shape))
            sums.append(np.c_[terms.mean(axis=1), np.abs(terms).mean(axis=1)])
        return tuple(float(f"{value:.7g}") for value in np.ravel(sums))


def same_probe(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether two results of `BoundFusion.probe` differ by no more than devices' rounding."""
    if len(first) != len(second) or len(first) % 2:
        return False
    a, b = np.reshape(first, (-1, 2)), np.reshape(second, (-1, 2))
    return bool((np.abs(a - b) <= 1e-4 * a[:, 1:] + 1e-6).all())


def is_users_own(settings: ModelSettings) -> bool:
    return settings.head == "causal" and settings.fusion not in FUSIONS


def bind_fusion(settings: ModelSettings) -> BoundFusion:
    name = settings.fusion
    if name not in FUSIONS and ":" not in name:
        raise SggError(
            f"unknown fusion {name!r}; choose from {', '.join(FUSIONS)}, "
            "or name your own as FILE.py:FUNCTION or MODULE:FUNCTION"
        )
    function = FUSIONS.get(name) or plugins.resolve(name)
    parameters = inspect.signature(function).parameters if callable(function) else {}
    inputs = sum(
        p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        for p in parameters.values()
    )
    if inputs not in (2, 3, 4):
        raise SggError(f"the fusion {name!r} must be a function of two, three or four arrays")

    options = {key: _OPTIONS[key] for key in _OPTIONS if key in parameters and inputs == 2}
    function = partial(function, **{key: getattr(settings, options[key]) for key in options})
    used = [*options.values(), "merge_dim"] if inputs == 2 else []
    described = " with ".join(
        [f"the fusion {name!r}", *(f"model.{k} = {getattr(settings, k)}" for k in used)]
    )
    _check_shape(described, function, inputs, settings.merge_dim if inputs == 2 else 5)
    unused = tuple(key for key in ("merge_dim", *_OPTIONS.values()) if key not in used)
    return BoundFusion(function, inputs, unused)


def _check_shape(described: str, function: Fusion, inputs: int, width: int) -> None:
    given = jax.ShapeDtypeStruct((3, width), jnp.float32)
    try:
        shape = jax.eval_shape(function, *[given] * inputs).shape
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise SggError(f"{described} fails on arrays of shape {given.shape}: {cause}") from error
    if shape[:-1] != given.shape[:-1] or (inputs > 2 and shape != given.shape):
        raise SggError(f"{described} turns arrays of shape {given.shape} into {shape}")
