"""Mirrors half of a batch's scenes from left to right, on the device."""

import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, Key

from sgg_jax.data.batch import Batch
from sgg_jax.data.scenes import FeatureSpec
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.features import layout
from sgg_jax.models.rows import scene_keys

_NO_MIRROR = -1
_SIDE = re.compile("(?<![a-z])(left|right)")
_OTHER_SIDE = {"left": "right", "right": "left"}


def mirror_classes(names: Sequence[str]) -> Int[np.ndarray, " 1+names"]:
    """Each class in a mirror, after the background. "left" and "right" change places.

    >>> mirror_classes(["on", "leftOf", "rightOf", "upright", "left hand"]).tolist()
    [0, 1, 3, 2, 4, -1]
    """
    plain = [re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower() for name in names]
    index = {name: number for number, name in enumerate(plain, 1)}
    mirrored = [_SIDE.sub(lambda side: _OTHER_SIDE[side[0]], name) for name in plain]
    pairs = enumerate(zip(plain, mirrored, strict=True), 1)
    return np.array([0, *(own if a == b else index.get(b, _NO_MIRROR) for own, (a, b) in pairs)])


def randomly_mirrored(
    batch: Batch, key: Key[Array, ""], spec: FeatureSpec, vocabulary: Vocabulary
) -> Batch:
    coins = jax.vmap(jax.random.bernoulli)(scene_keys(key, batch))
    return mirrored(batch, coins, spec, vocabulary)


def mirrored(
    batch: Batch, chosen: Bool[Array, " images"], spec: FeatureSpec, vocabulary: Vocabulary
) -> Batch:
    """A scene with a class that has no mirror stays as it is."""
    # A mean over a box is the same in a mirror, but a detector's features still show the old sides.
    exact = spec.extractor in ("layout", "resnet")
    labels, predicates = (
        jnp.where(exact | (mirror == np.arange(len(mirror))), mirror, _NO_MIRROR)
        for mirror in map(mirror_classes, (vocabulary.objects, vocabulary.predicates))
    )
    pair_image = jnp.where(batch.pair_mask, batch.object_image[batch.subjects], len(chosen))
    one_sided = predicates[batch.predicates] == _NO_MIRROR
    if batch.recall_shares is not None:
        one_sided |= batch.recall_shares @ (predicates == _NO_MIRROR) > 0
    chosen = jnp.append(chosen, False)  # for the padding
    chosen = chosen.at[batch.object_image].min(labels[batch.labels] != _NO_MIRROR)
    chosen = chosen.at[pair_image].min(~one_sided)
    objects, pairs = chosen[batch.object_image], chosen[pair_image]
    unions = jnp.zeros(len(batch.union_features), bool).at[batch.union_index].max(pairs)

    def reflected(boxes: Array) -> Array:
        x1, y1, x2, y2 = jnp.unstack(boxes.T)
        width = batch.image_size[:, 0]
        return jnp.stack([width - x2, y1, width - x1, y2]).T

    def columns(values: Array, mirror: Array) -> Array:
        return values[:, jnp.where(mirror == _NO_MIRROR, jnp.arange(len(mirror)), mirror)]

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
    if exact:
        changes["roi_features"] = objects, layout.BOX_MIRROR.apply(batch.roi_features)
        changes["union_features"] = unions, layout.PAIR_MIRROR.apply(batch.union_features)
    return batch._replace(
        **{
            name: jnp.where(rows.reshape(-1, *[1] * (new.ndim - 1)), new, getattr(batch, name))
            for name, (rows, new) in changes.items()
        }
    )
