"""The packed batch that models read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from sgg_jax.data.packing import EMPTY, Shape
from sgg_jax.data.pairs import Pairs
from sgg_jax.data.scenes import Example, FeatureSpec, union_rows


class Batch(NamedTuple):
    """One device's scenes, with their objects and pairs end to end and the padding last."""

    scene_index: Int[Array, " images"]  # within the split, or EMPTY; seeds its random draws
    object_start: Int[Array, " images"]
    object_count: Int[Array, " images"]

    object_mask: Bool[Array, " objects"]
    object_image: Int[Array, " objects"]  # padding has one more than the last image
    image_size: Float[Array, "objects 2"]
    boxes: Float[Array, "objects 4"]
    labels: Int[Array, " objects"]
    roi_features: Float[Array, "objects roi_dim"]
    detector_logits: Float[Array, "objects classes"]

    pair_mask: Bool[Array, " pairs"]
    subjects: Int[Array, " pairs"]  # rows of the object arrays
    objects: Int[Array, " pairs"]
    predicates: Int[Array, " pairs"]
    union_index: Int[Array, " pairs"]  # rows of union_features
    union_features: Float[Array, "unions union_dim"]


class Item(NamedTuple):
    """A scene on its way into a batch."""

    scene_index: int
    example: Example
    pairs: Pairs


def pack(
    shards: Sequence[Sequence[Item]],
    shape: Shape,
    spec: FeatureSpec,
    classes: int,
    feature_dtype: type = np.float16,
) -> Batch:
    """Packs each device's items. The arrays are NumPy's, with a leading device axis."""

    def filled(*axes: int, dtype: type = np.int32, value: int = 0) -> Any:
        full = (len(shards), *axes)
        return np.full(full, value, dtype) if value else np.zeros(full, dtype)

    batch = Batch(
        scene_index=filled(shape.images, value=EMPTY),
        object_start=filled(shape.images),
        object_count=filled(shape.images),
        object_mask=filled(shape.objects, dtype=bool),
        object_image=filled(shape.objects, value=shape.images),
        image_size=filled(shape.objects, 2, dtype=np.float32, value=1),
        boxes=filled(shape.objects, 4, dtype=np.float32),
        labels=filled(shape.objects),
        roi_features=filled(shape.objects, spec.roi_dim, dtype=feature_dtype),
        detector_logits=filled(shape.objects, classes, dtype=feature_dtype),
        pair_mask=filled(shape.pairs, dtype=bool),
        subjects=filled(shape.pairs),
        objects=filled(shape.pairs),
        predicates=filled(shape.pairs),
        union_index=filled(shape.pairs),
        union_features=filled(shape.unions, spec.union_dim, dtype=feature_dtype),
    )
    for device, items in enumerate(shards):
        _fill(Batch(*(array[device] for array in batch)), items, spec.directed)
    return batch


def _fill(shard: Any, items: Sequence[Item], directed: bool) -> None:
    objects = pairs = unions = slice(0, 0)
    for image, (scene_index, (scene, features), chosen) in enumerate(items):
        count = len(scene.boxes)
        union, union_index = features.union, union_rows(chosen.boxes, count, directed)
        if len(chosen.boxes) < count * (count - 1):
            needed, union_index = np.unique(union_index, return_inverse=True)
            union = union[needed]
        objects = slice(objects.stop, objects.stop + count)
        pairs = slice(pairs.stop, pairs.stop + len(chosen.boxes))
        unions = slice(unions.stop, unions.stop + len(union))

        shard.scene_index[image] = scene_index
        shard.object_start[image], shard.object_count[image] = objects.start, count
        shard.object_image[objects] = image
        shard.image_size[objects] = scene.width, scene.height
        shard.boxes[objects], shard.labels[objects] = scene.boxes, scene.labels
        shard.roi_features[objects] = features.roi
        if features.detector_logits is not None:
            shard.detector_logits[objects] = features.detector_logits
        shard.subjects[pairs], shard.objects[pairs] = chosen.boxes.T + objects.start
        shard.predicates[pairs] = chosen.predicates
        shard.union_index[pairs] = union_index + unions.start
        shard.union_features[unions] = union
    shard.object_mask[: objects.stop] = True
    shard.pair_mask[: pairs.stop] = True
