"""Flips half of a batch's scenes from left to right, on the device."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Key

from sgg_jax.data.batch import Batch
from sgg_jax.data.scenes import FeatureSpec
from sgg_jax.features import layout
from sgg_jax.models.rows import scene_keys
from sgg_jax.training.sides import NO_FLIP, FlipTargets


def randomly_flipped(
    batch: Batch, key: Key[Array, ""], spec: FeatureSpec, targets: FlipTargets
) -> Batch:
    if batch.maps is not None:  # their photos were flipped as they were read
        return flipped(batch, batch.maps.flipped, spec, targets)
    coins = jax.vmap(jax.random.bernoulli)(scene_keys(key, batch))
    return flipped(batch, coins, spec, targets)


def flipped(
    batch: Batch, chosen: Bool[Array, " images"], spec: FeatureSpec, targets: FlipTargets
) -> Batch:
    """Flips the chosen scenes, except those with a class that has no flipped form."""
    # A mean over a box is the same in a mirror, but most other features still show the old sides.
    exact = batch.maps is not None or not spec.shows_sides
    labels, predicates = (
        jnp.where(exact | (mirror == np.arange(len(mirror))), mirror, NO_FLIP) for mirror in targets
    )
    pair_image = jnp.where(batch.pair_mask, batch.object_image[batch.subjects], len(chosen))
    one_sided = predicates[batch.predicates] == NO_FLIP
    if batch.recall_shares is not None:
        one_sided |= batch.recall_shares @ (predicates == NO_FLIP) > 0
    chosen = jnp.append(chosen, False)  # for the padding
    chosen = chosen.at[batch.object_image].min(labels[batch.labels] != NO_FLIP)
    chosen = chosen.at[pair_image].min(~one_sided)
    objects, pairs = chosen[batch.object_image], chosen[pair_image]
    unions = jnp.zeros(len(batch.union_features), bool).at[batch.union_index].max(pairs)

    def reflected(boxes: Array) -> Array:
        x1, y1, x2, y2 = jnp.unstack(boxes.T)
        width = batch.image_size[:, 0]
        return jnp.stack([width - x2, y1, width - x1, y2]).T

    def columns(values: Array, mirror: Array) -> Array:
        return values[:, jnp.where(mirror == NO_FLIP, jnp.arange(len(mirror)), mirror)]

    changes = {
        "boxes": (objects, reflected(batch.boxes)),
        "labels": (objects, labels[batch.labels]),
        "detector_logits": (objects, columns(batch.detector_logits, labels)),
        "predicates": (pairs, predicates[batch.predicates]),
    }
    if batch.boxes_per_class is not None:
        changes["boxes_per_class"] = objects, reflected(columns(batch.boxes_per_class, labels))
    if batch.recall_shares is not None:
        changes["recall_shares"] = pairs, columns(batch.recall_shares, predicates)
    if spec.has_layout and batch.maps is None:
        changes["roi_features"] = objects, layout.BOX_FLIP.apply(batch.roi_features)
        changes["union_features"] = unions, layout.PAIR_FLIP.apply(batch.union_features)
    chosen_rows: dict[str, Any] = {
        name: jnp.where(rows.reshape(-1, *[1] * (new.ndim - 1)), new, getattr(batch, name))
        for name, (rows, new) in changes.items()
    }
    return batch._replace(**chosen_rows)
