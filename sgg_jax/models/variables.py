"""A model's variables: their shapes, their first values, and how each is to be treated."""

from functools import lru_cache
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from sgg_jax.config.plugins import naming_users_lines
from sgg_jax.data.batch import Batch, pack
from sgg_jax.data.packing import Shape
from sgg_jax.models.interface import INTERNALS, REGULARISERS, DataInfo, Variables
from sgg_jax.models.model import RelationModel
from sgg_jax.models.weights import Declared

Path = tuple[str, ...]  # the collection, and then the names of the modules and of the variable


def blank_batch(data: DataInfo) -> Batch:
    """Returns a batch of padding. Its axes differ in size, to catch a part that mixes them up."""
    batch: Any = pack([[]], Shape(2, 5, 7, 3), data.packed, data.classes)
    batch = batch._replace(predicate_weights=np.zeros((1, 7, data.predicates), np.float32))
    batch = batch._replace(maps=data.maps and data.maps.blank(1, 2))
    return jax.tree.map(lambda array: array[0], batch)


def _initialised(model: RelationModel, key: jax.Array) -> dict[Path, Any]:
    rngs = dict(zip(("params", "dropout"), jax.random.split(key), strict=True))
    with naming_users_lines():
        found = model.init(rngs, blank_batch(model.data), train=True, mutable=True)
    return traverse_util.flatten_dict(found)


@lru_cache(maxsize=4)
def _traced(model: RelationModel) -> tuple[dict[Path, Any], dict[Path, Declared]]:
    """Returns the shape of every variable, and the declaration of each that `weight` made."""
    found = jax.eval_shape(lambda: _initialised(model, jax.random.key(0)))
    shapes = {path: x for path, x in found.items() if path[0] not in (INTERNALS, REGULARISERS)}
    notes = {path: found.get((INTERNALS, *path[1:])) for path in shapes}
    return shapes, {path: note for path, note in notes.items() if isinstance(note, Declared)}


def variable_shapes(model: RelationModel) -> Variables:
    return {"params": {}, **traverse_util.unflatten_dict(_traced(model)[0])}


def declarations(model: RelationModel) -> dict[Path, Declared]:
    return _traced(model)[1]


def initial_variables(model: RelationModel, seed: int) -> Variables:
    """Each weight draws from its own stream, so two models start alike in the layers they share."""
    shapes, declared = _traced(model)
    values: dict[Path, Any] = {
        path: one.draw(np.array([seed, *"/".join(path).encode()]), shapes[path].shape)
        for path, one in declared.items()
    }
    # Only weights that Flax's own initializers make need a compiled program.
    if others := sorted(shapes.keys() - declared.keys()):
        make = jax.jit(lambda key: list(map(_initialised(model, key).get, others)))
        values.update(zip(others, jax.tree.map(np.array, make(jax.random.key(seed))), strict=True))
    return {"params": {}, **traverse_util.unflatten_dict(values)}


def decay_mask(model: RelationModel) -> Variables:
    """Returns for each parameter whether it decays. Of Flax's own, the matrices do."""
    shapes, declared = _traced(model)
    mask = {p: declared[p].decays if p in declared else x.ndim > 1 for p, x in shapes.items()}
    return traverse_util.unflatten_dict(mask).get("params", {})


def rate_shares(model: RelationModel) -> Variables:
    """Returns each parameter's learning rate, as a share of the optimiser's."""
    shapes, declared = _traced(model)
    shares = {path: declared[path].rate if path in declared else 1.0 for path in shapes}
    return traverse_util.unflatten_dict(shares).get("params", {})


def with_rounded_kernels(model: RelationModel, variables: Variables) -> Variables:
    """Rounds once the kernels that every forward pass would round. No output changes."""
    precisions: dict[Any, str] = {path: one.precision for path, one in declarations(model).items()}
    return dict(
        traverse_util.path_aware_map(
            lambda path, leaf: leaf.astype(precisions.get(path, leaf.dtype)), variables
        )
    )
