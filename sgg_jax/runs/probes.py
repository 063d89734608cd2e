"""Runs a user's code on fixed inputs, to tell later whether it still computes the same.

Unlike a hash of its source, this ignores comments and notices a change in what the code imports.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from sgg_jax.config.options import inputs_of
from sgg_jax.config.plugins import TRAINING_ONLY, naming_users_lines, plug_ins
from sgg_jax.config.schema import replaced
from sgg_jax.data.batch import Item, pack
from sgg_jax.data.packing import Shape
from sgg_jax.data.pairs import candidate_pairs
from sgg_jax.data.scenes import Example, FeatureMaps, Features, MapSpec, Scene, union_count
from sgg_jax.models.assembly import Parts
from sgg_jax.models.calling import call
from sgg_jax.models.interface import DataInfo
from sgg_jax.models.model import RelationModel
from sgg_jax.models.variables import variable_shapes

# For each array in turn, a mean of signed terms and the mean of their sizes.
Probe = tuple[float, ...]
_SCALES, _ROWS = (0.1, 1, 10, 100), 16
_BOXES = np.array([[10, 20, 200, 300], [150, 40, 420, 260], [90, 210, 330, 460]], np.float32)


def probes_of(parts: Parts, model: RelationModel) -> dict[str, Probe]:
    """Probes a user's "fusion" function, and the whole "model" if it has a user's module."""
    kinds, probes = plug_ins(parts.settings).keys() - TRAINING_ONLY, {}
    with naming_users_lines(), jax.default_matmul_precision("highest"):
        if "fusion" in kinds and not isinstance(fusion := model.head.fusion, nn.Module):
            variable_shapes(model)  # its errors say more about a fusion that does not fit
            merges = len(inputs_of(fusion)) == 2
            probes["fusion"] = function_probe(
                fusion, model.head.merge_dim if merges else model.data.predicates
            )
        if kinds - probes.keys():
            exact = Parts(replaced(parts.settings, {"model.precision": "float32"}), parts.locate)
            probes["model"] = _model_probe(exact.model(model.data))
    return probes


def same_probe(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether two probes differ by no more than devices' rounding."""
    if len(first) != len(second) or len(first) % 2:
        return False
    a, b = np.reshape(first, (-1, 2)), np.reshape(second, (-1, 2))
    return bool((np.abs(a - b) <= 1e-4 * a[:, 1:] + 1e-6).all())


def function_probe(function: Callable[..., jax.Array], width: int) -> Probe:
    """Summarises a function's outputs and gradients, on inputs of several scales."""
    scales = np.array(_SCALES, np.float32).repeat(_ROWS)[:, None]

    def results(*inputs: jax.Array) -> list[jax.Array]:
        outputs, backward = jax.vjp(partial(call, function, train=False), *inputs)
        return [outputs, *backward(jnp.asarray(_waves(*outputs.shape), outputs.dtype))]

    found = jax.jit(results)(*scales * _waves(len(inputs_of(function)), len(scales), width))
    return _summary([np.reshape(array, (len(_SCALES), -1)) for array in found])


def _model_probe(model: RelationModel) -> Probe:
    """Summarises the logits for a made-up scene, under made-up weights."""
    pattern = _waves(10_007)

    def made_up(path: Any, leaf: Any) -> np.ndarray:
        values = np.resize(np.roll(pattern, sum("".join(path).encode())), leaf.shape)
        scale = np.prod(leaf.shape[:-1]) ** -0.5
        # State may hold a variance, which must be positive.
        return (values * scale if path[0] == "params" else 1.5 + values / 2).astype(leaf.dtype)

    variables = traverse_util.path_aware_map(made_up, variable_shapes(model))
    outputs = jax.jit(model.apply)(variables, _made_up_batch(model.data))
    found = outputs.predicate_logits, outputs.object_logits
    return _summary([np.reshape(logits, (1, -1)) for logits in found if logits is not None])


def _made_up_batch(data: DataInfo) -> Any:
    spec, count = data.packed, len(_BOXES)
    labels, unions = 1 + np.arange(count) % (data.classes - 1), union_count(count, spec.directed)
    scene = Scene(0, 640, 480, _BOXES, labels, np.empty((0, 3), np.int32))
    sizes = (count, spec.roi_dim), (unions, spec.union_dim), (count, data.classes)
    roi, union, logits = (_waves(*size) for size in sizes)
    maps = _made_up_maps(data.maps) if data.maps else None
    example = Example(scene, Features(roi, union, logits, maps=maps))
    shape = Shape(1, count, union_count(count, directed=True), unions)
    batch = pack([[Item(0, example, candidate_pairs(scene))]], shape, spec, data.classes)
    return jax.tree.map(lambda array: array[0], batch)


def _made_up_maps(spec: MapSpec) -> FeatureMaps:
    """Every level is the same square of cells."""
    maps, side = spec.blank(), math.isqrt(spec.cells)
    maps.row_length[:], maps.extent[:], maps.stride[:] = side, side, 640 / side
    return maps._replace(cells=np.resize(_waves(10_007), maps.cells.shape))


def _waves(*shape: int) -> np.ndarray:
    """Sines stand in for random numbers, which a new NumPy or JAX could draw differently."""
    return np.sin(np.arange(1, np.prod(shape) + 1) ** 1.5).reshape(shape).astype(np.float32)


def _summary(arrays: Sequence[Any]) -> Probe:
    sums = []
    for array in arrays:
        rows = np.nan_to_num(np.asarray(array, np.float32))
        terms = rows.astype(np.float64) * (2 + _waves(*rows.shape))
        sums.append(np.c_[terms.mean(axis=1), np.abs(terms).mean(axis=1)])
    return tuple(float(f"{value:.7g}") for value in np.ravel(sums))
