"""Features from box geometry alone, for datasets without photos.

The visual branch of a model is linear in the union feature, so each measurement comes with soft
bins over its range. With them, that branch can learn a nonlinear function of the measurement.
`of_boxes` and `of_pairs` work in NumPy or JAX.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sgg_jax.data.scenes import Features, FeatureSpec, Scene, offsets, ordered_pairs, union_count
from sgg_jax.ops import boxes as geometry

_PAIRS_PER_CHUNK = 1 << 14
_BIN_CENTRES = np.linspace(-1, 1, 5, dtype=np.float32)
SPEC = FeatureSpec("layout", 1, roi_dim=60, union_dim=120, directed=True, detector_logits=False)


class Flip(NamedTuple):
    """Turns features into those of the mirrored scene, by moving and negating columns."""

    columns: Int[np.ndarray, " width"]
    signs: Int[np.ndarray, " width"]

    @classmethod
    def of(cls, measurements: int, negated: dict[int, int]) -> Flip:
        """Builds a flip in which measurement i becomes minus measurement `negated[i]`."""
        source = np.array([negated.get(index, index) for index in range(measurements)])
        changes = np.isin(np.arange(measurements), list(negated))
        block = np.arange(1 + len(_BIN_CENTRES))[:, None]  # the value, and then each bin
        columns = np.where(changes, -block % len(block), block) * measurements + source
        return cls(columns.ravel(), np.where(changes & (block == 0), -1, 1).ravel())

    def apply(self, features: Any) -> Any:
        """Flips the last columns, which is where every extractor puts its layout features."""
        others = features.shape[1] - len(self.columns)
        signs = np.r_[np.ones(others), self.signs].astype(features.dtype)
        return features[:, np.r_[:others, others + self.columns]] * signs


BOX_FLIP = Flip.of(10, {0: 2, 2: 0, 4: 4})
PAIR_FLIP = Flip.of(20, {0: 0, 2: 2, 4: 6, 6: 4, 18: 18})


def extract(scenes: Sequence[Scene]) -> Features:
    counts = [len(scene.boxes) for scene in scenes]
    boxes = np.concatenate([scene.boxes for scene in scenes])
    sizes = np.repeat(np.array([(s.width, s.height) for s in scenes], np.float32), counts, axis=0)
    starts = offsets(counts)[:-1]
    pairs = np.concatenate([ordered_pairs(n) + at for n, at in zip(counts, starts, strict=True)])
    return Features(of_boxes(boxes, sizes), of_pairs(boxes, pairs))


def extract_each(scenes: Sequence[Scene]) -> Iterator[Features]:
    """Yields each scene's features. For speed, many small scenes are computed together."""
    counts = np.array([len(scene.boxes) for scene in scenes], np.int64)
    _, firsts = np.unique(offsets(counts**2)[:-1] // _PAIRS_PER_CHUNK, return_index=True)
    for first, end in itertools.pairwise([*firsts, len(scenes)]):
        together, objects = extract(scenes[first:end]), counts[first:end]
        rois = np.split(together.roi, objects.cumsum()[:-1])
        unions = np.split(together.union, union_count(objects, directed=True).cumsum()[:-1])
        yield from map(Features, rois, unions, strict=True)


def of_boxes(
    boxes: Float[Any, "objects 4"], sizes: Float[Any, "*objects 2"]
) -> Float[Any, "objects 60"]:
    return _with_bins(_box_measurements(boxes, sizes))


def of_pairs(
    boxes: Float[Any, "objects 4"], pairs: Int[np.ndarray, "pairs 2"]
) -> Float[Any, "pairs 120"]:
    return _with_bins(_pair_measurements(boxes[pairs[:, 0]], boxes[pairs[:, 1]]))


def _centre(boxes: Float[Any, "boxes 4"]) -> Float[Any, "boxes 2"]:
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def _box_measurements(
    boxes: Float[Any, "objects 4"], sizes: Float[Any, "*objects 2"]
) -> Float[Any, "objects 10"]:
    """Returns corners, centre, sides, area and aspect ratio, relative to the image."""
    xp = boxes.__array_namespace__()
    extent = geometry.extent(boxes)
    log_sides = xp.log(extent / sizes)
    return xp.column_stack([
        2 * boxes / xp.tile(sizes, 2) - 1,
        2 * _centre(boxes) / sizes - 1,
        1 + log_sides / 2,
        1 + log_sides.sum(axis=1) / 4,
        xp.tanh(xp.log(extent[:, 0] / extent[:, 1])),
    ])  # fmt: skip


def _pair_measurements(
    subjects: Float[Any, "pairs 4"], objects: Float[Any, "pairs 4"]
) -> Float[Any, "pairs 20"]:
    """Returns the subject's position and size relative to the object, not to the image."""
    xp = subjects.__array_namespace__()
    subject_extent, object_extent = geometry.extent(subjects), geometry.extent(objects)
    shared = geometry.intersection(subjects, objects)
    shared_extent = geometry.extent(shared)  # negative across a gap
    union_extent = subject_extent + object_extent - shared_extent
    offset = _centre(subjects) - _centre(objects)
    log_ratio = xp.log(subject_extent / object_extent)
    return xp.column_stack([
        xp.tanh(offset / subject_extent),
        xp.tanh(offset / object_extent),
        (subjects - objects) / xp.tile(union_extent, 2),
        xp.tanh(log_ratio / 2),
        xp.tanh(log_ratio.sum(axis=1) / 4),
        shared_extent / xp.maximum(xp.minimum(subject_extent, object_extent), -shared_extent),
        shared_extent / union_extent,
        2 * geometry.area(shared) / geometry.area(subjects) - 1,
        2 * geometry.area(shared) / geometry.area(objects) - 1,
        2 * xp.sqrt(geometry.iou(subjects, objects)) - 1,
        offset / (xp.linalg.norm(offset, axis=1, keepdims=True) + 1),
    ])  # fmt: skip


def _with_bins(measurements: Float[Any, "rows m"]) -> Float[Any, "rows 6*m"]:
    xp, values = measurements.__array_namespace__(), measurements.clip(-1, 1)
    bins = [xp.maximum(1 - 2 * xp.abs(values - centre), 0) for centre in _BIN_CENTRES]
    return xp.hstack([values, *bins])
