"""The packed batch that models read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from sgg_jax.data.packing import Shape
from sgg_jax.data.pairs import Pairs
from sgg_jax.data.scenes import (
    Example,
    FeatureMaps,
    FeatureSpec,
    MapSpec,
    network_size,
    scene_seed,
    union_rows,
)


class Batch(NamedTuple):
    """One device's scenes, with their objects and pairs end to end and the padding last."""

    scene_seed: UInt32[Array, " images"]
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
    predicates: Int[Array, " pairs"]  # the target; 0 is "no relation"
    union_index: Int[Array, " pairs"]  # rows of union_features
    union_features: Float[Array, "unions union_dim"]

    boxes_per_class: Float[Array, "objects classes 4"] | None  # where the boxes are detections
    recall_shares: Float[Array, "pairs predicates"] | None  # where the loss needs every relation
    # In training, each predicate's weight in each pair's loss. By default it is one-hot.
    predicate_weights: Float[Array, "pairs predicates"] | None = None
    maps: FeatureMaps | None = None  # for a model's own RoI heads, which then give the features


class Item(NamedTuple):
    """A scene on its way into a batch."""

    scene_index: int
    example: Example
    pairs: Pairs
    recall_shares: Float[np.ndarray, "pairs predicates"] | None = None


def pack(
    shards: Sequence[Sequence[Item]],
    shape: Shape,
    spec: FeatureSpec,
    classes: int,
    like: Item | None = None,
) -> Batch:
    """Packs each device's items. The arrays are NumPy's, with a leading device axis.

    Where there is no item at all, `like` says which arrays the batch has.
    """

    def filled(*axes: int, dtype: type = np.int32, value: int = 0) -> Any:
        full = (len(shards), *axes)
        return np.full(full, value, dtype) if value else np.zeros(full, dtype)

    first = next((item for items in shards for item in items), like)
    detected = first is not None and first.example.features.boxes_per_class is not None
    feature_dtype = np.float16 if first is None else first.example.features.roi.dtype.type
    shares = None if first is None else first.recall_shares
    batch = Batch(
        scene_seed=filled(shape.images, dtype=np.uint32),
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
        boxes_per_class=filled(shape.objects, classes, 4, dtype=np.float32) if detected else None,
        recall_shares=None
        if shares is None
        else filled(shape.pairs, shares.shape[1], dtype=np.float32),
    )
    for device, items in enumerate(shards):
        _fill(
            Batch._make(None if array is None else array[device] for array in batch),
            items,
            spec,
        )
    if first is not None and (maps := first.example.features.maps) is not None:
        batch = batch._replace(maps=_packed_maps(shards, shape.images, maps))
    return batch


def _packed_maps(shards: Sequence[Sequence[Item]], images: int, like: FeatureMaps) -> FeatureMaps:
    spec = MapSpec(len(like.start), *like.cells.shape)
    packed = spec.blank(len(shards), images, dtype=like.cells.dtype)
    for device, items in enumerate(shards):
        for image, item in enumerate(items):
            for array, values in zip(packed, item.example.features.maps or (), strict=True):
                array[device, image] = values
    return packed


def _fill(shard: Any, items: Sequence[Item], spec: FeatureSpec) -> None:
    objects = pairs = unions = slice(0, 0)
    for image, (_, (scene, features), chosen, shares) in enumerate(items):
        count = len(scene.boxes)
        union, union_index = features.union, union_rows(chosen.boxes, count, spec.directed)
        if features.union_rows is not None:
            union_index = np.searchsorted(features.union_rows, union_index)
        if len(chosen.boxes) < count * (count - 1):
            needed, union_index = np.unique(union_index, return_inverse=True)
            union = union[needed]
        objects = slice(objects.stop, objects.stop + count)
        pairs = slice(pairs.stop, pairs.stop + len(chosen.boxes))
        unions = slice(unions.stop, unions.stop + len(union))

        shard.scene_seed[image] = scene_seed(scene.image_id)
        shard.object_start[image], shard.object_count[image] = objects.start, count
        shard.object_image[objects] = image
        scale = spec.scale(scene)
        shard.image_size[objects] = (
            network_size(scene) if spec.weights else (scene.width, scene.height)
        )
        shard.boxes[objects], shard.labels[objects] = scene.boxes * scale, scene.labels
        shard.roi_features[objects] = features.roi
        if features.detector_logits is not None:
            shard.detector_logits[objects] = features.detector_logits
        if features.boxes_per_class is not None:
            shard.boxes_per_class[objects] = features.boxes_per_class * scale
        if shares is not None:
            shard.recall_shares[pairs] = shares
        shard.subjects[pairs], shard.objects[pairs] = chosen.boxes.T + objects.start
        shard.predicates[pairs] = chosen.predicates
        shard.union_index[pairs] = union_index + unions.start
        shard.union_features[unions] = union
    shard.object_mask[: objects.stop] = True
    shard.pair_mask[: pairs.stop] = True
