"""Finds the fusion function that a config names, and what it needs from the model."""

import inspect
import itertools
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp

from sgg_jax import references
from sgg_jax.errors import SggError
from sgg_jax.fusion import FUSIONS, Fusion
from sgg_jax.settings import ModelSettings

# Keyword arguments that a two-input fusion may take, and the settings that supply them.
_OPTIONS = {"factor": "merge_factor", "blocks": "merge_blocks"}


@dataclass(frozen=True)
class BoundFusion:
    function: Fusion
    inputs: int  # 2, 3 or 4, as `sgg_jax.fusion` explains
    unused_settings: tuple[str, ...]

    def is_bounded(self) -> bool:
        """Whether its logits stay small however sure the branches are, as a sigmoid's do."""
        corners = jnp.array(list(itertools.product((-1e3, 1e3), repeat=self.inputs)))
        return self.inputs > 2 and bool(jnp.abs(self.function(*corners.T[:, None])).max() <= 3)


def bind_fusion(settings: ModelSettings) -> BoundFusion:
    name = settings.fusion
    if name not in FUSIONS and ":" not in name:
        raise SggError(
            f"unknown fusion {name!r}; choose from {', '.join(FUSIONS)}, "
            "or name your own as FILE.py:FUNCTION or MODULE:FUNCTION"
        )
    function = FUSIONS.get(name) or references.resolve(name)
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
