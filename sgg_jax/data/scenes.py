"""A scene, its features, and the order of its pairs."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np
from jaxtyping import Bool, Float, Int

from sgg_jax.errors import SggError

ImageId = int | str
# Extractor names for a user's own features. With the second, the unions are layout features.
USERS_UNIONS, USERS_BOXES = "user", "user and layout"
# Extractors whose features end in the layout features. A flip changes no others of the first two.
_UNSIDED = "layout", "resnet"
_WITH_LAYOUT = *_UNSIDED, "dinov2", "owlvit", "owlvit+dinov2", "plug-in"
_UNSCALED = np.ones(4, np.float32)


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
    # A detector's confidence in each label. Empty if there is none.
    scores: Float[np.ndarray, " objects"] = field(default_factory=lambda: np.empty(0, np.float32))


def detected_scene(image: Scene, boxes: Float[np.ndarray, "objects 4"]) -> Scene:
    """Returns the same image with a detector's boxes, and without its annotations."""
    labels, relations = np.zeros(len(boxes), np.int32), np.empty((0, 3), np.int32)
    return replace(image, boxes=boxes, labels=labels, relations=relations)


def network_size(scene: Scene) -> tuple[int, int]:
    """Returns the width and height that a photo is resized to, rounded as in the reference. The
    shorter side is 600, unless the longer side would then be over 1,000."""
    short, long = sorted((scene.width, scene.height))
    shorter = 600 if long / short * 600 <= 1000 else max(round(1000 * short / long), 1)
    longer = min(int(shorter * long / short), 1024)
    return (shorter, longer) if scene.width < scene.height else (longer, shorter)


def network_scale(scene: Scene) -> Float[np.ndarray, "4"]:
    """Returns the factors that scale a box to the pixels of `network_size`."""
    return np.tile(np.divide(network_size(scene), (scene.width, scene.height)), 2).astype("float32")


def offsets(counts: Sequence[int] | Int[np.ndarray, " runs"]) -> Int[np.ndarray, " runs+1"]:
    """Returns 0 and then the cumulative sums: where each run of rows starts, and the total."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def scene_seed(image_id: ImageId) -> int:
    """Returns a random seed that depends only on the image's id."""
    return zlib.crc32(str(image_id).encode())


class FeatureMaps(NamedTuple):
    """A backbone's maps of one photo, or of each image of a batch. All photos' have one shape."""

    cells: Float[Any, "*images cells channels"]  # row by row and level by level, and then padding
    start: Int[Any, "*images levels"]  # each level's first cell
    row_length: Int[Any, "*images levels"]
    extent: Int[Any, "*images levels 2"]  # the columns and rows that may be pooled
    stride: Float[Any, "*images levels 2"]  # a cell's width and height, in the boxes' pixels
    flipped: Bool[Any, "*images"]  # whether the photo was flipped from left to right


class MapSpec(msgspec.Struct, frozen=True):
    """The shape of a backbone's `FeatureMaps`."""

    levels: int
    cells: int
    channels: int

    def blank(self, *images: int, dtype: type = np.float16) -> FeatureMaps:
        numbers = np.zeros((*images, self.levels), np.int32)
        ones = np.ones((*images, self.levels, 2), np.int32)
        cells: np.ndarray = np.zeros((*images, self.cells, self.channels), dtype)
        flipped = np.zeros(images, bool)
        return FeatureMaps(cells, numbers, numbers.copy(), ones, np.float32(ones), flipped)


class Features(NamedTuple):
    """The features of a scene, or of several scenes concatenated."""

    roi: Float[np.ndarray, "objects roi_dim"]
    union: Float[np.ndarray, "unions union_dim"]  # in the order of `union_pairs`
    detector_logits: Float[np.ndarray, "objects classes"] | None = None
    # Only for detections: each one's regressed box for every class, or one box for all classes.
    boxes_per_class: Float[np.ndarray, "objects #classes 4"] | None = None
    # Only if `union` is a sample: the index of each of its rows in `union_pairs`, in rising order.
    union_rows: Int[np.ndarray, " unions"] | None = None
    maps: FeatureMaps | None = None  # only for a model that has its own RoI heads

    @classmethod
    def of_maps(cls, maps: FeatureMaps, objects: int) -> Features:
        """Returns maps, with the empty features of `FeatureSpec.without_features`."""
        rows = objects, union_count(objects, directed=False)
        roi, union = (np.empty((count, 0), maps.cells.dtype) for count in rows)
        return cls(roi, union, maps=maps)


