"""Turns pytrees into named arrays for saving, and back."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from sgg_jax.errors import SggError


def by_name(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def arranged(found: Mapping[str, np.ndarray], like: Any, place: str) -> Any:
    """Returns nested dictionaries. If `like` is given, the arrays must fit it, and get its form."""
    if like is None:
        return traverse_util.unflatten_dict(dict(found), sep="/")
    wanted = {key: leaf.shape for key, leaf in by_name(like).items()}
    for key in sorted({*found, *wanted}):
        saved, needed = np.shape(found[key]) if key in found else None, wanted.get(key)
        if saved != needed:
            has, needs = ("none" if s is None else f"shape {s}" for s in (saved, needed))
            raise SggError(f"{place}; for {key} it has {has}, and the run's config needs {needs}")
    return jax.tree.unflatten(jax.tree.structure(like), [found[key] for key in wanted])
