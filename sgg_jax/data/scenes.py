"""A scene, its features, and the order of its pairs."""

import zlib
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from jaxtyping import Float, Int

ImageId = int | str
Count = TypeVar("Count", int, np.ndarray)


@dataclass(frozen=True)
class Scene:
    """One annotated image. Labels and predicates index a vocabulary."""

    image_id: ImageId
    width: float
    height: float
    boxes: Float[np.ndarray, "objects 4"]
    labels: Int[np.ndarray, " objects"]
    relations: Int[np.ndarray, "relations 3"]  # subject's box, predicate, object's box
    file: str = ""
    # A detector's confidence in each label, where the boxes are supplied detections.
    scores: Float[np.ndarray, " objects"] = field(default_factory=lambda: np.empty(0, np.float32))


def detected_scene(image: Scene, boxes: Float[np.ndarray, "objects 4"]) -> Scene:
    """The same image with a detector's boxes, and nothing of its annotations."""
    labels, relations = np.zeros(len(boxes), np.int32), np.empty((0, 3), np.int32)
    return replace(image, boxes=boxes, labels=labels, relations=relations)


def scene_seed(image_id: ImageId) -> int:
    """What makes one scene's random draws differ from another's."""
    return zlib.crc32(str(image_id).encode())


class Features(NamedTuple):
    """What an extractor saw in a scene, or in several scenes one after another."""

    roi: Float[np.ndarray, "objects roi_dim"]
    union: Float[np.ndarray, "unions union_dim"]  # in the order of `union_pairs`
    detector_logits: Float[np.ndarray, "objects classes"] | None = None
    # Present where the boxes are detections: each one's regression for every class, or one for all.
    boxes_per_class: Float[np.ndarray, "objects #classes 4"] | None = None


@dataclass(frozen=True)
class FeatureSpec:
    """What made a set of features. A model reads only features of the kind it trained on."""

    extractor: str
    version: int
    roi_dim: int
    union_dim: int
    directed: bool  # whether the union of (i, j) differs from that of (j, i)
    detector_logits: bool  # for the annotated boxes; detections always have them


class Example(NamedTuple):
    """All that a model needs for one scene."""

    scene: Scene
    features: Features


class Examples(Protocol):
    def __getitem__(self, index: int, /) -> Example: ...


@lru_cache(maxsize=256)
def ordered_pairs(objects: int) -> Int[np.ndarray, "pairs 2"]:
    """Every (subject, object) of two different boxes, by subject and then by object."""
    pairs = np.argwhere(~np.eye(objects, dtype=bool)).astype(np.int32)
    pairs.flags.writeable = False
    return pairs


def pair_rows(pairs: Int[np.ndarray, "pairs 2"], objects: int) -> Int[np.ndarray, " pairs"]:
    """Where each pair stands in `ordered_pairs`."""
    first, second = pairs.T
    return first * (objects - 1) + second - (second > first)


def union_pairs(objects: int, directed: bool) -> Int[np.ndarray, "unions 2"]:
    """The pairs that have a union feature of their own."""
    pairs = ordered_pairs(objects)
    return pairs if directed else pairs[pairs[:, 0] < pairs[:, 1]]


def union_count(objects: Count, directed: bool) -> Count:
    return objects * (objects - 1) // (1 if directed else 2)


def union_rows(
    pairs: Int[np.ndarray, "pairs 2"], objects: int, directed: bool
) -> Int[np.ndarray, " pairs"]:
    """Where each pair's feature stands in `union_pairs`."""
    if directed:
        return pair_rows(pairs, objects)
    low, high = np.minimum(*pairs.T), np.maximum(*pairs.T)
    return low * (2 * objects - low - 1) // 2 + high - low - 1