def check_finite(
    kind: str, rows: Float[np.ndarray, "rows ..."], counts: Iterable[int], scenes: Iterable[Scene]
) -> None:
    """Raises if a value is not finite, and names its scene. Scene i has `counts[i]` rows."""
    if rows.dtype == np.float16:
        # NumPy is slow in half precision, so compare with the bits of ±infinity. NaN's are larger.
        signed, unsigned = (rows.view(bits).max(initial=0) for bits in (np.int16, np.uint16))
        if signed < 0x7C00 and unsigned < 0xFC00:
            return
    elif np.isfinite(rows).all():
        return
    row = np.argwhere(~np.isfinite(rows))[0, 0]
    scene = next(s for s, end in zip(scenes, accumulate(counts), strict=True) if row < end)
    raise SggError(
        f"image {scene.image_id!r}: its {kind} features hold NaN, or a value too large for "
        "half precision (65,504)"
    )


class FeatureSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """Describes a kind of features. A model reads only the kind that it was trained on."""

    extractor: str
    version: int
    roi_dim: int
    union_dim: int
    directed: bool  # whether the union of (i, j) differs from that of (j, i)
    detector_logits: bool  # for the annotated boxes; detections always have them
    weights: str = ""  # a hash of the network's weights; empty if no network is used

    @property
    def is_users_own(self) -> bool:
        return self.extractor in (USERS_UNIONS, USERS_BOXES)

    @property
    def has_layout(self) -> bool:
        """Whether the last columns of both kinds of features are the layout features."""
        return self.extractor in _WITH_LAYOUT

    @property
    def shows_sides(self) -> bool:
        """Whether any other columns may tell left from right."""
        return self.extractor not in _UNSIDED

    def without_features(self) -> FeatureSpec:
        """Describes what a model with its own RoI heads reads: one empty union for two pairs."""
        return msgspec.structs.replace(self, roi_dim=0, union_dim=0, directed=False)

    def __str__(self) -> str:
        if self.is_users_own:  # these are known only by their shapes
            logits = "with" if self.detector_logits else "no"
            widths = f"{self.roi_dim} a box, {self.union_dim} a pair, {logits} logits"
            return f"{self.extractor} features ({widths})"
        return f"{self.extractor} features" + f" of weights {self.weights}" * bool(self.weights)

    def scale(self, scene: Scene) -> Float[np.ndarray, "4"]:
        """Returns the factors that scale boxes for a model: to the resized photo, or else ones."""
        return network_scale(scene) if self.weights else _UNSCALED


class Example(NamedTuple):
    """All that a model needs for one scene."""

    scene: Scene
    features: Features

    def check_finite(self) -> None:
        """Raises if a feature is not finite. It is slow, so call it only after a failure."""
        for kind in ("roi", "detector_logits", "union"):
            if (rows := getattr(self.features, kind)) is not None:
                as_packed = rows.astype(self.features.roi.dtype, copy=False)
                check_finite(kind, as_packed, [len(rows)], [self.scene])


class Examples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Example: ...


@lru_cache(maxsize=256)
def ordered_pairs(objects: int) -> Int[np.ndarray, "pairs 2"]:
    """Returns every (subject, object) of two different boxes, sorted by subject, then object."""
    pairs = np.argwhere(~np.eye(objects, dtype=bool)).astype(np.int32)
    pairs.flags.writeable = False
    return pairs


def pair_rows(pairs: Int[np.ndarray, "pairs 2"], objects: int) -> Int[np.ndarray, " pairs"]:
    """Returns each pair's index in `ordered_pairs`."""
    first, second = pairs.T
    return first * (objects - 1) + second - (second > first)


def union_pairs(objects: int, directed: bool) -> Int[np.ndarray, "unions 2"]:
    """Returns the pairs that have their own union feature. If undirected, subject < object."""
    pairs = ordered_pairs(objects)
    return pairs if directed else pairs[pairs[:, 0] < pairs[:, 1]]


def union_count[Count: (int, np.ndarray)](objects: Count, directed: bool) -> Count:
    return objects * (objects - 1) // (1 if directed else 2)


def union_rows(
    pairs: Int[np.ndarray, "pairs 2"], objects: int, directed: bool
) -> Int[np.ndarray, " pairs"]:
    """Returns the index of each pair's feature in `union_pairs`."""
    if directed:
        return pair_rows(pairs, objects)
    low, high = np.minimum(*pairs.T), np.maximum(*pairs.T)
    return low * (2 * objects - low - 1) // 2 + high - low - 1
